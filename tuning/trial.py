"""The trial process. It reads jobs from stdin and writes outcomes to stdout, each as one line of JSON."""

import math
import os
import queue
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.process import start_tensorflow
from mtlcc_keras.core.records import Record

if TYPE_CHECKING:
    from tuning.state import Outcome, Scores

_MAX_MESSAGE_LENGTH = 300


class Job(Record):
    """The arguments of `mtlcc_keras.train`, the expected fingerprints of its datasets, and the path of its log."""

    arguments: dict[str, Any]
    fingerprints: tuple[str, ...]
    log: Path


def run_job(job: Job) -> "Outcome":
    from tuning.state import Outcome

    start_time = time.perf_counter()
    try:
        return Outcome(scores=_train_and_score(job), seconds=time.perf_counter() - start_time)
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=_describe_error(error), seconds=time.perf_counter() - start_time)


def _train_and_score(job: Job) -> "Scores":
    from mtlcc_keras.runs.history import get_best_epoch
    from mtlcc_keras.training.train import train
    from tuning.state import Scores

    run = train(**job.arguments)
    if run.info.datasets != job.fingerprints:
        raise InputError("A dataset has changed since the search started. Restore it, or start a new search.")
    best_epoch = get_best_epoch(run.history)
    if not math.isfinite(best_epoch.validation_kappa + best_epoch.validation_loss):
        raise InputError(
            f"Non-finite validation metrics: kappa={best_epoch.validation_kappa}, loss={best_epoch.validation_loss}."
        )
    metric_names = ("validation_kappa", "validation_accuracy", "validation_loss")
    return Scores(kept_epoch=int(best_epoch.epoch), **{name: float(best_epoch[name]) for name in metric_names})


def _describe_error(error: Exception) -> str:
    import tensorflow as tf

    text = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
    if isinstance(error, MemoryError | tf.errors.ResourceExhaustedError):
        return f"Out of memory: {text}"
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


def _read_jobs(jobs: queue.SimpleQueue[str]) -> None:
    """Queue the lines of stdin, and exit at EOF: the parent has died, and an orphan would keep its run locked."""
    for line in open(0, encoding="utf-8"):  # noqa: SIM115 - `sys.stdin` would hold a lock at exit.
        jobs.put(line)
    os._exit(0)


def main() -> None:
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    outcome_pipe = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    start_tensorflow(limit_threads=True)
    while True:
        job = Job.model_validate_json(jobs.get())
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        outcome = run_job(job)
        sys.stdout.flush()
        print(outcome.model_dump_json(), file=outcome_pipe, flush=True)


if __name__ == "__main__":
    main()
