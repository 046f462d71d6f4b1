"""Scoring a recipe on seasons that are held out of training."""

import inspect
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtlcc_keras.core.classes import join_classes
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import check_replaceable, replace_atomically, stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.evaluation.metrics import MetricsAccumulator, Scores, compute_scores
from mtlcc_keras.reporting.tables import format_text_table, write_csv
from mtlcc_keras.runs.history import get_best_epoch
from mtlcc_keras.runs.run import Run
from mtlcc_keras.training.distribution import Cluster
from mtlcc_keras.training.plan import Datasets, list_season_names, open_datasets, plan_run
from mtlcc_keras.training.run_directory import list_run_differences
from mtlcc_keras.training.train import train

SEASONS_FILE = "seasons.csv"
_SCORES = ("count", "overall_accuracy", "kappa", "macro_f1")


def hold_out_each(dataset: Datasets, out: Path | str, *, overwrite: bool = False, **options: Any) -> pd.DataFrame:
    """Train without each season in turn, score each run on the season that it lacks, and write `seasons.csv`.

    Args:
        dataset: One or more directories from `prepare`, with two or more seasons.
        out: The output directory. The runs are `out/without-<season>`, and the same call again resumes them.
        overwrite: Whether to replace runs that have other options.
        **options: Further arguments of `train`.

    Returns:
        One row of scores for each season.

    Raises:
        InputError: If there is only one season, or for the reasons of `train`.

    Example:
        ```python
        print(mtlcc_keras.hold_out_each(["2023", "2024"], "seasons")[["season", "kappa"]])
        ```
    """
    cluster, datasets, out = Cluster.from_strategy(options.get("strategy")), open_datasets(dataset), as_path(out)
    seasons = list_season_names(datasets)
    if len(seasons) < 2:
        raise InputError(
            f"Holding out each season needs two or more, and found only {format_list(seasons)}. Add a dataset."
        )
    plan_options = {name: value for name, value in options.items() if name in inspect.signature(plan_run).parameters}
    plans = {season: plan_run(list(datasets), hold_out=season, **plan_options) for season in seasons}
    with cluster.synchronize_workers():
        check_replaceable(out, overwrite=True, marker=SEASONS_FILE)
        if cluster.is_chief and (overwrite or not (out / SEASONS_FILE).is_file()):
            with stage_output(out, overwrite, SEASONS_FILE) as staging_path:
                (staging_path / SEASONS_FILE).touch()
    rows = []
    for season, plan in plans.items():
        directory = out / f"without-{urllib.parse.quote(season, safe=' ')}"
        replaces = overwrite and bool(list_run_differences(directory, plan.info, overwrite))
        run = train(list(datasets), directory, hold_out=season, overwrite=replaces, **options)
        rows.append(score_unseen(run, list(datasets), season))
    table = pd.DataFrame(rows)
    if cluster.is_chief:
        with replace_atomically(out / SEASONS_FILE) as staging_path:
            write_csv(table, staging_path)
    return table


def score_unseen(run: Run, dataset: Datasets, season: str) -> dict[str, Any]:
    """Return one row of the table. `all_` columns score every label of the season, and the others its test split."""
    evaluators = [
        Evaluator(run, directory, split, season, until=None, any_level=True)
        for directory, metadata in open_datasets(dataset).items()
        for split, summary in metadata.splits.items()
        if season in summary.examples
    ]
    accumulators = [MetricsAccumulator(evaluator.classes) for evaluator in evaluators]
    with track_progress("Evaluating", sum(evaluator.size for evaluator in evaluators)) as advance:
        for evaluator, accumulator in zip(evaluators, accumulators, strict=True):
            for batch, outputs in evaluator.predict_batches():
                accumulator.add(batch["label"], outputs)
                advance(len(batch["label"]))
    all_scores = _pool_scores(run, accumulators)
    if evaluators and not all_scores.count:
        raise evaluators[0].make_empty_split_error()
    test = _pool_scores(
        run,
        [
            accumulator
            for evaluator, accumulator in zip(evaluators, accumulators, strict=True)
            if evaluator.split == "test"
        ],
    )
    return {
        "season": season,
        **{name: getattr(test, name) for name in _SCORES},
        **{f"all_{name}": getattr(all_scores, name) for name in _SCORES},
        "all_in_unknown_classes": sum(crop.count for crop in all_scores.classes[len(run.info.classes) :]),
        "validation_kappa": get_best_epoch(run.history).validation_kappa,
    }


def summarize_seasons(rows: Sequence[dict[str, Any]]) -> str:
    columns = {
        "season": "unseen season",
        "count": "test labels",
        "overall_accuracy": "accuracy",
        "kappa": "kappa",
        "all_count": "all labels",
        "all_kappa": "their kappa",
        "all_in_unknown_classes": "in new classes",
        "validation_kappa": "kappa in seen seasons",
    }
    return format_text_table(list(columns.values()), [[row[name] for name in columns] for row in rows])


def _pool_scores(run: Run, parts: Sequence[MetricsAccumulator]) -> Scores:
    classes = join_classes({run.folder: run.info.classes} | dict(enumerate(part.classes for part in parts)))
    index = {crop.key: position for position, crop in enumerate(classes)}
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    for part in parts:
        positions = [index[crop.key] for crop in part.classes]
        confusion[np.ix_(positions, positions)] += np.array(part.compute_scores().confusion_matrix)
    return compute_scores(confusion, np.nan, classes)
