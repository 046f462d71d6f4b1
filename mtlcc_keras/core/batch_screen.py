"""A fast sufficient condition for `check_radiometry` to accept a batch.

The full check takes milliseconds, as long as a small model takes for the batch. The screen bounds the quantiles that
the check would compute, so it never accepts a batch that the check refuses. A new refusal needs a bound here too.
"""

from collections.abc import Sequence
from statistics import median

import numpy as np

from mtlcc_keras.core import radiometry
from mtlcc_keras.core.bands import SENTINEL2_BANDS
from mtlcc_keras.core.radiometry import OFFSET, Reference

_DARK_BANDS = ("B10", "B04", "B02", "B12", "B05", "B03")
_PROBE_ROW_COUNT = 1024
_SORT_KEY_STRIDE = 2.0**17
"""Greater than the width of `REFLECTANCE_RANGE`, so that `date * stride + value` sorts by date first."""


def screen_batch(
    bands: Sequence[str], dates: np.ndarray, values: np.ndarray, reference: Reference | None, offset_stated: bool
) -> bool:
    """Return True if `check_radiometry` would accept the batch, and False if it has to be run to decide.

    Args:
        bands: Canonical band names.
        dates: `(series, dates)` YYYYMMDD. 0 is padding.
        values: `(series, dates, bands)`. Sentinel-2 values are NaN or within `REFLECTANCE_RANGE`.
        reference: The training statistics of the run.
        offset_stated: As in `check_radiometry`.
    """
    row_dates, rows = dates.ravel(), values.reshape(-1, len(bands))
    # Reducing the series axis first lets NumPy vectorize over dates and bands.
    minima, maxima = (reduce(reduce(values)).tolist() for reduce in (np.fmin.reduce, np.fmax.reduce))
    return (
        _screen_extremes(bands, row_dates, rows, minima, maxima, reference, offset_stated)
        and _screen_brightest_date(bands, row_dates, rows, reference)
        and (offset_stated or _screen_offset(bands, dates, values, reference))
    )


def _screen_extremes(
    bands: Sequence[str],
    dates: np.ndarray,
    rows: np.ndarray,
    minima: Sequence[float],
    maxima: Sequence[float],
    reference: Reference | None,
    offset_stated: bool,
) -> bool:
    """Rule out fill values, negative reflectance, and values that are too large."""
    outliers, bright_count = [], 0
    for name, column, minimum, maximum in zip(bands, rows.T, minima, maxima, strict=True):
        if reference and max(-minimum, maximum) > reference.get_magnitude(name) * radiometry.MAX_MAGNITUDE_RATIO > 0:
            return False
        if name not in SENTINEL2_BANDS:
            continue
        if minimum < 0 and not offset_stated:
            if minimum < radiometry.MIN_VALID_P1 and name not in radiometry.AEROSOL_BANDS:
                return False
            outliers.append(column[(column < 0) & (dates > 0)])
        if maximum > (limit := radiometry.get_max_reflectance(name)):
            bright = column[(column > limit) & (dates > 0)]
            bright_count += len(bright)
            outliers.append(bright[bright > radiometry.MAX_REFLECTANCE])
    if outliers and radiometry.find_fill_values(np.concatenate(outliers)):
        return False
    if not bright_count:
        return True
    # Too few values to raise the median of a large date, or to occur on more than a fifth of the dates.
    date_count = len(np.unique(dates[(dates > 0) & ~np.isnan(rows[:, 0])]))
    return bright_count < radiometry.MIN_VALUE_COUNT / 2 and bright_count <= date_count / 5


def _screen_brightest_date(
    bands: Sequence[str], dates: np.ndarray, rows: np.ndarray, reference: Reference | None
) -> bool:
    """Rule out values that are too small. One date with larger values is sufficient."""
    nir_band = next((name for name in radiometry.NIR_BANDS if name in bands), None)
    probe = rows[:_PROBE_ROW_COUNT, bands.index(nir_band) if nir_band else 0]
    date = dates[np.where((dates[:_PROBE_ROW_COUNT] > 0) & ~np.isnan(probe), probe, -np.inf).argmax()]
    date_rows = np.sort(rows.take(np.flatnonzero(dates == date), axis=0), axis=0)
    sizes = len(date_rows) - np.isnan(date_rows).sum(axis=0)
    if date <= 0 or not sizes.all():
        return False
    p10s, p90s = date_rows[_get_ranks(sizes, (0.1, 0.9)), np.arange(len(bands))].tolist()
    min_p90s = {nir_band: radiometry.MIN_VEGETATION_NIR_P90}
    min_p90 = radiometry.MAX_FRACTION if nir_band else radiometry.MAX_8_BIT_VALUE + 1
    for name, p10, p90 in zip(bands, p10s, p90s, strict=True):
        if reference and max(-p10, p90) < reference.get_magnitude(name) / radiometry.MAX_MAGNITUDE_RATIO:
            return False
        if name in SENTINEL2_BANDS and name not in radiometry.ABSORPTION_BANDS and p90 < min_p90s.get(name, min_p90):
            return False
    return True


