"""What ends a job early, and what is left of it."""

import contextlib
import errno
import os
import signal
import uuid

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from mtlcc_keras import InputError, load_run, train
from mtlcc_keras.core.outputs import acquire_lease
from mtlcc_keras.core.paths import as_path, copy_tree
from mtlcc_keras.evaluation.evaluate import score
from mtlcc_keras.runs.info import read_info
from mtlcc_keras.training import callbacks, network
from mtlcc_keras.training.run_directory import get_run_identity, lock_run_directory
from tests.helpers.small_runs import SMALL_SETTINGS, write_small_dataset

SETTINGS = SMALL_SETTINGS["tempcnn"] | {"epochs": 12, "batch_size": 5, "patience": 2, "calibrate": False}
STEPS = 4


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("data"), "parcels", sizes=(18, 6, 6))


@pytest.fixture(scope="module", autouse=True)
def first_epoch_is_best():
    """So the best weights are not the last, and have to pass through every checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(callbacks, "is_among_best", lambda epoch, *_: epoch.epoch == 1)
        yield


@pytest.fixture(scope="module")
def uninterrupted(dataset, tmp_path_factory):
    return train(dataset, tmp_path_factory.mktemp("run"), model="tempcnn", settings=SETTINGS)


@pytest.fixture
def events(monkeypatch):
    """Maps the number of a step, counted through all jobs, to a function that is called before it."""
    events, make_step = {"step_count": 0}, network.make_step

    def make_step_with_events(*arguments):
        events["model"], step = arguments[0], make_step(*arguments)

        def run_step(batch):
            events["step_count"] += 1
            events.get(events["step_count"], lambda: None)()
            return step(batch)

        return run_step

    monkeypatch.setattr(network, "make_step", make_step_with_events)
    return events


def test_best_epoch_weights_are_restored(uninterrupted, dataset):
    first, *later = np.isclose(
        uninterrupted.history.validation_loss, score(uninterrupted, dataset, split="validation").loss, rtol=1e-5
    )
    assert first and later and not any(later)


def test_sigterm_a_full_disk_and_a_nan_loss_each_leave_a_checkpoint_that_resumes(
    mtlcc, dataset, uninterrupted, tmp_path, events, monkeypatch
):
    """The run begins and ends on a remote file system, and is moved to a disk in between."""

    def fill_disk():
        def raise_disk_full(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        disk.setattr(os, "fsync", raise_disk_full)

    def poison():
        events["model"].trainable_weights[0].assign(events["model"].trainable_weights[0] * np.nan)

    def resume():
        train(dataset, local, model="tempcnn", settings=SETTINGS, checkpoint_seconds=0)

    def read_saved_step():
        with np.load(local / "checkpoint.npz") as stored:
            return STEPS * len(pd.read_csv(local / "history.csv")) + stored["under_way"][0]

    monkeypatch.chdir(tmp_path)
    bucket, local = as_path(f"ram://{uuid.uuid4().hex}"), tmp_path / "run"
    copy_tree(dataset, bucket / "dataset")
    events |= {5: lambda: signal.raise_signal(signal.SIGTERM), 7: fill_disk, 9: poison}
    with pytest.raises(SystemExit, match="143"):
        train(f"{bucket}/dataset", f"{bucket}/begun", model="tempcnn", settings=SETTINGS)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    copy_tree(bucket / "begun", local)
    assert read_saved_step() == 5
    with monkeypatch.context() as disk, pytest.raises(OSError, match=r"(?s)No space left.*same command resumes"):
        resume()
    assert read_saved_step() == 6
    with pytest.raises(InputError, match="loss became"):
        resume()
    assert read_saved_step() == 7

    copy_tree(local, bucket / "run")
    flags = ["--model=tempcnn", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
    assert f"Run {bucket}/run" in mtlcc("train", f"{bucket}/dataset", *flags, "--out", f"{bucket}/run/")
    run = load_run(f"{bucket}/run")
    assert 2 < len(uninterrupted.history) < 12, "Patience is to end the run"
    assert events["step_count"] == STEPS * len(uninterrupted.history) + 2, (
        "Only the two failed steps are to be taken again"
    )
    pd.testing.assert_frame_equal(run.history.drop(columns="seconds"), uninterrupted.history.drop(columns="seconds"))
    for actual, expected in zip(run.model.get_weights(), uninterrupted.model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert list(tmp_path.iterdir()) == [local]


def test_datasets_and_runs_work_on_a_remote_file_system(mtlcc, dataset, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket = as_path(f"ram://{uuid.uuid4().hex}")
    copy_tree(dataset, bucket / "dataset")
    copy_tree(uninterrupted.folder, bucket / "run")
    loss = score(f"{bucket}/run", f"{bucket}/dataset", split="validation").loss
    assert loss == pytest.approx(uninterrupted.history.validation_loss[0], abs=1e-5)
    assert "tempcnn for parcels" in mtlcc("info", f"{bucket}/run")
    assert "Dataset of parcels" in mtlcc("info", f"{bucket}/dataset")

    forest = ["--model=random-forest", "--set=trees=3", "--out", f"{bucket}/run"]
    assert "holds another run" in mtlcc("train", dataset, *forest, fails=True)
    mtlcc("train", dataset, *forest, "--overwrite")
    expected_files = [".mtlcc", "examples.parquet", "history.csv", "model.keras", "run.json"]
    assert sorted(tf.io.gfile.listdir(f"{bucket}/run")) == expected_files
    assert not any(tmp_path.iterdir())


def test_refused_job_does_not_take_the_lock(dataset, uninterrupted, tmp_path):
    other = uninterrupted.info.model_copy(update={"seed": 1})
    bucket = as_path(f"ram://{uuid.uuid4().hex}/run")
    with lock_run_directory(uninterrupted.info, lambda: uninterrupted.info, bucket, False) as held:
        with pytest.raises(InputError, match="seed 0 -> 1"), lock_run_directory(other, lambda: other, bucket, False):
            pass
        held.check_held()

    with contextlib.ExitStack() as first:

        def measure_slowly():
            first.enter_context(lock_run_directory(uninterrupted.info, lambda: uninterrupted.info, tmp_path, True))
            return other

        with pytest.raises(InputError), lock_run_directory(other, measure_slowly, tmp_path, True):
            pass
        assert read_info(tmp_path).seed == 0


def test_run_identity_includes_every_dataset(uninterrupted):
    infos = [uninterrupted.info.model_copy(update={"datasets": (*"abcdefghijklmnopq", last)}) for last in "xy"]
    assert get_run_identity(infos[0]) != get_run_identity(infos[1])


def test_later_job_takes_over_the_lease_in_a_bucket():
    run = as_path(f"ram://{uuid.uuid4().hex}")
    with acquire_lease(run / ".lock", run) as first:
        first()
        with acquire_lease(run / ".lock", run) as second:
            second()
            with pytest.raises(InputError, match="taken over"):
                first()
