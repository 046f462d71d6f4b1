"""Reading polygons in any CRS and reprojecting them to the grid of the scenes."""

import dataclasses
import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio.warp
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.imagery.frame_layer import FrameLayer, is_geodataframe
from mtlcc_keras.imagery.grid import Grid, reproject_points
from mtlcc_keras.imagery.vector_files import (
    LABEL_FIELD_TYPES,
    Bounds,
    VectorLayer,
    choose_layer,
    count_skipped_features,
)

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@dataclasses.dataclass(frozen=True)
class Polygons:
    """The features of one layer, in source order.

    Attributes:
        layer: The source, from which attributes are read.
        geometries: Valid polygons in the grid's CRS; None for a feature that has no area on the grid.
        ids: The feature ids: a file's FIDs, or a GeoDataFrame's unique integer index, or else its row positions.
        bounds: The spatial filter that selected these features from `layer`.
        notes: The counts of repaired and skipped features.
    """

    layer: VectorLayer | FrameLayer
    geometries: np.ndarray
    ids: np.ndarray
    bounds: Bounds | None
    notes: Counter[str]


def read_polygons(
    source: "Path | str | GeoDataFrame",
    grid: Grid,
    layer: str | None = None,
    *,
    only_nearby: bool = False,
    encoding: str | None = None,
) -> Polygons:
    """Read, validate and reproject the geometries of `source`.

    Args:
        source: A vector file, or a GeoDataFrame, which is not modified.
        grid: The target grid.
        layer: The layer name, for a file with several layers.
        only_nearby: Whether features outside the bounding box of `grid` are only counted, and not loaded.
        encoding: The text encoding of a file's attributes.
    """
    vector_layer = _open_layer(source, layer, encoding)
    path, info = vector_layer.path, vector_layer.info
    if not info["crs"]:
        is_file = isinstance(vector_layer, VectorLayer)
        raise make_missing_crs_error(path, "ogr2ogr -a_srs EPSG:<code>" if is_file else "set_crs(<code>)")
    crs = CRS.from_user_input(info["crs"])
    filter_bounds = _transform_grid_bounds(grid, crs) if only_nearby else None
    ids, wkb = vector_layer.read_geometries(filter_bounds)

    notes: Counter[str] = Counter()
    if isinstance(path, Path):
        notes['GeoJSON entries without the type "Feature", not read'] = count_skipped_features(path, info["features"])
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    is_polygon = (shapely.get_dimensions(geometries) == 2) & ~shapely.is_empty(geometries)
    if len(geometries) and not is_polygon.any():
        types = {"empty" if geometry is None or geometry.is_empty else geometry.geom_type for geometry in geometries}
        raise InputError(
            f"{path} must contain polygons, but contains: {format_list(sorted(types))}. "
            "Buffer points or lines to create polygons."
        )
    notes["features that are not polygons, skipped"] = int((~is_polygon).sum())
    geometries[~is_polygon] = None
    try:
        geometries = shapely.transform(geometries, lambda xy: np.column_stack(reproject_points(crs, grid.crs, *xy.T)))
    except CPLE_BaseError:
        raise make_disjoint_extent_error(path, crs, info["total_bounds"], grid) from None

    is_invalid = is_polygon & ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure", keep_collapsed=False)
    is_collection = shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION
    geometries[is_collection] = shapely.buffer(geometries[is_collection], 0)
    grid_box = shapely.box(*grid.bounds)
    is_inside = shapely.intersects(geometries, grid_box) & ~shapely.touches(geometries, grid_box)
    if not is_inside.any():
        raise make_disjoint_extent_error(path, crs, info["total_bounds"], grid)
    geometries[~is_inside] = None
    filtered_count = info["features"] - len(geometries)
    notes["polygons outside the scenes, skipped"] = int((is_polygon & ~is_inside).sum()) + filtered_count
    notes["invalid polygons, repaired"] = int((is_invalid & is_inside).sum())
    notes["multi-part polygons, each treated as one field"] = int((shapely.get_num_geometries(geometries) > 1).sum())
    return Polygons(vector_layer, geometries, ids, filter_bounds, +notes)


def hash_polygons(frame: "GeoDataFrame") -> str:
    """Return the SHA-256 digest of the content that `read_polygons` exposes. It is stable across processes.

    It covers the CRS, the row order, the feature ids, the 2D geometries, the name and type of each attribute, and the
    values of text and numeric attributes.
    """
    layer = FrameLayer(frame)
    ids, wkb = layer.read_geometries()
    digest = hashlib.sha256(repr((layer.info["crs"], layer.field_names, layer.info["ogr_types"])).encode())
    digest.update(repr(ids.tolist()).encode())
    for geometry in wkb:
        digest.update(geometry or b"\xff")  # WKB is self-delimiting, and never starts with this byte.
    for index, field_type in enumerate(layer.info["ogr_types"]):
        if field_type in LABEL_FIELD_TYPES:
            values = layer.read_attribute(index)
            digest.update(repr((values.dtype.name, values.tolist())).encode())
    return digest.hexdigest()


def make_missing_crs_error(source: Path | str, command: str) -> InputError:
    return InputError(
        f"{source} has no CRS, so it cannot be aligned with the scenes. Assign its CRS, for example with `{command}`."
    )


def make_disjoint_extent_error(source: Path | str, crs: CRS, bounds: Any, grid: Grid) -> InputError:
    def format_extent(extent: Any, extent_crs: CRS) -> str:
        if extent is None:
            return "empty"
        return f"{', '.join(f'{value:.8g}' for value in extent)} in {str(extent_crs)[:60]}"

    return InputError(
        f"{source} does not overlap the scenes.\nIts extent: {format_extent(bounds, crs)}\n"
        f"Extent of the scenes: {format_extent(grid.bounds, grid.crs)}\n"
        "Check that it covers this area, and that its CRS matches its coordinates."
    )


def _open_layer(source: Any, layer: str | None, encoding: str | None) -> VectorLayer | FrameLayer:
    if isinstance(source, str | os.PathLike):
        path = source if isinstance(source, Path) else Path(source)
        layer = choose_layer(path, layer, "file of polygons. Expected a GeoPackage, a shapefile or GeoJSON.")
        return VectorLayer(path, layer, encoding)
    if not is_geodataframe(source):
        raise InputError(f"Polygons must be a path or a GeoDataFrame, got {type(source).__name__}.")
    if layer is not None or encoding is not None:
        raise InputError("`layer` and `encoding` apply only to files, and the polygons are a GeoDataFrame. Omit them.")
    return FrameLayer(source)


def _transform_grid_bounds(grid: Grid, crs: CRS) -> Bounds | None:
    """Return the bounds of `grid` in `crs`, or None if they are not a valid box there, as across the antimeridian."""
    left, bottom, right, top = rasterio.warp.transform_bounds(grid.crs, crs, *grid.bounds)
    return (left, bottom, right, top) if 0 < right - left < np.inf and 0 < top - bottom < np.inf else None
