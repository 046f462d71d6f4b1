"""File operations on local paths and on URLs such as `gs://bucket/run`."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from mtlcc_keras.core.errors import InputError, translate_tensorflow_errors

_URL_PREFIX = re.compile(r"[a-z][a-z0-9]+://")


def as_path(path: Path | str) -> Path:
    """Return a `pathlib.Path` for a local `path`, and an `etils.epath` path for a URL."""
    if not is_remote(path):
        return Path(path)
    from mtlcc_keras.core.bucket_path import BucketPath

    return cast(Path, BucketPath.from_url(str(path)))


def is_remote(path: object) -> bool:
    return bool(_URL_PREFIX.match(str(path)))


def identify_file(path: Path) -> tuple[int, int] | str | None:
    """Return a key that is equal for all links to one file, or `None` if the local `path` does not exist."""
    if is_remote(path):
        return str(path)
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def remove_path(path: Path) -> None:
    """Delete the file or directory `path` if it exists."""
    with translate_tensorflow_errors(path):
        if not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
        elif is_remote(path):
            cast(Any, path).rmtree()
        else:
            shutil.rmtree(path)


def copy_tree(source: Path, target: Path) -> None:
    """Copy the file or directory `source` to `target`. Either can be remote.

    Missing parent directories are created, files of the same name are replaced, and other files in `target` are kept.
    A bucket lists each file only after its upload is complete.
    """
    with translate_tensorflow_errors(target if is_remote(target) else source):
        if source.is_dir():
            target.mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                copy_tree(child, target / child.name)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_remote(source) or is_remote(target):
            from etils.epath.backend import tf_backend

            tf_backend.copy(str(source), str(target), overwrite=True)
        else:
            shutil.copyfile(source, target)


@contextlib.contextmanager
def open_local_copy(path: Path) -> Iterator[Path]:
    """Yield `path` if it is local, and otherwise a temporary copy of the remote file or directory."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_tree(path, local_path := Path(temporary_directory, path.name))
        yield local_path


def check_not_converted_url(path: Path) -> None:
    """Raise `InputError` if `path` is a URL that `pathlib.Path` has converted to a local path, such as `gs:/bucket`."""
    if path.parts and _URL_PREFIX.fullmatch(f"{path.parts[0]}//"):
        raise InputError(f"`out` must be a local path, got the URL {str(path).replace(':/', '://', 1)}.")


def require_local_path(path: Path | str, role: str) -> Path:
    """Return `path` as a `Path`. For a URL, raise an `InputError` whose subject is `role`."""
    if is_remote(path):
        raise InputError(f"{role} must be a local file, got {path}. Use a local path and copy the file separately.")
    return Path(path)
