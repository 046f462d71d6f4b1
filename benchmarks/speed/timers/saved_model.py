"""Times the export from `python_api` in plain TensorFlow, on NumPy arrays, interleaved with `Run.probabilities`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

import mtlcc_keras
from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_rate, measure_rates, run_timer_main
from benchmarks.speed.usage import get_peak_megabytes


def time_saved_model(case: Request) -> dict[str, Measurement]:
    [request_path] = Path(case["serving"]).glob("*/request.npz")
    model = tf.saved_model.load(str(request_path.parent))
    large_inputs = dict(np.load(request_path))
    single_inputs = {name: array[:1] for name, array in large_inputs.items()}

    def call_signature(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in model.signatures["serving_default"](**arrays).values()]

    single_rate = measure_rate(lambda: call_signature(single_inputs), 1, case["seconds"] / 4)
    call_signature(large_inputs)
    megabytes = get_peak_megabytes()
    run = mtlcc_keras.load_run(case["run"])
    saved_model_rate, python_rate = measure_rates(
        [lambda: call_signature(large_inputs), lambda: run.probabilities(**large_inputs)],
        len(large_inputs["dates"]),
        case["seconds"],
    )
    return {
        "latency": Measurement(1000 / single_rate.value, single_rate.megabytes),
        "served": Measurement(saved_model_rate, megabytes),
        "python": Measurement(python_rate),
    }


if __name__ == "__main__":
    run_timer_main(time_saved_model)
