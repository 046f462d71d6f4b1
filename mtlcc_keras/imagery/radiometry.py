"""The scale and offset of each scene, checked against its pixels, and the choice of a storage type."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from mtlcc_keras.core.bands import REFLECTANCE_SCALE
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.radiometry import (
    MAX_FRACTION,
    REFLECTANCE_RANGE,
    DateSample,
    OffsetEvidence,
    Reference,
    check_radiometry,
    contradicts_offset,
    find_offset_dates,
    get_scale_factor,
    resolve_offset,
)
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.imagery.band_files import BandFile, OpenScene
from mtlcc_keras.imagery.offset_comparison import check_subtracted_offset, check_unstated_offset
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.sampling import WINDOW_POSITIONS, read_sample, sample_scene
from mtlcc_keras.imagery.scene_filter import REMOTE_THREADS
from mtlcc_keras.imagery.selection import SceneSelection

_FULLY_SAMPLED_SCENE_COUNT = 5
"""This many scenes are compared with a run's training data in all bands."""


def resolve_scale_and_offset(
    scenes: Sequence[OpenScene],
    source: object,
    selection: SceneSelection,
    reference: Reference | None,
    pool: RasterPool,
    notes: Counter[str],
) -> list[OpenScene]:
    """Give every reflectance band a scale and an offset, and check the result. `scenes` are in date order.

    Raises:
        InputError: The pixels contradict the metadata, `selection` or `reference`.
    """
    sampled = _sample_scenes(scenes, selection.scale, reference is not None, pool)
    # `selection.offset` overrides a declared offset of 0 only on dates whose values indicate the offset.
    zero_offset_samples = [
        sample for scene, sample in sampled if not _get_unstated_bands(scene, "offset") and not _get_offset(scene)
    ]
    if selection.offset and (dates := {sample.date for sample in find_offset_dates(zero_offset_samples)}):
        sampled = [
            (_replace_field(scene, _get_reflectance_bands(scene), "offset", None), sample)
            if sample.date in dates and sample.spectral and not _get_offset(scene)
            else (scene, sample)
            for scene, sample in sampled
        ]
    unstated = [sample for scene, sample in sampled if _get_unstated_bands(scene, "offset")]
    rule = resolve_offset(unstated, source, selection.offset, selection.offset_from)
    contradicted = [(scene, sample) for scene, sample in sampled if contradicts_offset(sample, -_get_offset(scene))]
    if contradicted and selection.offset is None:
        scene = contradicted[0][0]
        raise InputError(
            f"The metadata of {scene.scene.name} states an offset of {-_get_offset(scene):g}, which its values cannot "
            f"carry.\nExpected: hardly any value under it\nFound: many far lower, in {len(contradicted)} scene(s)\n"
            "Pass `offset=0` if no scene carries the offset, or `offset=1000` if the metadata is correct. "
            "If only some scenes carry it, correct the metadata of the others."
        )
    resolved, samples = [], []
    for scene, sample in sampled:
        if contradicted and selection.offset == 0 and sample.spectral:
            scene = _replace_field(scene, _get_reflectance_bands(scene), "offset", 0)
        elif selection.offset is not None:
            notes["scenes state their own offset, which `offset` does not override"] += any(
                band.offset not in (None, -abs(selection.offset)) for band in _get_reflectance_bands(scene)
            )
        scene = _set_default(scene, "offset", -int(rule.get_offsets(sample.date)))
        resolved.append(scene)
        samples.append(sample.subtract(-_get_offset(scene)))
    check_radiometry(
        [sample for sample in samples if sample.bands],
        source,
        reference,
        scale_stated=selection.scale is not None,
        offset_stated=selection.offset is not None,
    )
    if selection.offset is None:
        check_unstated_offset(resolved, samples, source, pool)
    elif selection.offset and unstated and not selection.offset_from:
        check_subtracted_offset(resolved, samples, source, pool)
    notes["scenes had an offset, which was removed"] += sum(bool(_get_offset(scene)) for scene in resolved)
    return resolved


