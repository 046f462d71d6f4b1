import dataclasses
import math

import pytest

from mtlcc_keras import train
from mtlcc_keras.runs.history import Epoch
from mtlcc_keras.training.callbacks import has_stalled, is_among_best
from mtlcc_keras.training.validation import Validation
from tests.helpers.small_runs import SMALL_SETTINGS, write_small_dataset


def make_history(*kappas):
    return [Epoch(index, 1, 1.0, 1.0, 1.0, 1.0, kappa, kappa) for index, kappa in enumerate(kappas, 1)]


@pytest.mark.parametrize(
    ("kappa", "labels", "kept"), [(0.91, 10**6, True), (0.89, 10**6, False), (0.85, 20, True), (0.5, 20, False)]
)
def test_later_epoch_is_selected_within_two_standard_errors(kappa, labels, kept):
    *earlier, last = make_history(0.6, 0.9, 0.7, kappa)
    assert is_among_best(last, earlier, labels) == kept


def test_has_stalled_counts_epochs_without_improvement():
    history = make_history(0.5, 0.9, 0.8, 0.9)
    assert [has_stalled(history, patience) for patience in range(5)] == [False, True, True, False, False]


def test_validation_split_of_one_class_selects_no_epoch(tmp_path, monkeypatch):
    kappas = iter([math.nan, 0.0])
    scores = {"validation_loss": 1.0, "validation_accuracy": 1.0}
    monkeypatch.setattr(Validation, "compute_scores", lambda self: scores | {"validation_kappa": next(kappas)})
    dataset = write_small_dataset(
        tmp_path / "data",
        "parcels",
        change=lambda split, parcel: dataclasses.replace(parcel, label=0) if split == "validation" else parcel,
    )
    run = train(dataset, tmp_path / "run", settings=SMALL_SETTINGS["transformer"] | {"epochs": 2})
    assert run.history.best.tolist() == [True, True]
