"""Parsing table cells as text, numbers, dates and reflectance."""

import contextlib
import datetime as dt
import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, is_sentinel2
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import EMPTY_CELLS
from mtlcc_keras.core.radiometry import ABSORPTION_BANDS, MAX_FRACTION, get_scale_factor, is_fraction, is_out_of_range
from mtlcc_keras.tables.frames import TableSource

_NULL_STRING = pa.scalar(None, pa.string())
_ERROR_VALUE_PATTERN = r"(?i)^(#[^ ]+[!?]|#NV|[+-]?inf(inity)?|nan|none|-|\.)$"
"""Spreadsheet error values such as #DIV/0!, and other placeholders for a missing number."""
_THOUSANDS_SEPARATORS = " \u00a0\u202f'\u2019"

_TIME_SUFFIX_PATTERN = r"(,? +|T)\d\d?:\d\d.*$|T\d{6}.*$"
_UNAMBIGUOUS_FORMATS = (
    *(f"%Y{separator}%m{separator}%d" for separator in "-/._"),
    "%d.%m.%Y",
    *(
        date_format.replace("%b", month)
        for date_format in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
        for month in ("%b", "%B")
    ),
)
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d-%m-%Y")
_MONTH_FIRST_FORMATS = ("%m/%d/%Y", "%m-%d-%Y")
_VALID_YEARS = range(1972, 2100)
_SPREADSHEET_EPOCH = dt.date(1899, 12, 30)
_UNIX_EPOCH = dt.date(1970, 1, 1)


def convert_to_text(cells: pa.Array) -> pa.Array:
    """Convert `cells` to trimmed strings, with null for empty cells. Integral floats are formatted as integers."""
    if pa.types.is_floating(cells.type):
        with contextlib.suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string())
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(EMPTY_CELLS)), _NULL_STRING, text)


def find_first_true(mask: pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else index


def _is_number(text: pa.Array, decimal: str) -> pa.Array:
    thousands = _THOUSANDS_SEPARATORS + ("," if decimal == "." else ".")
    integer_part = rf"(\d+|[1-9]\d?\d?([{thousands}]\d\d\d)+)"
    return pc.match_substring_regex(text, rf"^[+-]?({integer_part}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$")


class NumberReader:
    """Parses the numbers of one table. If `decimal` is None, the first unambiguous cell determines the separator."""

    def __init__(self, source: TableSource, decimal: str | None, notes: Counter[str]) -> None:
        self._source = source
        self._decimal = decimal
        self._notes = notes

    def read(self, columns: Mapping[str, pa.Array], row_numbers: np.ndarray) -> np.ndarray:
        """Return `(rows, columns)` float64, with NaN for cells without a finite number."""
        texts = {name: convert_to_text(cells) for name, cells in columns.items() if not _is_numeric(cells)}
        self._decimal = self._decimal or self._detect_decimal(texts, row_numbers)
        values = np.empty((len(row_numbers), len(columns)), order="F")
        for index, (name, cells) in enumerate(columns.items()):
            numbers = (
                self._parse_numbers(texts[name], name, row_numbers)
                if name in texts
                else cells.cast(pa.float64(), safe=False)
            )
            values[:, index] = numbers.to_numpy(zero_copy_only=False)
        is_infinite = np.isinf(values)
        self._notes["cells with an error or infinity are missing"] += int(is_infinite.sum())
        values[is_infinite] = np.nan
        return values

    def _detect_decimal(self, texts: Mapping[str, pa.Array], row_numbers: np.ndarray) -> str | None:
        ambiguous_cell = None
        for name, text in texts.items():
            is_valid_with_point, is_valid_with_comma = _is_number(text, "."), _is_number(text, ",")
            if (row := find_first_true(pc.xor(is_valid_with_point, is_valid_with_comma))) is not None:
                return "." if is_valid_with_point[row].as_py() else ","
            # In Parquet, DataFrames and comma-delimited CSV, a point is assumed to be the decimal separator.
            ambiguous_pattern = "," if self._source.separator in (",", None) else "[,.]"
            is_ambiguous = pc.and_(is_valid_with_point, pc.match_substring_regex(text, ambiguous_pattern))
            if ambiguous_cell is None and (row := find_first_true(is_ambiguous)) is not None:
                location = self._source.format_location(row_numbers[row])
                ambiguous_cell = f"{location}: {text[row].as_py()!r} in column {name}"
        if ambiguous_cell:
            raise InputError(
                f'{ambiguous_cell} has an ambiguous decimal separator. Pass `decimal="."` or `decimal=","`'
            )
        # A point that is parsed as the decimal separator in this batch must have that meaning in all later batches.
        return "." if any(pc.match_substring(text, ".").true_count for text in _select_numbers(texts)) else None

    def _parse_numbers(self, text: pa.Array, name: str, row_numbers: np.ndarray) -> pa.Array:
        decimal = self._decimal or "."
        if decimal == ".":
            with contextlib.suppress(pa.ArrowInvalid):
                return text.cast(pa.float64())
        is_error = pc.match_substring_regex(text, _ERROR_VALUE_PATTERN)
        self._notes["cells with an error or infinity are missing"] += is_error.true_count
        text = pc.replace_substring(pc.if_else(is_error, _NULL_STRING, text), "\u2212", "-")
        if (row := find_first_true(pc.invert(_is_number(text, decimal)))) is not None:
            raise InputError(
                f"{self._source.format_location(row_numbers[row])}: expected a number such as 12{decimal}5 in "
                f"column {name}, got {text[row].as_py()!r}.\n"
                "Correct or clear the cell, or remove the row if it is not an observation."
            )
        ungrouped_text = pc.replace_substring_regex(text, rf"[^\d{decimal}eE+-]", "")
        return pc.replace_substring(ungrouped_text, decimal, ".").cast(pa.float64())


def _select_numbers(texts: Mapping[str, pa.Array]) -> list[pa.Array]:
    return [text.filter(_is_number(text, ".")) for text in texts.values()]


def _is_numeric(cells: pa.Array) -> bool:
    return pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)


