"""A long table, validated and grouped by id on disk."""

import math
import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtlcc_keras.core.bands import SENTINEL2_BANDS, canonicalize_band, find_band_indices, is_sentinel2
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import check_float_precision, format_label, normalize_column_name
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.core.radiometry import (
    OffsetRule,
    Reference,
    check_radiometry,
    resolve_offset,
    summarize_dates,
)
from mtlcc_keras.core.records import Level
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.tables.cells import DateReader, NumberReader, ScaleReader, convert_to_text, find_first_true
from mtlcc_keras.tables.files import TableFile
from mtlcc_keras.tables.frames import TableFrame, TableSource
from mtlcc_keras.tables.layout import TableLayout

SERIES_ROLES = ("id", "date", "season")
TRAINING_ROLES = (*SERIES_ROLES, "label", "split", "group", "lon", "lat")

_REQUIRED_ROLES = ("id", "date", "label")
_COLUMN_ALIASES = {"date": ("doa", "system:time_start"), "lon": ("longitude",), "lat": ("latitude",)}

BUCKET_ROWS = 250_000

_MAX_BUCKET_COUNT = 1024
_MIN_SAMPLE_ROWS = 100_000
_TEXT_ROLES = ("season", "label", "split", "group")
_MAX_ABSOLUTE_DEGREES = {"lon": 360, "lat": 90}
_ROUNDED_ID_PATTERN = r"^\d[.,]\d{1,5}E\+\d\d$"


