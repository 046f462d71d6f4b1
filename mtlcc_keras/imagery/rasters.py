"""A thread-safe pool of open local and remote rasters, with retries and errors that name the file."""

import contextlib
import dataclasses
import logging
import os
import random
import resource
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import rasterio
import rasterio.env
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError, redact_urls
from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.imagery.deflate import DeflateVerifier
from mtlcc_keras.imagery.grid import Grid

T = TypeVar("T")

RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0, 10.0)
"""The delays between attempts to read a remote file."""
LAYER_TAG = "MTLCC_LAYER"
"""The tag by which each file that `predict` and `merge` write names its layer, such as `classes`."""
_CACHE_BYTES_PER_CORE = 32 * 2**20
_LOCAL_GDAL_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"}
_REMOTE_GDAL_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_CONNECTTIMEOUT": "20",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "30",
    # GDAL otherwise caches a failure, and a retry never reaches the server.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/:/vsigs/:/vsiaz/",
}


def is_remote(href: str) -> bool:
    return "://" in href


def call_with_retries(href: str, action: Callable[[], T], errors: tuple[type[Exception], ...]) -> T:
    """Call `action`, retrying on `errors` if `href` is remote. The last failure is raised as an `InputError`."""
    delays = list(RETRY_DELAYS_SECONDS) if is_remote(href) else []
    while True:
        try:
            return action()
        except errors as error:
            message = redact_urls(f"Cannot read {href}: {error.__cause__ or error}", href)
        if not delays:
            advice = (
                "Check the URL, the credentials and the connection, then run the command again."
                if is_remote(href)
                else "It is missing, truncated or corrupt: download it again, or remove its scene."
            )
            # Raised outside the handler, so that the original error, which quotes credentials, is not chained.
            raise InputError(f"{message}\n{advice}")
        time.sleep(delays.pop(0))


@dataclasses.dataclass(frozen=True)
class Header:
    """The metadata of a raster file. Tuples have an entry for each band, and tags have upper-case keys."""

    grid: Grid
    dtype: np.dtype
    block_shape: tuple[int, int]
    names: tuple[str | None, ...]
    nodata: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    has_mask: bool
    tags: dict[str, str]
    band_tags: tuple[dict[str, str], ...]

    @classmethod
    def from_dataset(cls, dataset: DatasetReader) -> "Header":
        tags, *band_tags = ({k.upper(): v for k, v in dataset.tags(i).items()} for i in (0, *dataset.indexes))
        return cls(
            grid=Grid(dataset.crs, dataset.transform, dataset.width, dataset.height),
            dtype=np.dtype(dataset.dtypes[0]),
            block_shape=dataset.block_shapes[0],
            names=tuple(
                band.get("BANDNAME", description)
                for band, description in zip(band_tags, dataset.descriptions, strict=True)
            ),
            nodata=dataset.nodatavals,
            scales=dataset.scales,
            offsets=dataset.offsets,
            has_mask=MaskFlags.per_dataset in dataset.mask_flag_enums[0],
            tags=tags,
            band_tags=tuple(band_tags),
        )


class _TagErrorRecorder(threading.local):
    """Records GDAL's warning about truncated TIFF tags. GDAL raises no error, but drops the offset or nodata."""

    warning: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if "IO error during reading of" in record.getMessage():
            self.warning = record.getMessage()
        return True


class _LogRedactor(threading.local):
    """Removes credentials from the log records of rasterio and GDAL. `href` is the file that this thread reads."""

    href = ""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = redact_urls(record.getMessage(), self.href), ()
        return True


_tag_error_recorder, _log_redactor = _TagErrorRecorder(), _LogRedactor()
for _logger in ("rasterio._env", "rasterio._err"):
    logging.getLogger(_logger).addFilter(_tag_error_recorder)
for _logger in ("rasterio._env", "rasterio._err", "rasterio._base", "rasterio._io"):
    logging.getLogger(_logger).addFilter(_log_redactor)


