"""The radiometric check of scenes, tables, datasets and arrays.

Each source is reduced to quantiles by date and band, in reflectance x 10000. The checks compare them with physical
limits and, where there is a run, with its training statistics.
"""

import dataclasses
import datetime as dt
import enum
import functools
import itertools
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, SENTINEL2_BANDS, canonicalize_band
from mtlcc_keras.core.errors import InputError, format_list

REFLECTANCE_RANGE = (-2_000, 60_000)
"""Reflectance x 10000 lies strictly between these. Values beyond them are fill values or saturated."""
MAX_FRACTION = 7
"""Upper bound of reflectance as a fraction: Sentinel-2 products store at most 6.5535."""
ABSORPTION_BANDS = ("B09", "B10")
"""These are near zero on every scale."""
DARK_BANDS = ("B04", "B05", "B12", "B03", "B02", "B10")
"""Bands in which vegetation is darker than the offset, in order of preference."""
NIR_BANDS = ("B08", "B8A", "B07", "B06")
SWIR_BANDS = ("B12", "B11")

OFFSET = 1000
_OFFSET_START = 20220125
AEROSOL_BANDS = ("B01", "B02")
"""Atmospheric correction can make these clearly negative in valid data."""
MAX_CLEAR_P1 = {"B01": 1300, "B02": 1000, "B03": 900, "B04": 550, "B05": 1100, "B10": 100, "B11": 1900, "B12": 1100}
"""Upper bounds of the first percentile of vegetated land on a clear date, in L1C and L2A."""
MAX_DARK_P1 = 930
"""A date has dark values, and so no offset, if the first percentile of any band is under this."""
MIN_VALID_P1 = -300
MIN_VEGETATION_NIR_P90 = 1500
MAX_8_BIT_VALUE = 255
SHIFT_TOLERANCE = 300
MAX_REFLECTANCE = 20_000
_MAX_SWIR_REFLECTANCE = 12_000
MIN_VALUE_COUNT = 50
"""Fewer values of one date may all be from one field, so that their quantiles say little about the date."""
_MAX_SAMPLE_ROWS = 200_000
MAX_MAGNITUDE_RATIO = 300
"""Seasons and regions differ by far less than this factor, and 0-to-1 values differ from x 10000 by far more."""


class Quantiles(NamedTuple):
    """Statistics of the valid values of one band on one date."""

    size: int
    p1: float
    p10: float
    p50: float
    p90: float
    maximum: float


class OffsetEvidence(enum.Enum):
    """The evidence for the offset in the values of one date."""

    ABSENT = "many values are well under 1000"
    UNLIKELY = "some values are under 1000"
    LIKELY = "clear vegetation or water plus 1000, or else thin cloud"
    UNKNOWN = "cloud, snow or bright soil"


