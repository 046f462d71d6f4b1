"""The machine's matmul peak: FLOP/s of the fastest large float32 matrix product in NumPy or TensorFlow."""

import numpy as np
import tensorflow as tf

from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_durations, run_timer_main


def time_products(case: Request) -> dict[str, Measurement]:
    side, seconds = case["side"], case["seconds"]
    array = np.random.default_rng(0).random((side, side), np.float32)
    tensor = tf.constant(array)
    min_seconds = min(
        min(*measure_durations([call], seconds)) for call in (lambda: array @ array, lambda: tensor @ tensor)
    )
    return {"flops": Measurement(2 * side**3 / min_seconds)}


if __name__ == "__main__":
    run_timer_main(time_products)
