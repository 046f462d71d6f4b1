"""A pandas DataFrame as batches of Arrow columns, with the interface of `TableFile`."""

import contextlib
import datetime as dt
import decimal
import functools
import hashlib
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.tables import files

DATAFRAME_NAME = "the DataFrame"
"""Replaces the file path in messages."""

_MAX_EXACT_FLOAT = 2**53


class TableFrame:
    """A read-only view of the columns and named index levels of a DataFrame. Geometry columns are excluded.

    Args:
        frame: A DataFrame or GeoDataFrame.
        bands: The names of the columns that will be parsed as numbers.
        date_format: The `strptime` format of text dates. Date objects in an object column are formatted with it.

    Attributes:
        names: The column names, converted to strings.
    """

    separator = None

    def __init__(self, frame: pd.DataFrame, bands: Collection[str] = (), date_format: str | None = None) -> None:
        columns = _list_columns(frame)
        geometries = {name: column for name, column in columns if _is_geometry(column)}
        self._geometry = geometries.get(
            getattr(frame, "active_geometry_name", ""), next(iter(geometries.values()), None)
        )
        self._columns = [column for _, column in columns if not _is_geometry(column)]
        self._index = frame.index
        self._bands = {*map(canonicalize_band, bands)}
        self._date_format = date_format
        self.names = [name for name, column in columns if not _is_geometry(column)]
        self.estimated_rows = len(frame)

    def __str__(self) -> str:
        return DATAFRAME_NAME

    def format_location(self, row_number: int) -> str:
        """Format the `iloc` position of a row for a message, and its index label if that differs."""
        label = self._index[row_number : row_number + 1].tolist()[0]
        text = f"({', '.join(map(str, label))})" if isinstance(label, tuple) else str(label)
        return f"{self}, row {row_number}" + ("" if text == str(row_number) else f" (index label {text})")

    def add_centroid_columns(self) -> None:
        """Append the geometry's centroids as the columns `lon` and `lat`, in degrees. No-op without a geometry."""
        if self._geometry is None:
            return
        import geopandas  # Optional dependency. It is installed if a column has the geometry dtype.

        if (crs := self._geometry.array.crs) is None:
            raise InputError(
                f"The geometry column of {self} has no CRS, so lon and lat cannot be computed from it. "
                "Call set_crs(), add lon and lat columns, or drop the geometry column."
            )
        centroids = geopandas.GeoSeries(shapely.centroid(self._geometry.to_numpy()), crs=crs).to_crs("EPSG:4326")
        self.names += ["lon", "lat"]
        self._columns += [centroids.x, centroids.y]

    def iterate_batches(self, column_indices: Sequence[int]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        """Yield the `iloc` positions of each batch of rows, and its cells in the columns at `column_indices`."""
        for start in range(0, self.estimated_rows, files.BATCH_ROWS):
            stop = min(start + files.BATCH_ROWS, self.estimated_rows)
            yield np.arange(start, stop), [self._read_cells(index, start, stop) for index in column_indices]

    def take_rows(self, column_index: int, row_numbers: np.ndarray) -> pd.Series:
        """Return a copy of one column at the positions `row_numbers`, in its original dtype and with a RangeIndex."""
        return self._columns[column_index].take(row_numbers).reset_index(drop=True)

    def _read_cells(self, column_index: int, start: int, stop: int) -> pa.Array:
        is_band = canonicalize_band(self.names[column_index]) in self._bands
        return _convert_to_arrow(self._columns[column_index].iloc[start:stop], is_band, self._date_format)


def compute_frame_hash(frame: pd.DataFrame) -> str:
    """Return a SHA-256 digest of the names and values of all columns and named index levels, in row order."""
    digest = hashlib.sha256(repr((len(frame), getattr(frame, "active_geometry_name", None))).encode())
    for name, column in _list_columns(frame):
        digest.update(repr((name, str(column.array.crs) if _is_geometry(column) else None)).encode())
        for start in range(0, len(column), files.BATCH_ROWS):
            batch = column.iloc[start : start + files.BATCH_ROWS]
            if _is_geometry(batch):
                cells = pa.array(shapely.to_wkb(batch.to_numpy()), pa.binary())
            else:
                cells = _convert_to_arrow(batch, is_band=True)
            digest.update(str(cells.type).encode())
            digest.update(np.asarray(cells.is_null()).tobytes())
            digest.update(pd.util.hash_array(cells.drop_null().to_numpy(zero_copy_only=False), categorize=False))
    return digest.hexdigest()


def _list_columns(frame: pd.DataFrame) -> list[tuple[str, pd.Series]]:
    """List the named index levels and the columns. A column takes precedence over a level of the same name."""
    columns = [(_format_column_name(name), column) for name, column in frame.items()]
    column_names = {name for name, _ in columns}
    levels = [
        (_format_column_name(name), frame.index.get_level_values(level).to_series(index=pd.RangeIndex(len(frame))))
        for level, name in enumerate(frame.index.names)
        if name is not None and _format_column_name(name) not in column_names
    ]
    return levels + columns


def _format_column_name(name: Hashable) -> str:
    """Convert a column label to a string. The non-empty levels of a MultiIndex label are joined with underscores."""
    return "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


def _is_geometry(column: pd.Series) -> bool:
    return column.dtype.name == "geometry"


def _convert_to_arrow(column: pd.Series, is_band: bool, date_format: str | None = None) -> pa.Array:
    """Convert `column` to a numeric, temporal or string array. Other and mixed types are formatted as strings."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.remove_unused_categories()
        codes = column.cat.codes.to_numpy()
        categories = _convert_to_arrow(column.cat.categories.to_series(), is_band, date_format)
        return categories.take(pa.array(codes, mask=codes < 0))
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind in "iufM" or pd.api.types.infer_dtype(column) in ("string", "floating"):
        with contextlib.suppress(pa.ArrowException, UnicodeError):
            cells = pa.array(column, from_pandas=True)
            return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    format_cell = functools.partial(_format_cell, is_band=is_band, date_format=date_format)
    texts = [None if is_null else format_cell(cell) for cell, is_null in zip(column, column.isna(), strict=True)]
    return pa.array(texts, pa.string())


def _format_cell(cell: object, is_band: bool, date_format: str | None) -> str:
    if isinstance(cell, np.datetime64):
        cell = pd.Timestamp(cell)
    if isinstance(cell, dt.date):
        return cell.strftime(date_format or "%Y-%m-%d")
    if isinstance(cell, float | np.floating | decimal.Decimal) and (number := decimal.Decimal(str(cell))).is_finite():
        if abs(number) < _MAX_EXACT_FLOAT and number == int(number):
            return str(int(number))
        if is_band:
            # 1.234 becomes 1234e-3, which is independent of the decimal separator of the table's text cells.
            sign, digits, exponent = number.as_tuple()
            return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    encoded = cell if isinstance(cell, bytes) else str(cell).encode(errors="backslashreplace")
    return encoded.decode(errors="backslashreplace")


TableSource = files.TableFile | TableFrame
