"""Scoring a run on a split of a dataset."""

from collections.abc import Callable
from pathlib import Path

from mtlcc_keras.core.cutoff import Day
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.evaluation.evaluator import Arrays, Evaluator, take_rows
from mtlcc_keras.evaluation.metrics import METRICS_FILE, Metrics, MetricsAccumulator, Splits
from mtlcc_keras.evaluation.months import MonthlyScorer
from mtlcc_keras.evaluation.report import write_report, write_tables
from mtlcc_keras.evaluation.tile_outputs import TileExampleCollector, write_tile_rasters
from mtlcc_keras.runs.run import Run


def evaluate(
    run: Run | Path | str,
    dataset: Path | str,
    out: Path | str,
    *,
    split: Splits = "test",
    season: str | None = None,
    until: Day | None = None,
    month_sample: int | None = None,
    geotiffs: bool = False,
    any_level: bool = False,
    overwrite: bool = False,
) -> Metrics:
    """Score a run on a dataset, and write `metrics.json`, the same values as CSV files, and `report.html`.

    Args:
        run: A run or its directory.
        dataset: A dataset directory from `prepare`. Its bands are matched to the run's by name and its classes by id.
        out: The output directory.
        split: `test`, `validation`, `train` or `all`. With `test` and `all`, the examples that the run was trained or
            validated on are excluded.
        season: The name of the only season to score.
        until: The inclusive cutoff date, in any season of the dataset. It is shifted by whole years for the others.
        month_sample: The maximum number of tiles or parcels for the scores by month. The default is 2,000 parcels, or
            tiles with 60,000 pixels in total. 0 disables those scores.
        geotiffs: Whether to write the prediction, reference labels, loss and confidences of each tile.
        any_level: Whether to accept a processing level other than the run's.
        overwrite: Whether to replace an existing evaluation in `out`.

    Returns:
        The scores overall and by class, season and month.

    Raises:
        InputError: If an argument is invalid, the dataset is incompatible with the run, or no label remains to score.

    Example:
        ```python
        metrics = mtlcc_keras.evaluate("run", "dataset", "scores", until="2024-06-30")
        print(metrics.kappa)
        ```
    """
    if month_sample is not None and month_sample < 0:
        raise InputError(f"`month_sample` must be 0 or more tiles or parcels, but is {month_sample}.")
    evaluator = Evaluator(run, dataset, split, season, until, any_level, geotiffs)
    monthly_scorer, example_collector = MonthlyScorer(evaluator, month_sample), TileExampleCollector(evaluator)
    with stage_output(as_path(out), overwrite, METRICS_FILE) as staging_directory:

        def on_batch(batch: Arrays, outputs: Arrays) -> None:
            monthly_scorer.add(batch)
            example_collector.add(batch, outputs)
            if geotiffs:
                write_tile_rasters(batch, outputs, evaluator.classes, staging_directory)

        metrics = _compute_metrics(evaluator, on_batch)
        metrics = metrics.model_copy(
            update={"months": monthly_scorer.compute_scores(), "month_sample": monthly_scorer.sampler.count}
        )
        write_tables(metrics, evaluator.run.history, staging_directory)
        write_report(metrics, evaluator, example_collector.select_examples(), staging_directory / "report.html")
    return metrics


def score(
    run: Run | Path | str,
    dataset: Path | str,
    *,
    split: Splits = "test",
    season: str | None = None,
    until: Day | None = None,
    any_level: bool = False,
) -> Metrics:
    """Score a run on a dataset like `evaluate`, without writing files.

    Args:
        run: A run or its directory.
        dataset: A dataset directory from `prepare`. Its bands are matched to the run's by name and its classes by id.
        split: `test`, `validation`, `train` or `all`. With `test` and `all`, the examples that the run was trained or
            validated on are excluded.
        season: The name of the only season to score.
        until: The inclusive cutoff date, in any season of the dataset. It is shifted by whole years for the others.
        any_level: Whether to accept a processing level other than the run's.

    Returns:
        The scores overall and by class and season. `months` is empty.

    Raises:
        InputError: If an argument is invalid, the dataset is incompatible with the run, or no label remains to score.

    Example:
        ```python
        print(mtlcc_keras.score("run", "dataset", split="validation").macro_f1)
        ```
    """
    return _compute_metrics(Evaluator(run, dataset, split, season, until, any_level), lambda batch, outputs: None)


def _compute_metrics(evaluator: Evaluator, on_batch: Callable[[Arrays, Arrays], None]) -> Metrics:
    overall, by_season = (
        MetricsAccumulator(evaluator.classes),
        {name: MetricsAccumulator(evaluator.classes) for name in evaluator.years},
    )
    with track_progress("Evaluating", evaluator.size) as advance:
        for batch, outputs in evaluator.predict_batches():
            overall.add(batch["label"], outputs)
            for name, accumulator in by_season.items():
                rows = batch["season"] == name.encode()
                accumulator.add(batch["label"][rows], take_rows(outputs, rows))
            on_batch(batch, outputs)
            advance(len(batch["label"]))
    scores, info = overall.compute_scores(), evaluator.run.info
    if not scores.count:
        raise evaluator.make_empty_split_error()
    return Metrics(
        **dict(scores),
        model=info.recipe.model,
        split=evaluator.split,
        unit=evaluator.unit,
        simulated=evaluator.simulated,
        unobserved=overall.unobserved,
        trained=evaluator.trained_count,
        unknown_classes=tuple(crop.id for crop in evaluator.classes[len(info.classes) :]),
        caveats=tuple(evaluator.list_caveats()),
        seasons={name: accumulator.compute_scores() for name, accumulator in by_season.items()},
        until=evaluator.last_days,
        examples=evaluator.size,
    )
