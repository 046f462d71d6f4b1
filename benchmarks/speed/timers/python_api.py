"""Times `Run.probabilities`. If the case has a directory `serving`, writes an export and a large batch there."""

from pathlib import Path
from typing import Any

import numpy as np

import mtlcc_keras
from benchmarks.speed.cases import LARGE_BATCH_FACTOR
from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_rate, run_timer_main
from mtlcc_keras.serving.synthetic_requests import make_example_request


def time_run(case: Request) -> dict[str, Measurement]:
    run, batch_size = mtlcc_keras.load_run(case["run"]), case["batch"]
    inputs: dict[str, Any] = make_example_request(run.info, batch_size, case["dates"], (case["pixels"],) * 2)
    inference = measure_rate(lambda: run.probabilities(**inputs), batch_size, case["seconds"])
    if case["serving"]:
        large_inputs = {name: np.concatenate([array] * LARGE_BATCH_FACTOR) for name, array in inputs.items()}
        version = mtlcc_keras.export(run, case["serving"])
        np.savez(Path(version, "request.npz"), allow_pickle=False, **large_inputs)
    return {"inference": inference}


if __name__ == "__main__":
    run_timer_main(time_run)