class BucketStore:
    """Rows partitioned by a hash of `id`, in an unlinked temporary file that the OS reclaims when the process ends."""

    def __init__(self, bucket_count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._chunks: list[list[tuple[int, int]]] = [[] for _ in range(bucket_count)]

    def add_rows(self, rows: pa.RecordBatch) -> None:
        ids = rows["id"].dictionary_encode()
        hashes = pd.util.hash_array(ids.dictionary.to_numpy(zero_copy_only=False), categorize=False)
        row_buckets = (hashes % len(self._chunks)).astype(np.uint16)[ids.indices.to_numpy()]
        rows = rows.take(np.argsort(row_buckets, kind="stable"))
        sizes = np.bincount(row_buckets)
        starts = np.cumsum(sizes) - sizes
        self._schema = rows.schema
        for bucket_index in np.flatnonzero(sizes):
            chunk = rows.slice(starts[bucket_index], sizes[bucket_index]).serialize()
            self._chunks[bucket_index].append((self._file.seek(0, os.SEEK_END), self._file.write(chunk)))

    def list_nonempty(self) -> list[int]:
        return [bucket_index for bucket_index, chunks in enumerate(self._chunks) if chunks]

    def read_bucket(self, bucket_index: int) -> pa.Table:
        batches = []
        with self._lock:
            for offset, size in self._chunks[bucket_index]:
                self._file.seek(offset)
                batches.append(pa.ipc.read_record_batch(self._file.read(size), self._schema))
        return pa.Table.from_batches(batches).combine_chunks()


def get_column_names(layout: TableLayout, role: str) -> tuple[str, ...]:
    """Return the accepted column names for `role`, in order of precedence."""
    configured_name = getattr(layout, f"{role}_column")
    return (role, *_COLUMN_ALIASES.get(role, ())) if configured_name in (None, "") else (str(configured_name),)


def _open_source(
    table: Path | pd.DataFrame, layout: TableLayout, bands: Sequence[str], roles: Sequence[str]
) -> TableSource:
    if not isinstance(table, pd.DataFrame):
        expected_names = [name for role in roles for name in get_column_names(layout, role)]
        return TableFile(table, [*expected_names, *bands], layout.encoding)
    source = TableFrame(table, bands, layout.date_format)
    coordinate_keys = {
        normalize_column_name(name) for role in _MAX_ABSOLUTE_DEGREES for name in get_column_names(layout, role)
    }
    has_coordinates = not coordinate_keys.isdisjoint(map(normalize_column_name, source.names))
    if "lon" in roles and not has_coordinates and layout.lon_column is None and layout.lat_column is None:
        source.add_centroid_columns()
    return source


def find_role_columns(source: TableSource, layout: TableLayout, roles: Sequence[str]) -> dict[str, int]:
    """Return the column index of each role. Optional roles without a column are omitted."""
    keys = [normalize_column_name(name) for name in source.names]
    column_indices = {}
    for role in roles:
        names = get_column_names(layout, role)
        if key := next((key for key in map(normalize_column_name, names) if key in keys), None):
            _check_unique_column(source, keys, key)
            column_indices[role] = keys.index(key)
        elif role in _REQUIRED_ROLES or getattr(layout, f"{role}_column") not in (None, ""):
            raise InputError(
                f"{source} has no column {names[0]!r}.\nExpected: a long table, with one row for each id and date\n"
                f"Found: {format_list(source.names, 30)}\nRename the column, or specify it with `{role}_column`."
            )
    if ("lon" in column_indices) != ("lat" in column_indices):
        raise InputError(
            f"{source} has only one of the columns lon and lat. Found: {format_list(source.names, 30)}\n"
            "Specify the other with `lon_column` or `lat_column`, or remove this one."
        )
    return column_indices


def find_band_columns(
    source: TableSource, requested_bands: Sequence[str] | None, roles: dict[str, int]
) -> dict[str, int]:
    """Return the column index of each requested band. Defaults to all Sentinel-2 bands, ordered by wavelength."""
    keys = [canonicalize_band(name.strip('"')) for name in source.names]
    bands = (
        [band for band in SENTINEL2_BANDS if band in keys]
        if requested_bands is None
        else [*map(canonicalize_band, requested_bands)]
    )
    if not bands:
        raise InputError(
            f"{source} has no column with a Sentinel-2 band name, such as B2 or B02.\n"
            f"Found: {format_list(source.names, 30)}\nList the band columns in `bands`, such as RED,NIR,NDVI."
        )
    column_indices = dict(zip(bands, find_band_indices(bands, keys, source), strict=True))
    for band in bands:
        _check_unique_column(source, keys, band)
    if conflicting_roles := [role for role, index in roles.items() if index in column_indices.values()]:
        raise InputError(
            f"The {conflicting_roles[0]} column of {source} cannot also be a band. Remove it from `bands`."
        )
    return column_indices


def _check_unique_column(source: TableSource, keys: list[str], key: str) -> None:
    if len(duplicates := [name for name, other in zip(source.names, keys, strict=True) if other == key]) > 1:
        raise InputError(f"{source} has more than one column for {key}: {format_list(duplicates)}. Keep one of them.")


class LongTable:
    """Reads and validates a table in one pass, and partitions it so that all rows of an id are in the same bucket.

    Args:
        table: A CSV file, Parquet file or DataFrame.
        layout: Column names and parsing options.
        bands: The band columns. Defaults to all with a Sentinel-2 name.
        roles: The other columns to read.
        reference: Statistics of a run's training data, for the radiometric check.

    Attributes:
        source: The input. Its string form names it in messages.
        id_column_index: The index of the id column in `source`.
        roles: The requested roles for which the table has a column.
        level: L1C if there is a column for B10, which L2A lacks; otherwise None.
        bucket_indices: The non-empty buckets, for `read_rows`.
        notes: Counts of the dropped rows and values, by description.
    """

    def __init__(
        self,
        table: Path | pd.DataFrame,
        layout: TableLayout,
        bands: Sequence[str] | None = None,
        roles: Sequence[str] = SERIES_ROLES,
        reference: Reference | None = None,
    ) -> None:
        self.source = _open_source(table, layout, bands or SENTINEL2_BANDS, roles)
        role_columns = find_role_columns(self.source, layout, roles)
        band_columns = find_band_columns(self.source, bands, role_columns)
        self.id_column_index = role_columns["id"]
        self.roles, self.bands = tuple(role_columns), tuple(band_columns)
        self.level: Level | None = "L1C" if "B10" in map(canonicalize_band, self.source.names) else None
        self.notes: Counter[str] = Counter()
        self._nodata = layout.nodata
        self._number_reader = NumberReader(self.source, layout.decimal, self.notes)
        self._scale_reader = ScaleReader(self.source, self.bands, layout.scale, self.notes)
        self._date_reader = DateReader(self.source, layout.date_format)
        self._has_value = np.zeros(len(self.bands), bool)
        self._buckets = BucketStore(min(math.ceil(self.source.estimated_rows / BUCKET_ROWS) or 1, _MAX_BUCKET_COUNT))

        name = self.source if isinstance(table, pd.DataFrame) else table.name
        with track_progress(f"Reading {name}", self.source.estimated_rows) as advance:
            for row_numbers, cells in self.source.iterate_batches([*role_columns.values(), *band_columns.values()]):
                self._add_batch(row_numbers, dict(zip([*self.roles, *self.bands], cells, strict=True)))
                advance(len(row_numbers))

        self.bucket_indices = self._buckets.list_nonempty()
        if not self.bucket_indices:
            raise InputError(f"{self.source} has no row with an id and a date. Expected at least one observation.")
        self._dates = self._date_reader.parse_dates()
        self._encoded_dates = encode_dates(self._dates.astype("M8[D]").tolist())
        if empty_bands := [band for band, has_value in zip(self.bands, self._has_value, strict=True) if not has_value]:
            raise InputError(
                f"{self.source} has no valid value in the column(s) {format_list(empty_bands)}. "
                "Export the table again, or prepare and train with only the other bands in `bands`."
            )
        self._offset_rule = self._check_radiometry(layout, reference)

    def read_rows(self, bucket_index: int) -> tuple[pd.DataFrame, np.ndarray]:
        """Read the rows of one bucket, in input order.

        Returns:
            A frame with a column for each role (text as categoricals), `row_number`, and `observed` (has a value).
            The values, `(rows, bands)` float32 in which NaN is missing. The frame's index is the row index into them.
        """
        bucket = self._buckets.read_bucket(bucket_index)
        dates, values = self._extract_observations(bucket)
        if self._offset_rule.offset:
            is_spectral = np.array([is_sentinel2(band) for band in self.bands])
            values = values - self._offset_rule.get_offsets(dates).astype(np.float32)[:, None] * is_spectral
        frame = bucket.drop_columns("values").to_pandas(strings_to_categorical=True, use_threads=False)
        frame["date"] = self._dates.astype("M8[s]")[frame["date"]]
        for role in set(_TEXT_ROLES) & set(self.roles):
            frame[role] = frame[role].map(format_label, na_action="ignore").astype("category")
        if "season" in frame and (lacks_season := frame["season"].isna()).any():
            raise InputError(
                f"{self.source.format_location(frame['row_number'][lacks_season].min())} has no season. "
                "Set the season of every row, or remove the column to infer seasons from the dates."
            )
        return frame, values

    def _extract_observations(self, bucket: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the dates (YYYYMMDD) and the values of `bucket`, before offset subtraction."""
        values = bucket["values"].chunk(0).flatten().to_numpy().reshape(-1, len(self.bands))
        return self._encoded_dates[bucket["date"].to_numpy()], values

    def _check_radiometry(self, layout: TableLayout, reference: Reference | None) -> OffsetRule:
        """Check the first buckets, which are a random sample of the ids, and return the offset rule."""
        observations = []
        for bucket_index in self.bucket_indices:
            observations.append(self._extract_observations(self._buckets.read_bucket(bucket_index)))
            if sum(len(dates) for dates, _ in observations) >= _MIN_SAMPLE_ROWS:
                break
        samples = summarize_dates(self.bands, *map(np.concatenate, zip(*observations, strict=True)))
        rule = resolve_offset(samples, self.source, layout.offset, layout.offset_from)
        check_radiometry(
            [sample.subtract(int(rule.get_offsets(sample.date))) for sample in samples] if rule.offset else samples,
            self.source,
            reference,
            scale_stated=layout.scale is not None,
            offset_stated=layout.offset is not None,
        )
        dates = np.unique(self._encoded_dates)
        self.notes["dates had an offset, which was removed"] += int(np.count_nonzero(rule.get_offsets(dates)))
        return rule

    def _add_batch(self, row_numbers: np.ndarray, cells: dict[str, pa.Array]) -> None:
        cells = {name: _decode_dictionary(column) for name, column in cells.items()}
        for role in ("id", "label", "group"):
            if role in cells and pa.types.is_floating(cells[role].type):
                check_float_precision(cells[role].to_numpy(zero_copy_only=False), f"{self.source}, column {role},")
        cells |= {"id": convert_to_text(cells["id"]), "date": self._date_reader.normalize_cells(cells["date"])}
        if cells["date"].null_count:
            has_date = cells["date"].is_valid()
            has_content = np.any([convert_to_text(cells[name]).is_valid() for name in ("id", *self.bands)], axis=0)
            self.notes["rows without a date were left out"] += int((has_content & ~np.asarray(has_date)).sum())
            row_numbers = row_numbers[np.asarray(has_date)]
            cells = {name: column.filter(has_date) for name, column in cells.items()}
        if not len(row_numbers):
            return
        self._check_ids(cells["id"], row_numbers)

        values = self._number_reader.read({band: cells[band] for band in self.bands}, row_numbers)
        if self._nodata is not None:
            is_nodata = values == self._nodata
            self.notes["values equal to the nodata value are missing"] += int(is_nodata.sum())
            values[is_nodata] = np.nan
        self._scale_reader.scale_in_place(values, row_numbers)
        is_valid = ~np.isnan(values)
        self._has_value |= is_valid.any(axis=0)
        columns = {
            "id": cells["id"],
            "date": self._date_reader.encode_strings(cells["date"], row_numbers),
            "row_number": row_numbers,
            "observed": is_valid.any(axis=1),
            "values": pa.FixedSizeListArray.from_arrays(values.astype(np.float32, order="C").ravel(), len(self.bands)),
        }
        columns |= {role: convert_to_text(cells[role]) for role in _TEXT_ROLES if role in cells}
        columns |= {
            role: self._parse_degrees(role, cells[role], row_numbers) for role in _MAX_ABSOLUTE_DEGREES if role in cells
        }
        self._buckets.add_rows(pa.record_batch(columns))

    def _check_ids(self, ids: pa.Array, row_numbers: np.ndarray) -> None:
        if (row := find_first_true(ids.is_null())) is not None:
            raise InputError(
                f"{self.source.format_location(row_numbers[row])} has a date and no id. Set its id, or remove the row."
            )
        if (row := find_first_true(pc.match_substring_regex(ids, _ROUNDED_ID_PATTERN))) is not None:
            raise InputError(
                f"{self.source.format_location(row_numbers[row])}: the id {ids[row]} was rounded by a spreadsheet, so "
                "distinct ids may have been merged. Export the table again with ids as text."
            )

    def _parse_degrees(self, role: str, cells: pa.Array, row_numbers: np.ndarray) -> np.ndarray:
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            cells = pc.replace_substring(cells, ",", ".")  # Degrees never contain a thousands separator.
        degrees = NumberReader(self.source, ".", self.notes).read({role: cells}, row_numbers)[:, 0]
        if (is_out_of_range := np.abs(degrees) > _MAX_ABSOLUTE_DEGREES[role]).any():
            row = is_out_of_range.argmax()
            raise InputError(
                f"{self.source.format_location(row_numbers[row])}: expected degrees in column {role}, got "
                f"{degrees[row]:g}. Convert the coordinates to EPSG:4326, or remove the columns."
            )
        return degrees


def _decode_dictionary(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