@dataclasses.dataclass(frozen=True)
class DateSample:
    """The values of one date or scene.

    Attributes:
        date: YYYYMMDD.
        bands: Quantiles by canonical band name. Bands without a valid value are absent.
        outliers: The Sentinel-2 values that are negative or brighter than cloud.
    """

    date: int
    bands: dict[str, Quantiles]
    outliers: np.ndarray

    def merge(self, other: Self) -> Self:
        """Add the bands of `other`."""
        outliers = np.concatenate([self.outliers, other.outliers])
        return dataclasses.replace(self, bands=self.bands | other.bands, outliers=outliers)

    def subtract(self, offset: float) -> Self:
        """Subtract `offset` from the Sentinel-2 bands."""
        shifted = {name: Quantiles(q.size, *(value - offset for value in q[1:])) for name, q in self.spectral.items()}
        return dataclasses.replace(self, bands=self.bands | shifted)

    def get_first(self, names: Sequence[str]) -> Quantiles | None:
        return next((self.bands[name] for name in names if name in self.bands), None)

    @functools.cached_property
    def spectral(self) -> dict[str, Quantiles]:
        return {name: quantiles for name, quantiles in self.bands.items() if name in SENTINEL2_BANDS}

    @property
    def is_large(self) -> bool:
        return any(quantiles.size >= MIN_VALUE_COUNT for quantiles in self.spectral.values())

    @functools.cached_property
    def evidence(self) -> OffsetEvidence:
        bands = self.spectral
        if any(q.p1 < 700 or q.p10 < 850 for name, q in bands.items() if name not in AEROSOL_BANDS):
            return OffsetEvidence.ABSENT
        if any(q.p1 < MAX_DARK_P1 for q in bands.values()):
            return OffsetEvidence.UNLIKELY
        if "B10" in bands:  # The cirrus band is nearly 0 over any surface.
            is_clear = bands["B10"].p10 < OFFSET + MAX_CLEAR_P1["B10"]
            return OffsetEvidence.LIKELY if is_clear else OffsetEvidence.UNKNOWN
        dark, nir = self.get_first(DARK_BANDS), self.get_first(NIR_BANDS)
        if dark is None or any(q.p1 > OFFSET + MAX_CLEAR_P1.get(name, np.inf) for name, q in bands.items()):
            return OffsetEvidence.UNKNOWN
        # An offset leaves the contrast of vegetation unchanged. Bright soil has none, and cloud reduces it.
        is_vegetation_or_water = nir is None or nir.p90 - dark.p50 > 1500 or nir.p50 < 1250
        return OffsetEvidence.LIKELY if is_vegetation_or_water else OffsetEvidence.UNKNOWN

    @property
    def has_dark_values(self) -> bool:
        return self.evidence in (OffsetEvidence.ABSENT, OffsetEvidence.UNLIKELY)

    @property
    def offset_weight(self) -> float:
        """1 for a date that looks like a clear date plus the offset; less if a single dry field could look the same."""
        if self.evidence is not OffsetEvidence.LIKELY:
            return 0
        if "B10" in self.bands:
            return 1
        dark, nir = self.get_first(DARK_BANDS), self.get_first(NIR_BANDS)
        assert dark is not None
        if self.get_first(("B02", "B03")):
            return 1 if self.is_large else 0.5 if nir else 0
        if dark.size < 4 * MIN_VALUE_COUNT:
            return 0.25 if self.is_large and "B04" in self.bands and dark.p90 - dark.p1 > 400 else 0
        return 1 if self.get_first(("B04", "B12")) else 0.5


@dataclasses.dataclass(frozen=True)
class Reference:
    """The values that a source has to be consistent with.

    Attributes:
        name: Their name in messages.
        bands: The median and the robust standard deviation, by canonical band name.
    """

    name: str
    bands: dict[str, tuple[float, float]]

    @classmethod
    def from_samples(cls, name: str, samples: Sequence[DateSample]) -> Self:
        bands = {}
        for band, dates in _group_by_band(samples).items():
            center = median(q.p50 for q in dates)
            bands[band] = center, max(center - min(q.p10 for q in dates), median(q.p90 - q.p50 for q in dates)) / 1.3
        return cls(name, bands)

    @property
    def lacks_dark_values(self) -> bool:
        """Whether the tenth percentile of every Sentinel-2 band is as high as with the offset."""
        return all(
            center - 1.3 * spread > 850 for name, (center, spread) in self.bands.items() if name in SENTINEL2_BANDS
        )

    def get_magnitude(self, band: str) -> float:
        """Return the typical absolute value of `band`, or 0 if the band is unknown."""
        center, spread = self.bands.get(band, (0, 0))
        return abs(center) + spread

    def is_shifted(self, samples: Sequence[DateSample], shift: float) -> bool:
        """Whether all Sentinel-2 bands differ by about `shift`. Land cover and cloud change the bands unequally."""
        differences = [
            median(q.p50 for q in dates) - self.bands[name][0]
            for name, dates in _group_by_band(samples).items()
            if name in SENTINEL2_BANDS and name in self.bands
        ]
        return len(differences) > 1 and all(abs(difference - shift) < SHIFT_TOLERANCE for difference in differences)


