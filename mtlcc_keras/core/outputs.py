"""Atomic output files and directories, which replace existing files only with `overwrite`."""

import contextlib
import errno
import fnmatch
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import filelock

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.paths import as_path, check_not_converted_url, copy_tree, identify_file, is_remote, remove_path

MANIFEST = ".mtlcc"
"""Lists the replaceable files of an output directory: relative paths, or `fnmatch` patterns that contain `*`.

The first entry is the marker.
"""

TEMPORARY_PREFIX = ".partial-mtlcc-"
"""The prefix of temporary directories. It names the program, so that cleanup never matches another program's files."""

DISK_FULL_ADVICE = "If the disk is full, free some space and run the command again."

_WORK_DIRECTORY = ".partial"
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _read_manifest(directory: Path) -> list[str]:
    manifest = directory / MANIFEST
    return manifest.read_text(encoding="utf-8").splitlines() if manifest.is_file() else []


def check_replaceable(out: Path, overwrite: bool, marker: str | None = None) -> None:
    """Raise `InputError` if `out` exists and must not be replaced.

    Args:
        out: The output file or directory.
        overwrite: Whether an existing output can be replaced.
        marker: For a directory, the file name that identifies the output type. A directory is replaced only if its
            manifest starts with this name.
    """
    check_not_converted_url(out)
    if not out.exists():
        return
    if out.is_dir() != (marker is not None):
        expected, actual = ("directory", "file") if marker else ("file", "directory")
        raise InputError(f"{out} is a {actual}, but the output is a {expected}. Choose another `out`.")
    if marker is not None:
        if all(path.name == _WORK_DIRECTORY or path.name.startswith(TEMPORARY_PREFIX) for path in out.iterdir()):
            return
        if _read_manifest(out)[:1] != [marker]:
            raise InputError(f"{out} is not empty and is not an output of this command. Choose another `out`.")
        if not (out / marker).is_file():
            return  # An interrupted job left an incomplete output.
    if not overwrite:
        raise InputError(f"{out} already exists. Choose another `out`, or pass `overwrite=True` to replace it.")


def check_inputs_preserved(out: Path, inputs: Iterable[Path | str | None]) -> None:
    """Raise `InputError` if writing `out` would replace or delete one of `inputs`. `None` entries are skipped."""
    if not out.exists():
        return
    # An output directory may contain an input, provided that its manifest does not list it.
    root_names = {name.partition("/")[0] for name in _read_manifest(out)}
    owned_files = {identify_file(out / name) for name in root_names} - {None}
    output_file = identify_file(out)
    for source in map(as_path, filter(None, inputs)):
        ancestors = [source] if is_remote(source) else [source, *source.resolve().parents]
        if identify_file(source) == output_file or owned_files.intersection(map(identify_file, ancestors)):
            raise InputError(f"Writing {out} would replace the input {source}. Choose another `out`.")


@contextlib.contextmanager
def acquire_lock(lock_path: Path, out: Path) -> Iterator[None]:
    """Lock the file `lock_path`, or raise `InputError` because another process is writing `out`."""
    try:
        lock = filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another job is writing {out}. Wait for it to finish, or choose another `out`.") from None
    with lock:
        yield


@contextlib.contextmanager
def acquire_lease(lock_path: Path, out: Path) -> Iterator[Callable[[], None]]:
    """Acquire exclusive write access to `out` for a long-running job, and yield a function to call before each write.

    A bucket has no lock that is released when its process exits. There, the most recent job acquires the lease, and
    the yielded function raises `InputError` in the earlier job.
    """
    if not is_remote(lock_path):
        with acquire_lock(lock_path, out):
            yield lambda: None
        return
    token = secrets.token_bytes()
    write_atomically(lock_path, token)

    def check_lease() -> None:
        if not lock_path.exists() or lock_path.read_bytes() != token:
            raise InputError(f"Another job has taken over {out}, so this job stops.")

    yield check_lease


@contextlib.contextmanager
def stage_output(
    out: Path,
    overwrite: bool,
    marker: str | None = None,
    reserved_entries: Sequence[str] = (),
    inputs: Iterable[Path | str | None] = (),
) -> Iterator[Path]:
    """Yield a staging path, which is moved to `out` if the block exits without an exception.

    Staging files of an interrupted job are deleted first.

    Args:
        out: The output file or directory.
        overwrite: Whether an existing output can be replaced.
        marker: See `check_replaceable`. With a marker, the staging path is an empty directory.
        reserved_entries: Manifest entries for files that are added to `out` after the block.
        inputs: Paths that `out` must not replace or delete, even with `overwrite`.
    """
    check_inputs_preserved(out, inputs)
    check_replaceable(out, overwrite, marker)
    target = out.resolve()
    # An existing directory is updated in place, because it can be a mount point or the working directory.
    in_place = target.is_dir() or is_remote(target)
    if is_remote(target):
        work_directory = Path(tempfile.mkdtemp())
    else:
        work_directory = target / _WORK_DIRECTORY if in_place else target.with_name(f".{target.name}{_WORK_DIRECTORY}")
    with _translate_disk_full_error(out):
        work_directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(work_directory / "lock", out):
            try:
                shutil.rmtree(work_directory / "new", ignore_errors=True)
                staging_path = work_directory / "new" / target.name
                (staging_path if marker else staging_path.parent).mkdir(parents=True)
                yield staging_path
                if marker:
                    staged_files = _list_files(staging_path, [path.name for path in staging_path.iterdir()])
                    names = {*reserved_entries, *staged_files} - {marker, MANIFEST}
                    (staging_path / MANIFEST).write_text("\n".join([marker, *sorted(names)]), encoding="utf-8")
                else:
                    check_replaceable(out, overwrite)  # The file may have been created while the block ran.
                if in_place and marker:
                    _replace_owned_files(target, staging_path, marker)
                else:
                    _move_path(staging_path, target)
            finally:
                # Other programs use the name `.partial` too, so only the two entries created here are deleted.
                shutil.rmtree(work_directory / "new", ignore_errors=True)
                (work_directory / "lock").unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    work_directory.rmdir()


