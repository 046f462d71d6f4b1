"""Runs and searches of released code open and resume. `stored/README.md` describes them."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tuning
from mtlcc_keras import InputError, Recipe, load_run, score, train
from mtlcc_keras.models.registry import MODELS
from tests.helpers.searches import score_by_formula
from tests.helpers.small_runs import make_run_info
from tuning import local_workers, search_directory

STORED = Path(__file__).parents[1] / "stored"
VERSION_2 = STORED / "version2"
LAYOUTS = json.loads((VERSION_2 / "layouts.json").read_text())


def assert_logits(model, kind, name, tolerance=2e-5):
    with np.load(VERSION_2 / f"{kind}.npz") as inputs, np.load(VERSION_2 / "logits.npz") as expected:
        np.testing.assert_allclose(model(dict(inputs))["logits"], expected[name], atol=tolerance)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with zipfile.ZipFile(VERSION_2 / "runs.zip") as archive:
        archive.extractall(unpacked := tmp_path_factory.mktemp("runs"))
    return {path.name: load_run(path) for path in unpacked.iterdir()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_variable_layout_and_stored_outputs_are_unchanged(runs, name):
    """A checkpoint holds `model.variables` by position, and `--init` takes weights by their layers' names."""
    model, recipe = name.rsplit("-", 1)
    kind, layout = MODELS[model].kind, LAYOUTS[name]
    info = (
        runs[name].info
        if name in runs
        else make_run_info(kind, model=model, recipe=recipe, settings=layout["settings"])
    )
    built = info.recipe.build(info.spec)
    assert [layer.name for layer in built.layers if layer.weights] == layout["layers"]
    assert [list(variable.shape) for variable in built.variables] == layout["variables"]
    if name in runs:
        assert_logits(runs[name].model, kind, name)
        built.set_weights(runs[name].model.get_weights())
        assert_logits(built, kind, name)
        # Under either recipe, stored or new, a date far outside the season does not count.
        inputs = dict(np.load(VERSION_2 / f"{kind}.npz"))
        inputs["season_year"] += 3
        assert not any(np.any(candidate(inputs)["observed"]) for candidate in (built, runs[name].model))


@pytest.mark.filterwarnings("ignore:.*luck will decide")
def test_stored_search_and_its_unfinished_run_resume(tmp_path, monkeypatch):
    out = shutil.copytree(VERSION_2 / "search", tmp_path / "search")
    [unfinished] = (out / "running").iterdir()
    before, resumed = pd.read_csv(unfinished / "history.csv"), []

    class Trainer:
        def __init__(self, environment):
            self.close = lambda: None

        def run(self, job, is_wanted):
            if Path(job.arguments["out"]).name == unfinished.name:
                run = train(**job.arguments)
                resumed.append((run.history, run.model))
            return score_by_formula(Recipe.named(job.arguments["model"], changes=job.arguments["settings"]))

    monkeypatch.setattr(local_workers, "Trainer", Trainer)
    monkeypatch.setattr(local_workers, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(search_directory, "plot_search", lambda result: b"")
    settings = {"width": 4, "heads": 2, "layers": 1, "members": 1, "dropout": 0.2, "attention_dropout": 0.1}
    settings |= {"epochs": 9, "batch_size": 5, "keep": "last"}
    tuning.tune(VERSION_2 / "dataset", out, settings=settings, trials=6)
    pd.testing.assert_frame_equal(pd.read_csv(out / "trials.csv"), pd.read_csv(VERSION_2 / "finished_trials.csv"))
    [(history, model)] = resumed
    pd.testing.assert_frame_equal(history[:-1], before)
    assert_logits(model, "parcels", "resumed", tolerance=0.01)  # The last step may draw other random numbers.


def test_runs_of_format_version_1_open_and_resume(tmp_path):
    stored = shutil.copytree(STORED / "version1", tmp_path / "stored")
    finished = load_run(stored / "finished")
    settings = finished.info.recipe.settings
    assert (finished.info.format_version, settings.cut_off, settings.calibrate) == (2, 0, False)
    assert score(finished, stored / "dataset").loss == pytest.approx(np.load(stored / "expected.npy"), abs=1e-5)
    typed = {"width": 4, "heads": 2, "layers": 1, "members": 1, "epochs": 3, "batch_size": 5}
    assert train(stored / "dataset", stored / "finished", settings=typed).fingerprint == finished.fingerprint
    with pytest.raises(InputError, match="cut_off"):
        train(stored / "dataset", stored / "unfinished", settings=typed | {"cut_off": 0.5})
    resumed = train(stored / "dataset", stored / "unfinished", settings=typed)
    pd.testing.assert_frame_equal(resumed.history[["epoch", "loss"]], finished.history[["epoch", "loss"]], atol=1e-4)
