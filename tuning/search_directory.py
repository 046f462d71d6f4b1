"""Locking a search directory and writing its files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import (
    acquire_lock,
    check_replaceable,
    remove_matching_files,
    remove_temporary_files,
    replace_atomically,
    stage_output,
    write_atomically,
)
from mtlcc_keras.core.paths import remove_path
from mtlcc_keras.reporting.tables import write_csv
from mtlcc_keras.runs.files import LOCK_FILE
from tuning.files import BEST_FILE, LOGS_DIRECTORY, PLOT_FILE, RUNS_DIRECTORY, SEARCH_FILE, TRIALS_FILE
from tuning.plot import plot_search
from tuning.results import SearchResult, format_best_toml, make_trial_table
from tuning.state import Search, Setup

_TRIAL_RUN_PATTERN = f"{RUNS_DIRECTORY}/trial-[0-9]*-{'[0-9a-f]' * 8}/*"
_TRIAL_LOG_PATTERN = f"{LOGS_DIRECTORY}/trial-[0-9]*.log"


@contextlib.contextmanager
def open_search(setup: Setup, output_directory: Path, overwrite: bool) -> Iterator[Search]:
    """Lock `output_directory`, and yield its stored search if that has the same `setup`, or else a new search."""
    check_replaceable(output_directory, overwrite=True, marker=SEARCH_FILE)
    if not (output_directory / SEARCH_FILE).is_file():
        # Another job can start concurrently, and only the lock holder may replace a search.
        _initialize_search(setup, output_directory, overwrite=False)
    with acquire_lock(output_directory / LOCK_FILE, output_directory):
        try:
            if differences := Search.read(output_directory / SEARCH_FILE).setup.list_differences(setup):
                raise InputError(
                    f"{output_directory} contains a different search ({format_list(differences, 5)}). "
                    "Repeat its command to resume it, choose another `out`, or pass `overwrite=True` to replace it."
                )
        except InputError:
            # An empty `search.json` is the placeholder of an interrupted replacement.
            if not overwrite and (output_directory / SEARCH_FILE).stat().st_size:
                raise
            _initialize_search(setup, output_directory, overwrite=True)
        remove_temporary_files(output_directory)
        yield Search.read(output_directory / SEARCH_FILE)


def _initialize_search(setup: Setup, output_directory: Path, overwrite: bool) -> None:
    output_patterns = (TRIALS_FILE, BEST_FILE, PLOT_FILE, _TRIAL_RUN_PATTERN, _TRIAL_LOG_PATTERN)
    with stage_output(output_directory, overwrite, SEARCH_FILE, output_patterns) as staging_path:
        Search(setup=setup).write(staging_path / SEARCH_FILE)


def read_finished_search(output_directory: Path, setup: Setup, max_trials: int) -> Search | None:
    """Return the finished search in a shared `output_directory`, or None. A late worker then needs no chief."""
    with contextlib.suppress(OSError, InputError):
        search = Search.read(output_directory / SEARCH_FILE)
        if not (search.setup.list_differences(setup) or search.unfinished_trials) and len(search.trials) >= max_trials:
            return search if search.ranking else None
    return None


def save_search(search: Search, output_directory: Path) -> None:
    """Write `search.json`, and then the files that are derived from it."""
    with replace_atomically(output_directory / SEARCH_FILE) as staging_path:
        search.write(staging_path)
    with replace_atomically(output_directory / TRIALS_FILE) as staging_path:
        write_csv(make_trial_table(search), staging_path)
    if search.ranking:
        write_atomically(output_directory / BEST_FILE, format_best_toml(search).encode())


def finalize_search(result: SearchResult) -> None:
    """Rewrite all outputs, which a kill can leave inconsistent, and delete leftover trial runs and logs."""
    output_directory = result.folder
    save_search(result.search, output_directory)
    write_atomically(output_directory / PLOT_FILE, plot_search(result))
    with contextlib.suppress(OSError):  # A worker on another machine may be deleting its own trial.
        remove_matching_files(output_directory, [_TRIAL_RUN_PATTERN])
    for trial, _ in result.search.ranking:
        remove_path(get_log_path(output_directory, trial.number))
    for name in (RUNS_DIRECTORY, LOGS_DIRECTORY):
        with contextlib.suppress(OSError):
            (output_directory / name).rmdir()


def get_log_path(output_directory: Path, trial_number: int) -> Path:
    return output_directory / LOGS_DIRECTORY / f"trial-{trial_number}.log"