class RasterPool:
    """Keeps files open, up to half of the process's limit, with one handle each so that threads share its blocks."""

    def __init__(self) -> None:
        if "GDAL_CACHEMAX" not in os.environ:
            rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES_PER_CORE * min(count_usable_cores(), 8))
        self._max_open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 2048)
        self._idle_datasets: dict[str, DatasetReader] = {}
        self._headers: dict[str, Header] = {}
        self._verifiers: dict[str, DeflateVerifier | None] = {}
        self._file_locks: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()
        self._random = random.Random(0)

    def read_header(self, href: str) -> Header:
        if href not in self._headers:
            self._headers[href] = self._call_with_dataset(href, Header.from_dataset)
        return self._headers[href]

    def read(self, href: str, indexes: Sequence[int], window: Window, step: int = 1) -> np.ndarray:
        """Read every `step`th pixel as float32 `(bands, rows, columns)`, with NaN for the file's nodata and mask."""
        header = self.read_header(href)
        shape = (len(indexes), -(-window.height // step), -(-window.width // step))

        def read_values(dataset: DatasetReader) -> np.ndarray:
            raw = dataset.read(indexes, window=window, out_shape=shape)
            if href not in self._verifiers:
                self._verifiers[href] = DeflateVerifier(dataset) if DeflateVerifier.supports_dataset(dataset) else None
            # A subsampled read only estimates statistics, and may use overviews instead of these blocks.
            if step == 1 and (verifier := self._verifiers[href]):
                verifier.verify_window(dataset, indexes, window)
            is_missing = dataset.read_masks(indexes, window=window, out_shape=shape) == 0 if header.has_mask else False
            if (nodata := header.nodata[indexes[0] - 1]) is not None:
                is_missing = is_missing | (raw == (nodata if raw.dtype.kind == "f" else np.float64(nodata)))
            with np.errstate(over="ignore"):
                values = raw.astype(np.float32, copy=False)
            np.copyto(values, np.nan, where=is_missing)
            return values

        return self._call_with_dataset(href, read_values)

    def _call_with_dataset(self, href: str, action: Callable[[DatasetReader], T]) -> T:
        def call_once() -> T:
            defaults = _REMOTE_GDAL_OPTIONS if is_remote(href) else _LOCAL_GDAL_OPTIONS
            options = {name: value for name, value in defaults.items() if name not in os.environ}
            # Multithreaded decoding does not report errors in a truncated JPEG 2000 file.
            with rasterio.Env(GDAL_NUM_THREADS=1, **options), self._open_dataset(href) as dataset:
                return action(dataset)

        _log_redactor.href = href if is_remote(href) else ""
        with self._file_locks.setdefault(href, threading.Lock()):
            return call_with_retries(href, call_once, (RasterioIOError,))

    @contextlib.contextmanager
    def _open_dataset(self, href: str) -> Iterator[DatasetReader]:
        with self._lock:
            dataset = self._idle_datasets.pop(href, None)
        _tag_error_recorder.warning = None
        if dataset is None:
            dataset = rasterio.open(href)
        try:
            yield dataset
            if _tag_error_recorder.warning:
                raise RasterioIOError(_tag_error_recorder.warning)
        except BaseException:
            dataset.close()
            raise
        with self._lock:
            if len(self._idle_datasets) >= self._max_open_files:
                # Files are accessed cyclically, so LRU eviction would always close the next file to be read.
                self._idle_datasets.pop(self._random.choice(list(self._idle_datasets))).close()
            self._idle_datasets[href] = dataset


def read_layer_tag(path: Path, pool: RasterPool) -> str | None:
    """Return the `LAYER_TAG` of a map file, or `None` if the file is unreadable or mtlcc did not write it."""
    try:
        return pool.read_header(str(path)).tags.get(LAYER_TAG)
    except InputError:
        return None


# `open_bands` raises an error for a scene that is not georeferenced.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio")
