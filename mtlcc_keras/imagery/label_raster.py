"""Reading a raster of labels onto the grid of the scenes."""

from pathlib import Path

import numpy as np
import rasterio
import rasterio.errors
import rasterio.warp
import shapely
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import check_float_precision
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.polygons import make_disjoint_extent_error, make_missing_crs_error


class LabelRaster:
    """A single-band raster of integer labels in any CRS and resolution, resampled to `grid` by nearest neighbor."""

    def __init__(self, path: Path, grid: Grid) -> None:
        self.path = path
        self.grid = grid
        try:
            with rasterio.open(path) as raster:
                crs, bounds, band_count = raster.crs, raster.bounds, raster.count
                self._dtype = raster.dtypes[0]
        except rasterio.errors.RasterioIOError as error:
            raise InputError(
                f"{path} is neither a raster nor a readable file of polygons: {error}\n"
                "Expected a GeoTIFF, a GeoPackage, a shapefile or GeoJSON."
            ) from error
        if not crs:
            raise make_missing_crs_error(path, "rio edit-info --crs EPSG:<code>")
        if band_count != 1:
            raise InputError(f"{path} must have one band, but has {band_count}. Save the labels as a separate file.")
        grid_box = shapely.box(*rasterio.warp.transform_bounds(grid.crs, crs, *grid.bounds))
        if not grid_box.is_valid or not grid_box.intersects(shapely.box(*bounds)):
            raise make_disjoint_extent_error(path, crs, bounds, grid)

    def read(self, window: Window) -> np.ndarray:
        """Return `(rows, columns)` int64 labels, with 0 for nodata and outside the raster. Thread-safe."""
        target_grid = self.grid.crop_to_window(window)
        try:
            # The target_grid nodata value is NaN, because GDAL alters valid values that equal it.
            with (
                rasterio.open(self.path) as raster,
                WarpedVRT(
                    raster,
                    crs=target_grid.crs,
                    transform=target_grid.transform,
                    width=target_grid.width,
                    height=target_grid.height,
                    dtype="float64",
                    nodata=np.nan,
                    tolerance=1e-3,
                ) as warped,
            ):
                values = np.nan_to_num(warped.read(1), nan=0, posinf=0, neginf=0)
        except rasterio.errors.RasterioIOError as error:
            raise InputError(f"{self.path} is truncated or damaged: {error}\nCopy or export it again.") from error
        if (invalid := values[(values % 1 != 0) | (np.abs(values) > 2**53)]).size:
            raise InputError(
                f"{self.path} must contain integer labels, but contains {invalid[0]:g}. If that is the nodata value, "
                "declare it in the file. If the raster was resampled, repeat that with nearest neighbor."
            )
        check_float_precision(values.astype(self._dtype), str(self.path))
        return values.astype(np.int64)
