"""Keras's own `Bidirectional(ConvLSTM2D)` with the paper's head and optimizer, on data in memory.

It does less work than our model: it pads with zeros, and neither scales nor masks its input.
"""

import keras
import numpy as np
import tensorflow as tf

from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_rate, run_timer_main


def time_stock_keras(case: Request) -> dict[str, Measurement]:
    settings, batch_size, rng = case["settings"], case["batch"], np.random.default_rng(0)
    shape = (case["dates"], case["pixels"], case["pixels"], case["bands"] + 2)
    model = keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Bidirectional(keras.layers.ConvLSTM2D(settings["filters"], 3, padding="same")),
            keras.layers.Conv2D(case["classes"], 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.LeakyReLU(0.2),
        ]
    )
    optimizer = keras.optimizers.Adam(settings["learning_rate"], epsilon=settings["epsilon"])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    tiles = tf.constant(0.4 * rng.random((batch_size, *shape), np.float32))
    labels = tf.constant(rng.integers(0, case["classes"], (batch_size, *shape[1:3])))
    return {
        "training": measure_rate(lambda: model.train_on_batch(tiles, labels), batch_size, case["seconds"]),
        "inference": measure_rate(lambda: model.predict_on_batch(tiles), batch_size, case["seconds"]),
    }


if __name__ == "__main__":
    run_timer_main(time_stock_keras)
