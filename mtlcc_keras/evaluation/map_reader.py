"""Reading a class map: the area of each value, and the values at sample points."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import rasterio.errors
import rasterio.windows
from rasterio.windows import Window

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.imagery.grid import WGS84, Grid, apply_transform, reproject_points
from mtlcc_keras.imagery.legend import CODED_TAG, get_legend_path, read_legend
from mtlcc_keras.imagery.stack import SIMULATED_TAG

_WINDOW_SIZE = 2048
_GDAL_CACHE_BYTES = 64 * 2**20
_MAX_CLASS_COUNT = 1000
_SEMI_MAJOR_AXIS_METERS, _ECCENTRICITY_SQUARED = 6_378_137, 0.006_694_379_99
_NOMINAL_AREA_TOLERANCE = 0.005
"""The nominal pixel area is used if its relative difference from the ellipsoidal area is below this, as in UTM."""


class ClassMap:
    """A single-band raster of integer classes, from `predict` or any other program. It is read in windows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_raster() as raster:
            if not raster.crs or not (raster.crs.is_projected or raster.crs.is_geographic):
                raise InputError(f"{path} has no CRS, so areas are undefined. Assign one with `rio edit-info --crs`.")
            if raster.count != 1:
                raise InputError(f"{path} must have 1 band of classes, but has {raster.count}. Pass the class map.")
            self.grid = Grid(raster.crs, raster.transform, raster.width, raster.height)
            tags, self._band_tags, (rows, columns) = raster.tags(), raster.tags(1), raster.block_shapes[0]
        # Maps of release 0.1.0 state it only in their title.
        self.simulated = SIMULATED_TAG in tags or tags.get("TIFFTAG_IMAGEDESCRIPTION", "").startswith("Simulated")
        self.legend = read_legend(get_legend_path(path))
        if CODED_TAG in tags and not self.legend:
            raise InputError(
                f"The values of {path} are codes, and {get_legend_path(path).name}, which maps them to classes, "
                "is missing or has no attribute table. Copy the file that `predict` wrote to the map's directory."
            )
        width = min(self.grid.width, max(1, _WINDOW_SIZE // columns) * columns)
        height = max(1, _WINDOW_SIZE**2 // width // rows) * rows
        self._windows = rasterio.windows.subdivide(self.grid.window, min(height, 4 * _WINDOW_SIZE**2 // width), width)

    def get_class(self, value: int) -> CropClass:
        return self.legend.get(value) or CropClass(id=value, name=self._band_tags.get(f"CLASS_{value}", str(value)))

    def measure_and_sample(self, columns: np.ndarray, rows: np.ndarray) -> tuple[dict[int, float], np.ndarray]:
        """Return the hectares of each value, and the pixel values at `columns` and `rows`, with NaN for nodata."""
        hectares, pixel_values = defaultdict[int, float](float), np.full(len(rows), np.nan)
        nominal_hectares = self._compute_nominal_hectares()
        with self._open_raster() as raster, track_progress("Measuring", len(self._windows)) as advance:
            for window in self._windows:
                values = raster.read(1, window=window)
                valid = (raster.read_masks(1, window=window) > 0) & np.isfinite(values)
                value_indices, unique_values = pd.factorize(values[valid])
                self._check_class_values(unique_values, len(hectares))
                weights = (
                    None
                    if nominal_hectares
                    else np.repeat(_compute_ellipsoidal_hectares(self.grid, window), valid.sum(axis=1))
                )
                for value, total in zip(unique_values.tolist(), np.bincount(value_indices, weights), strict=True):
                    hectares[int(value)] += total * (nominal_hectares or 1)
                window_rows, window_columns = rows - window.row_off, columns - window.col_off
                in_window = (
                    (window_rows >= 0)
                    & (window_rows < window.height)
                    & (window_columns >= 0)
                    & (window_columns < window.width)
                )
                pixels = window_rows[in_window], window_columns[in_window]
                pixel_values[in_window] = np.where(valid[pixels], values[pixels], np.nan)
                advance()
        return dict(hectares), pixel_values

    def _compute_nominal_hectares(self) -> float | None:
        grid = self.grid
        if not grid.crs.is_projected:
            return None
        nominal_hectares = abs(grid.transform.determinant) * grid.crs.linear_units_factor[1] ** 2 / 10_000
        [ellipsoidal_hectares] = _compute_ellipsoidal_hectares(grid, Window(0, grid.height // 2, grid.width, 1))
        return nominal_hectares if abs(ellipsoidal_hectares / nominal_hectares - 1) < _NOMINAL_AREA_TOLERANCE else None

    def _check_class_values(self, values: np.ndarray, class_count: int) -> None:
        invalid_values = values[(np.floor(values) != values) | (np.abs(values) > 2.0**53)]
        if invalid_values.size or max(len(values), class_count) > _MAX_CLASS_COUNT:
            raise InputError(
                f"{self.path} must contain integer classes, but contains "
                f"{f'{invalid_values[0]:g}' if invalid_values.size else f'over {_MAX_CLASS_COUNT} different values'}. "
                "Pass the class map, with its nodata value set, and resample it only by nearest neighbor."
            )

    @contextlib.contextmanager
    def _open_raster(self) -> Iterator[rasterio.DatasetReader]:
        try:
            with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES), rasterio.open(self.path) as raster:
                yield raster
        except rasterio.errors.RasterioIOError as error:
            raise InputError(
                f"{self.path} cannot be read as a map: {error.__cause__ or error}\n"
                "Pass a complete GeoTIFF to estimate areas, or a run directory to score the run."
            ) from error


def _compute_ellipsoidal_hectares(grid: Grid, window: Window) -> np.ndarray:
    """Return the area on the WGS 84 ellipsoid of the center pixel of each row of `window`."""
    rows = window.row_off + np.arange(window.height) + np.array([[0.5], [0.5], [0], [1]])
    columns = window.col_off + window.width / 2 + np.array([[-0.5], [0.5], [0], [0]]) + np.zeros_like(rows)
    lons, lats = np.radians(reproject_points(grid.crs, WGS84, *apply_transform(grid.transform, columns, rows)))
    east, north = (lons[1::2] - lons[::2] + np.pi) % (2 * np.pi) - np.pi, lats[1::2] - lats[::2]
    latitude = lats.mean(axis=0)
    radii = (
        _SEMI_MAJOR_AXIS_METERS**2
        * (1 - _ECCENTRICITY_SQUARED)
        / (1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2) ** 2
    )
    return np.abs(east[0] * north[1] - east[1] * north[0]) * radii * np.cos(latitude) / 10_000
