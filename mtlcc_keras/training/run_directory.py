"""Locking a run's directory, and starting, resuming or replacing what is there."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import acquire_lease, check_replaceable, remove_temporary_files, stage_output
from mtlcc_keras.core.paths import open_local_copy, remove_path
from mtlcc_keras.runs.files import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    LOCK_FILE,
    LOGS_DIRECTORY,
    MODEL_FILE,
    RUN_FILE,
)
from mtlcc_keras.runs.info import RunInfo, get_info_path, read_info

_REPLACEMENT = "replacement.partial"
TRAINING_FILES = (MODEL_FILE, HISTORY_FILE, CHECKPOINT_FILE, f"{LOGS_DIRECTORY}/events.out.tfevents.*")
_FORMER_DEFAULTS = [(1, "transformer", "noise", 0.1)]
"""By format version, so that the command that began a stored run still resumes it."""


@dataclasses.dataclass(frozen=True)
class RunDirectoryLock:
    """The directory to train in, and its run."""

    directory: Path
    info: RunInfo
    check_held: Callable[[], None]

    @contextlib.contextmanager
    def guard_write(self) -> Iterator[None]:
        self.check_held()
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            raise OSError(
                f"{self.directory} cannot be written: {getattr(error, 'strerror', None) or error}.\n"
                "If the disk is full, make room. The last good checkpoint is kept, and the same command resumes."
            ) from error


@contextlib.contextmanager
def lock_run_directory(
    info: RunInfo, complete_info: Callable[[], RunInfo], out: Path, overwrite: bool
) -> Iterator[RunDirectoryLock]:
    """Resume the run in `out` if it equals `info`. Otherwise create the one that `complete_info` returns.

    A finished run in `out` is replaced only once its successor has been trained in a directory within it.
    """
    check_replaceable(out, overwrite=True, marker=RUN_FILE)
    if not (out / RUN_FILE).is_file():
        # Another job may begin while this one measures its data, and only the lock's holder may replace a run.
        _create_run(complete_info(), out, overwrite=False)

    def find_differences() -> tuple[Path, list[str]]:
        directory = out / _REPLACEMENT if overwrite and (out / MODEL_FILE).is_file() else out
        changes = list_run_differences(directory, info, overwrite)
        if changes and not overwrite:
            raise InputError(
                f"{out} holds another run ({format_list(changes, 5)}). "
                "Repeat its command to resume it, choose another `out`, or pass `overwrite=True` to replace it."
            )
        return directory, changes

    find_differences()  # In a bucket, taking the lock stops its holder, which a refused job must not do.
    with acquire_lease(out / LOCK_FILE, out) as check_held:
        directory, changes = find_differences()
        if changes:
            _create_run(complete_info(), directory, overwrite)
        yield RunDirectoryLock(directory, read_info(directory), check_held)
        remove_path(directory / CHECKPOINT_FILE)
        remove_temporary_files(directory)
        if directory != out:
            with (
                stage_output(out, overwrite, RUN_FILE, TRAINING_FILES) as staging_path,
                open_local_copy(directory) as successor,
            ):
                shutil.copytree(successor, staging_path, dirs_exist_ok=True)
            remove_path(directory)
    remove_path(out / LOCK_FILE)


def _create_run(info: RunInfo, directory: Path, overwrite: bool) -> None:
    with stage_output(directory, overwrite, RUN_FILE, TRAINING_FILES) as staging_path:
        info.write(staging_path / RUN_FILE)


def list_run_differences(directory: Path, info: RunInfo, overwrite: bool) -> list[str]:
    """Return how the stored run differs from `info`. A default that was added or changed since is no difference."""
    try:
        earlier, stored = RunInfo.read_with_fields(get_info_path(directory))
    except InputError:
        if not overwrite:
            raise
        return ["no readable run"]
    old, new = get_run_identity(earlier), get_run_identity(info)
    for key, default in info.recipe.definition.recipes[info.recipe.name]:
        stored_settings = stored["recipe"]["settings"]
        was_default = (
            key not in stored_settings
            or (stored["format_version"], info.recipe.model, key, stored_settings[key]) in _FORMER_DEFAULTS
        )
        if was_default and new[key] == default:
            del new[key]
    return [f"{key} {old[key]} -> {new[key]}" for key in new if old.get(key, new[key]) != new[key]]


def get_run_identity(info: RunInfo) -> dict[str, object]:
    datasets = ", ".join(fingerprint[:12] for fingerprint in info.datasets)
    recipe = info.recipe
    return {
        "dataset": datasets,
        "model": recipe.model,
        "recipe": recipe.name,
        "architecture": info.custom_model.architecture[:12] if info.custom_model else "built in",
        "trainer": info.trainer,
        "seed": info.seed,
        "held out": ", ".join(info.held_out) or "none",
        "init": (info.init or "none")[:12],
        **dict(recipe.settings),
    }