class DateReader:
    """Dictionary-encodes date strings batch by batch, and parses them once all batches have been read."""

    def __init__(self, source: TableSource, date_format: str | None) -> None:
        self._source = source
        self._date_format = date_format
        self._codes: dict[str, int] = {}
        self._first_row_numbers: dict[str, int] = {}

    def normalize_cells(self, cells: pa.Array) -> pa.Array:
        """Convert `cells` to date strings, with null for empty cells. A timestamp yields its local date."""
        if pa.types.is_temporal(cells.type):
            self._date_format = None
            cells = cells.cast(pa.date32(), safe=False)
        encoded = cells.dictionary_encode()
        text = convert_to_text(encoded.dictionary)
        return (text if self._date_format else pc.replace_substring_regex(text, _TIME_SUFFIX_PATTERN, "")).take(
            encoded.indices
        )

    def encode_strings(self, text: pa.Array, row_numbers: np.ndarray) -> np.ndarray:
        """Return each string's index into the result of `parse_dates`. `text` must not contain nulls."""
        encoded = text.dictionary_encode()
        indices, date_strings = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
        if any(date_string not in self._codes for date_string in date_strings):
            for date_string, row in zip(date_strings, np.unique(indices, return_index=True)[1], strict=True):
                self._codes.setdefault(date_string, len(self._codes))
                self._first_row_numbers.setdefault(date_string, row_numbers[row])
        return np.array([self._codes[date_string] for date_string in date_strings], np.int32)[indices]

    def parse_dates(self) -> np.ndarray:
        """Return the date of each code, as datetime64[D]."""
        if self._date_format:
            return self._validate_dates({text: _parse_date(text, (self._date_format,)) for text in self._codes})
        unambiguous = {
            text: _parse_numeric_date(text) or _parse_date(text, _UNAMBIGUOUS_FORMATS) for text in self._codes
        }
        day_first, month_first = (
            {text: date or _parse_date(text, formats) for text, date in unambiguous.items()}
            for formats in (_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS)
        )
        if all(day_first.values()) and all(month_first.values()) and day_first != month_first:
            text = next(text for text in unambiguous if day_first[text] != month_first[text])
            separator = "/" if "/" in text else "-"
            location = self._source.format_location(self._first_row_numbers[text])
            raise InputError(
                f"{location}: the date {text!r} is ambiguous: it may be "
                f"{day_first[text]} or {month_first[text]}, and no other date disambiguates it.\n"
                f'Pass `date_format="%d{separator}%m{separator}%Y"` or `date_format="%m{separator}%d{separator}%Y"`.'
            )
        return self._validate_dates(max(day_first, month_first, key=lambda dates: sum(map(bool, dates.values()))))

    def _validate_dates(self, dates: dict[str, dt.date | None]) -> np.ndarray:
        for text, date in dates.items():
            if date is None:
                raise InputError(
                    f"{self._source.format_location(self._first_row_numbers[text])}: expected a date such as "
                    f"{dt.date(2018, 3, 31).strftime(self._date_format or '%Y-%m-%d')}, got {text!r}.\n"
                    "Use one format for all dates. Specify a non-standard one with `date_format`, such as %d/%m/%y."
                )
        return np.array(list(dates.values()), "M8[D]")


