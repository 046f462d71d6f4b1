"""Several devices and several workers give the weights of one."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mtlcc_keras import InputError, load_run
from mtlcc_keras.training import distribution
from tests.helpers.loopback import IN_NAMESPACE
from tests.helpers.replica_jobs import MIRRORED, train_job
from tests.helpers.small_runs import write_small_dataset


def remove_labels_unevenly(split, tile):
    """From no label to nearly all, and some labeled pixels that were never seen."""
    number = int(tile.id.removeprefix(split))
    label, values = tile.label.copy(), tile.reflectance[0].copy()
    label.flat[3 * number :] = -1
    values[:, : number % 3] = np.nan
    return dataclasses.replace(tile, label=label, reflectance=(values,))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    write_small_dataset(directory / "tiles", sizes=(13, 9, 0), change=remove_labels_unevenly)
    write_small_dataset(directory / "parcels", "parcels", sizes=(13, 9, 0))
    return directory


@pytest.fixture(scope="module")
def workers(directory):
    """Runs all jobs, and gives the number of workers: none where they cannot be kept to loopback."""
    workers = 0 if subprocess.run([*IN_NAMESPACE, "true"], capture_output=True).returncode else 2
    prefix = IN_NAMESPACE if workers else ()
    command = [*prefix, sys.executable, "-m", "tests.helpers.replica_jobs", directory, str(workers)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-5000:]
    return workers


def assert_same(actual, expected):
    pairs = list(zip(actual.model.get_weights(), expected.model.get_weights(), strict=True))
    difference = max(np.abs(one - other).max() for one, other in pairs)
    print(f"{actual.folder.name}: weights differ by {difference:.1e}")
    assert difference < 1e-4
    columns = ["examples", "loss", "validation_loss", "validation_kappa"]
    np.testing.assert_allclose(actual.history[columns], expected.history[columns], atol=1e-4)
    assert actual.model.get_layer("calibration").scale == pytest.approx(
        expected.model.get_layer("calibration").scale, 0.01
    )


@pytest.mark.usefixtures("workers")
@pytest.mark.parametrize("model", MIRRORED)
def test_mirrored_training_equals_one_device(directory, model):
    assert_same(load_run(directory / f"mirrored-{model}"), train_job(model, directory, f"alone-{model}"))


def test_two_workers_resume_and_equal_one_device(directory, workers):
    if not workers:
        pytest.skip("This machine allows no network namespace")
    assert_same(load_run(directory / "workers-tempcnn"), train_job("tempcnn", directory, "alone-tempcnn"))
    for index, examples in enumerate([[3, 3, 2], [2, 2, 1]]):
        outcome = json.loads((directory / f"worker{index}.json").read_text())
        assert (outcome["status"], outcome["steps"], outcome["examples"]) == (143, 2, examples * 2)
        assert "seed 0 -> 1" in outcome["refusal"]


@pytest.mark.parametrize(
    "config",
    [
        "worker0",
        '{"cluster": {"worker": ["a:1", "b:1"]}}',
        '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 2}}',
        '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}',
    ],
)
def test_invalid_tf_config_is_refused_before_binding_a_port(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(InputError, match="TF_CONFIG cannot be used"):
        distribution._count_configured_workers()


def test_require_gpu_fails_without_one(mtlcc, directory, monkeypatch):
    monkeypatch.setenv("MTLCC_REQUIRE_GPU", "1")
    monkeypatch.setattr("mtlcc_keras.runs.device.has_gpu", lambda: False)
    assert "A GPU is required" in mtlcc("train", directory / "tiles", "--out", directory / "gpu", fails=True)
    assert not (directory / "gpu").exists()
