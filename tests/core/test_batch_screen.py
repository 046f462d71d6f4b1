"""The screen accepts typical batches, and no batch that the full radiometric check refuses."""

import datetime as dt
from collections import Counter

import numpy as np
import pytest

from mtlcc_keras.core.batch_screen import screen_batch
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.radiometry import Reference, check_radiometry, is_out_of_range, summarize_batch
from mtlcc_keras.core.seasons import encode_dates

CROP = {"B02": 400, "B04": 450, "B05": 900, "B08": 3800, "B10": 20, "B11": 1700, "B12": 900}
REFERENCE = Reference("the run", {name: (value, value / 2) for name, value in CROP.items()})
DATES = encode_dates([dt.date(2021, 11, 5) + dt.timedelta(10 * index) for index in range(14)])


def make_batch(rng, bands, series_count):
    """Return dates and values of crops, with cloud on every fourth date."""
    values = [CROP[name] for name in bands] * rng.uniform(0.6, 1.4, (series_count, len(DATES), len(bands)))
    values[:, 3::4] += 5000
    return np.tile(DATES, (series_count, 1)), values.astype(np.float32)


@pytest.mark.parametrize("series_count", [1, 256])
@pytest.mark.parametrize("is_padded", [False, True])
def test_typical_batch_passes(series_count, is_padded):
    dates, values = make_batch(np.random.default_rng(0), list(CROP), series_count)
    values[:, 1] = np.nan
    if is_padded:
        dates[::2, -3:] = values[::2, -3:] = 0
    assert screen_batch(list(CROP), dates, values, REFERENCE, offset_stated=False)


def corrupt_batch(rng, dates, values):
    """Apply random errors in place."""
    if rng.random() < 0.5:
        values[:, rng.integers(len(DATES)) :: rng.integers(1, 3)] += rng.choice([1000, 1000, -1000])
    if rng.random() < 0.2:
        values[..., rng.integers(values.shape[2]) :] *= rng.choice([1e-4, 0.01, 0.1, 6.5])
    if rng.random() < 0.3:
        values[rng.random(values.shape) < 0.02] = rng.choice([np.nan, -99, 32767])
    if rng.random() < 0.2:
        values[:, ::2, 0] = np.nan
    if rng.random() < 0.3:
        dates[:: rng.integers(1, 3), : rng.integers(5)] = 0
    values[is_out_of_range(values)] = np.nan


def test_screen_accepts_no_batch_that_the_full_check_refuses():
    rng, outcomes = np.random.default_rng(0), Counter()
    for _ in range(600):
        bands = rng.permutation(list(CROP))[: rng.integers(1, 8)].tolist()
        dates, values = make_batch(rng, bands, rng.choice([1, 8, 60, 256]))
        corrupt_batch(rng, dates, values)
        reference = rng.choice([REFERENCE, None])
        passes_screen = screen_batch(bands, dates, values, reference, offset_stated=False)
        try:
            check_radiometry(summarize_batch(bands, dates, values, 256), "input", reference)
        except InputError:
            assert not passes_screen
            outcomes["refused"] += 1
        outcomes["screened"] += passes_screen
    assert min(outcomes["refused"], outcomes["screened"]) > 100
