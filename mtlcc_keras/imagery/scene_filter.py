"""Filtering scenes by date, area and cloud cover."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import TypeVar

import numpy as np

from mtlcc_keras.core.bands import SENTINEL2_BANDS, canonicalize_band, find_band_indices
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.records import Level
from mtlcc_keras.imagery.band_files import OpenScene, open_bands, sort_bands
from mtlcc_keras.imagery.extent import Area, compute_degree_bounds
from mtlcc_keras.imagery.file_names import is_measurement, is_other_sensor_name, parse_level
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.rasters import RasterPool, is_remote
from mtlcc_keras.imagery.scene import AUXILIARY, CLASSIFICATION, Scene
from mtlcc_keras.imagery.selection import SceneSelection

_CLOUD_CLASSES = (8, 9, 10)
MASKED_CLASSES = (1, 3, *_CLOUD_CLASSES)
"""Of the scene classification: defective, cloud shadow, cloud of medium and high probability, and thin cirrus."""
_CLOUD_COVER_TAGS = ("CLOUD_COVERAGE_ASSESSMENT", "CLOUDY_PIXEL_PERCENTAGE", "CLOUD_COVER", "EO:CLOUD_COVER")
_CLOUD_COVER_SAMPLE_SIDE = 512

T = TypeVar("T")

REMOTE_THREADS = 8


def compute_cloud_cover(scene: OpenScene, pool: RasterPool) -> float | None:
    """Return the cloud cover in percent from the metadata, else the file tags, else the scene classification."""
    tag_values = (
        band.header.tags[tag] for band in scene.bands.values() for tag in _CLOUD_COVER_TAGS if tag in band.header.tags
    )
    if (declared_cover := next(tag_values, None) if scene.scene.cloud is None else scene.scene.cloud) is not None:
        return float(declared_cover)
    if band := scene.bands.get(CLASSIFICATION):
        grid = band.header.grid
        step = 1 + max(grid.width, grid.height) // _CLOUD_COVER_SAMPLE_SIDE
        classes = pool.read(band.href, [band.index], grid.window, step)
        return 100 * np.isin(classes, _CLOUD_CLASSES).sum() / max((classes > 0).sum(), 1)
    return None


def check_classifications(scenes: Sequence[OpenScene], source: object, notes: Counter[str]) -> None:
    missing_count = sum(CLASSIFICATION not in scene.bands for scene in scenes)
    if missing_count == len(scenes):
        raise InputError(
            f"`cloud_mask` needs a scene classification, and {source} has none.\nExpected a band or file named SCL "
            "for each date, among the scenes or in a sibling directory named scl. Add them.\n"
            "To disable masking, also for a run that was trained with it, pass `cloud_mask=False`."
        )
    notes["scenes have no scene classification, so their clouds stay in"] += missing_count


@dataclasses.dataclass
class SceneFilter:
    """Applies a selection, counts what it drops in `notes`, and raises an error if no scene remains."""

    source: object
    selection: SceneSelection
    area: Area | None
    pool: RasterPool
    notes: Counter[str]

    def select_scenes(
        self, scenes: Sequence[Scene], requested_bands: Sequence[str]
    ) -> tuple[list[OpenScene], tuple[str, ...]]:
        """Return the scenes to read, sorted by date and then by precedence, and the names of their bands.

        Scenes that are excluded by their metadata are not opened.
        """
        opened = self._open_scenes(self._filter_by_metadata(scenes), requested_bands)
        opened = self._drop_other_sources(opened, requested_bands)
        if area := self.area:
            find_window = functools.cache(area.find_window)
            grids = [get_finest_grid(scene) for scene in opened if scene.bands]
            opened = self._filter_scenes(
                opened,
                lambda scene: not scene.bands or find_window(get_finest_grid(scene)) is not None,
                "outside the area of interest",
                lambda: "The first covers {:.4f},{:.4f},{:.4f},{:.4f} (W,S,E,N).".format(
                    *compute_degree_bounds(grids[0])
                ),
            )
        if (max_cloud := self.selection.cloud_limit) is not None:
            opened = self._filter_by_cloud_cover(opened, max_cloud)
        if self.selection.cloud_mask:
            check_classifications(opened, self.source, self.notes)
        available_bands = sort_bands(
            name for scene in opened for name in scene.available_bands if name not in AUXILIARY
        )
        if not requested_bands and any(name in SENTINEL2_BANDS for name in available_bands):
            for name in [name for name in available_bands if not is_measurement(name)]:
                available_bands.remove(name)
                self.notes[f"layer, {name}, is not a spectral band and was ignored; list it in `bands` to use it"] = 1
        bands = tuple(requested_bands or available_bands or SENTINEL2_BANDS)
        for scene in opened:
            find_band_indices(bands, scene.available_bands, scene.scene.name)
        used_bands = {*bands, CLASSIFICATION}
        opened = [dataclasses.replace(s, bands={n: b for n, b in s.bands.items() if n in used_bands}) for s in opened]
        opened.sort(key=lambda scene: (get_finest_grid(scene).bounds, scene.scene.name), reverse=True)
        opened.sort(key=lambda s: (s.scene.date, -s.scene.baseline, -s.scene.processed, s.scene.time))
        return opened, bands

    def _filter_by_metadata(self, scenes: Sequence[Scene]) -> list[Scene]:
        start, end, area = self.selection.start, self.selection.end, self.area
        remaining = self._filter_scenes(
            scenes,
            lambda scene: (start or scene.date) <= scene.date <= (end or scene.date),
            "outside the date range",
            lambda: f"They run from {min(s.date for s in scenes)} to {max(s.date for s in scenes)}.",
        )
        if area:
            remaining = self._filter_scenes(
                remaining, lambda scene: not area.is_disjoint(scene.footprint), "outside the area of interest"
            )
        # Products of one baseline may be halves of a tile, so the later one only takes precedence.
        max_baselines = {
            (s.tile, s.time, s.level): s.baseline for s in sorted(remaining, key=lambda scene: scene.baseline)
        }
        return self._filter_scenes(
            remaining,
            lambda scene: not scene.tile or scene.baseline in (0, max_baselines[scene.tile, scene.time, scene.level]),
            "older processings of another scene",
        )

    def _open_scenes(self, scenes: Sequence[Scene], requested_bands: Sequence[str]) -> list[OpenScene]:
        default_names = [canonicalize_band(name) for name in self.selection.bands or ()]
        max_cloud = self.selection.cloud_limit

        def open_scene(scene: Scene) -> OpenScene:
            if max_cloud is not None and scene.cloud is not None and scene.cloud > max_cloud:
                return OpenScene(scene, {}, ())
            needs_classification = self.selection.cloud_mask or (max_cloud is not None and scene.cloud is None)
            return open_bands(
                scene, requested_bands, [CLASSIFICATION] if needs_classification else [], default_names, self.pool
            )

        has_remote_asset = any(is_remote(asset.href) for scene in scenes for asset in scene.assets)
        with ThreadPoolExecutor(REMOTE_THREADS if has_remote_asset else 1) as executor:
            return list(executor.map(open_scene, sorted(scenes, key=lambda scene: (scene.time, scene.name))))

    def _drop_other_sources(self, scenes: Sequence[OpenScene], requested_bands: Sequence[str]) -> list[OpenScene]:
        """Drop the scenes of other satellites, and quality layers that are stored separately from their scene."""
        remaining = [scene for scene in scenes if not _is_other_sensor(scene)]
        if not remaining:
            raise InputError(
                f"{scenes[0].scene.name} is from Landsat or MODIS, whose band numbers mean other wavelengths than "
                "Sentinel-2's.\nExpected Sentinel-2 scenes. To use these, give the bands names such as RED and NIR."
            )
        self.notes["scenes were dropped as not from Sentinel-2"] += len(scenes) - len(remaining)
        dates = {
            scene.scene.date for scene in remaining if any(name in SENTINEL2_BANDS for name in scene.available_bands)
        }
        images = [
            scene
            for scene in remaining
            if len(scene.available_bands) != 1
            or scene.scene.date not in dates
            or is_measurement(scene.available_bands[0])
            or scene.available_bands[0] in requested_bands
        ]
        self.notes["files with only a quality layer were ignored"] += len(remaining) - len(images)
        return images

    def _filter_by_cloud_cover(self, scenes: Sequence[OpenScene], max_cloud: float) -> list[OpenScene]:
        covers = {id(scene): cover for scene in scenes if (cover := compute_cloud_cover(scene, self.pool)) is not None}
        if not covers:
            raise InputError(
                f"`max_cloud` needs the scenes' cloud cover, and {self.source} declares none.\nExpected product XML, "
                "STAC, a tag CLOUDY_PIXEL_PERCENTAGE or a scene classification (SCL). Add one.\n"
                "To keep all scenes, also for a run that was trained with the option, pass `max_cloud=100`."
            )
        self.notes["scenes were kept although their cloud cover is unknown"] += len(scenes) - len(covers)
        return self._filter_scenes(
            scenes,
            lambda scene: covers.get(id(scene), 0) <= max_cloud,
            "above the cloud cover limit",
            lambda: f"The clearest has {min(covers.values()):.1f} %.",
        )

    def _filter_scenes(
        self, scenes: Sequence[T], predicate: Callable[[T], bool], reason: str, describe_scenes: Callable[[], str] = str
    ) -> list[T]:
        remaining = [scene for scene in scenes if predicate(scene)]
        if not remaining:
            raise InputError(
                f"All {len(scenes)} scenes in {self.source} are {reason}. {describe_scenes()}\nWiden the selection."
            )
        self.notes[f"scenes were dropped as {reason}"] += len(scenes) - len(remaining)
        return remaining


def _is_other_sensor(scene: OpenScene) -> bool:
    return any(
        is_other_sensor_name(text)
        for band in scene.bands.values()
        if band.is_reflectance
        for text in (
            scene.scene.platform,
            PurePath(band.href.partition("?")[0]).name,
            *(band.header.tags.get(tag, "") for tag in ("SPACECRAFT_NAME", "SPACECRAFT_ID", "LANDSAT_PRODUCT_ID")),
        )
    )


def get_finest_grid(scene: OpenScene) -> Grid:
    bands = [band for band in scene.bands.values() if band.name != CLASSIFICATION] or scene.bands.values()
    return min((band.header.grid for band in bands), key=lambda grid: abs(grid.transform.determinant))


def find_common_level(scenes: Sequence[OpenScene], source: object) -> Level | None:
    """Return the processing level of the scenes that declare one, and refuse mixed levels."""
    examples: dict[Level, str] = {}
    for scene in scenes:
        tags = next(iter(scene.bands.values())).header.tags
        tag_values = " ".join(tags.get(tag, "") for tag in ("PROCESSING_LEVEL", "PRODUCT_TYPE"))
        if level := scene.scene.level or parse_level(tag_values):
            examples.setdefault(level, scene.scene.name)
    if len(examples) > 1:
        raise InputError(
            f"{source} mixes processing levels: "
            f"{format_list(f'{name} is {level}' for level, name in examples.items())}.\n"
            "Their reflectances differ. Keep the scenes of one level."
        )
    return next(iter(examples), None)
