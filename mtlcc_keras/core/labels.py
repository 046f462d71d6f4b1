"""Normalization and validation of labels and column names."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from mtlcc_keras.core.classes import Label
from mtlcc_keras.core.errors import InputError

EMPTY_CELLS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
"""The null markers of R, pandas, databases and spreadsheets."""

_INTEGER_PATTERN = re.compile(r"([+-]?\d+)(?:[.,]0{1,2}|\.0+)?")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d(?:[.,](\d+))?([eE])\+(\d\d)")
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#\S+[!?]|#\w/\w|#NV|#{3,}|Err:\d{3}|-?[Ii]nf(inity)?")
"""Matches #DIV/0!, #NAME?, #N/A and their localized forms, the column overflow marker ###, and infinity."""


def format_label(value: object) -> str | None:
    """Return the canonical string of `value`, or None if it is empty. 3, 3.0 and " 03" all become "3"."""
    if pd.isna(value):
        return None
    if isinstance(value, str) and _SCIENTIFIC_NOTATION_PATTERN.fullmatch(value) and not _is_rounded(value):
        number = float(value.replace(",", "."))
        value = number if number.is_integer() else value
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", " ".join(str(value).replace("\0", " ").split()))
    if match := _INTEGER_PATTERN.fullmatch(text):
        return str(int(match[1]))
    return None if text in EMPTY_CELLS else text


def normalize_labels(values: Iterable[object]) -> list[Label | None]:
    """Convert `values` to integers if all are integral, otherwise to strings. Empty values become None."""
    texts = [format_label(value) for value in values]
    if all(_INTEGER_PATTERN.fullmatch(text) for text in set(texts) if text is not None):
        return [None if text is None else int(text) for text in texts]
    return list(texts)


def check_label_texts(cells: Iterable[object], source: str) -> None:
    """Raise `InputError` for spreadsheet error values and for codes rounded by scientific notation.

    Args:
        cells: Labels, or other cells that define classes.
        source: The file, and the line or attribute if known, for the message.
    """
    for text in sorted({cell.strip() for cell in cells if isinstance(cell, str)}):
        if _SPREADSHEET_ERROR_PATTERN.fullmatch(text):
            raise InputError(f"{source} contains the spreadsheet error value {text!r}. Correct or clear such cells.")
        if _is_rounded(text):
            raise InputError(
                f"{source} contains the rounded code {text!r}, so different classes may have been merged. "
                "Export the codes again, as text or with all digits."
            )


def check_float_precision(codes: np.ndarray, source: str) -> None:
    """Raise `InputError` for float `codes` beyond the range in which their dtype represents every integer."""
    if codes.dtype.kind != "f":
        return
    limit = 2 ** (np.finfo(codes.dtype).nmant + 1)
    if (inexact_codes := codes[np.abs(codes) >= limit]).size:
        raise InputError(
            f"{source} stores the code {inexact_codes[0]:.0f} as {codes.dtype}, which is exact only below "
            f"{limit:,}, so different codes may have been merged. Export the codes again with an integer type."
        )


def _is_rounded(text: str) -> bool:
    """Whether `text` is scientific notation that may omit digits of an integer, as 3.30101E+09 does."""
    if not (match := _SCIENTIFIC_NOTATION_PATTERN.fullmatch(text)):
        return False
    decimals, letter, exponent = match[1] or "", match[2], int(match[3])
    # R writes 100000 as 1e+05: without rounding, in lower case, and only if that is shorter than all digits.
    is_r_notation = letter == "e" and len(text) <= exponent < 15
    return len(decimals) < exponent and not is_r_notation


def normalize_column_name(name: str) -> str:
    """Return the canonical form in which column names are compared."""
    return name.strip().strip('"').casefold().replace(" ", "_")
