"""Tables for the terminal, and CSV files that are safe to open in a spreadsheet."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

_FORMULA_PATTERN = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


def format_text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` in aligned columns. Floats have three decimals, and None and NaN are shown as a dash."""
    table = pd.DataFrame(rows, columns=header).fillna(float("nan"))
    return table.to_string(index=False, float_format="{:.3f}".format, na_rep="-")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write UTF-8 without the index. Text that a spreadsheet would evaluate is prefixed with an apostrophe."""
    escaped = frame.copy()
    for column_index, (_, cells) in enumerate(frame.items()):
        if cells.dtype.kind not in "iufbM":
            escaped.isetitem(column_index, pd.Series([_escape_formula(cell) for cell in cells], frame.index, object))
    escaped.rename(columns=_escape_formula).to_csv(path, index=False, encoding="utf-8", lineterminator="\r\n")


def write_matrix(cells: Sequence[Sequence[float]], names: Sequence[str], corner_label: str, path: Path) -> None:
    """Write a square matrix as CSV, with `names` as both row and column labels."""
    rows = [[name, *row] for name, row in zip(names, cells, strict=True)]
    write_csv(pd.DataFrame(rows, columns=[corner_label, *names]), path)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell
