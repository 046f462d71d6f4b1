"""The pixels that belong to a polygon, and the mean of their values."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import shapely
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.grid import Grid, apply_transform
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.imagery.window_reader import choose_cell_shape, read_windows
from mtlcc_keras.imagery.windows import find_last_cell, split_window

# Offset slightly from the pixel centre, so that a pixel centred on the border of two polygons belongs to exactly one.
_CENTRE_X, _CENTRE_Y = 0.5 + 1e-6, 0.5 + 3e-7
_SEARCH_WINDOW_SIZE = 512

_READ_WINDOW_SIZE = 64


def to_pixels(geometries: np.ndarray, grid: Grid) -> np.ndarray:
    """Return `geometries` in (column, row) coordinates, clipped to `grid`; None where no area remains."""
    shapes = shapely.transform(geometries, lambda xy: np.column_stack(apply_transform(~grid.transform, *xy.T)))
    grid_box = shapely.box(0, 0, grid.width, grid.height)
    crosses_edge = ~shapely.covered_by(shapes, grid_box)
    repaired = shapely.make_valid(shapes[crosses_edge], method="structure", keep_collapsed=False)
    shapes[crosses_edge] = shapely.buffer(shapely.intersection(repaired, grid_box), 0)
    shapes[~(shapely.area(shapes) > 0)] = None
    return shapes


def find_subpixel_polygons(shapes: np.ndarray) -> np.ndarray:
    """Return a mask of the `shapes`, in pixel coordinates, that contain no pixel centre."""
    columns, rows = _find_interior_pixels(shapes)
    is_subpixel = shapely.is_geometry(shapes) & ~shapely.contains_xy(shapes, columns + _CENTRE_X, rows + _CENTRE_Y)
    for index in np.flatnonzero(is_subpixel):
        windows = split_window(compute_bounding_window(shapes[index]), _SEARCH_WINDOW_SIZE)
        is_subpixel[index] = not any(find_pixels_inside(shapes[index], window)[0].size for window in windows)
    return is_subpixel


def compute_footprints(geometries: np.ndarray, grid: Grid, buffer: float = 0) -> tuple[np.ndarray, Counter[str]]:
    """Return `geometries` in pixel coordinates, each with at least one pixel, and notes.

    Each polygon is buffered inward by `buffer` metres, unless it would then contain no pixel centre. A polygon that
    contains no pixel centre without the buffer is replaced by the pixel at an interior point.
    """
    if not 0 <= buffer < np.inf:
        raise InputError(f"`buffer` is an inward distance in metres and must be 0 or more, got {buffer:g}.")
    shapes = to_pixels(geometries, grid)
    is_subpixel = find_subpixel_polygons(shapes)
    columns, rows = _find_interior_pixels(shapes[is_subpixel])
    shapes[is_subpixel] = shapely.box(columns, rows, columns + 1, rows + 1)
    notes = Counter({"polygons that contain no pixel centre, assigned the pixel under them": int(is_subpixel.sum())})
    if buffer:
        distance = buffer / grid.pixel_size * abs(grid.transform.determinant) ** 0.5
        buffered = to_pixels(shapely.buffer(geometries, -distance), grid)
        has_pixels = shapely.is_geometry(buffered) & ~find_subpixel_polygons(buffered)
        notes["polygons too small for the buffer, used without it"] = int(
            (shapely.is_geometry(shapes) & ~has_pixels).sum()
        )
        shapes[has_pixels] = buffered[has_pixels]
    return shapes, +notes


def compute_bounding_window(shapes: shapely.Geometry | np.ndarray) -> Window:
    left, top, right, bottom = shapely.total_bounds(shapes)
    return Window(int(left), int(top), int(np.ceil(right)) - int(left), int(np.ceil(bottom)) - int(top))


def make_window_box(window: Window) -> shapely.Polygon:
    return shapely.box(window.col_off, window.row_off, window.col_off + window.width, window.row_off + window.height)


def find_pixels_inside(shape: shapely.Geometry, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns, relative to `window`, of the pixels whose centre lies in `shape`."""
    origin = np.array([window.col_off, window.row_off])
    # The copy also makes this thread-safe, because threads must not share a prepared geometry.
    local_shape = shapely.transform(shape, lambda xy: xy - origin)
    shapely.prepare(local_shape)
    left, top, right, bottom = local_shape.bounds
    rows = np.arange(max(0, int(top)), min(window.height, int(bottom) + 1))
    columns = np.arange(max(0, int(left)), min(window.width, int(right) + 1))
    row, column = np.nonzero(shapely.contains_xy(local_shape, columns + _CENTRE_X, rows[:, None] + _CENTRE_Y))
    return rows[row], columns[column]


def find_touched_windows(shapes: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """Return the indices of the `windows` that intersect any of `shapes`."""
    return np.unique(_query_intersections(shapes, windows)[0])


def compute_polygon_means(
    shapes: np.ndarray, windows: Sequence[Window], values: Iterable[np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each polygon's index and the mean of its pixels, as soon as its last window is processed.

    Args:
        shapes: Polygons in pixel coordinates. Those that touch no window are not yielded.
        windows: Disjoint windows that cover the polygons.
        values: For each window `(..., rows, columns, channels)`, in which NaN is missing.

    Yields:
        Means of shape `(..., channels)`, NaN where no pixel has a value.
    """
    window_indices, shape_indices = _query_intersections(shapes, windows)
    starts = np.searchsorted(window_indices, np.arange(len(windows) + 1))
    remaining_counts = np.bincount(shape_indices)
    partial_sums: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for window_index, (window, block) in enumerate(zip(windows, values, strict=True)):
        for index in shape_indices[starts[window_index] : starts[window_index + 1]].tolist():
            rows, columns = find_pixels_inside(shapes[index], window)
            pixels = block[..., rows, columns, :]
            is_valid = ~np.isnan(pixels)
            total, count = pixels.sum(-2, np.float64, where=is_valid), is_valid.sum(-2)
            if previous := partial_sums.pop(index, None):
                total, count = total + previous[0], count + previous[1]
            remaining_counts[index] -= 1
            if remaining_counts[index]:
                partial_sums[index] = total, count
            else:
                yield index, (total / np.where(count, count, np.nan)).astype(np.float32)


def _query_intersections(shapes: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """Return `(2, pairs)`: the indices of each intersecting window and polygon, sorted by window."""
    boxes = np.array([make_window_box(window) for window in windows], object)
    return shapely.STRtree(shapes).query(boxes, predicate="intersects")


def _find_interior_pixels(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    points = shapely.point_on_surface(shapes)
    return np.floor(shapely.get_x(points)), np.floor(shapely.get_y(points))


def read_mean_series(
    scenes: SceneStack, shapes: np.ndarray, threads: int | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each footprint in `shapes` and its `(dates, bands)` means, NaN where no pixel is valid."""
    candidates = split_window(compute_bounding_window(shapes), _READ_WINDOW_SIZE)
    touched = (candidates[window_index] for window_index in find_touched_windows(shapes, candidates))
    cell_shape = choose_cell_shape(scenes)
    windows = sorted(touched, key=lambda window: find_last_cell(window, cell_shape))
    return compute_polygon_means(shapes, windows, read_windows(scenes, windows, threads))
