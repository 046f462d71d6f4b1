"""Scores by month, with a cutoff date and on all splits; calibration; and the HTML report."""

import base64
import datetime as dt
import io
import json
import re

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

from mtlcc_keras import evaluate
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.evaluation.evaluate import score
from mtlcc_keras.evaluation.metrics import MetricsAccumulator
from mtlcc_keras.reporting.colors import assign_class_colors, render_true_color, select_composite_bands
from tests.helpers.small_runs import CLASSES, write_small_dataset

SUMMER = SeasonCalendar(start_month=2, start_day=1, days=200)


def predict_correctly_from_four_dates(batch):
    has_four_dates = (batch["dates"] > 0).sum(axis=1) >= 4
    return (np.eye(3)[batch["reflectance"][:, 0, ..., :3].argmax(axis=-1)].T * has_four_dates).T


def test_monthly_scores_use_truncated_series(make_stub_run, tmp_path):
    run, dataset = (
        make_stub_run("run", predict_correctly_from_four_dates, calendar=SUMMER),
        write_small_dataset(tmp_path / "d", "parcels"),
    )
    metrics = evaluate(run, dataset, tmp_path / "out", split="train")
    months = pd.read_csv(tmp_path / "out/months.csv")
    assert months.until.tolist() == [f"{day:%F}" for day in pd.date_range("2020-02", "2020-09", freq="ME")]
    assert months["count"].tolist() == [0, *[12] * 6]
    np.testing.assert_allclose(months.overall_accuracy, [np.nan, 4 / 12, 4 / 12, *[10 / 12] * 4])
    stored = json.loads((tmp_path / "out/metrics.json").read_text())
    assert stored["months"][-1]["kappa"] == stored["kappa"] == pd.read_csv(tmp_path / "out/scores.csv").kappa[0]
    early = evaluate(run, dataset, tmp_path / "out", split="train", until="2020-05-15", overwrite=True)
    assert (early.months[1:], early.until) == (metrics.months[1:3], {"2020": dt.date(2020, 5, 15)})


def test_month_sample_limits_inference_and_is_reported(make_stub_run, tmp_path, monkeypatch):
    monkeypatch.setattr("mtlcc_keras.datasets.reader._BATCH_PARCELS", 7)
    batch_sizes = []
    run = make_stub_run(
        "run", lambda batch: batch_sizes.append(len(batch["dates"])) or predict_correctly_from_four_dates(batch)
    )
    metrics = evaluate(
        run, write_small_dataset(tmp_path / "d", "parcels", (1, 1, 100)), tmp_path / "out", month_sample=10
    )
    assert (metrics.count, metrics.months[-1].count) == (100, 10)
    assert metrics.months[-1].until == dt.date(2020, 9, 30)
    assert sum(batch_sizes) <= 100 + 10 * 6
    assert re.search(r"sample of\s+10 of the 100 parcels", (tmp_path / "out/report.html").read_text())


@pytest.mark.parametrize(
    ("is_trained", "held_out", "excluded_count"), [(False, [], 0), (True, [], 17), (True, ["2020"], 0)]
)
def test_split_all_excludes_only_trained_seasons(make_stub_run, tmp_path, is_trained, held_out, excluded_count):
    dataset = write_small_dataset(tmp_path / "data", "parcels")
    datasets = [read_metadata(dataset).fingerprint] if is_trained else []
    run = make_stub_run("run", predict_correctly_from_four_dates, datasets=datasets, held_out=held_out)
    metrics = score(run, dataset, split="all", season="2020")
    assert (metrics.count, metrics.trained) == (22 - excluded_count, excluded_count)
    assert ("17 labeled parcels were excluded" in str(metrics)) == bool(excluded_count)


def test_calibration_error_matches_known_value():
    accumulator = MetricsAccumulator(CLASSES)
    logits = np.log([[0.95, 0.03, 0.02]] * 4 + [[0.55, 0.4, 0.05]] * 6 + [[1, 1e-30, 1e-30]])
    accumulator.add(np.array([0, 0, 0, 1, 0, 0, 0, 0, 0, 0, -1]), {"logits": logits, "observed": np.ones(11, bool)})
    scores = accumulator.compute_scores()
    assert scores.calibration_error == pytest.approx(0.4 * (0.95 - 0.75) + 0.6 * (1 - 0.55))
    assert [(part.low, part.count, part.accuracy) for part in scores.reliability if part.count] == [
        (0.5, 6, 1),
        (0.9, 4, 0.75),
    ]


def test_report_uses_class_colors_and_escapes_names(make_stub_run, tmp_path):
    names = ["<b>x</b>", "=1+1", "$x^$ 小麦"]
    classes = [CropClass(id=crop.id, name=name) for crop, name in zip(CLASSES, names, strict=True)]
    run = make_stub_run(
        "run", lambda batch: 0 * predict_correctly_from_four_dates(batch) + [0, 1, 0], kind="tiles", classes=classes
    )
    evaluate(run, write_small_dataset(tmp_path / "data", classes=classes), tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<b>x" not in page
    assert all(text in page for text in ("&lt;b&gt;x", "=1+1", names[2]))
    assert {link.partition(":")[0] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data"}
    images = re.findall(r'alt="Prediction" src="data:image/png;base64,([^"]+)', page)
    pixels = np.array([matplotlib.image.imread(io.BytesIO(base64.b64decode(text))) for text in images])
    np.testing.assert_allclose(
        255 * pixels, np.broadcast_to([*assign_class_colors(classes)[1], 255], (5, 6, 6, 4)), 1e-5
    )
    assert pd.read_csv(tmp_path / "out/classes_by_season.csv").name.tolist() == [names[0], "'=1+1", names[2]]


def test_composite_selects_rgb_bands_by_name_or_falls_back_to_grayscale():
    assert render_true_color(np.array([[0, 9000, 0], [np.nan, 0, 0]]), ["B2", "B4", "B3"]).tolist() == [
        [255, 0, 0, 255],
        [0, 0, 0, 0],
    ]
    assert select_composite_bands(["NDVI"])[1] == "NDVI in grey"
    assert render_true_color(np.array([[-0.2], [0.9]]), ["NDVI"])[:, :3].tolist() == [[0] * 3, [255] * 3]
