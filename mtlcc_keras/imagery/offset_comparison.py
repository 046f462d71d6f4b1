"""Detection of a wrong offset on single dates, by comparing their pixels with those of neighboring dates.

By its quantiles, a date with the offset looks like thin cloud. But the offset adds 1000 to every pixel in every band,
whereas cloud adds different amounts to different bands and pixels, and reduces the contrast.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.radiometry import (
    DARK_BANDS,
    NIR_BANDS,
    OFFSET,
    SHIFT_TOLERANCE,
    SWIR_BANDS,
    DateSample,
    OffsetEvidence,
)
from mtlcc_keras.imagery.band_files import OpenScene
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.sampling import read_sample_pair

_BAND_GROUPS = (DARK_BANDS, SWIR_BANDS, NIR_BANDS, ("B02", "B03"))
"""One band of each group is compared."""
_MAX_GAP_DAYS = 45
_MAX_NEIGHBOR_COUNT = 6
_MIN_PIXEL_COUNT = 1000
_MAX_CANDIDATE_P1 = 2400
_MIN_CORRELATION = 0.5
_CONTRAST_RATIO_RANGE = (0.65, 1.5)
_SINGLE_DATE_TOLERANCE = 225
"""Uniform haze occasionally comes within `SHIFT_TOLERANCE` of the offset, so a single date must match more closely."""


def check_unstated_offset(
    scenes: Sequence[OpenScene], samples: Sequence[DateSample], source: object, pool: RasterPool
) -> None:
    """Refuse `scenes` if the pixels of some dates exceed those of a neighboring clear date by the offset.

    Args:
        scenes: With their scale and offset resolved.
        samples: The sample of each scene, with its offset subtracted.
        source: The name of the input in messages.
        pool: The open files.
    """
    errors = {}
    for index, (scene, sample) in enumerate(zip(scenes, samples, strict=True)):
        dark = sample.get_first(DARK_BANDS)
        if dark and dark.p1 < _MAX_CANDIDATE_P1 and not sample.has_dark_values:
            error = min(_compare_with_neighbors(scenes, samples, index, OFFSET, pool), default=np.inf)
            if error < SHIFT_TOLERANCE:
                errors[scene.scene.date] = error
    if len(errors) > 1 or any(error < _SINGLE_DATE_TOLERANCE for error in errors.values()):
        raise InputError(
            f"Some scenes of {source} seem to carry the offset of 1000 that Sentinel-2 has from processing baseline "
            "04.00 on.\nExpected: similar values on neighboring clear dates\nFound: the same pixels are about 1000 "
            f"higher in all bands on {format_list(errors)}\n"
            "State the offset in the metadata of these scenes and of any that were processed like them, as with "
            "`rio edit-info --tag BOA_ADD_OFFSET=-1000 FILE`, or remove them. Pass `offset=1000` and `offset_from` "
            "if all scenes from some date on carry it, or `offset=0` if the values are correct."
        )


def check_subtracted_offset(
    scenes: Sequence[OpenScene], samples: Sequence[DateSample], source: object, pool: RasterPool
) -> None:
    """Refuse `scenes` if subtracting `offset` leaves the pixels of a date 1000 below those of two neighbors."""
    dates = {
        scene.scene.date
        for index, scene in enumerate(scenes)
        if sum(error < SHIFT_TOLERANCE for error in _compare_with_neighbors(scenes, samples, index, -OFFSET, pool)) > 1
    }
    if dates:
        raise InputError(
            f"`offset=1000` does not fit all of {source}.\nExpected: similar values on neighboring clear dates\n"
            f"Found: the same pixels are about 1000 lower in all bands on {format_list(sorted(dates))}\n"
            "State in the metadata of these scenes that they have no offset, as with "
            "`rio edit-info --tag BOA_ADD_OFFSET=0 FILE`, or remove them. Pass `offset_from` if exactly the "
            "scenes from some date on carry it."
        )


def _compare_with_neighbors(
    scenes: Sequence[OpenScene], samples: Sequence[DateSample], index: int, shift: int, pool: RasterPool
) -> Iterator[float]:
    """Yield `_compute_shift_error` of scene `index` for the nearest dates that are not cloudy."""
    gaps = {
        neighbor_index: gap
        for neighbor_index, (neighbor, sample) in enumerate(zip(scenes, samples, strict=True))
        if 0 < (gap := abs((neighbor.scene.date - scenes[index].scene.date).days)) <= _MAX_GAP_DAYS
        and sample.evidence is not OffsetEvidence.UNKNOWN
    }
    for neighbor_index in sorted(gaps, key=gaps.__getitem__)[:_MAX_NEIGHBOR_COUNT]:
        # The medians rule out most pairs without reading a file.
        dark, neighbor_dark = (samples[i].get_first(DARK_BANDS) for i in (index, neighbor_index))
        if dark and neighbor_dark and abs(dark.p50 - neighbor_dark.p50 - shift) < 1.5 * SHIFT_TOLERANCE:
            yield _compute_shift_error(scenes[index], scenes[neighbor_index], shift, pool)


def _compute_shift_error(scene: OpenScene, neighbor: OpenScene, shift: int, pool: RasterPool) -> float:
    """Return the largest deviation from `shift` of a band's median pixel difference between `scene` and `neighbor`.

    The result is infinite if the scenes are not comparable, or differ in spatial pattern or contrast.
    """
    bands = dict.fromkeys(name for group in _BAND_GROUPS for name in [n for n in group if n in scene.bands][:1])
    if len(bands) < 3:
        return np.inf
    errors, deviations, correlations = [], [], []
    for name in bands:
        pair = read_sample_pair(scene.bands[name], neighbor.bands[name], pool)
        if pair.shape[1] < _MIN_PIXEL_COUNT or not (deviation := pair.std(axis=1)).all():
            return np.inf
        errors.append(abs(float(np.median(pair[0] - pair[1])) - shift))
        if errors[-1] >= SHIFT_TOLERANCE:
            return np.inf
        deviations.append(deviation)
        correlations.append(np.corrcoef(pair)[0, 1])
    contrast_ratio = np.divide(*np.sum(deviations, axis=0))
    has_same_contrast = _CONTRAST_RATIO_RANGE[0] < contrast_ratio < _CONTRAST_RATIO_RANGE[1]
    return max(errors) if has_same_contrast and np.mean(correlations) > _MIN_CORRELATION else np.inf
