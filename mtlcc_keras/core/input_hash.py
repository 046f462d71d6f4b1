"""A hash of input files and options, which detects stale outputs."""

import hashlib
import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path


def list_files(paths: Iterable[Path | None]) -> Iterator[Path]:
    """Yield every file at or below one of `paths`. `None` entries are skipped."""
    for path in filter(None, paths):
        yield from filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])


def compute_input_hash(paths: Iterable[Path | None], options: Mapping[str, object]) -> str:
    """Hash the package version, `options`, and the path, size and timestamps of every file at or below `paths`."""
    digest = hashlib.sha256(repr((importlib.metadata.version("mtlcc-keras"), sorted(options.items()))).encode())
    for file in list_files(paths):
        stat = file.stat()
        digest.update(repr((str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()
