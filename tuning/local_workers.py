"""Running the chief and the worker threads of this machine, and assigning GPUs to the workers."""

import concurrent.futures
import contextlib
import functools
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import tensorflow as tf

from mtlcc_keras.core.process import Terminated, handle_sigterm
from mtlcc_keras.core.progress import track_progress
from tuning import search_directory
from tuning.chief import Chief
from tuning.cluster import ClusterRole, RemoteChief, serve_chief
from tuning.state import Outcome, Search, Setup, Trial
from tuning.trainer import Trainer
from tuning.trial import Job

_HEARTBEAT_INTERVAL_SECONDS = 5
IDLE_SECONDS = 0.5

_LOCAL_MACHINE = "local"

JobFactory = Callable[[Trial], Job]


def list_visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Return the GPUs' identifiers for CUDA_VISIBLE_DEVICES, without allocating GPU memory."""
    gpu_count = len(tf.config.list_physical_devices("GPU"))
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in visible_devices.split(",")][:gpu_count]
        if visible_devices
        else [str(index) for index in range(gpu_count)]
    )


def make_worker_environments(
    worker_count: int, gpus: list[str], environment: Mapping[str, str]
) -> list[dict[str, str]]:
    """Return one environment per worker, each with the same number of `gpus`.

    With more workers than GPUs, they share GPUs with memory growth enabled. TF_CONFIG is removed, because it would
    make each trial wait for a cluster.
    """
    base_environment = {name: value for name, value in environment.items() if name != "TF_CONFIG"}
    if not gpus:
        return [base_environment] * worker_count
    if worker_count > len(gpus):
        base_environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    gpus_per_worker = max(1, len(gpus) // max(1, worker_count))
    start_indices = (index * gpus_per_worker % len(gpus) for index in range(worker_count))
    return [
        base_environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + gpus_per_worker])}
        for start in start_indices
    ]


class Dispatcher(Protocol):
    """The interface that `Chief` and `RemoteChief` share."""

    def assign_trial(self, worker: str) -> Trial | None: ...
    def renew_lease(self, worker: str) -> bool: ...
    def report_outcome(self, worker: str, outcome: Outcome | None) -> bool: ...
    def get_result(self) -> Search | None: ...


def run_trials(
    worker: str, chief: Dispatcher, trainer: Trainer, make_job: Callable[[Trial], Job], stop_event: threading.Event
) -> None:
    """Run trials until `stop_event` is set.

    Once the chief has recorded an outcome, the trial's run is deleted, and so is its log unless the trial failed.
    """
    last_heartbeat = time.monotonic()

    def should_continue() -> bool:
        nonlocal last_heartbeat
        if stop_event.is_set() or time.monotonic() - last_heartbeat < _HEARTBEAT_INTERVAL_SECONDS:
            return not stop_event.is_set()
        last_heartbeat = time.monotonic()
        return chief.renew_lease(worker)

    with contextlib.closing(trainer):
        while not stop_event.is_set():
            trial = chief.assign_trial(worker)
            if trial is None:
                stop_event.wait(IDLE_SECONDS)
                continue
            job = make_job(trial)
            outcome = trainer.run(job, should_continue)
            if chief.report_outcome(worker, outcome) and outcome:
                shutil.rmtree(Path(job.arguments["out"]), ignore_errors=True)
                if outcome.scores:
                    job.log.unlink(missing_ok=True)


def run_chief(
    search: Search,
    max_trials: int,
    output_directory: Path,
    role: ClusterRole | None,
    worker_count: int | None,
    make_job: JobFactory,
) -> Search:
    """Run the chief until the search ends. With a `role`, it runs trials itself only if `worker_count` is given."""
    chief = Chief(
        search, max_trials, functools.partial(search_directory.save_search, output_directory=output_directory)
    )
    chief.reclaim_trials(lambda worker: role is None or worker.startswith(f"{_LOCAL_MACHINE}/"))
    last_progress = _get_progress(search)
    with (
        serve_chief(chief, role) if role else contextlib.nullcontext(),
        _start_workers(
            chief, _LOCAL_MACHINE, (worker_count or 0) if role else worker_count, make_job, threading.Event()
        ) as poll_workers,
        track_progress("Tuning", max(max_trials, len(search.trials)), last_progress[0]) as advance,
    ):
        while not (finished_search := chief.get_result()):
            poll_workers()
            chief.reclaim_trials()
            if (progress := _get_progress(chief.search)) != last_progress:
                advance(progress[0] - last_progress[0], progress[1])
                last_progress = progress
    return finished_search


def run_worker(setup: Setup, role: ClusterRole, worker_count: int | None, make_job: JobFactory) -> Search:
    """Run trials for the remote chief at `role.address` until the search ends."""
    # The random suffix distinguishes machines that have the same tuner ID.
    machine, stop_event = f"{role.name}-{secrets.token_hex(2)}", threading.Event()
    chief = RemoteChief(role, machine, setup, stop_event)
    with _start_workers(chief, machine, worker_count, make_job, stop_event) as poll_workers:
        while not (finished_search := chief.get_result()):
            poll_workers()
    return finished_search


def _get_progress(search: Search) -> tuple[int, str]:
    """Return the number of finished trials, and the text for the progress bar."""
    best_text = "".join(f"best validation kappa {scores.validation_kappa:.3f}" for _, scores in search.ranking[:1])
    finished_count = len(search.trials) - len(search.unfinished_trials)
    failed_count = finished_count - len(search.ranking)
    return finished_count, ", ".join(filter(None, [best_text, f"{failed_count} failed" if failed_count else ""]))


@contextlib.contextmanager
def _start_workers(
    chief: Dispatcher, machine: str, worker_count: int | None, make_job: JobFactory, stop_event: threading.Event
) -> Iterator[Callable[[], None]]:
    """Start worker threads, by default one per GPU. Yield a function that sleeps briefly and re-raises their errors.

    On exit from the context, running trials write a checkpoint and are requeued.
    """
    gpus = list_visible_gpus(os.environ)
    environments = make_worker_environments(
        max(1, len(gpus)) if worker_count is None else worker_count, gpus, os.environ
    )

    def poll_workers() -> None:
        time.sleep(IDLE_SECONDS)
        for future in futures:
            if future.done():
                future.result()

    with (
        handle_sigterm(_raise_terminated),
        concurrent.futures.ThreadPoolExecutor(max(1, len(environments))) as executor,
    ):
        try:
            futures = [
                executor.submit(run_trials, f"{machine}/{index}", chief, Trainer(environment), make_job, stop_event)
                for index, environment in enumerate(environments)
            ]
            yield poll_workers
        finally:
            stop_event.set()


def _raise_terminated() -> None:
    raise Terminated
