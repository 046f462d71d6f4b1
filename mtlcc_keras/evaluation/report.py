"""The output files of an evaluation: a self-contained HTML report, and the scores in JSON and CSV."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.evaluation.metrics import METRICS_FILE, Metrics, MonthScores, Scores
from mtlcc_keras.evaluation.tile_outputs import CONFIDENCE_COLORS, TileExample
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.reporting.figures import encode_figure_png, use_plot_style
from mtlcc_keras.reporting.pages import write_page
from mtlcc_keras.reporting.tables import write_csv, write_matrix

_ACCURACY_COLOR, _KAPPA_COLOR = "C2", "C1"

_MAX_CONFUSION_COUNT = 8


@use_plot_style()
def plot_training_curves(history: pd.DataFrame) -> bytes:
    figure = Figure(figsize=(9, 3))
    loss_axes, score_axes = figure.subplots(1, 2)
    loss_axes.plot(history.epoch, history.loss, label="training")
    loss_axes.plot(history.epoch, history.validation_loss, "C3", label="validation")
    score_axes.plot(history.epoch, history.validation_accuracy, _ACCURACY_COLOR, label="overall accuracy")
    score_axes.plot(history.epoch, history.validation_kappa, _KAPPA_COLOR, label="kappa")
    for axes, title in ((loss_axes, "Loss"), (score_axes, "Validation")):
        for epoch in history.epoch[history.best].tail(1):
            axes.axvline(epoch, color="grey", linestyle=":", label="selected epoch")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return encode_figure_png(figure)


@use_plot_style()
def plot_reliability_diagram(metrics: Metrics) -> bytes:
    bins = pd.DataFrame([dict(reliability_bin) for reliability_bin in metrics.reliability])
    figure = Figure(figsize=(9, 3.2))
    curve_axes, histogram_axes = figure.subplots(1, 2)
    curve_axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="perfect calibration")
    nonempty_bins = bins[bins["count"] > 0]
    curve_axes.plot(
        nonempty_bins.confidence, nonempty_bins.accuracy, "o-", color=_ACCURACY_COLOR, label="this model", clip_on=False
    )
    curve_axes.set(ylabel="accuracy", ylim=(0, 1))
    curve_axes.legend()
    histogram_axes.bar((bins.low + bins.high) / 2, bins["count"] / metrics.count, 0.9 / len(bins), color="0.6")
    histogram_axes.set(ylabel=f"fraction of the {metrics.unit}")
    for axes in (curve_axes, histogram_axes):
        axes.set(xlabel="confidence", xlim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return encode_figure_png(figure)


@use_plot_style()
def plot_month_curves(metrics: Metrics) -> bytes:
    months = pd.DataFrame([dict(month) for month in metrics.months])
    figure = Figure(figsize=(9, 3.2))
    axes = figure.add_subplot(xlabel="last month included")
    axes.plot(months.overall_accuracy, "o-", color=_ACCURACY_COLOR, label="overall accuracy", clip_on=False)
    axes.plot(months.kappa, "o-", color=_KAPPA_COLOR, label="kappa", clip_on=False)
    axes.axhline(metrics.largest_class_share, color="grey", linestyle=":", label="majority-class baseline")
    labels = [f"{day:%b}\n{day:%Y}" if day.month == 1 or row == 0 else f"{day:%b}" for row, day in months.until.items()]
    axes.set_xticks(months.index, labels)
    axes.set(ylim=(np.nanmin([0, *months.kappa]), 1), xlim=(-0.5, len(months) - 0.5))
    axes.grid(axis="y", color="0.92")
    figure.legend(loc="outside upper center", ncols=3)
    return encode_figure_png(figure)


def write_tables(metrics: Metrics, history: pd.DataFrame, output_directory: Path) -> None:
    (output_directory / METRICS_FILE).write_text(metrics.model_dump_json(indent=2) + "\n", encoding="utf-8")
    seasons = metrics.seasons.items()
    tables = {
        "scores": [_make_summary_row("all", metrics), *(_make_summary_row(name, scores) for name, scores in seasons)],
        "classes": [dict(crop) for crop in metrics.classes],
        "classes_by_season": [{"season": name, **dict(crop)} for name, scores in seasons for crop in scores.classes],
        "reliability": [dict(reliability_bin) for reliability_bin in metrics.reliability],
    }
    for name, rows in tables.items():
        write_csv(pd.DataFrame(rows), output_directory / f"{name}.csv")
    write_csv(
        pd.DataFrame(map(dict, metrics.months), columns=list(MonthScores.model_fields)), output_directory / "months.csv"
    )
    write_csv(history, output_directory / "training.csv")
    names = [crop.name for crop in metrics.classes]
    write_matrix(metrics.confusion_matrix, names, "truth \\ prediction", output_directory / "confusion_matrix.csv")


def write_report(metrics: Metrics, evaluator: Evaluator, examples: Sequence[TileExample], path: Path) -> None:
    history = evaluator.run.history
    write_page(
        "evaluation/report.html",
        path,
        metrics=metrics,
        run=evaluator.run.folder,
        dataset=evaluator.dataset,
        colors=assign_class_colors(evaluator.classes),
        present_class_indices=[index for index, crop in enumerate(metrics.classes) if crop.count or crop.predicted],
        confusions=_find_largest_confusions(metrics),
        month_figure=plot_month_curves(metrics) if metrics.months else None,
        reliability_figure=plot_reliability_diagram(metrics),
        examples=examples,
        legend=[entry for _, entry in sorted({item for tile in examples for item in tile.legend.items()})],
        confidence_scale=[tuple(color[:3]) for color in CONFIDENCE_COLORS(np.linspace(0, 1, 9), bytes=True)],
        training_figure=plot_training_curves(history) if len(history) > 1 else None,
    )


def _make_summary_row(season: str, scores: Scores) -> dict[str, object]:
    return {"season": season} | {
        name: value for name, value in scores if name in Scores.model_fields and not isinstance(value, tuple)
    }


def _find_largest_confusions(scores: Scores) -> list[tuple[int, int]]:
    """Return the row and column indices of the largest off-diagonal cells of the confusion matrix."""
    errors = np.array(scores.confusion_matrix)
    np.fill_diagonal(errors, 0)
    cells = np.argsort(-errors, axis=None, kind="stable")[: min(_MAX_CONFUSION_COUNT, np.count_nonzero(errors))]
    return [divmod(cell, len(errors)) for cell in cells.tolist()]
