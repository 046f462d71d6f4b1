"""Cloud labels of a sample, from a band threshold or a scene classification."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from mtlcc_keras.analysis.examples import Sample
from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import decode_date, encode_dates
from mtlcc_keras.imagery import file_names
from mtlcc_keras.imagery.band_files import open_bands
from mtlcc_keras.imagery.discovery import find_scenes
from mtlcc_keras.imagery.grid import Grid, apply_transform
from mtlcc_keras.imagery.products import RASTER_SUFFIXES
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.scene import CLASSIFICATION, Asset, Scene
from mtlcc_keras.imagery.scene_filter import MASKED_CLASSES

_MAX_WINDOW_SIZE = 256


@dataclasses.dataclass(frozen=True)
class CloudRule:
    """An observation is cloudy where `band` exceeds `threshold`. Crops and soil have a blue reflectance below 0.2."""

    band: str = "B02"
    threshold: float = 2000

    @classmethod
    def parse(cls, text: str) -> Self:
        band, _, threshold = text.partition(">")
        try:
            if band.strip() and math.isfinite(float(threshold)):
                return cls(canonicalize_band(band), float(threshold))
        except ValueError:
            pass
        raise InputError(f"`cloud_rule` must be BAND>VALUE in quotes, as in '{cls()}' or 'CLP>0.4', got {text!r}.")

    def is_applicable(self, bands: Sequence[str]) -> bool:
        return self.band in map(canonicalize_band, bands)

    def classify_values(self, values: np.ndarray) -> np.ndarray:
        """Return 1 where `values` of the rule's band are cloudy, 0 where clear, and NaN where missing."""
        return np.where(np.isnan(values), values, values > self.threshold)

    def __str__(self) -> str:
        return f"{self.band}>{self.threshold:g}"


def read_cloud_mask(source: str | Path, sample: Sample) -> np.ndarray:
    """Return `Sample.cloudy` from the SCL classes in `MASKED_CLASSES`. A parcel is sampled at its center."""
    if not any(sample.crs):
        raise InputError(
            f"`clouds` requires coordinates to locate the examples in {source}, but the dataset has none.\n"
            "Prepare it with the columns lon and lat, or omit `clouds` to use a brightness rule."
        )
    pool = RasterPool()
    scenes = _find_classified_scenes(source, pool)
    get_windows = functools.cache(lambda grid: list(_group_into_windows(grid, sample)))
    cloudy = np.full(sample.cloudy.shape, np.nan, np.float32)
    for scene, date in zip(scenes, encode_dates(scene.date for scene in scenes), strict=True):
        example_indices, date_indices = np.nonzero(sample.dates == date)
        if not example_indices.size:
            continue
        band = open_bands(scene, [CLASSIFICATION], [], [], pool).bands[CLASSIFICATION]
        classes = np.zeros(sample.label.size, np.float32)
        for window, points, rows, columns in get_windows(band.header.grid):
            classes[points] = pool.read(band.href, [band.index], window)[0, rows, columns]
        classes = classes.reshape(sample.label.shape)[example_indices]
        previous_labels = cloudy[example_indices, date_indices]
        cloudy[example_indices, date_indices] = np.where(
            np.isnan(previous_labels) & (classes > 0), np.isin(classes, MASKED_CLASSES), previous_labels
        )
    if np.isnan(cloudy).all():
        dates = sample.dates[sample.dates > 0]
        raise InputError(
            f"The scene classification in {source} covers none of the examples.\n"
            f"Expected: their locations, on dates from {decode_date(dates.min())} to {decode_date(dates.max())}\n"
            f"Found: {len(scenes)} scenes from {scenes[0].date} to {scenes[-1].date}\n"
            "Pass the scenes that the dataset was prepared from."
        )
    return cloudy


def _find_classified_scenes(source: str | Path, pool: RasterPool) -> list[Scene]:
    """Return the scenes with only their SCL asset, sorted by date and then by newest processing."""
    try:
        scenes = find_scenes(source, [], pool, Counter(), classification=True)
    except InputError:
        if not (scenes := list(_find_standalone_masks(Path(source)))):
            raise

    def has_classification(asset: Asset) -> bool:
        return CLASSIFICATION in (asset.names or [(name or "").upper() for name in pool.read_header(asset.href).names])

    scenes = [dataclasses.replace(scene, assets=tuple(filter(has_classification, scene.assets))) for scene in scenes]
    if not (scenes := [scene for scene in scenes if scene.assets]):
        raise InputError(
            f"`clouds` requires a scene classification, but {source} has none.\nExpected a band or file named SCL "
            "for each date, in the scenes or in a sibling directory named scl.\n"
            "Omit `clouds` to use a brightness rule."
        )
    return sorted(scenes, key=lambda scene: (scene.date, -scene.baseline, -scene.processed, scene.time))


def _find_standalone_masks(directory: Path) -> Iterator[Scene]:
    """Yield the SCL files that have no imagery, which `find_scenes` does not accept as scenes."""
    for path in sorted(directory.rglob("[!.]*")):
        relative_path = path.relative_to(directory.parent)
        is_mask = path.suffix.lower() in RASTER_SUFFIXES and file_names.parse_band(relative_path) == CLASSIFICATION
        if is_mask and (time := file_names.parse_path_time(relative_path)):
            yield Scene(str(path), time, (Asset(str(path), (CLASSIFICATION,)),))


def _group_into_windows(grid: Grid, sample: Sample) -> Iterator[tuple[Window, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield windows of `grid`, each with the flat indices, rows and columns of the pixels or parcels inside it."""
    pixel_coordinates = np.full((len(sample), 2, *sample.label.shape[1:]), np.nan)
    for example_index in np.flatnonzero(sample.crs):
        xs, ys = sample.georeference[example_index, :2, None]
        if sample.label.ndim > 1:
            xs, ys = apply_transform(
                Affine.from_gdal(*sample.georeference[example_index]), *np.indices(sample.label.shape[1:])[::-1] + 0.5
            )
        pixel_coordinates[example_index] = np.reshape(
            grid.to_pixel_coordinates(CRS.from_string(sample.crs[example_index]), xs, ys), pixel_coordinates.shape[1:]
        )
    points = pd.DataFrame({"column": pixel_coordinates[:, 0].ravel(), "row": pixel_coordinates[:, 1].ravel()})
    points = points[points.column.between(0, grid.width, "left") & points.row.between(0, grid.height, "left")]
    points = points.astype(int)
    for _, window_points in points.groupby([points.column // _MAX_WINDOW_SIZE, points.row // _MAX_WINDOW_SIZE]):
        origin = window_points.min()
        columns, rows = (window_points - origin).to_numpy().T
        yield (
            Window(*origin.tolist(), int(columns.max()) + 1, int(rows.max()) + 1),
            window_points.index.to_numpy(),
            rows,
            columns,
        )