@contextlib.contextmanager
def _translate_disk_full_error(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRORS:
            raise
        raise OSError(f"{out} cannot be written: {error.strerror}.\n{DISK_FULL_ADVICE}") from error


def _replace_owned_files(directory: Path, staging_path: Path, marker: str) -> None:
    """Replace the files that the manifest of `directory` lists, and keep all others.

    The marker is empty during the replacement, so readers reject the directory after an interruption.
    """
    old_entries, new_entries = _read_manifest(directory), _read_manifest(staging_path)
    existing_files = _list_candidates(directory, [*old_entries, *new_entries])
    colliding_files = _match_entries(existing_files, new_entries)
    # A manifest of release 0.1 lists a subdirectory without its files. Only those that are written again are replaced.
    unlisted_files = {name for name in existing_files if "/" in name and name.partition("/")[0] in old_entries}
    owned_files = _match_entries(existing_files, old_entries) | (unlisted_files & colliding_files)
    new_files, new_directories = set(new_entries), _list_parents(new_entries)
    if conflicts := sorted(
        name
        for name in existing_files - owned_files
        if name in colliding_files or name in new_directories or _list_parents([name]) & new_files
    ):
        raise InputError(
            f"{directory} contains {format_list(conflicts)}, which mtlcc did not write and would replace. "
            "Choose another `out`."
        )
    write_atomically(directory / MANIFEST, "\n".join([*new_entries, *old_entries]).encode())
    if (directory / marker).exists():
        write_atomically(directory / marker, b"")
    _remove_files(directory, owned_files - {marker})
    remove_temporary_files(directory)
    for path in sorted(staging_path.iterdir(), key=lambda path: path.name == marker):
        _merge_tree(path, directory / path.name)
    if remaining_files := sorted(unlisted_files - owned_files):
        warnings.warn(
            f"{directory} still contains {format_list(remaining_files, 5)}. They are not part of the new output, and "
            "the earlier manifest does not record whether mtlcc wrote them. Delete those that you do not need.",
            stacklevel=1,
        )


def add_manifest_entry(directory: Path, name: str) -> None:
    """Record that the file `name`, which is about to be written into an existing output, belongs to that output."""
    if (names := _read_manifest(directory)) and name not in names:
        write_atomically(directory / MANIFEST, "\n".join([*names, name]).encode())


def remove_matching_files(directory: Path, entries: Sequence[str]) -> None:
    """Delete the files that match manifest `entries`, and the subdirectories that become empty."""
    _remove_files(directory, _match_entries(_list_candidates(directory, entries), entries))


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary directories that an interrupted `replace_atomically` call left in `directory`."""
    for path in list(directory.glob(f"{TEMPORARY_PREFIX}*")):
        remove_path(path)


def _list_files(directory: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield the relative paths of all files at or below `names`. Symbolic links count as files."""
    for name in names:
        path = directory / name
        if path.is_dir() and not path.is_symlink():
            yield from _list_files(directory, [f"{name}/{child.name}" for child in path.iterdir()])
        else:
            yield name


def _list_candidates(directory: Path, entries: Iterable[str]) -> set[str]:
    """List the files that share their first path component with one of `entries`."""
    roots = {entry.partition("/")[0] for entry in entries}
    children = directory.iterdir() if directory.is_dir() else ()
    return set(_list_files(directory, [child.name for child in children if child.name in roots]))


def _match_entries(names: set[str], entries: Sequence[str]) -> set[str]:
    matches = (fnmatch.filter(names, entry) for entry in entries if "*" in entry)
    return names.intersection(entries).union(*matches)


def _list_parents(names: Iterable[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}


def _remove_files(directory: Path, names: set[str]) -> None:
    for name in names:
        remove_path(directory / name)
    for parent in sorted(_list_parents(names), reverse=True):
        if (path := directory / parent).is_dir() and not any(path.iterdir()):
            remove_path(path)


def _merge_tree(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for child in list(source.iterdir()):
            _merge_tree(child, target / child.name)
    else:
        _move_path(source, target)


def _move_path(source: Path, target: Path) -> None:
    if is_remote(target):
        copy_tree(source, target)
    else:
        source.replace(target)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path, which is flushed to disk and then atomically replaces `path`."""
    parent_directory = None if is_remote(path) else path.parent
    with tempfile.TemporaryDirectory(dir=parent_directory, prefix=TEMPORARY_PREFIX) as temporary_directory:
        staging_path = Path(temporary_directory, path.name)
        yield staging_path
        with staging_path.open("rb+") as file:
            os.fsync(file.fileno())
        _move_path(staging_path, path)


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as staging_path:
        staging_path.write_bytes(content)
