"""The jobs of `test_replicas.py`, which need processes of their own: `python -m THIS DIRECTORY WORKERS`."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import keras
import tensorflow as tf

from mtlcc_keras import InputError, build_model, load_dataset, train
from mtlcc_keras.training import network
from mtlcc_keras.training.distribution import separate_generators

COMMON = {"epochs": 2, "batch_size": 5, "epsilon": 1e-3, "l2": 0.01, "clip_norm": 0.3, "balance": 0.5}
PLAIN = {"noise": 0, "date_shift": 0, "mixup": 0, "dropout": 0, "band_ratios": False}
TRANSFORMER = {"width": 4, "heads": 1, "layers": 1, "members": 1, "change_days": 0, "calendar_points": 0}
JOBS = {
    "convgru": ("tiles", {"filters": 4, "head_filters": 8}),
    "tempcnn": ("parcels", {"width": 4} | PLAIN),
    "transformer": ("parcels", TRANSFORMER | {"batch_size": 6} | PLAIN),
}
MIRRORED = ("convgru", "transformer")


def train_job(model, directory, out, changes=None, **options):
    kind, settings = JOBS[model]
    return train(
        directory / kind, directory / out, model=model, settings=COMMON | settings | (changes or {}), **options
    )


def train_mirrored(directory):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for model in MIRRORED:
        train_job(model, directory, f"mirrored-{model}", {"xla": model == "transformer"}, strategy=strategy)

    with strategy.scope():
        model = build_model("tempcnn", directory / "parcels", settings=COMMON | JOBS["tempcnn"][1], seed=0)
        model.compile()
    batches = load_dataset(directory / "parcels", model=model, batch_size=5)
    history = model.fit(
        batches, validation_data=load_dataset(directory / "parcels", "validation", 3), verbose=0
    ).history
    assert 0 < history["loss"][0] < 10 and 0 < history["val_loss"][0] < 10, history

    with strategy.scope():
        noise = keras.Sequential([keras.Input((4,)), keras.layers.GaussianNoise(1.0)])
    separate_generators(noise, strategy)
    first, second = strategy.run(lambda: noise(tf.zeros((1, 4)), training=True)).values
    assert not tf.reduce_any(first == second), "Both replicas drew the same noise"


def run_worker(directory, index):
    """The second worker alone gets a SIGTERM in its second step. Both must stop there, and then resume."""
    cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    make_step, calls = network.make_step, []

    def make_counting_step(*arguments):
        step = make_step(*arguments)

        def run_step(batch):
            calls.append(len(batch["label"]))
            if index == 1 and len(calls) == 2:
                signal.raise_signal(signal.SIGTERM)
            return step(batch)

        return run_step

    network.make_step = make_counting_step
    try:
        train_job("tempcnn", directory, "workers-tempcnn")
    except SystemExit as stop:
        outcome = {"status": stop.code, "steps": len(calls)}
    train_job("tempcnn", directory, "workers-tempcnn")
    try:
        train_job("tempcnn", directory, "workers-tempcnn", seed=1)
    except InputError as error:
        outcome["refusal"] = str(error)
    (directory / f"worker{index}.json").write_text(json.dumps(outcome | {"examples": calls}))


def main(directory, workers):
    """The workers are forked before TensorFlow has run anything, so that all share one import."""
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=run_worker, args=(directory, index)) for index in range(workers)]
    try:
        for job in jobs:
            job.start()
        train_mirrored(directory)
        for job in jobs:
            job.join(400)
        sys.exit(any(job.exitcode != 0 for job in jobs))
    finally:
        for job in jobs:
            job.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
