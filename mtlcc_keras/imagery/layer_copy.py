"""Copying a layer into a GeoPackage with additional columns, or into a GeoDataFrame."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import shapely

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.frame_layer import FrameLayer
from mtlcc_keras.imagery.vector_files import PYOGRIO_ERRORS, VectorLayer

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


def rename_conflicts(names: Collection[str], new_names: Collection[str]) -> dict[str, str]:
    """Map each of `names` that case-insensitively equals one of the lower-case `new_names` to an unused name."""
    renamed: dict[str, str] = {}
    for name in names:
        if name.casefold() in new_names:
            renamed[name] = _find_unused_name(f"{name}_input", [*names, *new_names, *renamed.values()])
    return renamed


def _find_unused_name(name: str, used_names: Collection[str]) -> str:
    while any(name.casefold() == used_name.casefold() for used_name in used_names):
        name += "_"
    return name


class LayerCopy:
    """All features of `layer`, read and validated on construction. Curves are linearized."""

    def __init__(self, layer: VectorLayer | FrameLayer) -> None:
        self._source_path, self._name = layer.path, layer.name
        self._is_geopackage = layer.info["driver"] == "GPKG"
        self._metadata, self._table = layer.read_table(return_fids=self._is_geopackage)
        self._geometry_name = self._metadata["geometry_name"] or "wkb_geometry"
        try:
            geometries = shapely.from_wkb(self._table[self._geometry_name], on_invalid="ignore")
        except NotImplementedError:  # Shapely does not support curves.
            _, wkb = layer.read_geometries(force_2d=False)
            index = self._table.schema.get_field_index(self._geometry_name)
            self._table = self._table.set_column(index, self._table.field(index), pa.array(wkb, pa.binary()))
            geometries = shapely.from_wkb(wkb, on_invalid="ignore")
        self._geometry_type = self._metadata["geometry_type"]
        # A shapefile declares multipolygons as polygons, which a GeoPackage does not allow.
        has_collections = np.any(shapely.get_type_id(geometries) > shapely.GeometryType.POLYGON)
        if has_collections and not self._is_geopackage and not self._geometry_type.startswith("Multi"):
            self._geometry_type = "Unknown"

    def to_geodataframe(self) -> "GeoDataFrame":
        """Return the features with a default index and without a GeoPackage's FID column, as `read_file` does."""
        import geopandas

        fid_columns = [self._metadata["fid_column"]] if self._is_geopackage else []
        attributes = self._table.drop_columns([self._geometry_name, *fid_columns])
        # Without a nullable dtype, 64-bit ids in a column with nulls would be rounded to float64.
        frame = attributes.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        geometry_name = _find_unused_name("geometry", attributes.column_names)
        frame[geometry_name] = shapely.from_wkb(self._table[self._geometry_name], on_invalid="fix")
        return geopandas.GeoDataFrame(frame, geometry=geometry_name, crs=self._metadata["crs"])

    def write_geopackage(self, path: Path, columns: dict[str, pa.Array], description: str) -> dict[str, str]:
        """Write the features with `columns` appended, and return the new names of conflicting attributes.

        Raises:
            InputError: If a GeoPackage cannot store the attributes.
            OSError: If the file cannot be written, as on a full disk.
        """
        table = self._table
        renamed = rename_conflicts(table.column_names, columns)
        for old_name, new_name in renamed.items():
            index = table.schema.get_field_index(old_name)
            table = table.set_column(index, table.field(index).with_name(new_name), table[index])
        for name, column in columns.items():
            table = table.append_column(name, column)
        geometry_name = renamed.get(self._geometry_name, self._geometry_name)
        if self._is_geopackage:
            layer_options = {"FID": self._metadata["fid_column"], "GEOMETRY_NAME": geometry_name}
        else:
            layer_options = {
                "FID": _find_unused_name("fid", table.column_names),
                "GEOMETRY_NAME": _find_unused_name("geom", table.column_names),
            }
        # GDAL reports no error if the disk fills up while it closes a file, so it writes to memory.
        content = io.BytesIO()
        try:
            pyogrio.write_arrow(
                table,
                content,
                layer=self._name,
                driver="GPKG",
                geometry_name=geometry_name,
                geometry_type=self._geometry_type,
                crs=self._metadata["crs"],
                layer_options=layer_options | {"DESCRIPTION": description},
            )
        except PYOGRIO_ERRORS as error:
            raise InputError(
                f"{self._source_path} cannot be copied into a GeoPackage: {str(error)[-200:]}\n"
                "Rename or remove the attribute that causes this."
            ) from error
        path.write_bytes(content.getbuffer())
        return renamed