def summarize_dates(bands: Sequence[str], dates: np.ndarray, values: np.ndarray) -> list[DateSample]:
    """Reduce `values` `(rows, bands)`, in which NaN is missing, to a sample for each of `dates` `(rows,)` above 0."""
    names = [canonicalize_band(name) for name in bands]
    order = np.flatnonzero(dates > 0)
    if not order.size:
        return []
    order = order[np.argsort(dates[order], kind="stable")]
    distinct, starts, counts = np.unique(dates[order], return_index=True, return_counts=True)
    steps = np.arange(min(counts.max(), max(_MAX_SAMPLE_ROWS // len(distinct), 1)))
    offsets = steps * np.maximum(counts, len(steps))[:, None] // len(steps)
    is_row = offsets < counts[:, None]
    padded = np.where(is_row[..., None], values[order[starts[:, None] + offsets * is_row]], np.nan)
    padded = np.sort(np.ascontiguousarray(padded.transpose(0, 2, 1)))
    sizes = (~np.isnan(padded)).sum(-1)
    indices = ((sizes[..., None] - 1).clip(0) * np.array([0.01, 0.1, 0.5, 0.9, 1])).round().astype(int)
    quantiles = np.take_along_axis(padded, indices, -1)
    is_outlier = ((padded < 0) | (padded > MAX_REFLECTANCE)) & np.isin(names, SENTINEL2_BANDS)[:, None]
    return [
        DateSample(
            date,
            {
                name: Quantiles(size, *q)
                for name, size, q in zip(names, date_sizes, date_quantiles, strict=True)
                if size
            },
            padded[index][is_outlier[index]],
        )
        for index, (date, date_sizes, date_quantiles) in enumerate(
            zip(distinct.tolist(), sizes.tolist(), quantiles.tolist(), strict=True)
        )
        if any(date_sizes)
    ]


def sample_series(dates: np.ndarray, values: np.ndarray, max_series: int) -> tuple[np.ndarray, np.ndarray]:
    """Select up to `max_series` evenly spaced parcels or pixels of `values` `(batch, dates, [rows, columns,] bands)`.

    Returns:
        Their dates `(series, dates)` and values `(series, dates, bands)`.
    """
    if values.ndim == 3 and len(values) <= max_series:
        return dates, values
    values = values.reshape(*dates.shape, -1, values.shape[-1])
    series_count = len(values) * values.shape[2]
    indices = np.linspace(0, series_count - 1, min(series_count, max_series)).astype(int)
    example_indices, pixel_indices = np.divmod(indices, values.shape[2])
    return dates[example_indices], values[example_indices, :, pixel_indices]


def summarize_batch(bands: Sequence[str], dates: np.ndarray, values: np.ndarray, max_series: int) -> list[DateSample]:
    """Summarize the series that `sample_series` selects."""
    dates, values = sample_series(dates, values, max_series)
    return summarize_dates(bands, dates.ravel(), values.reshape(-1, len(bands)))


def get_max_reflectance(band: str) -> int:
    """Return the reflectance x 10000 of the brightest cloud or snow in `band`."""
    return _MAX_SWIR_REFLECTANCE if band in SWIR_BANDS else MAX_REFLECTANCE


def is_out_of_range(values: np.ndarray) -> np.ndarray:
    """Mask of the values that cannot be reflectance x 10000."""
    return (values <= REFLECTANCE_RANGE[0]) | (values >= REFLECTANCE_RANGE[1])


def is_fraction(peaks: np.ndarray) -> np.ndarray:
    """Mask of the spectra that are reflectance from 0 to 1, given their maxima. Small integers are clipped shadow."""
    return (peaks < MAX_FRACTION) & (peaks != np.round(peaks)) & (peaks > 0)


def get_scale_factor(scale: float) -> float:
    """The factor that converts values in which `scale` is a reflectance of 1 to reflectance x 10000."""
    if not 0 < scale < np.inf:
        raise InputError(f"`scale` expects the value of a reflectance of 1, such as 1 or 10000, and got {scale}.")
    return REFLECTANCE_SCALE / scale


@dataclasses.dataclass(frozen=True)
class OffsetRule:
    """Which dates (YYYYMMDD) carry `offset`: those from `first_date` on, except `exempt_dates`."""

    offset: int = 0
    first_date: int = 0
    exempt_dates: tuple[int, ...] = ()

    def get_offsets(self, dates: np.ndarray | int) -> np.ndarray:
        return np.where((dates >= self.first_date) & ~np.isin(dates, self.exempt_dates), self.offset, 0)


def resolve_offset(
    samples: Sequence[DateSample],
    source: object,
    offset: int | None,
    offset_from: dt.date | None,
    is_batch: bool = False,
) -> OffsetRule:
    """Find the dates to which `offset` applies. `samples` are in date order and still contain it.

    With `is_batch`, no date is exempted by its values, because a prediction must not depend on the other examples.

    Raises:
        InputError: Some dates cannot carry the offset, and the values do not show which of the others do.
    """
    if offset_from and not offset:
        raise InputError("`offset_from` is the first date that carries `offset`. Pass `offset=1000` with it.")
    offset = abs(offset or 0)
    if offset_from:
        return OffsetRule(offset, int(f"{offset_from:%Y%m%d}"))
    samples = [sample.subtract(offset - OFFSET) for sample in samples]
    absent = [index for index, sample in enumerate(samples) if sample.evidence is OffsetEvidence.ABSENT]
    if not offset or not absent:
        return OffsetRule(offset)
    last_date, earlier, later = samples[absent[-1]].date, samples[: absent[-1]], samples[absent[-1] + 1 :]
    is_exception = find_offset_dates(earlier) if earlier else later and later[0].offset_weight
    if not is_batch and is_exception and len(absent) == sum(sample.date == last_date for sample in samples) == 1:
        return OffsetRule(offset, exempt_dates=(last_date,))
    is_straddling = not is_batch and last_date < _OFFSET_START <= samples[-1].date
    if is_straddling and not find_offset_dates([sample for sample in samples if sample.date < _OFFSET_START]):
        return OffsetRule(offset, _OFFSET_START)
    first = next((sample for sample in later if sample.offset_weight), None)
    example = f" (it is apparent from {_format_date(first.date)} on)" if first else ""
    raise InputError(
        f"`offset={offset}` does not fit all of {source}.\nExpected: hardly any value under {offset}\n"
        f"Found: many on {len(absent)} of {len(samples)} dates, the last of them {_format_date(last_date)}\n"
        f"Pass the first date that carries it as `offset_from`{example}, or `offset=0` if none does. "
        "If dates with and without it alternate, export them again with one convention."
    )


def contradicts_offset(sample: DateSample, offset: float) -> bool:
    """Whether subtracting `offset` would leave more negative reflectance than atmospheric correction does."""
    return offset > 0 and any(
        q.size >= MIN_VALUE_COUNT and q.p1 < offset - 500
        for name, q in sample.spectral.items()
        if name not in AEROSOL_BANDS
    )


def check_radiometry(
    samples: Sequence[DateSample],
    source: object,
    reference: Reference | None = None,
    *,
    scale_stated: bool = False,
    offset_stated: bool = False,
    advice: str = "Pass `{name}={value}`",
) -> None:
    """Refuse values that cannot be reflectance x 10000 without an offset, or that contradict `reference`.

    Args:
        samples: In date order, after every known scale and offset has been applied.
        source: The name of the input in messages.
        reference: The training data of the run, or another dataset.
        scale_stated: The user has given the scale of the Sentinel-2 bands, so it is not checked.
        offset_stated: Likewise for their offset.
        advice: A format string that tells the user to set the option `name` to `value`.
    """

    def format_advice(name: str, value: object) -> str:
        return advice.format(name=name, value=value)

    for fill_value in find_fill_values(np.concatenate([np.empty(0), *(sample.outliers for sample in samples)])):
        if offset_stated if fill_value < 0 else scale_stated:
            continue
        option = ("offset", 0) if fill_value < 0 else ("scale", REFLECTANCE_SCALE)
        raise InputError(
            f"{source} repeats the value {fill_value:g} (as reflectance x 10000), which looks like a fill value.\n"
            "Declare it as missing: with `nodata` for a table, as the file's nodata for a raster, as NaN in an array. "
            f"{format_advice(*option)} if it is a measurement."
        )
    if not scale_stated and (finding := _describe_scale_error(samples)):
        raise InputError(
            f"The scale of {source} is unclear.\nExpected: reflectance as 0 to 1 or x 10000 in all Sentinel-2 bands\n"
            f"Found: another scale, with {finding}\n{format_advice('scale', 'N')}, where N is the value of a "
            "reflectance of 1 in all bands: 100 for percent, 65535 for a 16-bit image, 10000 if the values are correct."
        )
    if reference:
        check_magnitudes(samples, source, reference, scale_stated)
    if offset_stated:
        return
    if negative := _find_negative_dates(samples):
        raise InputError(
            f"{source} has negative reflectance on {_describe_dates(negative)}, as if the offset of 1000 had been "
            f"subtracted from values without it.\nExpected: hardly any value under 0\nFound: a first percentile of "
            f"{min(q.p1 for sample in negative for q in sample.spectral.values()):.0f} (reflectance x 10000)\n"
            f"Export the data again without that subtraction. {format_advice('offset', 0)} if the values are correct."
        )
    if reference and reference.lacks_dark_values:
        if reference.is_shifted(samples, 0):
            return
        if len(samples) >= 5 and reference.is_shifted(samples, -OFFSET):
            raise InputError(
                f"All Sentinel-2 bands of {source} are about 1000 lower than in {reference.name}, which seems to carry "
                f"the offset of 1000.\nPrepare that data again with `offset=1000`. {format_advice('offset', 0)} to "
                "use the values as they are."
            )
    if shifted := samples if reference and exceeds_by_offset(samples, reference) else find_offset_dates(samples):
        raise InputError(
            f"{source} seems to carry the offset of 1000 that Sentinel-2 has from processing baseline 04.00 on.\n"
            f"Expected: values under 1000 on clear dates\nFound: hardly any on {_describe_dates(shifted)}\n"
            f"{format_advice('offset', 1000)} to subtract it. {format_advice('offset', 0)} if the values are correct."
        )


def exceeds_by_offset(samples: Sequence[DateSample], reference: Reference) -> bool:
    """Whether no date has dark values and all Sentinel-2 bands are about 1000 higher than in `reference`."""
    return (
        sum(sample.is_large for sample in samples) >= 5
        and not any(sample.has_dark_values for sample in samples)
        and reference.is_shifted(samples, OFFSET)
    )


def check_magnitudes(
    samples: Sequence[DateSample], source: object, reference: Reference, scale_stated: bool = False
) -> None:
    """Refuse a band that is orders of magnitude larger or smaller than in `reference`."""
    for band, dates in _group_by_band(samples).items():
        if band not in reference.bands or (scale_stated and band in SENTINEL2_BANDS):
            continue
        center, spread = reference.bands[band]
        expected, actual = reference.get_magnitude(band), max(max(abs(q.p10), abs(q.p90)) for q in dates)
        # Shadow and water are legitimately near zero, and so is a band such as a cloud probability.
        may_be_small = bool(actual % 1 == 0) if band in SENTINEL2_BANDS else actual == 0 or abs(center) < spread / 2
        if actual > expected * MAX_MAGNITUDE_RATIO > 0 or (
            actual < expected / MAX_MAGNITUDE_RATIO and not may_be_small
        ):
            raise InputError(
                f"Band {band} of {source} is on another scale than {reference.name}.\n"
                f"Expected: values around {expected:.3g}\nFound: values around {actual:.3g}\n"
                "Rescale the band, or train on data of this scale."
            )


def _group_by_band(samples: Sequence[DateSample]) -> dict[str, list[Quantiles]]:
    groups: dict[str, list[Quantiles]] = {}
    for sample in samples:
        for name, quantiles in sample.bands.items():
            groups.setdefault(name, []).append(quantiles)
    return groups


def find_fill_values(outliers: np.ndarray) -> list[float]:
    """Find values that make up most of the negative or of the positive `outliers`. Measurements rarely repeat."""
    fill_values = []
    for side in (outliers[outliers < 0], outliers[outliers > 0]):
        values, counts = np.unique(side, return_counts=True)
        if side.size and counts.max() >= max(5, side.size / 2):
            fill_values.append(float(values[counts.argmax()]))
    return fill_values


def _describe_scale_error(samples: Sequence[DateSample]) -> str | None:
    def is_too_bright(sample: DateSample, field: str) -> bool:
        return any(getattr(q, field) > get_max_reflectance(name) for name, q in sample.spectral.items())

    groups = {
        name: dates
        for name, dates in _group_by_band(samples).items()
        if name in SENTINEL2_BANDS and name not in ABSORPTION_BANDS
    }
    if not groups:
        return None
    peaks = {name: max(q.maximum for q in dates) for name, dates in groups.items()}
    low, high = min(peaks, key=peaks.__getitem__), max(peaks, key=peaks.__getitem__)
    finding = f"{low} up to {peaks[low]:g}, {high} up to {peaks[high]:g}"
    bright = [sample for sample in samples if is_too_bright(sample, "p90")]
    if len(bright) > len(samples) / 5 or any(sample.is_large and is_too_bright(sample, "p50") for sample in bright):
        return f"{finding}, which is brighter than cloud or snow on {_describe_dates(bright)}"
    if peaks[low] < MAX_FRACTION and peaks[low] % 1:
        return finding
    # Water is this dark only in the red and infrared, and is not brighter in the near infrared as vegetation is.
    if MAX_FRACTION <= peaks[high] <= MAX_8_BIT_VALUE and any(name in groups for name in ("B01", "B02", "B03")):
        return finding
    nir, dark = (next((groups[name] for name in names if name in groups), None) for names in (NIR_BANDS, DARK_BANDS))
    if nir and dark and sum(q.size >= MIN_VALUE_COUNT for q in nir) >= (5 if peaks[high] > MAX_8_BIT_VALUE else 1):
        nir_median, dark_median = (median(q.p50 for q in dates) for dates in (nir, dark))
        if 2 * dark_median < nir_median < 600 and max(q.p90 for q in nir) < MIN_VEGETATION_NIR_P90:
            return f"vegetation at a median of {nir_median:g} in the near infrared"
    if peaks[high] < MAX_FRACTION and any(sample.is_large for sample in samples):
        return finding
    return None


def _find_negative_dates(samples: Sequence[DateSample]) -> list[DateSample]:
    """Valid L2A data is slightly negative over water and in shadow, and more so in the aerosol bands."""

    def get_lowest(sample: DateSample, field: str) -> float:
        return min((getattr(q, field) for name, q in sample.spectral.items() if name not in AEROSOL_BANDS), default=0)

    negative = [sample for sample in samples if get_lowest(sample, "p1") < MIN_VALID_P1]
    is_common = len(negative) >= max(2, len(samples) / 5)
    return negative if is_common or any(s.is_large and get_lowest(s, "p10") < -400 for s in negative) else []


def find_offset_dates(samples: Sequence[DateSample]) -> list[DateSample]:
    """Find the samples whose quantiles indicate the offset. `samples` are in date order."""
    mask = find_offset_mask(
        np.array([sample.date for sample in samples], int),
        np.array([sample.has_dark_values for sample in samples], bool),
        np.array([sample.offset_weight for sample in samples], float),
        np.array([sample.is_large for sample in samples], bool),
        np.array(["B10" in sample.bands for sample in samples], bool),
    )
    return list(itertools.compress(samples, mask))


def find_offset_mask(
    dates: np.ndarray, is_dark: np.ndarray, weights: np.ndarray, is_large: np.ndarray, has_cirrus: np.ndarray
) -> np.ndarray:
    """Return the mask of the `dates` that seem to carry the offset. Each argument has one element per date.

    Thin cloud gives about one date in ten a positive `offset_weight`, so the evidence is several such dates without a
    dark date between them, or nearly as many of them as of dark dates. Fewer suffice after ESA's baseline change.
    """
    dark_count, is_after_change = np.count_nonzero(is_dark), dates >= _OFFSET_START
    min_weight = 1 if is_large[is_after_change].any() else 2
    if dark_count and not is_dark[is_after_change].any() and weights[is_after_change].sum() >= min_weight:
        return is_after_change
    interval_indices = np.cumsum(is_dark)
    # A single field can stay bright for months.
    counted_weights = weights * (is_large | has_cirrus) if dark_count else weights
    interval_weights = np.bincount(interval_indices, counted_weights, dark_count + 1)
    is_offset = interval_weights >= 4
    is_offset[-1] = interval_weights[-1] >= (2 if is_after_change.any() or not dark_count else 3)
    if is_offset.any():
        return (interval_indices == is_offset.argmax()) & ~is_dark
    return is_large & (weights > 0) & (weights[is_large].sum() >= max(4, 0.6 * dark_count))


def _format_date(date: int) -> str:
    return f"{date // 10000}-{date // 100 % 100:02}-{date % 100:02}"


def _describe_dates(samples: Sequence[DateSample]) -> str:
    dates = [_format_date(date) for date in sorted({sample.date for sample in samples})]
    return format_list(dates) if len(dates) < 3 else f"{len(dates)} dates from {dates[0]} to {dates[-1]}"
