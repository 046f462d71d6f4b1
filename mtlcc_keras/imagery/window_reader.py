"""Reading many small, overlapping windows of a season while decoding each block of its files once.

The grid is divided into cells of whole blocks. A cell does not fit in memory with all its dates, so it is decoded a few
dates at a time, and its intersection with each window is spilled to a temporary file. A window is read back with all
its dates once its last cell has been decoded.
"""

import contextlib
import dataclasses
import itertools
import math
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeVar

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.imagery.grid import make_relative_window
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.imagery.windows import Cell, enclose_windows, find_last_cell, split_by_cell

CELL_SIDE = 512
_MAX_CELL_PIXELS = 2048**2
_DECODE_CHUNK_BYTES = 8 * 2**20
_VALUE_BYTES = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def choose_cell_shape(scenes: SceneStack) -> tuple[int, int]:
    """Return a shape (rows, columns) of whole blocks with about `CELL_SIDE ** 2` pixels. Strips give wide cells."""
    block_rows, block_columns = scenes.block_shape
    columns = block_columns * max(1, round(CELL_SIDE / block_columns))
    rows = block_rows * max(1, round(CELL_SIDE**2 / columns / block_rows))
    return min(rows, max(1, _MAX_CELL_PIXELS // columns)), columns


@dataclasses.dataclass(frozen=True)
class _WindowPart:
    """The intersection of a window and a cell, with the byte offset of its values in the spill file of its group."""

    area: Window
    group: int
    offset: int


class _SpillBuffer:
    """Decoded values on disk. Consecutive windows with the same last cell are a group, and share a file."""

    def __init__(self, scenes: SceneStack, windows: Iterable[Window], shape: tuple[int, int] | None) -> None:
        self._scenes = scenes
        self._files: dict[int, IO[bytes]] = {}
        self._lock = threading.Lock()
        self._pending_parts: dict[Cell, list[_WindowPart]] = defaultdict(list)
        self.groups: list[list[tuple[Window, dict[Cell, _WindowPart]]]] = []
        for group, (_, group_windows) in enumerate(
            itertools.groupby(windows, lambda w: shape and find_last_cell(w, shape))
        ):
            self.groups.append([])
            offset = 0
            for window in group_windows:
                parts = {}
                for cell, area in (split_by_cell(window, shape) if shape else {(0, 0): window}).items():
                    parts[cell] = _WindowPart(area, group, offset)
                    self._pending_parts[cell].append(parts[cell])
                    offset += math.prod(self._get_array_shape(area)) * _VALUE_BYTES
                self.groups[-1].append((window, parts))

    def decode_group(self, group: int, threads: int) -> int:
        """Decode the cells that a group still needs, for all the windows that touch them."""
        with ThreadPoolExecutor(threads) as executor:
            for cell in sorted(
                {cell for _, parts in self.groups[group] for cell in parts} & self._pending_parts.keys()
            ):
                parts = self._pending_parts.pop(cell)
                area = enclose_windows([part.area for part in parts])
                step = max(1, _DECODE_CHUNK_BYTES // (math.prod(self._get_array_shape(area)[1:]) * _VALUE_BYTES))
                starts = range(0, len(self._scenes.dates), step)
                for future in [executor.submit(self._decode_dates, area, parts, start, step) for start in starts]:
                    future.result()
        return group

    def read_group(self, group: int) -> Iterator[np.ndarray]:
        with self._files.pop(group) as file:
            file.seek(0)
            for window, parts in self.groups[group]:
                values = np.empty(self._get_array_shape(window), np.float32)
                for part in parts.values():
                    block = values if len(parts) == 1 else np.empty(self._get_array_shape(part.area), np.float32)
                    file.readinto(block.data)  # type: ignore[attr-defined]
                    values[:, *make_relative_window(part.area, window).toslices()] = block
                yield values

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # Closing repeats a failed flush, which is reported already.
                file.close()

    def _get_array_shape(self, area: Window) -> tuple[int, int, int, int]:
        return len(self._scenes.dates), area.height, area.width, len(self._scenes.bands)

    def _decode_dates(self, area: Window, parts: Sequence[_WindowPart], start: int, date_count: int) -> None:
        values = self._scenes.with_dates(self._scenes.dates[start : start + date_count]).read(area)
        try:
            for part in parts:
                block = np.ascontiguousarray(values[:, *make_relative_window(part.area, area).toslices()], np.float32)
                with self._lock:
                    if part.group not in self._files:
                        self._files[part.group] = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `read_group`)
                    self._files[part.group].seek(part.offset + start * block[0].nbytes)
                    self._files[part.group].write(block.data)
                    self._files[part.group].flush()
        except OSError as error:
            raise InputError(
                f"Decoded scenes cannot be written to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory on a disk with several GB free."
            ) from error


def read_windows(scenes: SceneStack, windows: Iterable[Window], threads: int | None = None) -> Iterator[np.ndarray]:
    """Yield each window's values as `SceneStack.read` would, while the next cell is decoded.

    Any order gives correct values. Sorting `windows` by `find_last_cell` minimizes the temporary disk space.
    """
    max_threads = min(8, count_usable_cores())
    with contextlib.closing(_SpillBuffer(scenes, windows, choose_cell_shape(scenes))) as spill:

        def decode_group(group: int) -> int:
            # The caller is blocked until the first group is decoded, so that group uses all cores.
            return spill.decode_group(group, threads or (max(1, max_threads // 2) if group else max_threads))

        with contextlib.closing(map_with_prefetch(decode_group, range(len(spill.groups)))) as groups:
            for group in groups:
                yield from spill.read_group(group)


def read_together(scenes: SceneStack, windows: Sequence[Window]) -> Iterator[np.ndarray]:
    """Like `read_windows`, for a few adjacent windows, which one thread decodes as one cell."""
    with contextlib.closing(_SpillBuffer(scenes, windows, None)) as spill:
        yield from spill.read_group(spill.decode_group(0, threads=1))


def map_with_prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 1
) -> Generator[Result, None, None]:
    """Like `map`, with up to `threads` results computed concurrently ahead of the consumer."""
    pending: deque[Future[Result]] = deque()
    executor = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
