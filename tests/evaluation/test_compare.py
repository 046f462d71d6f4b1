import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from mtlcc_keras import InputError, compare
from mtlcc_keras.cli.main import main
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.evaluation.compare import compute_differences
from mtlcc_keras.evaluation.evaluate import score
from tests.helpers.small_runs import BANDS, CLASSES, write_small_dataset


def predict_correctly(batch):
    return np.eye(3)[batch["reflectance"][:, 0, ..., :3].argmax(axis=-1)]


def predict_wheat(batch):
    return predict_correctly(batch) * 0 + [1, 0, 0]


def make_faulty_predictor(error_count):
    return lambda batch: np.r_[
        np.roll(predict_correctly(batch)[:error_count], 1, axis=-1), predict_correctly(batch)[error_count:]
    ]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("data"), "parcels", (3, 3, 120))


@pytest.mark.parametrize(
    ("served", "candidate", "options", "status"),
    [
        (predict_wheat, predict_correctly, [], 0),
        (predict_correctly, predict_wheat, [], 4),
        (predict_correctly, predict_correctly, [], 3),
        (make_faulty_predictor(3), predict_correctly, [], 3),
        (predict_correctly, make_faulty_predictor(1), ["--margin", 0.1], 0),
        (predict_correctly, predict_correctly, ["--margin", 0.001], 3),
    ],
)
def test_exit_status_reflects_verdict(make_stub_run, dataset, monkeypatch, served, candidate, options, status):
    runs = {run.folder: run for run in (make_stub_run("served", served), make_stub_run("new", candidate))}
    monkeypatch.setattr("mtlcc_keras.evaluation.evaluator.load_run", runs.get)
    result = CliRunner().invoke(main, [*map(str, ["compare", *runs, "--on", dataset, *options])])
    assert result.exit_code == status, result.output
    assert result.output.splitlines()[-1].startswith("Keep" if status else "Replace")


def test_runs_are_matched_by_class_id_and_band_name_and_best_is_selected(make_stub_run, dataset, tmp_path):
    def predict_from_reversed_bands(batch):
        return predict_correctly({"reflectance": batch["reflectance"][..., ::-1]})[:, [2, 1, 0, 0]] * [1, 1, 1, 0]

    runs = [
        make_stub_run("served", lambda batch: predict_correctly(batch)[:, :2], classes=CLASSES[:2]),
        make_stub_run("intermediate", make_faulty_predictor(9)),
        make_stub_run(
            "<b>", predict_from_reversed_bands, classes=(*CLASSES[::-1], CropClass(id=8, name="hop")), bands=BANDS[::-1]
        ),
    ]
    result = compare(runs, dataset, tmp_path / "out")
    assert (result.replacement, result.confidence) == (str(runs[2].folder), 0.975)
    served, intermediate = (score(run, dataset) for run in runs[:2])
    assert result.candidates[0].scores.keys() == {"overall_accuracy", "kappa", "macro_f1", "mean_iou"}
    for name, difference in result.candidates[0].scores.items():
        assert [difference.served, difference.candidate] == pytest.approx(
            [getattr(served, name), getattr(intermediate, name)]
        )
    assert [crop.difference for crop in result.candidates[1].classes] == pytest.approx([1 / 3, 0, 1])
    assert "lacks the class(es) meadow" in str(result)
    assert json.loads((tmp_path / "out/comparison.json").read_text())["count"] == 120
    assert pd.read_csv(tmp_path / "out/differences.csv").difference.iloc[-3:].tolist() == pytest.approx([1 / 3, 0, 1])
    assert "/&lt;b&gt;" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("blocks", "verdict"), [(4, "unclear"), (12, "better")])
def test_interval_requires_enough_spatial_blocks(make_stub_run, tmp_path, blocks, verdict):
    def assign_group(split, tile):
        return dataclasses.replace(tile, group=str(int(tile.transform[0]) // 60 % blocks))

    dataset = write_small_dataset(tmp_path / "data", sizes=(1, 1, 24), change=assign_group)
    result = compare(
        [make_stub_run("a", predict_wheat, kind="tiles"), make_stub_run("b", predict_correctly, kind="tiles")], dataset
    )
    assert (result.count, result.groups, result.candidates[0].verdict) == (24 * 35, blocks, verdict)
    assert np.isnan(result.candidates[0].scores["kappa"].low) == (blocks == 4)


def test_excess_groups_are_merged(make_stub_run, dataset, monkeypatch):
    monkeypatch.setattr("mtlcc_keras.evaluation.comparison_statistics.MAX_GROUP_COUNT", 30)
    result = compare([make_stub_run("a", predict_wheat), make_stub_run("b", predict_correctly)], dataset)
    accuracy = result.candidates[0].scores["overall_accuracy"]
    assert (result.groups, accuracy.difference) == (120, pytest.approx(2 / 3))
    assert accuracy.high - accuracy.low == pytest.approx(4 * (2 / 9 / 120) ** 0.5, rel=0.35)


def test_unobserved_examples_count_as_errors(make_stub_run, dataset):
    candidate = make_stub_run("candidate", predict_correctly)
    original_predictor = candidate.predictor
    candidate.predictor = lambda batch: original_predictor(batch) | {"observed": np.arange(120) >= 30}
    result = compare([make_stub_run("served", predict_correctly), candidate], dataset)
    assert result.candidates[0].scores["overall_accuracy"].difference == -0.25
    assert "no valid observation of 30 parcels" in str(result)


def test_candidate_is_not_scored_on_training_data(make_stub_run, dataset):
    runs = [
        make_stub_run("old", predict_wheat),
        make_stub_run("new", predict_correctly, datasets=[read_metadata(dataset).fingerprint]),
    ]
    with pytest.raises(InputError, match="biases the comparison"):
        compare(runs, dataset, split="train")
    assert [compare(order, dataset, split="all").count for order in (runs, runs[::-1])] == [120, 120]


def simulate_counts(rng, groups, gain):
    """Simulate spatial blocks with unequal sizes and class proportions, and random effects by run and class."""
    labels = rng.multinomial(np.ceil(rng.lognormal(6, 1, groups)).astype(int), rng.dirichlet([3, 2, 1], groups))
    log_odds = rng.normal(1.5, 0.7, (groups, 1, 3)) + rng.normal(0, 0.4, (groups, 2, 1)) + [[0], [gain]]
    true_positives = rng.binomial(labels[:, None], 1 / (1 + np.exp(-log_odds)))
    labels = np.broadcast_to(labels[:, None], true_positives.shape)
    return np.stack(
        [true_positives, labels, true_positives + np.roll(labels - true_positives, 1, axis=-1)], axis=2
    ).astype(float)


@pytest.mark.parametrize("groups", [6, 60])
def test_interval_coverage_matches_confidence_level(groups):
    rng = np.random.default_rng(0)
    true_difference = compute_differences(simulate_counts(rng, 50_000, 0.3), CLASSES, 0.9)[0]["kappa"].difference
    differences = [compute_differences(simulate_counts(rng, groups, 0.3), CLASSES, 0.9)[0]["kappa"] for _ in range(400)]
    assert 0.87 < np.mean([difference.low < true_difference < difference.high for difference in differences]) < 0.97
