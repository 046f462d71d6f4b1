"""Reading a reference sample: point coordinates and reference labels."""

import dataclasses
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mtlcc_keras.core.classes import check_class_count
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import check_float_precision, check_label_texts, format_label, normalize_column_name
from mtlcc_keras.imagery.grid import WGS84
from mtlcc_keras.imagery.vector_files import (
    LABEL_NAMES,
    VectorLayer,
    choose_layer,
    count_skipped_features,
    find_label_column,
)
from mtlcc_keras.tables.cells import NumberReader
from mtlcc_keras.tables.files import TableFile, is_table
from mtlcc_keras.tables.layout import TableLayout

_REFERENCE_COLUMN_NAMES = ("reference", "ref", "reference_class", "ref_class", "reference_label", "truth")
"""These take precedence over `class` and `label`, which probably hold the map class if a file has both."""

_GEOGRAPHIC_COLUMNS = (("lon", "lat"), ("longitude", "latitude"), ("long", "lat"), ("lng", "lat"))
_PROJECTED_COLUMNS = (("x", "y"), ("easting", "northing"))


@dataclasses.dataclass(frozen=True)
class ReferenceSample:
    """Points in `crs`. Missing coordinates are NaN, and missing labels are None. `notes` counts warnings."""

    xs: np.ndarray
    ys: np.ndarray
    crs: CRS
    labels: list[str | None]
    notes: Counter[str]


def read_reference(
    path: Path, map_crs: CRS, label_field: str | None, layer: str | None, crs: str | None, layout: TableLayout
) -> ReferenceSample:
    try:
        explicit_crs = CRS.from_user_input(crs) if crs else None
    except CRSError:
        raise InputError(f"`crs` must be a coordinate reference system such as EPSG:32632, but is {crs!r}.") from None
    if is_table(path):
        reference = _read_table(path, label_field, explicit_crs, map_crs, layout)
    else:
        reference = _read_vector_layer(path, label_field, explicit_crs, layer, layout.encoding)
    check_label_texts(reference.labels, str(path))
    check_class_count(len(set(reference.labels) - {None}), str(path))
    return reference


def _read_table(
    path: Path, label_field: str | None, crs: CRS | None, map_crs: CRS, layout: TableLayout
) -> ReferenceSample:
    expected_columns = [
        *itertools.chain(*_GEOGRAPHIC_COLUMNS, *_PROJECTED_COLUMNS),
        *_REFERENCE_COLUMN_NAMES,
        *LABEL_NAMES,
        label_field or "label",
    ]
    table_file = TableFile(path, expected_columns, layout.encoding)
    column_names = [normalize_column_name(name) for name in table_file.names]
    pair = next(
        (
            pair
            for pair in (_PROJECTED_COLUMNS + _GEOGRAPHIC_COLUMNS if crs else _GEOGRAPHIC_COLUMNS + _PROJECTED_COLUMNS)
            if {*pair} <= {*column_names}
        ),
        None,
    )
    if pair is None:
        raise InputError(
            f"{path} has no coordinate columns.\nExpected: the columns lon and lat, or x and y\n"
            f"Found: {format_list(table_file.names, 30)}\nRename the columns."
        )
    coordinate_batches = [np.empty((0, 2))]
    labels: list[str | None] = []
    number_reader = NumberReader(table_file, layout.decimal, Counter())
    columns = [
        *map(column_names.index, pair),
        find_label_column(path, table_file.names, label_field, _REFERENCE_COLUMN_NAMES),
    ]
    for line_numbers, (*coordinates, cells) in table_file.iterate_batches(columns):
        coordinate_batches.append(number_reader.read(dict(zip(pair, coordinates, strict=True)), line_numbers))
        if pa.types.is_floating(cells.type):
            check_float_precision(cells.to_numpy(zero_copy_only=False), str(path))
        labels += map(format_label, cells.to_pylist())
    xs, ys = np.concatenate(coordinate_batches).T
    is_nonempty = ~np.isnan(xs) | ~np.isnan(ys) | np.array(labels, bool)
    crs = crs or (WGS84 if pair in _GEOGRAPHIC_COLUMNS else map_crs)
    return ReferenceSample(
        xs[is_nonempty], ys[is_nonempty], crs, [labels[row] for row in np.flatnonzero(is_nonempty)], Counter()
    )


def _read_vector_layer(
    path: Path, label_field: str | None, crs: CRS | None, layer: str | None, encoding: str | None
) -> ReferenceSample:
    error_suffix = (
        "reference sample. With a map, pass points as a GeoPackage, a shapefile, GeoJSON or CSV. "
        "To score on a dataset, pass a run instead of the map."
    )
    source = VectorLayer(path, choose_layer(path, layer, error_suffix), encoding)
    if not (crs or source.info["crs"]):
        raise InputError(f"{path} has no CRS, so its points cannot be transformed to the map's. Specify it with `crs`.")
    field_index = find_label_column(path, source.field_names, label_field, _REFERENCE_COLUMN_NAMES)
    labels = source.read_attribute(field_index)
    source.check_values(field_index, labels)
    _, wkb = source.read_geometries()
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    geometries[shapely.is_empty(geometries)] = None
    if (shapely.get_dimensions(geometries) == 1).any():
        raise InputError(f"{path} must contain points, but contains lines. Provide one point for each observation.")
    is_polygon = shapely.get_dimensions(geometries) == 2
    geometries[is_polygon] = shapely.point_on_surface(geometries[is_polygon])
    points, feature_indices = shapely.get_parts(geometries, return_index=True)
    missing_indices = np.flatnonzero(shapely.is_missing(geometries))
    points, feature_indices = np.r_[points, geometries[missing_indices]], np.r_[feature_indices, missing_indices]
    notes = Counter(
        {
            "polygons were each replaced by an interior point. That is valid for plots around random points; a list of "
            "fields is not a random sample of the area, and biases the estimates": int(is_polygon.sum()),
            'GeoJSON entries lack the type "Feature" and were excluded': count_skipped_features(path, len(wkb)),
        }
    )
    crs = crs or CRS.from_user_input(source.info["crs"])
    return ReferenceSample(
        shapely.get_x(points),
        shapely.get_y(points),
        crs,
        [format_label(labels[index]) for index in feature_indices],
        notes,
    )