def _sample_scenes(
    scenes: Sequence[OpenScene], scale: float | None, all_bands: bool, pool: RasterPool
) -> list[tuple[OpenScene, DateSample]]:
    """Set the scale of each scene, and sample it at the first position that is not cloud or bright soil throughout."""
    step = -(-len(scenes) // _FULLY_SAMPLED_SCENE_COUNT)
    is_full = [all_bands and index % step == 0 for index in range(len(scenes))]
    with ThreadPoolExecutor(REMOTE_THREADS) as executor:
        scaled = list(
            executor.map(lambda scene: _set_default(scene, "scale", _infer_scale_factor(scene, scale, pool)), scenes)
        )
        for position_index in range(len(WINDOW_POSITIONS)):
            samples = list(executor.map(sample_scene, scaled, repeat(pool), is_full, repeat(position_index)))
            spectral = [sample for sample in samples if sample.spectral]
            if not spectral or any(sample.evidence is not OffsetEvidence.UNKNOWN for sample in spectral):
                break
    return list(zip(scaled, samples, strict=True))


def choose_lossless_storage(bands: Sequence[BandFile]) -> Storage:
    """Return uint16 storage if all values of `bands` are integers within a 16-bit range, else float32."""
    if not all(band.is_integer for band in bands):
        return Storage()
    minima, maxima = zip(*map(_get_value_range, bands), strict=True)
    offset = min(min(minima) - 1, 0)
    return Storage(dtype="uint16", offset=offset) if max(maxima) - offset <= 65535 else Storage()


def _get_value_range(band: BandFile) -> tuple[int, int]:
    limits, offset = np.iinfo(band.header.dtype), int(band.offset or 0)
    if not band.is_reflectance:
        return limits.min + offset, limits.max + offset
    return max((limits.min or 1) + offset, REFLECTANCE_RANGE[0] + 1), REFLECTANCE_RANGE[1] - 1


def _get_reflectance_bands(scene: OpenScene) -> list[BandFile]:
    return [band for band in scene.bands.values() if band.is_reflectance]


def _get_offset(scene: OpenScene) -> float:
    return next((band.offset for band in _get_reflectance_bands(scene) if band.offset), 0)


def _get_unstated_bands(scene: OpenScene, field: str) -> list[BandFile]:
    return [band for band in _get_reflectance_bands(scene) if getattr(band, field) is None]


def _set_default(scene: OpenScene, field: str, value: float) -> OpenScene:
    return _replace_field(scene, _get_unstated_bands(scene, field), field, value)


def _replace_field(scene: OpenScene, bands: Sequence[BandFile], field: str, value: float | None) -> OpenScene:
    replaced = {band.name: dataclasses.replace(band, **{field: value}) for band in bands}  # type: ignore[arg-type]
    return dataclasses.replace(scene, bands=scene.bands | replaced)


def _infer_scale_factor(scene: OpenScene, scale: float | None, pool: RasterPool) -> float:
    """Return the factor for bands without a declared scale: from `scale`, or 10000 for floats from 0 to about 1."""
    if scale is not None:
        return get_scale_factor(scale)
    bands = _get_unstated_bands(scene, "scale")
    if eight_bit := [band for band in bands if band.header.dtype.itemsize == 1]:
        raise InputError(
            f"{eight_bit[0].href} contains 8-bit values, like a preview image.\nExpected reflectance, from 0 to 1 "
            "or x 10000. Export the scene as uint16 or float32, or pass the value of a reflectance of 1 as `scale`."
        )
    # B10 is near zero on any scale, so it is checked last.
    for band in sorted(bands, key=lambda band: band.name == "B10"):
        if band.header.dtype.kind == "f" and ((values := read_sample(band, pool)) > 0).any():
            return REFLECTANCE_SCALE if np.percentile(values[values > 0], 90) < MAX_FRACTION else 1
    return 1
