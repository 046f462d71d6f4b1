import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mtlcc_keras import InputError, export, load_run, score, train
from mtlcc_keras.core.outputs import acquire_lock
from mtlcc_keras.runs import device
from tests.helpers.small_runs import SMALL_SETTINGS, write_small_dataset

QUICK = SMALL_SETTINGS["tempcnn"] | {"epochs": 40, "batch_size": 5, "keep": "last"}
FLAGS = ["--model", "tempcnn", "--seed", "3", *(f"--set={key}={value}" for key, value in QUICK.items())]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("data"), "parcels", sizes=(18, 6, 6))


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    return train(dataset, tmp_path_factory.mktemp("run"), model="tempcnn", settings=QUICK, seed=3)


def test_run_directory_is_complete_and_relocatable(run, dataset, tmp_path):
    moved = load_run(shutil.copytree(run.folder, tmp_path / "moved"))
    assert sorted(path.name for path in moved.folder.iterdir()) == [
        ".mtlcc",
        "examples.parquet",
        "history.csv",
        "logs",
        "model.keras",
        "run.json",
    ]
    assert zipfile.ZipFile(moved.folder / "model.keras").namelist() == [
        "metadata.json",
        "config.json",
        "model.weights.h5",
    ]
    assert (moved.history.epoch.tolist(), set(moved.history.examples)) == (list(range(1, 41)), {18})
    assert score(moved, dataset).kappa == 1
    events = EventAccumulator(str(moved.folder / "logs"), {"tensors": 0}).Reload().Tensors("loss")
    np.testing.assert_allclose([tf.make_ndarray(event.tensor_proto) for event in events], run.history.loss, rtol=1e-6)


def test_killed_run_resumes_exactly_and_ignores_held_out_data(mtlcc, run, tmp_path):
    def corrupt_example(split, parcel):
        return parcel if split == "train" else dataclasses.replace(parcel, reflectance=(parcel.reflectance[0] * 3,))

    spoilt, out = (
        write_small_dataset(tmp_path / "data", "parcels", sizes=(18, 6, 6), change=corrupt_example),
        tmp_path / "run",
    )
    for shard in spoilt.glob("*-test.*"):
        shard.unlink()
    command = [sys.executable, "-m", "mtlcc_keras", "train", spoilt, *FLAGS, "--out", out]
    history = out / "history.csv"
    with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        while job.poll() is None and not (history.exists() and history.read_text().count("\n") > 3):
            time.sleep(0.005)
        job.send_signal(signal.SIGKILL)
        assert job.stderr.read().replace(b"Training: ", b"\0").count(b"\n") <= 1, "TensorFlow's log noise"
    before = pd.read_csv(history)
    assert "has not ended" in mtlcc("evaluate", out, spoilt, "--out", tmp_path / "scores", fails=True)
    mtlcc("train", spoilt, *FLAGS, "--out", out)
    resumed = load_run(out)
    pd.testing.assert_frame_equal(resumed.history[: len(before)], before)
    of_training = ["epoch", "examples", "loss", "learning_rate"]
    pd.testing.assert_frame_equal(resumed.history[of_training], run.history[of_training])
    assert resumed.history.validation_loss.tolist() != run.history.validation_loss.tolist()
    assert resumed.info.statistics == run.info.statistics
    for actual, expected in zip(resumed.model.get_weights(), run.model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_train_is_idempotent_and_refuses_other_options(mtlcc, run, dataset, tmp_path):
    saved = (run.folder / "model.keras").stat().st_mtime_ns
    config = tmp_path / "config.toml"
    config.write_text('model = "tempcnn"\nseed = 3\nepochs = 7\n[settings]\nwidth = 8\nbatch_size = 5\nkeep = "last"\n')
    mtlcc("train", dataset, "--config", config, "--epochs", 40, "--out", run.folder)
    assert "epochs 40 -> 7" in mtlcc("train", dataset, "--config", config, "--out", run.folder, fails=True)
    other = write_small_dataset(tmp_path / "data", "parcels", sizes=(18, 6, 7))
    assert "dataset" in mtlcc("train", other, *FLAGS, "--out", run.folder, fails=True)
    with acquire_lock(run.folder / ".lock", run.folder):
        assert "Another job" in mtlcc("train", dataset, *FLAGS, "--out", run.folder, "--overwrite", fails=True)
    assert (run.folder / "model.keras").stat().st_mtime_ns == saved


def test_model_of_the_other_kind_is_refused(mtlcc, dataset, tmp_path):
    assert "Choose from transformer" in mtlcc("train", dataset, "--model", "convgru", "--out", tmp_path, fails=True)


def test_failed_replacement_keeps_the_finished_run(run, dataset, tmp_path, monkeypatch):
    def fail(*arguments):
        raise InputError("It went wrong")

    out = shutil.copytree(run.folder, tmp_path / "run")
    (out / "notes.txt").touch()
    monkeypatch.setattr("mtlcc_keras.training.train.fit_network", fail)
    with pytest.raises(InputError, match="went wrong"):
        train(dataset, out, model="tempcnn", settings=QUICK | {"learning_rate": 0.1}, overwrite=True)
    assert (load_run(out).fingerprint, load_run(out).info) == (run.fingerprint, run.info)
    train(dataset, out, model="random-forest", settings=SMALL_SETTINGS["random-forest"], overwrite=True)
    assert load_run(out).model.name == "random_forest"
    assert {path.name for path in out.iterdir()} == {
        ".mtlcc",
        "examples.parquet",
        "history.csv",
        "model.keras",
        "notes.txt",
        "run.json",
    }


def test_out_of_memory_gives_a_short_error(mtlcc, dataset, tmp_path):
    assert "--batch-size" in mtlcc(
        "train", dataset, "--model", "tempcnn", "--set", f"width={2**40}", "--out", tmp_path, fails=True
    )


def test_gpu_path_with_unlabeled_batches_stores_float32(tmp_path):
    def remove_labels(split, tile):
        return dataclasses.replace(tile, label=np.full((6, 6), -1)) if tile.id == "train0" else tile

    dataset = write_small_dataset(tmp_path / "data", sizes=(3, 1, 0), change=remove_labels)
    settings = SMALL_SETTINGS["convgru"] | {"epochs": 2, "batch_size": 1, "xla": True, "precision": "mixed_float16"}
    run = train(dataset, tmp_path / "run", settings=settings)
    assert np.isfinite(run.history.loss).all()
    assert {layer.compute_dtype for layer in run.model.layers} <= {"float32", "int32"}


@pytest.mark.parametrize(("capability", "precision"), [(9, "mixed_bfloat16"), (7, "mixed_float16"), (6, "float32")])
def test_xla_and_mixed_precision_follow_the_device(monkeypatch, capability, precision):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    assert (device.has_gpu(), device.choose_training_precision()) == (False, "float32")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["gpu"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"compute_capability": (capability, 0)})
    assert (device.has_gpu(), device.choose_training_precision()) == (True, precision)


def test_paper_forest_trains_and_predicts(dataset, tmp_path):
    """`test_new_season_page.py` scores and exports the default one."""
    run = train(
        dataset, tmp_path / "run", model="random-forest", recipe="paper", settings=SMALL_SETTINGS["random-forest"]
    )
    assert score(run, dataset).kappa == 1
    assert (export(run, tmp_path / "serving [1]") / "saved_model.pb").exists()


def test_run_of_a_later_release_is_refused(run, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(run.info.model_dump_json()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        load_run(tmp_path)
