"""A published archive: downloading it on request, and reading it as a zip file or a directory."""

import hashlib
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path, PurePosixPath

import requests

from mtlcc_keras.core.errors import InputError, redact_urls
from mtlcc_keras.core.outputs import acquire_lock
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.datasets.metadata import SPLITS, Split
from tfds_builders.splits import VALIDATION_FROM_TRAIN, assign_splits, hash_names

_CHUNK_BYTES = 1 << 16
_TIMEOUT_SECONDS = 60


def locate_archive(source: Path | None, download: bool, url: str, file_name: str) -> Path:
    """Return `source`, or with `download` the file `file_name` in it, which is downloaded if it does not exist."""
    if not download:
        if source is None or not source.exists():
            raise InputError(
                f"{f'{source} does not exist' if source else 'No source was given'}. Pass {file_name} or the directory "
                f"that it was extracted to, or pass `download=True` to download it from {url}."
            )
        return source
    if source is None:
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        source = cache_directory / "mtlcc" / hashlib.sha256(url.encode()).hexdigest()[:8]
    archive_path = source if source.suffix.lower() == ".zip" else source / file_name
    if not archive_path.exists():
        download_zip(url, archive_path)
    return archive_path


def download_zip(url: str, archive_path: Path) -> None:
    """Download a zip file to `archive_path`. A partial download resumes if the remote file is unchanged.

    No checksum is known for the archives. The length is checked here, and each member's CRC when it is read.
    """
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    # Browsers write NAME.part, which must not be truncated.
    partial_path, validator_path, lock_path = (
        archive_path.with_name(f"{archive_path.name}.mtlcc-{suffix}") for suffix in ("part", "version", "lock")
    )
    with acquire_lock(lock_path, archive_path):
        try:
            _download_remainder(url, partial_path, validator_path)
        except requests.RequestException as error:
            raise InputError(
                f"{redact_urls(f'Downloading {url} failed: {error}', url)}\n"
                f"Run the command again to resume, or save the file as {archive_path}."
            ) from None  # The cause quotes the URL with its credentials.
        validator_path.unlink(missing_ok=True)
        if not zipfile.is_zipfile(partial_path):
            partial_path.unlink()
            raise InputError(
                f"{url} did not return a valid zip file. Check the URL, or save the file as {archive_path}."
            )
        partial_path.replace(archive_path)
    lock_path.unlink(missing_ok=True)


def _download_remainder(url: str, partial_path: Path, validator_path: Path) -> None:
    downloaded_bytes = partial_path.stat().st_size if partial_path.exists() and validator_path.exists() else 0
    # Requesting the last downloaded byte again keeps the range valid if the partial file is already complete.
    start_offset = max(downloaded_bytes - 1, 0)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start_offset}-"} if start_offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start_offset = 0
        total_bytes = start_offset + int(response.headers.get("Content-Length", 0))
        url_hash = hashlib.sha256(url.encode()).hexdigest()  # The URL itself can contain credentials.
        validator = ascii((url_hash, total_bytes, response.headers.get("ETag"), response.headers.get("Last-Modified")))
        is_remote_file_shorter = downloaded_bytes and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if is_remote_file_shorter or (start_offset and validator_path.read_text() != validator):
            partial_path.unlink()
            return _download_remainder(url, partial_path, validator_path)
        response.raise_for_status()
        with (
            partial_path.open("ab") as file,
            track_progress(f"Downloading to {partial_path.parent}", total_bytes, start_offset) as advance,
        ):
            file.truncate(start_offset)
            validator_path.write_text(validator)
            for chunk in response.iter_content(_CHUNK_BYTES):
                advance(file.write(chunk))


class Archive:
    """Thread-safe read access to the files of a directory or zip file, by relative path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip = None
        names: Iterable[str]
        if path.is_dir():
            names = _list_relative_paths(path)
        else:
            try:
                self._zip = zipfile.ZipFile(path)
            except zipfile.BadZipFile as error:
                raise InputError(
                    f"{path} is neither a directory nor a valid zip file. If it is truncated, download it again."
                ) from error
            names = (name for name in self._zip.namelist() if not name.endswith("/"))
        self.files = frozenset(PurePosixPath(name) for name in names if "__MACOSX" not in name)

    def __reduce__(self) -> tuple[type["Archive"], tuple[Path]]:
        return Archive, (self.path.absolute(),)

    def read(self, name: PurePosixPath) -> bytes:
        if name not in self.files:
            raise InputError(f"{self.path / name} is missing. Extract or download the archive again.")
        if self._zip is None:
            return (self.path / name).read_bytes()
        try:
            return self._zip.read(str(name))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{self.path / name} is corrupt ({error}). Download the archive again.") from error

    def read_text(self, name: PurePosixPath) -> str:
        return self.read(name).decode("utf-8-sig", errors="replace")

    def read_split_lists(
        self, list_paths: Mapping[Split, PurePosixPath], unit: str, notes: Counter[str]
    ) -> dict[str, Split]:
        """Return the split of each id, from one file of ids for each split. Only the train list is required.

        An id in two lists gets the later split of `SPLITS`. Without a validation list, a tenth of train is used.
        """
        splits: dict[str, Split] = {}
        for split in SPLITS:
            if split == "train" or list_paths.get(split) in self.files:
                ids = dict.fromkeys(self.read_text(list_paths[split]).split(), split)
                notes[f"{unit} listed in two splits were kept in the later one only"] += len(ids.keys() & splits.keys())
                splits |= ids
        if "validation" not in splits.values():
            train_ids = [name for name, split in splits.items() if split == "train"]
            split_indices = assign_splits(hash_names(train_ids), VALIDATION_FROM_TRAIN, unit)
            splits |= {name: SPLITS[index] for name, index in zip(train_ids, split_indices, strict=True)}
        return splits


def _list_relative_paths(directory: Path) -> Iterator[str]:
    for parent, _, names in os.walk(directory, followlinks=True):
        relative_parent = Path(parent).relative_to(directory).as_posix()
        yield from (f"{relative_parent}/{name}" for name in names)
