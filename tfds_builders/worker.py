"""The entry points of worker processes. TensorFlow is imported lazily, so that its start-up logs can be suppressed."""

import functools
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import replace_atomically, write_atomically
from mtlcc_keras.core.paths import as_path, is_remote
from mtlcc_keras.core.process import start_tensorflow

PLAN_FILE = "plan"
ERROR_FILE = "error"
RESULT_SUFFIX = ".result"
_PARENT_POLL_SECONDS = 0.2

_plan_lock = threading.Lock()


def load_pickle(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


@functools.lru_cache(maxsize=1)
def _load_plan(staging_directory: Path) -> Any:
    if "tensorflow" not in sys.modules:
        start_tensorflow()
    return load_pickle(staging_directory / PLAN_FILE)


def run_staged_job(job_index: int, staging_uri: str) -> None:
    """Write the shards of a job and then its result to the staging directory.

    The function is idempotent, because a Beam runner can repeat a job, also concurrently. An `InputError` or `OSError`
    is stored in `ERROR_FILE`, which makes all later jobs return immediately.
    """
    staging_directory = as_path(staging_uri)
    if not (staging_directory / PLAN_FILE).exists():
        raise InputError(
            f"A worker cannot read {staging_directory}. Set Beam's temp_location to a directory that all workers share."
        )
    if (staging_directory / ERROR_FILE).exists():
        return
    try:
        with _plan_lock:
            plan = _load_plan(staging_directory)
        from tfds_builders.jobs import run_job

        with tempfile.TemporaryDirectory(
            dir=None if is_remote(staging_directory) else staging_directory
        ) as scratch_directory:
            result = run_job(plan, job_index, Path(scratch_directory))
            for shard in result.shards.values():
                with replace_atomically(staging_directory / shard.file_name) as temporary_path:
                    Path(scratch_directory, shard.file_name).replace(temporary_path)
        write_atomically(staging_directory / f"{job_index}{RESULT_SUFFIX}", pickle.dumps(result))
    except (InputError, OSError) as error:
        write_atomically(staging_directory / ERROR_FILE, pickle.dumps(error))


def exit_with_parent(parent_pid: int) -> None:
    """Start a daemon thread that exits this process when the process `parent_pid` terminates."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
