import concurrent.futures
import contextlib
import json
import socket
import tomllib

import pandas as pd
import pytest

import tuning
from mtlcc_keras import InputError, Recipe, load_run
from mtlcc_keras.core.outputs import acquire_lock
from mtlcc_keras.training.plan import plan_run
from tests.helpers.searches import make_outcome, make_search, score_by_formula
from tests.helpers.small_runs import write_small_dataset, write_untrained_run
from tuning import local_workers, search, search_directory
from tuning.cluster import ClusterRole
from tuning.planning import plan_search
from tuning.state import Outcome, Search, Trial
from tuning.trial import Job, run_job


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A dataset whose test records are deleted, so that any read of them fails."""
    dataset = write_small_dataset(tmp_path_factory.mktemp("tuning") / "dataset", "parcels", sizes=(12, 51, 3))
    (test_file,) = dataset.glob("*-test.tfrecord*")
    test_file.unlink()
    return dataset


@pytest.fixture
def trained_settings(monkeypatch):
    """Score trials by a formula, and record their settings. Trials with `width=13` fail."""
    recorded_settings = []

    class FormulaTrainer:
        def __init__(self, environment):
            self.close = lambda: None

        def run(self, job, should_continue):
            recipe = Recipe.named(job.arguments["model"], changes=job.arguments["settings"])
            recorded_settings.append(recipe.settings)
            return Outcome(error="Out of memory") if recipe.settings.width == 13 else score_by_formula(recipe)

    monkeypatch.setattr(local_workers, "Trainer", FormulaTrainer)
    monkeypatch.setattr(local_workers, "IDLE_SECONDS", 0.01)
    return recorded_settings


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(search_directory, "plot_search", lambda result: b"")


def test_best_toml_reproduces_best_trial(mtlcc, dataset, tmp_path, monkeypatch):
    """Trial 0 is stubbed with kappa -1, so the best trial has sampled settings."""
    run_trial = local_workers.Trainer.run

    def run_unless_first_trial(trainer, job, should_continue):
        return make_outcome(-1.0) if job.log.stem == "trial-0" else run_trial(trainer, job, should_continue)

    monkeypatch.setattr(local_workers.Trainer, "run", run_unless_first_trial)
    output_directory = tmp_path / "search"
    fixed_options = ("--model", "tempcnn", "--epochs", 3, "--seed", 5, "--set", "width=4", "--set", "calibrate=no")
    summary = mtlcc(
        "tune", dataset, *fixed_options, "--range", "learning_rate=0.02,0.03", "--trials", 2, "--out", output_directory
    )
    trials = pd.read_csv(output_directory / "trials.csv")
    assert list(trials.status) == ["completed"] * 2 and list(trials.origin) == ["recipe", "search"]
    assert trials["rank"].tolist() == [2, 1] and "width" not in trials
    assert "0 (recipe)" in summary
    assert {path.name for path in output_directory.glob("[!.]*")} == {
        "search.json",
        "trials.csv",
        "trials.png",
        "best.toml",
    }
    assert (output_directory / "trials.png").read_bytes().startswith(b"\x89PNG")

    mtlcc("train", dataset, "--config", output_directory / "best.toml", "--out", tmp_path / "run")
    best_epoch, best = load_run(tmp_path / "run").history.query("best").iloc[-1], trials.set_index("rank").loc[1]
    assert (best_epoch.epoch, best_epoch.validation_kappa) == (best.kept_epoch, pytest.approx(best.validation_kappa))
    assert best_epoch.validation_loss == pytest.approx(best.validation_loss, rel=1e-6)


def test_out_of_memory_is_reported_in_outcome(dataset, tmp_path):
    arguments = {"dataset": dataset, "out": tmp_path / "run", "model": "tempcnn", "settings": {"width": 10**13}}
    assert run_job(Job(arguments=arguments, fingerprints=(), log=tmp_path)).error.startswith("Out of memory")


def test_result_reflects_fixed_settings_ranges_and_failures(dataset, tmp_path, trained_settings, monkeypatch):
    monkeypatch.setattr("tuning.chief._MAX_CONSECUTIVE_FAILURES", 9)  # The workers finish in any order.
    options = {"settings": {"layers": 2}, "ranges": {"width": [8, 13]}, "method": "random", "workers": 3}
    result = tuning.tune(dataset, tmp_path / "search", model="lstm", trials=8, **options)
    trials = result.trials
    assert len(trained_settings) == 8 and {settings.layers for settings in trained_settings} == {2}
    assert set(trials.status[trials.width == 13]) == {"failed"}
    assert set(trials.status[trials.width != 13]) == {"completed"}
    assert result.kappa == trials.validation_kappa.max() > trials.validation_kappa[0]
    assert result.best["settings"]["learning_rate"] == trials.learning_rate[trials.validation_kappa.idxmax()]
    assert tomllib.loads((result.folder / "best.toml").read_text()) == result.best
    assert "beats the recipe's validation kappa by" in repr(result) and "Out of memory" in repr(result)


def test_summary_flags_insignificant_improvement(tmp_path):
    def format_summary(kappa, label_count):
        state = make_search().with_trial(Trial(number=0, outcome=make_outcome(0.8)))
        return repr(
            tuning.SearchResult(
                tmp_path, state.with_trial(Trial(number=1, outcome=make_outcome(kappa))), label_count, False
            )
        )

    assert "by 0.050, which is not significant on 100 validation labels." in format_summary(0.85, 100)
    assert "by 0.050." in format_summary(0.85, 10_000)
    assert "No trial beats the recipe's validation kappa. Trial 1 ties" in format_summary(0.80002, 10_000)


@pytest.mark.usefixtures("no_plot")
def test_search_resumes_after_kill(dataset, tmp_path, trained_settings):
    output_directory = tmp_path / "search"
    uninterrupted = tuning.tune(dataset, tmp_path / "whole", method="random", trials=5)
    interrupted = tuning.tune(dataset, output_directory, method="random", trials=3).search
    interrupted.with_trial(interrupted.trials[2], outcome=None, worker="local/7").write(
        output_directory / "search.json"
    )
    (output_directory / "trials.csv").unlink()
    for leftover in (".partial-mtlcc-x", "running/trial-1-0123abcd"):
        (output_directory / leftover).mkdir(parents=True)
        (output_directory / leftover / "run.json").touch()
    trained_settings.clear()
    tuning.tune(dataset, output_directory, method="random", trials=5)
    assert trained_settings == [
        uninterrupted.search.get_recipe(trial).settings for trial in uninterrupted.search.trials[2:]
    ]
    assert (output_directory / "trials.csv").read_text() == (uninterrupted.folder / "trials.csv").read_text()
    assert {path.name for path in output_directory.iterdir()} == {path.name for path in uninterrupted.folder.iterdir()}


@pytest.mark.usefixtures("no_plot", "trained_settings")
def test_resume_and_overwrite_preserve_user_files(dataset, tmp_path):
    tuning.tune(dataset, tmp_path, method="random", trials=1)
    user_files = [tmp_path / name / "notes.txt" for name in ("logs", "running", ".partial-download")]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    tuning.tune(dataset, tmp_path, method="random", trials=2)
    tuning.tune(dataset, tmp_path, method="random", trials=1, seed=5, overwrite=True)
    assert all(path.exists() for path in user_files)


@pytest.mark.usefixtures("no_plot", "trained_settings")
def test_different_setup_concurrent_job_and_newer_format_are_rejected(dataset, tmp_path):
    output_directory = tmp_path / "search"
    tuning.tune(dataset, output_directory, trials=2)
    original_state = (output_directory / "search.json").read_text()
    changes = {"seed": 1, "method": "random", "settings": {"width": 8}, "ranges": {"width": "8,9"}, "model": "lstm"}
    for name, value in changes.items():
        with pytest.raises(InputError, match="contains a different search"):
            tuning.tune(dataset, output_directory, trials=2, **{name: value})
    with acquire_lock(output_directory / ".lock", output_directory), pytest.raises(InputError, match="Another job"):
        tuning.tune(dataset, output_directory, trials=2, seed=1, overwrite=True)
    assert (output_directory / "search.json").read_text() == original_state

    (output_directory / "search.json").write_text(json.dumps(json.loads(original_state) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        tuning.tune(dataset, output_directory, trials=2)
    (output_directory / "notes.txt").write_text("user data")
    assert len(tuning.tune(dataset, output_directory, trials=1, overwrite=True).trials) == 1
    assert (output_directory / "notes.txt").read_text() == "user data"


def test_overwrite_preserves_concurrently_started_search(tmp_path, monkeypatch):
    first, second, initialize_search = (
        make_search().setup,
        make_search(seed=1).setup,
        search_directory._initialize_search,
    )
    with contextlib.ExitStack() as other_job:

        def initialize_after_other_job(*arguments, **kwargs):
            monkeypatch.setattr(search_directory, "_initialize_search", initialize_search)
            other_job.enter_context(search_directory.open_search(first, tmp_path, False))
            initialize_search(*arguments, **kwargs)

        monkeypatch.setattr(search_directory, "_initialize_search", initialize_after_other_job)
        with pytest.raises(InputError), search_directory.open_search(second, tmp_path, True):
            pass
        assert Search.read(tmp_path / "search.json").setup == first


@pytest.mark.usefixtures("no_plot")
def test_remote_worker_runs_all_trials_and_receives_result(dataset, tmp_path, trained_settings, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    roles = [ClusterRole("127.0.0.1", port, name) for name in ("chief", "tuner0")]
    monkeypatch.setattr(search.ClusterRole, "from_environment", lambda environment: roles.pop())
    with concurrent.futures.ThreadPoolExecutor() as executor:
        results = list(executor.map(lambda _: tuning.tune(dataset, tmp_path / "search", trials=4), range(2)))
    assert results[0].search == results[1].search and len(trained_settings) == 4
    assert results[0].trials.worker.str.startswith("tuner0-").all()
    roles.append(ClusterRole("127.0.0.1", port, "late-worker"))
    assert tuning.tune(dataset, tmp_path / "search", trials=4).search == results[0].search


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "random-forest", "method": "hyperband"}, "random-forest has none"),
        ({"settings": {"width": 8}, "ranges": {"width": "8,16"}}, "both a fixed value and a range"),
        ({"model": "lstm", "settings": {"layers": 1}, "ranges": {"dropout": "0:0.5"}}, "dropout has no effect"),
        ({"model": "msresnet", "recipe": "paper", "settings": {"width": 8, "l2": 0, "learning_rate": 1}}, "Nothing"),
        ({"model": "convgru"}, "convgru takes tiles"),
        ({"trials": 0}, "at least one trial"),
    ],
)
def test_invalid_options_are_rejected_before_writing(dataset, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tuning.tune(dataset, tmp_path / "search", **options)
    assert not list(tmp_path.iterdir())


def test_fine_tuning_excludes_settings_that_change_weight_shapes(dataset, tmp_path):
    plan = plan_run(dataset, init=write_untrained_run(tmp_path / "run", kind="parcels", model="tempcnn"))
    expected = tuning.search_space("tempcnn").keys() - {"width", "kernel_size"}
    assert plan_search(plan, None, {}, {}).space.keys() == expected
