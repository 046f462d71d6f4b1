"""Running the jobs of a plan on the local machine, in threads or in worker processes."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

from joblib.externals import loky

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.process import count_usable_cores, get_memory_limit
from mtlcc_keras.core.progress import track_progress
from tfds_builders import worker
from tfds_builders.jobs import JobResult, run_job
from tfds_builders.plan import Plan
from tfds_builders.staging import collect_job_result, stage_plan

_MIN_PROCESS_COUNT = 4
"""Jobs release the GIL in I/O, decompression and NumPy, so threads are used for less parallelism than this."""
_MIN_JOBS_PER_PROCESS = 8
"""Amortizes the TensorFlow import of each worker process."""
_BYTES_PER_PROCESS = 3 * 2**29


def choose_process_count(core_count: int, job_count: int, memory_bytes: int) -> int:
    """Return the number of worker processes, or 0 to run the jobs in threads. The parent process also needs memory."""
    process_count = min(core_count, job_count // _MIN_JOBS_PER_PROCESS, memory_bytes // _BYTES_PER_PROCESS - 1)
    return process_count if process_count >= _MIN_PROCESS_COUNT else 0


def run_locally(plan: Plan, output_directory: Path) -> list[JobResult]:
    """Write the shards of all jobs to `output_directory`, and return the results in job order."""
    core_count = count_usable_cores()
    if not plan.max_threads and (process_count := choose_process_count(core_count, len(plan.jobs), get_memory_limit())):
        pending_results = _run_in_processes(plan, output_directory, process_count)
    else:
        pending_results = _run_in_threads(plan, output_directory, min(core_count, plan.max_threads or core_count))
    results = []
    with track_progress("Preparing", len(plan.jobs)) as advance:
        for result in pending_results:
            results.append(result)
            advance()
    return results


def _run_in_threads(plan: Plan, output_directory: Path, thread_count: int) -> Iterator[JobResult]:
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(functools.partial(run_job, plan, output_directory=output_directory), range(len(plan.jobs)))


def _run_in_processes(plan: Plan, output_directory: Path, process_count: int) -> Iterator[JobResult]:
    # Unlike `multiprocessing`, loky does not import the user's `__main__` module in its workers.
    environment = {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with stage_plan(plan, output_directory) as staging_directory:
        pool = loky.ProcessPoolExecutor(
            process_count, initializer=worker.exit_with_parent, initargs=(os.getpid(),), env=environment
        )
        try:
            futures = [pool.submit(worker.run_staged_job, i, str(staging_directory)) for i in range(len(plan.jobs))]
            for job_index, future in enumerate(futures):
                future.result()
                yield collect_job_result(staging_directory, job_index, output_directory)
        except BrokenExecutor as error:
            raise InputError(
                f"One of {process_count} worker processes was killed, possibly because it ran out of memory. "
                f"Set LOKY_MAX_CPU_COUNT={max(1, process_count // 2)} to use fewer cores."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)
