"""The staging directory through which workers receive a plan and return their shards."""

import contextlib
import functools
import pickle
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mtlcc_keras.core.outputs import replace_atomically, write_atomically
from mtlcc_keras.core.paths import is_remote, open_local_copy, remove_path
from mtlcc_keras.imagery.rasters import RasterPool
from tfds_builders.jobs import JobResult
from tfds_builders.plan import LazyInput, Plan
from tfds_builders.worker import ERROR_FILE, PLAN_FILE, RESULT_SUFFIX, load_pickle


class _PlanPickler(pickle.Pickler):
    """Writes each `LazyInput` to a separate file, because every worker loads the whole plan."""

    def __init__(self, file: IO[bytes], staging_directory: Path) -> None:
        super().__init__(file)
        self._staging_directory = staging_directory

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, RasterPool):
            return RasterPool, ()
        if isinstance(value, LazyInput):
            write_atomically(path := self._staging_directory / uuid.uuid4().hex, pickle.dumps(value.load()))
            return LazyInput, (functools.partial(load_pickle, path),)
        return NotImplemented


@contextlib.contextmanager
def stage_plan(plan: Plan, parent_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent_directory` that contains the pickled `plan` for `run_staged_job`."""
    staging_directory = parent_directory.resolve() / f"mtlcc-{uuid.uuid4().hex}"
    try:
        if not is_remote(staging_directory):
            staging_directory.mkdir(parents=True)
        with replace_atomically(staging_directory / PLAN_FILE) as temporary_path, temporary_path.open("wb") as file:
            _PlanPickler(file, staging_directory).dump(plan)
        yield staging_directory
    finally:
        with contextlib.suppress(OSError):
            remove_path(staging_directory)


def count_finished_jobs(staging_directory: Path) -> int:
    return sum(1 for _ in staging_directory.glob(f"*{RESULT_SUFFIX}"))


def collect_job_result(staging_directory: Path, job_index: int, output_directory: Path) -> JobResult:
    """Move the shards of a finished job to the local `output_directory`, or raise the error that a worker stored."""
    if (staging_directory / ERROR_FILE).exists():
        raise load_pickle(staging_directory / ERROR_FILE)
    result: JobResult = load_pickle(staging_directory / f"{job_index}{RESULT_SUFFIX}")
    for shard in result.shards.values():
        with open_local_copy(staging_directory / shard.file_name) as shard_path:
            shutil.move(shard_path, output_directory / shard.file_name)
    return result
