"""The area of interest, and the common grid on which all scenes are read."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyogrio.errors
import pyogrio.raw
import rasterio.windows
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.grid import WGS84, Grid, intersect_windows, reproject_points
from mtlcc_keras.imagery.products import RASTER_SUFFIXES
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.selection import Bounds

_PIXEL_SIZE_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Area:
    """The outline of an area of interest. If `crs` is None, it is in the CRS of the scenes."""

    crs: CRS | None
    xs: np.ndarray
    ys: np.ndarray

    @classmethod
    def from_aoi(cls, aoi: str | Path | Bounds, pool: RasterPool) -> Self:
        if not isinstance(aoi, str | Path):
            west, south, east, north = aoi
            if not (west < east and south < north):
                raise InputError(f"`aoi` {aoi} is empty. Expected WEST,SOUTH,EAST,NORTH in this order.")
            in_degrees = max(-west, east) <= 180 and max(-south, north) <= 90
            return cls._from_polygon(WGS84 if in_degrees else None, shapely.box(*aoi))
        if Path(aoi).suffix.lower() in RASTER_SUFFIXES:
            grid = pool.read_header(str(aoi)).grid
            crs, geometries = grid.crs, [shapely.box(*grid.bounds)]
        else:
            try:
                meta, _, wkb, _ = pyogrio.raw.read(aoi, columns=[])
            except pyogrio.errors.DataSourceError as error:
                raise InputError(f"Cannot read `aoi` {aoi}: {error}\nExpected a vector file or a GeoTIFF.") from None
            crs, geometries = meta["crs"], shapely.from_wkb(wkb)
        hull = shapely.convex_hull(shapely.geometrycollections(np.atleast_1d(geometries)))
        if not crs or not hull.area:
            raise InputError(
                f"`aoi` {aoi} has no {'area' if crs else 'CRS'}. Expected polygons or a raster with a CRS."
            )
        return cls._from_polygon(CRS.from_user_input(crs), hull)

    @classmethod
    def _from_polygon(cls, crs: CRS | None, polygon: shapely.Polygon) -> Self:
        return cls(crs, *shapely.get_coordinates(polygon.segmentize(polygon.length / 100)).T)

    def is_disjoint(self, footprint: Bounds | None) -> bool:
        """Return whether the area is known to lie outside `footprint`, which is in degrees."""
        if footprint is None or self.crs is None:
            return False
        lons, lats = reproject_points(self.crs, WGS84, self.xs, self.ys)
        return shapely.box(lons.min(), lats.min(), lons.max(), lats.max()).disjoint(shapely.box(*footprint))

    def find_window(self, grid: Grid) -> Window | None:
        """Return the window of `grid` that the area's bounding box covers, or None if it is empty."""
        crs = self.crs or grid.crs
        # Far from its zone, a projection is undefined.
        if self.is_disjoint(compute_degree_bounds(grid)):
            return None
        return intersect_windows(grid.find_enclosing_window(crs, self.xs, self.ys), grid.window)


def compute_degree_bounds(grid: Grid) -> Bounds:
    lons, lats = reproject_points(grid.crs, WGS84, *grid.sample_outline())
    west, east = (-180, 180) if np.ptp(lons) > 180 else (lons.min(), lons.max())
    return float(west), float(lats.min()), float(east), float(lats.max())


def compute_common_grid(grids: Sequence[Grid], pixel_size: float | None) -> Grid:
    """Return the grid that covers all scenes and is aligned with the largest number of them.

    Args:
        grids: The finest grid of each scene.
        pixel_size: In meters. It replaces the native pixel size if that differs by more than 5 %.
    """
    counts = Counter(grids)
    votes: Counter[Grid] = Counter()
    for grid in sorted(counts, key=lambda grid: (round(grid.pixel_size, 1), grid.crs.to_string(), grid.bounds)):
        votes[next((other for other in votes if other.find_aligned_window(grid)), grid)] += counts[grid]
    reference = votes.most_common(1)[0][0]
    if pixel_size and not math.isclose(pixel_size, reference.pixel_size, rel_tol=_PIXEL_SIZE_TOLERANCE):
        stretch = Affine.scale(*(pixel_size / side for side in reference.pixel_sides))
        reference = dataclasses.replace(reference, transform=reference.transform @ stretch)
    windows = [reference.find_enclosing_window(grid.crs, *grid.sample_outline()) for grid in counts]
    return reference.crop_to_window(rasterio.windows.union(*windows))