def _parse_date(text: str, formats: tuple[str, ...]) -> dt.date | None:
    for date_format in formats:
        try:
            date = dt.datetime.strptime(text, date_format).date()
        except (ValueError, re.error):
            continue
        return date if date.year in _VALID_YEARS else None
    return None


def _parse_numeric_date(text: str) -> dt.date | None:
    """Parse YYYYMMDD, a spreadsheet serial date or Unix milliseconds. Their value ranges are disjoint."""
    if re.fullmatch(r"\d{8}(\.0+)?", text):
        return _parse_date(text[:8], ("%Y%m%d",))
    if re.fullmatch(r"[3-5]\d{4}([.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + dt.timedelta(int(text[:5]))
    if re.fullmatch(r"[12]\d{12}(\.0+)?|[12]\.\d{7,}[eE]\+?12", text):
        return _UNIX_EPOCH + dt.timedelta(milliseconds=float(text))
    return None


class ScaleReader:
    """Converts Sentinel-2 bands to reflectance x 10000. Raises `InputError` if rows have different scales.

    Args:
        scale: The value that represents a reflectance of 1. If None, 1 or 10000 is detected from the values.
    """

    def __init__(self, source: TableSource, bands: Sequence[str], scale: float | None, notes: Counter[str]) -> None:
        self._source = source
        self._factor = None if scale is None else get_scale_factor(scale)
        self._notes = notes
        self._band_indices = [index for index, band in enumerate(bands) if is_sentinel2(band)]
        self._bands = [bands[index] for index in self._band_indices]
        self._first_row_numbers: dict[int, int] = {}

    def scale_in_place(self, values: np.ndarray, row_numbers: np.ndarray) -> None:
        """Scale and mask `(rows, bands)` column by column, because a copy of the batch would exceed the CPU cache."""
        if not self._band_indices or not len(values):
            return
        bands = [values[:, index] for index in self._band_indices]
        # An identical extreme value in all bands is a fill value, unless it results from clipping at 10000.
        first_band = bands[0]
        is_fill_row = (len(bands) > 2) & ((first_band < 0) | ((first_band >= 9999) & (first_band != REFLECTANCE_SCALE)))
        for band in bands[1:]:
            is_fill_row &= band == first_band
        for band in bands:
            # Values that are out of range at scale 10000 are so at any smaller scale. Mask them before detection.
            self._mask_values(band, is_fill_row | (band == 0) | is_out_of_range(band * min(self._factor or 1, 1)))
        if (factor := self._factor or get_scale_factor(self._detect_scale(bands, row_numbers))) != 1:
            for band in bands:
                band *= factor
                self._mask_values(band, is_out_of_range(band))

    def _mask_values(self, band: np.ndarray, is_missing: np.ndarray) -> None:
        self._notes["Sentinel-2 values of 0 or a fill value such as -9999 are missing"] += int(is_missing.sum())
        band[is_missing] = np.nan

    def _detect_scale(self, bands: list[np.ndarray], row_numbers: np.ndarray) -> float:
        row_maxima = functools.reduce(np.fmax, bands)
        validity_masks = [
            ~np.isnan(band) for name, band in zip(self._bands, bands, strict=True) if name not in ABSORPTION_BANDS
        ]
        is_informative = np.any(validity_masks, axis=0) if validity_masks else True
        rows_by_scale = {1: is_informative & is_fraction(row_maxima), REFLECTANCE_SCALE: row_maxima >= MAX_FRACTION}
        for scale, rows in rows_by_scale.items():
            if rows.any():
                self._first_row_numbers.setdefault(scale, row_numbers[rows.argmax()])
        if len(self._first_row_numbers) > 1:
            raise InputError(
                f"{self._source.format_location(self._first_row_numbers[1])} has reflectance as 0 to 1, and "
                f"{self._source.format_location(self._first_row_numbers[REFLECTANCE_SCALE])} has larger values.\n"
                "Convert all rows to one scale. If they already have one, pass `scale=1` or `scale=10000`."
            )
        return next(iter(self._first_row_numbers), 1)
