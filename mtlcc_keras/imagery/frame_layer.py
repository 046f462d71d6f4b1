"""Reading a GeoDataFrame through the interface of a vector file's layer. geopandas is an optional dependency."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import check_float_precision
from mtlcc_keras.imagery.vector_files import Bounds, check_label_type

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_OGR_TYPES = {
    **dict.fromkeys(["string", "empty", "mixed-integer"], "OFTString"),
    **dict.fromkeys(["integer", "boolean"], "OFTInteger64"),
    **dict.fromkeys(["floating", "mixed-integer-float", "decimal"], "OFTReal"),
    **dict.fromkeys(["datetime", "datetime64"], "OFTDateTime"),
    "date": "OFTDate",
    "time": "OFTTime",
    "bytes": "OFTBinary",
}
"""The OGR field type for each result of `pandas.api.types.infer_dtype`."""


def is_geodataframe(value: object) -> bool:
    """Return whether `value` is a GeoDataFrame, without importing geopandas."""
    geopandas = sys.modules.get("geopandas")
    return geopandas is not None and isinstance(value, geopandas.GeoDataFrame)


class FrameLayer:
    """A read-only view of a GeoDataFrame with the methods and attributes of `VectorLayer`.

    Feature ids are the index values if those are unique integers, and otherwise the row positions.
    """

    path = "The GeoDataFrame"
    """The subject of error messages, in which a `VectorLayer` has its file path."""
    name = "polygons"

    def __init__(self, frame: "GeoDataFrame") -> None:
        if not frame.columns.is_unique:
            duplicates = format_list(frame.columns[frame.columns.duplicated()].unique())
            raise InputError(f"{self.path} has duplicate column names: {duplicates}. Rename or drop them.")
        if frame.active_geometry_name not in frame.columns:
            raise InputError(f"{self.path} has no active geometry column. Select one with `set_geometry()`.")
        self.frame = frame
        self._geometries = np.array(frame.geometry.array, object)
        self._attributes = pd.DataFrame(frame).drop(columns=frame.active_geometry_name)
        self.field_names = [str(name) for name in self._attributes.columns]
        self.info: dict[str, Any] = {
            "driver": None,
            "crs": frame.crs.to_string() if frame.crs else None,
            "features": len(frame),
            "total_bounds": tuple(frame.total_bounds) if shapely.get_num_coordinates(self._geometries).any() else None,
            "ogr_types": [_infer_ogr_type(column) for _, column in self._attributes.items()],
        }

    def read_geometries(self, bounds: Bounds | None = None, *, force_2d: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the WKB of the features that intersect `bounds`."""
        index, rows = self.frame.index, self._select_rows(bounds)
        has_ids = pd.api.types.is_integer_dtype(index) and index.is_unique and not index.hasnans
        ids = index.to_numpy(np.int64)[rows] if has_ids else rows
        return ids, shapely.to_wkb(self._geometries[rows], output_dimension=2 if force_2d else 3)

    def read_attribute(self, index: int, bounds: Bounds | None = None, max_features: int | None = None) -> np.ndarray:
        """Return a copy of a text or numeric column in the order of `read_geometries`."""
        check_label_type(self.info["ogr_types"][index], self.describe_attribute(index))
        column = _decode_categories(self._attributes.iloc[self._select_rows(bounds)[:max_features], index])
        if pd.api.types.is_float_dtype(column):  # `check_values` needs the precision of the dtype.
            return column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), copy=True, na_value=np.nan)
        return np.where(column.isna(), np.array(None), column.to_numpy(object))

    def check_values(self, index: int, values: np.ndarray) -> None:
        """Raise `InputError` if `values` from `read_attribute` contain rounded codes."""
        check_float_precision(values, self.describe_attribute(index))

    def read_examples(self) -> Iterable[object]:
        """Yield the first value of each attribute, for error messages."""
        for _, column in self._attributes.items():
            yield str(column.iloc[0])[:80] if len(column) else "..."

    def read_table(self, *, return_fids: bool) -> tuple[dict[str, Any], pa.Table]:
        """Return the same as `VectorLayer.read_table`. A named or non-integer index becomes columns."""
        attributes, index = self._attributes, self.frame.index
        if index.names != [None] or not pd.api.types.is_integer_dtype(index):
            # After `set_index(drop=False)`, the columns contain the index already.
            is_redundant = all(name in attributes.columns for name in index.names)
            attributes = attributes.reset_index(drop=is_redundant, allow_duplicates=True)
        arrays = []
        for name, column in attributes.items():
            try:
                array = pa.array(_decode_categories(column), from_pandas=True)
            except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{self.path}, attribute {name!r}, cannot be written to a GeoPackage: {str(error)[:200]}\n"
                    "Convert the column to text or numbers, or drop it."
                ) from error
            arrays.append(array.cast(pa.string()) if pa.types.is_null(array.type) else array)
        geometry_name = str(self.frame.active_geometry_name)
        wkb = pa.array(self.read_geometries(force_2d=False)[1], pa.binary())
        geometry_types = set(self.frame.geom_type.dropna())
        is_uniform = len(geometry_types) == 1 and not shapely.has_z(self._geometries).any()
        metadata = {
            "crs": self.info["crs"],
            "geometry_name": geometry_name,
            "geometry_type": geometry_types.pop() if is_uniform else "Unknown",
        }
        return metadata, pa.table([*arrays, wkb], [*map(str, attributes.columns), geometry_name])

    def describe_attribute(self, index: int) -> str:
        return f"{self.path}, attribute {self.field_names[index]!r},"

    def _select_rows(self, bounds: Bounds | None) -> np.ndarray:
        if bounds is None:
            return np.arange(len(self._geometries))
        return np.flatnonzero(shapely.intersects(shapely.box(*bounds), self._geometries))


def _decode_categories(column: pd.Series) -> pd.Series:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    # A nullable dtype keeps integer categories exact if values are missing.
    categories = pd.array(column.cat.categories.to_numpy())
    return pd.Series(categories.take(column.cat.codes.to_numpy(), allow_fill=True))


def _infer_ogr_type(column: pd.Series) -> str:
    return _OGR_TYPES.get(pd.api.types.infer_dtype(_decode_categories(column)), "Object")
