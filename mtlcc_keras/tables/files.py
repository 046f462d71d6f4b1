"""CSV and Parquet files as batches of cells."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import normalize_column_name

WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
BATCH_ROWS = 250_000

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINES = 50
_MAX_CELL_LINES = 20
_CSV_BLOCK_CHARACTERS = 8 << 20
_ESTIMATED_CSV_ROW_BYTES = 80


class TableFile:
    """A Parquet file, or a CSV file with a comma, semicolon, tab or pipe separator and optional title lines.

    Args:
        path: The file. CSV may be compressed, as in `table.csv.gz`.
        expected_names: Column names. The header of a CSV file is the first line that contains the most of them.
        encoding: The text encoding of a CSV file. Defaults to UTF-8.

    Attributes:
        names: The column names, not normalized.
        separator: None for Parquet.
        estimated_rows: The row count: exact for Parquet, estimated from the file size for CSV.
    """

    def __init__(self, path: Path, expected_names: Collection[str], encoding: str | None = None) -> None:
        self.path = path
        self._encoding = encoding or "utf-8"
        self.separator: str | None = None
        if not path.is_file():
            raise InputError(
                f"Expected a CSV or Parquet file, and {path} {'is a directory' if path.exists() else 'is missing'}."
            )
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise InputError(f"{path} is a workbook. Save its sheet as CSV.")
        with self._translate_errors():
            if path.suffix.lower() in PARQUET_SUFFIXES:
                self.names: list[str] = pa.parquet.read_schema(path).names
                self.estimated_rows: int = pa.parquet.read_metadata(path).num_rows
            else:
                self._header_line_number, self.separator, self.names = self._find_header(
                    {*map(normalize_column_name, expected_names)}
                )
                compression_ratio = 4 if path.suffix in (".gz", ".bz2", ".zst") else 1
                self.estimated_rows = path.stat().st_size * compression_ratio // _ESTIMATED_CSV_ROW_BYTES

    def __str__(self) -> str:
        return str(self.path)

    def format_location(self, row_number: int) -> str:
        """Format the path and the 1-based line (CSV) or row (Parquet) number for a message."""
        return f"{self.path}, {'line' if self.separator else 'row'} {row_number}"

    def iterate_batches(self, column_indices: Sequence[int]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        """Yield the row numbers of each batch and its cells at `column_indices`. CSV cells are strings."""
        with self._translate_errors():
            yield from (
                self._iterate_csv_batches(column_indices)
                if self.separator
                else self._iterate_parquet_batches(column_indices)
            )

    def _find_header(self, expected_names: set[str]) -> tuple[int, str, list[str]]:
        with self._open_text() as file:
            lines = [line.removeprefix("\ufeff") for line in itertools.islice(file, _MAX_HEADER_LINES)]
        if not "".join(lines).strip():
            raise InputError(f"{self.path} is empty. Expected a header and rows; export the table again.")
        candidates = [
            (number, separator, [name.strip() for name in next(csv.reader([line], delimiter=separator))])
            for number, line in enumerate(lines, start=1)
            for separator in _SEPARATORS
        ]
        return max(
            candidates, key=lambda line: (len(expected_names & {*map(normalize_column_name, line[2])}), len(line[2]))
        )

    def _iterate_csv_batches(self, column_indices: Sequence[int]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        # Arrow's own streaming reader calls back into Python from its threads, which can abort the process at exit.
        blank_line_pattern = re.compile(rf"\n[ \t{self.separator}]+(?=\n|\Z)")
        line_number = self._header_line_number + 1
        with self._open_text() as file:
            for _ in range(self._header_line_number):
                file.readline()
            while block := file.read(_CSV_BLOCK_CHARACTERS) + file.readline():
                for _ in range(_MAX_CELL_LINES):
                    if block.count('"') % 2 == 0:
                        break
                    block += file.readline()
                cells = self._parse_block(
                    blank_line_pattern.sub("\n", "\n" + block)[1:] or "\n", column_indices, line_number
                )
                yield np.arange(line_number, line_number + len(cells[0])), cells
                line_number += block.count("\n")

    def _parse_block(self, block: str, column_indices: Sequence[int], line_number: int) -> list[pa.Array]:
        names = [str(index) for index in range(len(self.names))]
        content = pa.scalar(block).as_buffer()
        try:
            table = pa.csv.read_csv(
                content,
                pa.csv.ReadOptions(use_threads=False, block_size=content.size + 1, column_names=names),
                pa.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False),
                pa.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=[*{*map(str, column_indices)}]
                ),
            )
        except pa.ArrowInvalid as error:
            if not (match := re.search(r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", str(error))):
                raise
            raise InputError(
                f"{self.format_location(line_number + int(match[1]) - 1)}: expected {len(names)} cells separated by "
                f"{self.separator!r}, as in the header, got {match[2]}: {match[3][:80]!r}.\n"
                "Remove or complete the line, and quote cells that contain the separator."
            ) from None
        if block.count('"') % 2 and len(table) < block.count("\n"):
            location = self.format_location(line_number + len(table) - 1)
            raise InputError(f"{location} or an earlier line has an unterminated quote. Add the closing quote.")
        return [table[str(index)].combine_chunks() for index in column_indices]

    def _open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(pa.input_stream(self.path), self._encoding)

    def _iterate_parquet_batches(self, column_indices: Sequence[int]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        selected_names = [self.names[index] for index in column_indices]
        row = 1
        with pa.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(BATCH_ROWS, columns=sorted(set(selected_names)), use_threads=False):
                yield np.arange(row, row + len(batch)), [batch[name] for name in selected_names]
                row += len(batch)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (UnicodeError, LookupError, csv.Error, pa.ArrowInvalid, OSError) as error:
            if self.path.suffix.lower() in PARQUET_SUFFIXES:
                raise InputError(f"{self.path} cannot be read as Parquet: {error}\nExport it again.") from error
            raise InputError(
                f"{self.path} cannot be read as CSV text in {self._encoding}: {str(error)[:200]}\n"
                'Save it as "CSV UTF-8". For a table of series, you can instead pass `encoding`, such as cp1252.'
            ) from error


_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES}


def is_table(source: Path | str | pd.DataFrame) -> bool:
    """Whether `source` is a DataFrame or has the suffix of a table file."""
    if isinstance(source, pd.DataFrame):
        return True
    return any(suffix.lower() in _TABLE_SUFFIXES for suffix in Path(source).suffixes[-2:])
