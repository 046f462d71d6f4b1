"""Polygons and label rasters on the grid of `scene_files`."""

import numpy as np
import pyarrow as pa
import pyogrio
import shapely

from mtlcc_keras.imagery.grid import apply_transform, reproject_points
from tests.helpers.scene_files import CRS, TRANSFORM


def to_map_coordinates(shape):
    """Transform `shape` from (column, row) coordinates to the scenes' CRS."""
    return shapely.transform(shape, lambda xy: np.column_stack(apply_transform(TRANSFORM, *xy.T)))


def write_polygons(path, shapes, crs=CRS, layer=None, **attributes):
    """Write geometries that are given in (column, row) coordinates."""
    shapes = to_map_coordinates(np.array(shapes, object))
    shapes = shapely.transform(shapes, lambda xy: np.column_stack(reproject_points(CRS, crs or CRS, *xy.T)))
    table = pa.table({**attributes, "geometry": pa.array(shapely.to_wkb(shapes), pa.binary())})
    geometry_type = "Polygon" if path.suffix == ".shp" else "Unknown"
    pyogrio.write_arrow(table, path, layer=layer, geometry_name="geometry", geometry_type=geometry_type, crs=crs)
    return path


def make_checkerboard(size, side=6, labels=(3, 7, 1200)):
    """Return the polygons, the labels and the label raster of square fields that cover `size` x `size` pixels."""
    count = size // side
    label_grid = np.array(labels, np.uint16)[np.add.outer(np.arange(count), 2 * np.arange(count)) % len(labels)]
    shapes = [shapely.box(x * side, y * side, (x + 1) * side, (y + 1) * side) for y, x in np.ndindex(count, count)]
    return shapes, label_grid.ravel().tolist(), label_grid.repeat(side, 0).repeat(side, 1)
