"""Grouping table rows into time series."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd

from mtlcc_keras.core.seasons import encode_dates


@dataclasses.dataclass(frozen=True)
class SeriesBatch:
    """Concatenated series: series `n` is at `bounds[n]:bounds[n + 1]`, and may be empty.

    Attributes:
        dates: `(steps,)` int32 YYYYMMDD, ascending within each series.
        values: `(steps, bands)` float32, in which NaN is missing.
    """

    bounds: np.ndarray
    dates: np.ndarray
    values: np.ndarray

    def get_slice(self, series_index: int) -> slice:
        return slice(self.bounds[series_index], self.bounds[series_index + 1])

    def pad_series(self, series_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return values `(series, dates, bands)` padded with NaN, and dates `(series, dates)` padded with 0."""
        starts, lengths = self.bounds[series_indices], self.bounds[series_indices + 1] - self.bounds[series_indices]
        offsets = np.arange(lengths.max())
        is_valid = offsets < lengths[:, None]
        step_indices = np.where(is_valid, starts[:, None] + offsets, 0)
        values = np.where(is_valid[..., None], self.values[step_indices], np.float32("nan"))
        return values, np.where(is_valid, self.dates[step_indices], 0)


def gather_series(
    series_indices: np.ndarray, series_count: int, dates: np.ndarray, values: np.ndarray, notes: Counter[str]
) -> SeriesBatch:
    """Group rows into series. Rows of the same series and date are merged by averaging each band's valid values.

    Args:
        series_indices: `(rows,)` the series index of each row.
        series_count: The number of series, including empty ones.
        dates: `(rows,)` datetime64.
        values: `(rows, bands)` float32.
        notes: Incremented by the number of merged rows.
    """
    date_codes, unique_dates = pd.factorize(dates.astype("M8[D]"), sort=True)
    sort_keys = series_indices.astype(np.int64) * len(unique_dates) + date_codes
    order = np.argsort(sort_keys, kind="stable")
    starts = np.flatnonzero(np.diff(sort_keys[order], prepend=-1))
    values = values.take(order, axis=0)
    if len(starts) < len(order):
        notes["rows were averaged with another row of the same id and day"] += len(order) - len(starts)
        sums = np.add.reduceat(np.nan_to_num(values), starts, dtype=np.float64)
        valid_counts = np.add.reduceat(~np.isnan(values), starts, dtype=np.int32)
        values = (sums / np.where(valid_counts, valid_counts, np.nan)).astype(np.float32)
    first_rows = order[starts]
    bounds = np.searchsorted(series_indices[first_rows], np.arange(series_count + 1))
    return SeriesBatch(bounds, encode_dates(unique_dates.astype("M8[D]").tolist())[date_codes[first_rows]], values)
