"""The fields of a label source: its polygons, or the connected regions of one class in its raster."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import shapely
from rasterio.windows import Window
from scipy import ndimage, sparse

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.imagery.footprints import find_pixels_inside, find_subpixel_polygons, make_window_box, to_pixels
from mtlcc_keras.imagery.grid import Grid, make_relative_window
from tfds_builders.scenes.labels import PolygonLabels, RasterLabels
from tfds_builders.scenes.parcels import compute_centroids

NO_FIELD = -1
_FORWARD_NEIGHBORS = ((1, 0), (0, 1), (1, 1), (-1, 1))


@dataclasses.dataclass(frozen=True)
class Fields:
    """One array entry for each field, in the pixel coordinates of the scenes.

    Attributes:
        class_indices: The class of each field.
        areas: The labeled area in pixels; 0 for a polygon that contains no pixel center.
        centroids: `(fields, 2)` columns and rows.
        extents: The longer side of the bounding box.
        read: Returns the `(rows, columns)` field indices of a window, with `NO_FIELD` where there is no label.
    """

    class_indices: np.ndarray
    areas: np.ndarray
    centroids: np.ndarray
    extents: np.ndarray
    read: Callable[[Window], np.ndarray]


def find_polygon_fields(labels: PolygonLabels, grid: Grid, max_extent: float) -> Fields:
    """Return one field for each polygon, and for each part of a multipolygon wider than `max_extent` pixels.

    A layer that was dissolved by class has such multipolygons.
    """
    is_wide = _measure_extents(labels.shapes) > max_extent
    parts, parents = shapely.get_parts(labels.geometries[is_wide], return_index=True)
    geometries = np.concatenate([labels.geometries[~is_wide], parts])
    shapes = np.concatenate([labels.shapes[~is_wide], to_pixels(parts, grid)])
    class_indices = np.concatenate([labels.class_indices[~is_wide], labels.class_indices[is_wide][parents]])
    # Where two polygons contain a pixel center, the later one labels it.
    order = np.argsort(class_indices, kind="stable")
    order = order[shapely.is_geometry(shapes[order])]
    shapes = shapes[order]
    areas = np.where(find_subpixel_polygons(shapes), 0, shapely.area(shapes))
    read = _PolygonReader(shapely.STRtree(shapes))
    return Fields(
        class_indices[order], areas, compute_centroids(geometries[order], grid), _measure_extents(shapes), read
    )


def find_raster_fields(labels: RasterLabels, grid: Grid, windows: Sequence[Window]) -> Fields:
    """Return the 8-connected regions of one class. Memory is proportional to the number of regions.

    Args:
        windows: Disjoint windows that cover `grid`. The result's `read` accepts only these.
    """
    tables, borders, offsets = [], [], {}
    fragment_count = 0
    for window in windows:
        fragments, class_indices = _label_fragments(labels, grid, window)
        rows, columns = np.nonzero(fragments != NO_FIELD)
        indices = fragments[rows, columns]
        x, y = columns + window.col_off, rows + window.row_off
        sums = [np.bincount(indices, weights, len(class_indices)) for weights in (None, x + 0.5, y + 0.5)]
        boxes = [(c.start, r.start, c.stop, r.stop) for r, c in ndimage.find_objects(fragments + 1)]
        bounds = np.reshape(boxes, (-1, 4)) + np.tile([window.col_off, window.row_off], 2)
        tables.append(np.column_stack([class_indices, *sums, bounds]))
        on_border = np.isin(rows, (0, window.height - 1)) | np.isin(columns, (0, window.width - 1))
        borders.append(np.stack([x, y, indices + fragment_count])[:, on_border])
        offsets[window] = fragment_count
        fragment_count += len(class_indices)

    fragment_classes, *sums, left, top, right, bottom = np.concatenate(tables).T
    field_indices = _join_fragments(np.concatenate(borders, axis=1), fragment_classes, grid.width)
    areas, x_sums, y_sums = (np.bincount(field_indices, weights) for weights in sums)

    def reduce_max(values: np.ndarray) -> np.ndarray:
        maxima = np.full(len(areas), -np.inf)
        np.maximum.at(maxima, field_indices, values)
        return maxima

    return Fields(
        class_indices=reduce_max(fragment_classes).astype(np.int16),
        areas=areas,
        centroids=np.column_stack([x_sums, y_sums]) / areas[:, None],
        extents=np.maximum(reduce_max(right) + reduce_max(-left), reduce_max(bottom) + reduce_max(-top)),
        read=_RasterReader(labels, grid, offsets, field_indices),
    )


@dataclasses.dataclass(frozen=True)
class _PolygonReader:
    tree: shapely.STRtree

    def __call__(self, window: Window) -> np.ndarray:
        indices = np.full((window.height, window.width), NO_FIELD, np.int32)
        for index in sorted(self.tree.query(make_window_box(window))):
            indices[find_pixels_inside(self.tree.geometries[index], window)] = index
        return indices


@dataclasses.dataclass(frozen=True)
class _RasterReader:
    """`offsets` has the index of each window's first fragment, and `field_indices` the field of each fragment."""

    labels: RasterLabels
    grid: Grid
    offsets: dict[Window, int]
    field_indices: np.ndarray

    def __call__(self, window: Window) -> np.ndarray:
        indices, _ = _label_fragments(self.labels, self.grid, window)
        is_labeled = indices != NO_FIELD
        indices[is_labeled] = self.field_indices[indices[is_labeled] + self.offsets[window]]
        return indices


def _measure_extents(shapes: np.ndarray) -> np.ndarray:
    left, top, right, bottom = shapely.bounds(shapes).T
    return np.maximum(right - left, bottom - top)


def _label_fragments(labels: RasterLabels, grid: Grid, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each pixel's connected region within `window`, and the class of each region."""
    classes = np.full((window.height, window.width), UNLABELED, np.int16)
    clipped_window = window.intersection(grid.window)
    classes[make_relative_window(clipped_window, window).toslices()] = labels.read(clipped_window)
    fragments = np.full(classes.shape, NO_FIELD, np.int32)
    class_indices: list[int] = []
    for class_index, box in enumerate(ndimage.find_objects(classes + 1)):
        if box is not None:
            mask = classes[box] == class_index
            regions, region_count = ndimage.label(mask, np.ones((3, 3)))
            np.copyto(fragments[box], regions + (len(class_indices) - 1), where=mask)
            class_indices += [class_index] * region_count
    return fragments, np.array(class_indices, np.int16)


def _join_fragments(border_pixels: np.ndarray, fragment_classes: np.ndarray, width: int) -> np.ndarray:
    """Return the field index of each fragment, given the column, row and fragment of all window border pixels."""
    x, y, fragments = border_pixels
    stride = width + 1
    keys = y * stride + x
    edges = []
    for column_step, row_step in _FORWARD_NEIGHBORS:
        _, source_indices, target_indices = np.intersect1d(
            keys + row_step * stride + column_step, keys, True, return_indices=True
        )
        pairs = np.stack([fragments[source_indices], fragments[target_indices]])
        edges.append(pairs[:, fragment_classes[pairs[0]] == fragment_classes[pairs[1]]])
    sources, targets = np.concatenate(edges, axis=1)
    graph = sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(fragment_classes),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]
