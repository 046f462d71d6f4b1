"""Georeferenced pixel grids, and coordinate and window conversions between them."""

import dataclasses
import functools
import math
from typing import Self

import numpy as np
import rasterio.warp
from affine import Affine
from rasterio.coords import BoundingBox
from rasterio.crs import CRS
from rasterio.windows import Window

WGS84 = CRS.from_epsg(4326)
_METERS_PER_DEGREE = 111_195
_ALIGNMENT_TOLERANCE = 1e-3
"""Grids whose corners agree to this fraction of a pixel are aligned."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """`transform` maps (column, row) to coordinates in `crs`."""

    crs: CRS
    transform: Affine
    width: int
    height: int

    def crop_to_window(self, window: Window) -> Self:
        """Return the grid of `window`, which may extend beyond this grid."""
        transform = self.transform @ Affine.translation(window.col_off, window.row_off)
        return type(self)(self.crs, transform, int(window.width), int(window.height))

    @property
    def window(self) -> Window:
        return Window(0, 0, self.width, self.height)

    @property
    def bounds(self) -> BoundingBox:
        xs, ys = self.sample_outline()
        return BoundingBox(float(xs.min()), float(ys.min()), float(xs.max()), float(ys.max()))

    @functools.cached_property
    def pixel_sides(self) -> tuple[float, float]:
        """The center pixel's width and height in meters: nominal if the CRS is true to scale, else geodesic."""
        center = np.array([0, 1, 0]) + self.width / 2, np.array([0, 0, 1]) + self.height / 2
        lons, lats = reproject_points(self.crs, WGS84, *apply_transform(self.transform, *center))
        east = ((lons[1:] - lons[0] + 180) % 360 - 180) * math.cos(math.radians(lats[0]))
        geodesic = np.hypot(east, lats[1:] - lats[0]) * _METERS_PER_DEGREE
        nominal = np.hypot(self.transform[0:2], self.transform[3:5])
        width, height = nominal if np.allclose(nominal, geodesic, rtol=0.02) else geodesic
        return float(width), float(height)

    @property
    def pixel_size(self) -> float:
        """The geometric mean of `pixel_sides`, in meters."""
        return math.sqrt(math.prod(self.pixel_sides))

    def sample_outline(self) -> tuple[np.ndarray, np.ndarray]:
        """Return points along the boundary that are dense enough for reprojection."""
        steps, ends = np.tile(np.linspace(0, 1, 21), 2), np.repeat([0, 1], 21)
        return apply_transform(self.transform, np.r_[steps, ends] * self.width, np.r_[ends, steps] * self.height)

    def to_pixel_coordinates(self, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert points in `crs` to fractional columns and rows."""
        return apply_transform(~self.transform, *reproject_points(crs, self.crs, xs, ys))

    def find_enclosing_window(self, crs: CRS, xs: np.ndarray, ys: np.ndarray) -> Window:
        """Return the window of the pixel centers in the points' bounding box. It may extend beyond the grid."""
        columns, rows = (np.ceil(np.round(axis, 4) - 0.5) for axis in self.to_pixel_coordinates(crs, xs, ys))
        return Window(int(columns.min()), int(rows.min()), int(np.ptp(columns)), int(np.ptp(rows)))

    def find_aligned_window(self, other: "Grid") -> Window | None:
        """Return the window of `other` on this grid, or None if their pixels do not coincide."""
        if other.crs != self.crs:
            return None
        corners = np.array([[0, other.width, 0], [0, 0, other.height]])
        shifts = np.array(apply_transform(~self.transform, *apply_transform(other.transform, *corners))) - corners
        integer_shift = np.round(shifts[:, :1])
        if np.abs(shifts - integer_shift).max() > _ALIGNMENT_TOLERANCE:
            return None
        return Window(int(integer_shift[0, 0]), int(integer_shift[1, 0]), other.width, other.height)


def apply_transform(transform: Affine, xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a, b, c, d, e, f = transform[:6]
    return a * xs + b * ys + c, d * xs + e * ys + f


def reproject_points(source: CRS, target: CRS, xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if source == target:
        return xs, ys
    new_xs, new_ys = rasterio.warp.transform(source, target, xs.ravel(), ys.ravel())
    return np.reshape(new_xs, xs.shape), np.reshape(new_ys, ys.shape)


def intersect_windows(first: Window, second: Window) -> Window | None:
    """Return the intersection, or None if it is empty. rasterio's function is too slow to call for every read."""
    left, top = max(first.col_off, second.col_off), max(first.row_off, second.row_off)
    right = min(first.col_off + first.width, second.col_off + second.width)
    bottom = min(first.row_off + first.height, second.row_off + second.height)
    return Window(left, top, right - left, bottom - top) if right > left and bottom > top else None


def make_relative_window(window: Window, origin: Window) -> Window:
    """Return `window` relative to the upper left corner of `origin`."""
    return Window(window.col_off - origin.col_off, window.row_off - origin.row_off, window.width, window.height)
