"""Resampling one day's scenes into one image.

GDAL's warper approximates the transformation for each window anew, so its values depend on the window. Here a pixel's
source position depends only on its coordinates in the target grid.

Aligned files are merged before resampling, so that adjacent tiles have no seam.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.records import Resampling
from mtlcc_keras.imagery.band_files import BandFile, OpenScene
from mtlcc_keras.imagery.grid import Grid, apply_transform, intersect_windows, make_relative_window
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.scene import CLASSIFICATION
from mtlcc_keras.imagery.scene_filter import MASKED_CLASSES

_KNOT_SPACING = 32
"""In target pixels. Between CRSs, positions are exact at the knots and linearly interpolated between them."""


class Sampler:
    """Resamples `(bands, rows, columns)` values read in `source_window` to a window of the target grid."""

    def __init__(self, source: Grid, target: Grid, window: Window, method: Resampling) -> None:
        self._is_aligned = source is target
        if self._is_aligned:
            self.source_window = window
            return
        # TensorFlow 1 locates both output and source pixels at their corners.
        ratios = np.divide(target.pixel_sides, source.pixel_sides).clip(max=1) if method == "tf1" else (1, 1)
        columns, rows = _compute_source_centers(source, target, window)
        self._columns, self._rows = _AxisInterpolation(columns, ratios[0] / 2), _AxisInterpolation(rows, ratios[1] / 2)
        self.source_window = Window(self._columns.start, self._rows.start, self._columns.size, self._rows.size)

    def sample_nearest(self, values: np.ndarray) -> np.ndarray:
        """Return the value of the source pixel that contains each output pixel's center."""
        return values if self._is_aligned else self._gather(values, self._rows.nearest, self._columns.nearest)

    def sample_bilinear(self, values: np.ndarray) -> np.ndarray:
        """Missing pixels get no weight, and an output pixel is missing where the pixel that contains it is."""
        if self._is_aligned:
            return values
        is_missing = np.isnan(values)
        if not is_missing.any():
            return self._interpolate(values)
        if (is_missing == is_missing[:1]).all():
            is_missing = is_missing[:1]
        weights = self._interpolate((~is_missing).astype(np.float32))
        weights[self.sample_nearest(is_missing)] = np.nan
        return self._interpolate(np.where(is_missing, np.float32(0), values)) / weights

    def _gather(self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if rows.ndim == 1:
            return values.take(columns, axis=2).take(rows, axis=1)
        return values.reshape(len(values), -1).take(rows * values.shape[2] + columns, axis=1)

    def _interpolate(self, values: np.ndarray) -> np.ndarray:
        rows, columns = self._rows, self._columns
        if rows.lower.ndim == 1:
            values = _lerp(values.take(columns.lower, 2), values.take(columns.lower + 1, 2), columns.fraction)
            return _lerp(values.take(rows.lower, 1), values.take(rows.lower + 1, 1), rows.fraction[:, None])
        top, bottom = (
            _lerp(
                self._gather(values, row, columns.lower), self._gather(values, row, columns.lower + 1), columns.fraction
            )
            for row in (rows.lower, rows.lower + 1)
        )
        return _lerp(top, bottom, rows.fraction)


class _AxisInterpolation:
    """For each position, the index `lower` relative to `start`, and the weight `fraction` of index `lower + 1`."""

    def __init__(self, centers: np.ndarray, shift: float) -> None:
        positions = np.round(centers - shift, 6)
        lower = np.floor(positions)
        self.start = int(lower.min())
        self.size = int(lower.max()) + 2 - self.start
        self.lower = lower.astype(np.intp) - self.start
        self.fraction = np.round(positions - lower, 6).astype(np.float32)
        self.nearest = np.floor(np.round(centers, 6)).astype(np.intp) - self.start


def _lerp(first: np.ndarray, second: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Interpolate linearly, overwriting `second`. This form is exact if `first` equals `second`."""
    second -= first
    second *= fraction
    second += first
    return second


def _compute_source_centers(source: Grid, target: Grid, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the source columns and rows of the pixel centers in `window`: 1-D if the axes are parallel, else 2-D."""
    columns = np.arange(window.col_off, window.col_off + window.width) + 0.5
    rows = np.arange(window.row_off, window.row_off + window.height) + 0.5
    if source.crs == target.crs and not any(g.transform.b or g.transform.d for g in (source, target)):
        forward, inverse = target.transform, source.transform
        return (columns * forward.a + (forward.c - inverse.c)) / inverse.a, (
            rows * forward.e + (forward.f - inverse.f)
        ) / inverse.e
    column_axis, row_axis = _AxisInterpolation(columns / _KNOT_SPACING, 0), _AxisInterpolation(rows / _KNOT_SPACING, 0)
    knots = np.meshgrid(*((axis.start + np.arange(axis.size)) * _KNOT_SPACING for axis in (column_axis, row_axis)))
    exact = np.array(source.to_pixel_coordinates(target.crs, *apply_transform(target.transform, *knots)))
    exact = _lerp(exact.take(column_axis.lower, 2), exact.take(column_axis.lower + 1, 2), column_axis.fraction)
    exact = _lerp(exact.take(row_axis.lower, 1), exact.take(row_axis.lower + 1, 1), row_axis.fraction[:, None])
    return exact[0], exact[1]


class AlignedGridRegistry:
    """Assigns an index to each set of mutually aligned grids. Index 0 is that of the target grid."""

    def __init__(self, target: Grid) -> None:
        self.grids = [target]
        self._locations: dict[Grid, tuple[int, Window]] = {}

    def locate_grid(self, grid: Grid) -> tuple[int, Window]:
        """Return the index of the registered grid that `grid` is aligned with, and its window on that grid."""
        if grid not in self._locations:
            locations = (
                (index, window)
                for index, known_grid in enumerate(self.grids)
                if (window := known_grid.find_aligned_window(grid))
            )
            self._locations[grid] = next(locations, (len(self.grids), grid.window))
            if self._locations[grid][0] == len(self.grids):
                self.grids.append(grid)
        return self._locations[grid]


@dataclasses.dataclass(frozen=True)
class _Source:
    """The bands that are read from one file, and the file's window on its aligned grid."""

    bands: tuple[BandFile, ...]
    window: Window


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The output bands at `positions`, from mutually aligned files. The first source with a valid value is used."""

    grid_index: int
    positions: list[int]
    sources: list[_Source]
    classification: "_Layer | None" = None

    def read(self, window: Window, pool: RasterPool) -> np.ndarray | None:
        """Read `window` of the aligned grid. Returns None if no file intersects it."""
        values = None
        for source in self.sources:
            if (overlap := intersect_windows(window, source.window)) is None:
                continue
            indexes = [band.index for band in source.bands]
            part = pool.read(source.bands[0].href, indexes, make_relative_window(overlap, source.window))
            for band, plane in zip(source.bands, part, strict=True):
                band.decode(plane)
            if values is None and overlap == window:
                values = part
            else:
                if values is None:
                    values = np.full((len(indexes), window.height, window.width), np.nan, np.float32)
                _fill_missing(values[:, *make_relative_window(overlap, window).toslices()], part)
            if source is not self.sources[-1] and not np.isnan(values).any():
                break
        return values


class DayMosaic:
    """The scenes of one day, in order of precedence."""

    def __init__(
        self, scenes: Sequence[OpenScene], bands: Sequence[str], aligned_grids: AlignedGridRegistry, cloud_mask: bool
    ) -> None:
        self.scenes = scenes
        layers: dict[tuple[object, ...], _Layer] = {}
        for scene in scenes:
            classification = None
            if cloud_mask and (band := scene.bands.get(CLASSIFICATION)):
                grid_index, source_window = aligned_grids.locate_grid(band.header.grid)
                classification = _Layer(grid_index, [], [_Source((band,), source_window)])
            files = defaultdict(list)
            for position, name in enumerate(bands):
                files[scene.bands[name].href].append(position)
            for positions in files.values():
                source_bands = tuple(scene.bands[bands[position]] for position in positions)
                grid_index, source_window = aligned_grids.locate_grid(source_bands[0].header.grid)
                # Scenes with cloud masks cannot be merged before the masks are applied.
                key = (grid_index, *positions, id(scene) if classification else None)
                layer = layers.setdefault(key, _Layer(grid_index, positions, [], classification))
                layer.sources.append(_Source(source_bands, source_window))
        self._layers = list(layers.values())

    @property
    def is_resampled(self) -> bool:
        return any(layer.grid_index for layer in self._layers)

    def read_into(
        self, out: np.ndarray, get_sampler: Callable[[int], Sampler], pool: RasterPool, round_integers: bool
    ) -> None:
        """Fill `out` `(rows, columns, bands)`. With `round_integers`, values resampled from integers are rounded."""
        planes = np.full((out.shape[2], *out.shape[:2]), np.nan, np.float32)
        masks: dict[int, np.ndarray | bool] = {}
        for layer in self._layers:
            sampler = get_sampler(layer.grid_index)
            if (values := layer.read(sampler.source_window, pool)) is None:
                continue
            values = sampler.sample_bilinear(values)
            if classification := layer.classification:
                if id(classification) not in masks:
                    masks[id(classification)] = _read_cloud_mask(
                        classification, get_sampler(classification.grid_index), pool
                    )
                np.copyto(values, np.nan, where=masks[id(classification)])
            for index, (position, plane) in enumerate(zip(layer.positions, values, strict=True)):
                is_integer = all(source.bands[index].is_integer for source in layer.sources)
                if round_integers and layer.grid_index and is_integer:
                    np.rint(plane, out=plane)
                _fill_missing(planes[position], plane)
        out[...] = planes.transpose(1, 2, 0)


def _read_cloud_mask(classification: _Layer, sampler: Sampler, pool: RasterPool) -> np.ndarray | bool:
    classes = classification.read(sampler.source_window, pool)
    return classes is not None and sampler.sample_nearest(np.isin(classes, MASKED_CLASSES))


def _fill_missing(target: np.ndarray, values: np.ndarray) -> None:
    np.copyto(target, values, where=np.isnan(target))
