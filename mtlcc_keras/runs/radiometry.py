"""The radiometric check of arrays and of stored datasets."""

import datetime as dt
import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, SENTINEL2_BANDS, canonicalize_band
from mtlcc_keras.core.batch_screen import screen_batch
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.radiometry import (
    ABSORPTION_BANDS,
    MAX_DARK_P1,
    MAX_FRACTION,
    OFFSET,
    REFLECTANCE_RANGE,
    DateSample,
    Reference,
    check_radiometry,
    exceeds_by_offset,
    find_offset_dates,
    get_scale_factor,
    is_fraction,
    is_out_of_range,
    resolve_offset,
    sample_series,
    summarize_batch,
    summarize_dates,
)
from mtlcc_keras.datasets.metadata import Split
from mtlcc_keras.datasets.reader import DatasetReader, report_damaged_records

_SAMPLE_SERIES_COUNT = 256
_SAMPLE_SIZES = {"tiles": 32, "parcels": 1024}
_MAX_OPEN_FILES = 32
_PIXELS_PER_SIDE = 8


def convert_reflectance(
    reflectance: np.ndarray,
    dates: np.ndarray,
    bands: Sequence[str],
    reference: Reference | None,
    scale: float | None,
    offset: int | None,
    offset_from: dt.date | None,
) -> np.ndarray:
    """Return `reflectance` as x 10000 without offset and fill values. The arguments are `Run.probabilities`'s.

    The conversion of an example depends on no other example. Only a refusal depends on the whole batch.
    """
    values = np.asarray(reflectance, np.float32)
    bands = [canonicalize_band(name) for name in bands]
    is_spectral = np.array([name in SENTINEL2_BANDS for name in bands])
    if scale is None:
        factors = np.where(_find_fraction_examples(values, dates, bands), REFLECTANCE_SCALE, 1)
    else:
        factors = np.full(len(values), get_scale_factor(scale))
    if (factors != 1).any():
        values = _scale_examples(values, factors, is_spectral)
    minimum, maximum = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    if is_out_of_range(minimum) or is_out_of_range(maximum):
        values = np.where(is_out_of_range(values) & is_spectral, np.nan, values)

    source = "`reflectance`"
    summarize = functools.cache(functools.partial(summarize_batch, bands, dates, values, _SAMPLE_SERIES_COUNT))
    may_lack_offset = offset and not offset_from and not minimum >= abs(offset) - OFFSET + MAX_DARK_P1
    rule = resolve_offset(summarize() if may_lack_offset else [], source, offset, offset_from, is_batch=True)
    if rule.offset:
        offsets = rule.get_offsets(dates).astype(np.float32).reshape(*dates.shape, *[1] * (values.ndim - 2))
        values = values - (offsets if is_spectral.all() else offsets * is_spectral)
    if not screen_batch(bands, *sample_series(dates, values, _SAMPLE_SERIES_COUNT), reference, offset is not None):
        samples = summarize()
        check_radiometry(
            [sample.subtract(int(rule.get_offsets(sample.date))) for sample in samples] if rule.offset else samples,
            source,
            reference,
            scale_stated=scale is not None,
            offset_stated=offset is not None,
        )
    return values


def _find_fraction_examples(values: np.ndarray, dates: np.ndarray, bands: Sequence[str]) -> np.ndarray:
    """Return the mask of the examples whose Sentinel-2 bands are reflectance from 0 to 1."""
    is_used_band = np.array([name in SENTINEL2_BANDS and name not in ABSORPTION_BANDS for name in bands])
    mask = np.zeros(len(values), bool)
    if not is_used_band.any():
        return mask
    # One band of one pixel is sufficient to rule out nearly every example that is x 10000.
    pixels = values.reshape(*dates.shape, -1, len(bands))
    probe = np.ascontiguousarray(pixels[:, :, pixels.shape[2] // 2, is_used_band.argmax()])
    is_undecided = ~((probe >= MAX_FRACTION) & (probe < REFLECTANCE_RANGE[1]) & (dates > 0)).any(axis=1)
    if is_undecided.any():
        if not is_undecided.all():
            pixels, dates = pixels[is_undecided], dates[is_undecided]
        is_used = (pixels < REFLECTANCE_RANGE[1]) & np.tile(is_used_band, (*pixels.shape[1:3], 1))
        is_used[dates <= 0] = False
        mask[is_undecided] = is_fraction(np.where(is_used, pixels, 0).max(axis=(1, 2, 3)))
    return mask


def _scale_examples(values: np.ndarray, factors: np.ndarray, is_spectral: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        scaled = values * factors.astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    scaled[..., ~is_spectral] = values[..., ~is_spectral]
    return scaled


def check_dataset(
    reader: DatasetReader,
    bands: Sequence[str],
    split: Split | Literal["all"],
    reference: Reference | None,
    any_level: bool,
) -> list[DateSample]:
    """Refuse a dataset whose values are implausible or contradict `reference`, and return the sample that was checked.

    Args:
        reader: The dataset.
        bands: The bands that `reader` returns.
        split: The split to sample.
        reference: The training data of a run, or another dataset.
        any_level: Accept values that `prepare` accepted with `offset=0` although they exceed `reference` by the offset.
    """
    samples = _sample_dataset(reader, bands, split)
    check_radiometry(
        samples,
        reader.directory,
        reference,
        scale_stated=reader.metadata.scale_stated,
        offset_stated=reader.metadata.offset_stated,
        advice="Prepare it again with --{name} {value}",
    )
    if reference and not any_level and exceeds_by_offset(samples, reference) and find_offset_dates(samples):
        raise InputError(
            f"All Sentinel-2 bands of {reader.directory} are about 1000 higher than in {reference.name}.\n"
            "Prepare it again with `offset=1000`, or pass `any_level=True` if the difference is real, as with haze."
        )
    return samples


def _sample_dataset(reader: DatasetReader, bands: Sequence[str], split: Split | Literal["all"]) -> list[DateSample]:
    """Summarize the first records of files that are spread over the split, and so over its seasons."""
    files = reader.list_files(split)
    files = files[:: -(-len(files) // _MAX_OPEN_FILES)]
    records = tf.data.Dataset.from_tensor_slices(files).interleave(tf.data.TFRecordDataset, cycle_length=len(files))
    dates, values = [np.empty(0, np.int32)], [np.empty((0, len(bands)), np.float32)]
    step = max(1, (reader.metadata.tile_size or 1) // _PIXELS_PER_SIDE)
    is_tiles = reader.metadata.kind == "tiles"
    with report_damaged_records(reader.directory):
        for batch in records.take(_SAMPLE_SIZES[reader.metadata.kind]).batch(4 if is_tiles else 1024):
            decoded = reader.decode(reader.parse(batch))
            reflectance = decoded["reflectance"].numpy()
            rows = (reflectance[:, ::step, ::step] if is_tiles else reflectance).reshape(-1, len(bands))
            dates.append(decoded["dates"].numpy().repeat(len(rows) // max(len(reflectance), 1)))
            values.append(rows)
    return summarize_dates(bands, np.concatenate(dates), np.concatenate(values))
