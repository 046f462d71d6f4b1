"""An `etils.epath` path for remote URLs. Only `paths.as_path` imports this module, so local paths never load etils."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Self

from etils.epath import backend, gpath

from mtlcc_keras.core.errors import translate_tensorflow_errors

_ROOT = os.devnull
"""The local form of a URL is below this device, where no file or directory can be created."""


class BucketPath(gpath.PosixGPath):
    """A path on any `tf.io.gfile` file system. `str(path)` is its URL.

    `epath.Path` itself accepts only `gs`, `s3`, `az` and `hf` URLs, and `os.makedirs`, `pathlib.Path` and its own
    `resolve` turn them into local paths such as `gs:/bucket`. With this class, local file operations raise `OSError`.
    """

    @classmethod
    def from_url(cls, url: str) -> Self:
        # Paths collapse repeated slashes, so a second colon records the empty authority of `hdfs:///data`.
        return cls(f"{_ROOT}/" + re.sub(r"^(\w+):///", r"\1::/", url))

    @property
    def _backend(self) -> backend.Backend:
        return backend.tf_backend

    @property
    def _path_str(self) -> str:
        scheme, _, relative_path = os.fspath(self).removeprefix(f"{_ROOT}/").partition("/")
        return f"{scheme.replace('::', ':/')}//{relative_path}"

    def __fspath__(self) -> str:
        return posixpath.join(*self.parts)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        with translate_tensorflow_errors(self):
            return super().exists()

    def iterdir(self) -> Iterator[Self]:
        with translate_tensorflow_errors(self):
            return iter(list(super().iterdir()))

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yield the children that match `pattern`. `gfile.glob` would also expand brackets in the path itself."""
        return (path for path in (self.iterdir() if self.is_dir() else ()) if fnmatch.fnmatchcase(path.name, pattern))

    def read_bytes(self) -> bytes:
        with translate_tensorflow_errors(self):
            return super().read_bytes()

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")
