"""Synthetic requests with values in the range of a run's training data."""

import datetime as dt

import numpy as np

from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.runs.info import RunInfo

Arrays = dict[str, np.ndarray]
"""The inputs of a request or the outputs of a response, keyed by their names in the signature."""

_SEASON_YEAR = 2017


def make_example_request(
    info: RunInfo, batch_size: int = 1, date_count: int = 6, tile_shape: tuple[int, int] = (8, 8)
) -> Arrays:
    """Return a request without missing values. Values have four significant digits, so they round-trip through JSON."""
    day_offsets = np.linspace(0, info.calendar.days - 1, date_count).round()
    dates = encode_dates(info.calendar.get_start_date(_SEASON_YEAR) + dt.timedelta(offset) for offset in day_offsets)
    spatial_shape = () if info.kind == "parcels" else (info.fixed_size,) * 2 if info.fixed_size else tile_shape
    center, scale = (info.statistics.centre, info.statistics.scale) if info.statistics else (2000.0, 1000.0)
    band_count = len(info.bands)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (batch_size, date_count, *spatial_shape, band_count))
    values = np.resize(center, band_count) + noise * np.resize(scale, band_count)
    return {
        "reflectance": np.char.mod("%.4g", values).astype(np.float32),
        "dates": np.tile(dates, (batch_size, 1)),
        "season_year": np.full(batch_size, _SEASON_YEAR, np.int32),
    }


def make_edge_case_request(info: RunInfo, date_count: int) -> Arrays:
    """Return a request with unsorted dates, padding, an all-NaN date, a missing band and an all-NaN example."""
    request = make_example_request(info, 3 if info.kind == "tiles" else 20, date_count, tile_shape=(5, 7))
    request["dates"] = request["dates"][:, ::-1].copy()
    request["dates"][0, date_count // 2 + 1 :] = 0
    request["reflectance"][1, 1:2] = np.nan
    request["reflectance"][1, 2:3, ..., 0] = np.nan
    request["reflectance"][2] = np.nan
    return request
