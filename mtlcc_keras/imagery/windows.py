"""Window arithmetic, in integer pixel coordinates, without I/O."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rasterio.windows import Window

Cell = tuple[int, int]
"""The row and column of a rectangle in a lattice that starts at the grid's origin."""


class InferenceWindow(NamedTuple):
    """`read` is the model's input area. Its output is used only for `keep`, which `read` contains."""

    read: Window
    keep: Window


def list_lattice_windows(area: Window, size: int, origin: tuple[int, int] = (0, 0)) -> list[Window]:
    """Return the unclipped squares that intersect `area`, in row-major order, aligned to `origin` (column, row)."""
    left = area.col_off - (area.col_off - origin[0]) % size
    top = area.row_off - (area.row_off - origin[1]) % size
    return [
        Window(column, row, size, size)
        for row in range(top, area.row_off + area.height, size)
        for column in range(left, area.col_off + area.width, size)
    ]


def split_window(area: Window, size: int) -> list[Window]:
    """Split `area` at the multiples of `size`."""
    return [square.intersection(area) for square in list_lattice_windows(area, size)]


def enclose_windows(windows: Sequence[Window]) -> Window:
    """Return the bounding box of `windows`."""
    left, top = min(window.col_off for window in windows), min(window.row_off for window in windows)
    right = max(window.col_off + window.width for window in windows)
    bottom = max(window.row_off + window.height for window in windows)
    return Window(left, top, right - left, bottom - top)


def find_last_cell(window: Window, shape: tuple[int, int]) -> Cell:
    """Return the cell of `shape` (rows, columns) that contains the window's bottom right pixel."""
    return (window.row_off + window.height - 1) // shape[0], (window.col_off + window.width - 1) // shape[1]


def split_by_cell(window: Window, shape: tuple[int, int]) -> dict[Cell, Window]:
    """Return the intersection of `window` with each cell that it overlaps."""
    (rows, columns), (last_row, last_column) = shape, find_last_cell(window, shape)
    return {
        (row, column): Window(column * columns, row * rows, columns, rows).intersection(window)
        for row in range(window.row_off // rows, last_row + 1)
        for column in range(window.col_off // columns, last_column + 1)
    }


def plan_inference_windows(
    width: int, height: int, core_size: int, halo: int, min_size: int = 1
) -> list[InferenceWindow]:
    """Cover a grid with windows whose `keep` areas contain each pixel exactly once.

    Each kept pixel has `halo` pixels of context on every side, except at the grid's edge. The window count is the
    minimum for a side length of `core_size + 2 * halo`. All `read` areas have the same shape, which is minimal for that
    count but at least `min_size`. They extend beyond the grid only if it is smaller than `min_size`.
    """
    return [
        InferenceWindow(Window.from_slices(read_rows, read_columns), Window.from_slices(keep_rows, keep_columns))
        for read_rows, keep_rows in _plan_intervals(height, core_size, halo, min_size)
        for read_columns, keep_columns in _plan_intervals(width, core_size, halo, min_size)
    ]


def _plan_intervals(
    length: int, core_size: int, halo: int, min_size: int
) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    if length <= max(core_size + 2 * halo, min_size):
        return [((0, max(length, min_size)), (0, length))]
    inner_length = length - 2 * halo
    size = max(math.ceil(inner_length / math.ceil(inner_length / core_size)) + 2 * halo, min_size)
    count = math.ceil(inner_length / (size - 2 * halo))
    starts = [index * (length - size) // (count - 1) for index in range(count)]
    boundaries = [0, *((start + size + next_start) // 2 for start, next_start in itertools.pairwise(starts)), length]
    return [((start, start + size), keep) for start, keep in zip(starts, itertools.pairwise(boundaries), strict=True)]


def get_shard_range(window_count: int, shard_number: int, shard_count: int) -> range:
    """Return the window indices of a shard, numbered from 1. They are consecutive, so that they share decoded cells."""
    return range((shard_number - 1) * window_count // shard_count, shard_number * window_count // shard_count)