def _screen_offset(bands: Sequence[str], dates: np.ndarray, values: np.ndarray, reference: Reference | None) -> bool:
    """Rule out the offset, assuming the maximum weight for each date that is not provably dark or cloudy."""
    spectral_indices = [index for index, name in enumerate(bands) if name in SENTINEL2_BANDS]
    if not spectral_indices:
        return True
    groups = _DateGroups(dates)
    is_dark, is_excluded = np.zeros((2, len(groups.dates)), bool)
    matches_reference = False
    for name in (name for name in _DARK_BANDS if name in bands):
        is_observed, (p1, p50) = groups.compute_quantiles(values[..., bands.index(name)], (0.01, 0.5))
        is_dark |= p1 < radiometry.MAX_DARK_P1
        if name == "B10" or "B10" not in bands:
            is_excluded |= p1 > OFFSET + radiometry.MAX_CLEAR_P1[name]
        if not is_observed.all():
            # Dates without any Sentinel-2 value are no evidence. If only this band is missing, the others decide.
            other_values = values[np.isin(dates, groups.dates[~is_observed])][:, spectral_indices]
            is_excluded |= ~is_observed & np.isnan(other_values).all()
        has_dark_date, is_candidate = is_dark.any(), ~(is_dark | is_excluded)
        if reference and (not has_dark_date or reference.lacks_dark_values):
            if name in reference.bands and is_observed.any():
                difference = median(p50[is_observed].tolist()) - reference.bands[name][0]
                matches_reference |= abs(difference) < OFFSET - radiometry.SHIFT_TOLERANCE
            if not matches_reference:
                continue
        if not is_candidate.any():
            return True
        is_large, has_cirrus = groups.sizes >= radiometry.MIN_VALUE_COUNT, np.full(len(is_dark), "B10" in bands)
        mask = radiometry.find_offset_mask(groups.dates, is_dark, is_candidate, is_large, has_cirrus)
        if has_dark_date and not mask.any():
            return True
    return False


class _DateGroups:
    """Groups the elements of `(series, dates)` arrays by date.

    Attributes:
        dates: The distinct dates in ascending order, without padding.
        sizes: The number of elements of each date.
    """

    def __init__(self, dates: np.ndarray) -> None:
        self._is_shared = (dates == dates[0]).all() and (dates[0, 1:] > dates[0, :-1]).all()
        self._all_dates = dates
        if self._is_shared:
            unique_dates, sizes = dates[0], np.full(dates.shape[1], len(dates))
        else:
            unique_dates, sizes = np.unique(dates, return_counts=True)
        is_date = unique_dates > 0
        self.dates, self.sizes, self._starts = unique_dates[is_date], sizes[is_date], (sizes.cumsum() - sizes)[is_date]

    def compute_quantiles(self, values: np.ndarray, quantiles: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the dates with a valid value, and `(quantiles, dates)`, which is NaN for the others."""
        upper_bound = radiometry.REFLECTANCE_RANGE[1]
        if self._is_shared:
            by_date = values.T.copy()
            by_date.sort()
            keys, date_keys = by_date.ravel(), np.zeros(1)
            sizes = self.sizes - np.count_nonzero(np.isnan(by_date[-len(self.dates) :]), axis=1)
        else:
            keys = np.sort(self._all_dates * _SORT_KEY_STRIDE + np.fmin(values, upper_bound), axis=None)
            date_keys = self.dates * _SORT_KEY_STRIDE
            sizes = np.searchsorted(keys, date_keys + upper_bound) - self._starts
        ranks = _get_ranks(np.maximum(sizes, 1), quantiles)
        return sizes > 0, np.where(sizes > 0, keys[self._starts + ranks] - date_keys, np.nan)


def _get_ranks(sizes: np.ndarray, quantiles: Sequence[float]) -> np.ndarray:
    """Return the indices `(quantiles, sizes)` into sorted values that `summarize_dates` uses."""
    return np.multiply.outer(quantiles, sizes - 1).round().astype(int)
