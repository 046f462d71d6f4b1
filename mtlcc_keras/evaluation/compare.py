"""Paired comparison of candidate runs with the served run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.cutoff import Day
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import check_replaceable, stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.evaluation.comparison import (
    COMPARISON_FILE,
    Candidate,
    ClassDifference,
    Comparison,
    Difference,
    Metric,
    write_comparison,
)
from mtlcc_keras.evaluation.comparison_statistics import (
    MIN_GROUP_COUNT,
    GroupCounts,
    compute_jackknife_intervals,
    count_by_group,
)
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.evaluation.metrics import Splits, compute_class_scores, compute_overall_scores
from mtlcc_keras.runs.run import Run

_METRICS = get_args(Metric)
_MIN_RECOMMENDED_GROUP_COUNT = 20


def compare(
    runs: Sequence[Run | Path | str],
    dataset: Path | str,
    out: Path | str | None = None,
    *,
    split: Splits = "test",
    season: str | None = None,
    until: Day | None = None,
    metric: Metric = "kappa",
    margin: float = 0,
    confidence: float = 0.95,
    any_level: bool = False,
    overwrite: bool = False,
) -> Comparison:
    """Score runs on the same examples, and compute each candidate's difference from the first run with an interval.

    A training example of any run is excluded for all runs.

    Args:
        runs: The served run, then one or more candidates. They may differ in classes, bands and calendar.
        dataset: A dataset directory from `prepare`. Its spatial blocks or groups are the resampling units.
        out: The output directory for `comparison.json`, `differences.csv` and `report.html`.
        split: The split to score, as in `evaluate`.
        season: The name of the only season to score.
        until: The cutoff date, as in `evaluate`.
        metric: The metric that determines the verdict.
        margin: The non-inferiority margin. A candidate passes if the lower limit of its difference exceeds `-margin`.
        confidence: The joint confidence level of the intervals of all candidates.
        any_level: Whether to accept a processing level other than a run's.
        overwrite: Whether to replace an existing comparison in `out`.

    Returns:
        The differences and verdicts. `replacement` is the best candidate that passes, or None.

    Raises:
        InputError: If an argument is invalid, the dataset is incompatible with a run, or no label remains to score.

    Example:
        ```python
        comparison = mtlcc_keras.compare(["served", "retrained"], "new-season", margin=0.01)
        print(comparison.replacement)
        ```
    """
    if isinstance(runs, str | Path | Run) or len(runs) < 2:
        raise InputError("`runs` must contain the served run and at least one candidate. Pass two or more runs.")
    if metric not in _METRICS:
        raise InputError(f"`metric` must be one of {format_list(_METRICS)}, but is {metric!r}.")
    if not (0.5 <= confidence < 1 and 0 <= margin < 1):
        raise InputError(
            f"`confidence` must be in [0.5, 1) and `margin` in [0, 1), but they are {confidence} and {margin}. "
            "Pass fractions, such as 0.95 and 0.01."
        )
    if out is not None:
        check_replaceable(as_path(out), overwrite, COMPARISON_FILE)
    served, *candidate_evaluators = evaluators = [
        Evaluator(run, dataset, split, season, until, any_level) for run in runs
    ]
    for evaluator in candidate_evaluators:
        _check_same_cutoff(evaluator, served)
    group_counts = count_by_group(evaluators)
    for evaluator in candidate_evaluators:
        if split == "train" and evaluator.trained_count:
            raise InputError(
                f"{evaluator.run.folder} was trained on {evaluator.trained_count:,} {evaluator.unit} of "
                f'{evaluator.dataset}, so `split="train"` biases the comparison in its favor. '
                'Use `split="test"`, or another season.'
            )
    confidence = 1 - (1 - confidence) / len(candidate_evaluators)
    candidates = []
    for run_index, evaluator in enumerate(candidate_evaluators, 1):
        scores, classes = compute_differences(group_counts.counts[:, [0, run_index]], group_counts.classes, confidence)
        verdict = scores[metric].get_verdict(margin)
        candidates.append(Candidate(run=str(evaluator.run.folder), verdict=verdict, scores=scores, classes=classes))
    passing = [candidate for candidate in candidates if candidate.verdict in ("better", "no worse")]
    comparison = Comparison(
        served=str(served.run.folder),
        replacement=max(passing, key=lambda candidate: candidate.scores[metric].difference).run if passing else None,
        metric=metric,
        margin=margin,
        confidence=confidence,
        split=split,
        until=served.last_days,
        unit=served.unit,
        count=int(group_counts.counts[:, 0, 1].sum()),
        groups=group_counts.group_count,
        simulated=any(evaluator.simulated for evaluator in evaluators),
        caveats=tuple(dict.fromkeys(_list_caveats(evaluators, group_counts))),
        candidates=tuple(candidates),
    )
    if out is not None:
        with stage_output(as_path(out), overwrite, COMPARISON_FILE) as staging_directory:
            write_comparison(comparison, served.dataset, staging_directory)
    return comparison


def compute_differences(
    counts: np.ndarray, classes: Sequence[CropClass], confidence: float
) -> tuple[dict[Metric, Difference], tuple[ClassDifference, ...]]:
    """Return the second run's scores minus the first's, overall and by class, from their `GroupCounts.counts`."""

    def compute_metric_values(sums: np.ndarray) -> np.ndarray:
        class_counts = np.moveaxis(sums, -2, 0)
        overall = compute_overall_scores(*class_counts)
        return np.concatenate(
            [np.stack([overall[name] for name in _METRICS], -1), compute_class_scores(*class_counts)["f1"]], -1
        )

    label_counts = counts[:, 0, 1]
    sizes = np.column_stack([*[label_counts.sum(axis=1)] * len(_METRICS), label_counts])
    difference, low, high = compute_jackknife_intervals(
        counts, lambda sums: np.diff(compute_metric_values(sums), axis=-2)[..., 0, :], sizes, confidence
    )
    table = np.column_stack(
        [
            *compute_metric_values(counts.sum(axis=0)),
            difference,
            low.clip(np.fmin(difference, -1)),
            high.clip(max=np.fmax(difference, 1)),
        ]
    )
    rows = [dict(zip(Difference.model_fields, row, strict=True)) for row in table]
    return {name: Difference(**row) for name, row in zip(_METRICS, rows, strict=False)}, tuple(
        ClassDifference(id=crop.id, name=crop.name, count=int(count), **row)
        for crop, count, row in zip(classes, label_counts.sum(axis=0), rows[len(_METRICS) :], strict=True)
        if count
    )


def _check_same_cutoff(candidate: Evaluator, served: Evaluator) -> None:
    if candidate.last_days != served.last_days:
        raise InputError(
            f"On the runs' calendars, `until` ends the seasons on {format_list(served.last_days.values())} for "
            f"{served.run.folder} and on {format_list(candidate.last_days.values())} for {candidate.run.folder}. "
            "Compare on one season with `season`."
        )


def _list_caveats(evaluators: Sequence[Evaluator], group_counts: GroupCounts) -> Iterator[str]:
    if group_counts.group_count < MIN_GROUP_COUNT:
        yield (
            f"An interval requires {MIN_GROUP_COUNT} spatial blocks or groups, but there are only "
            f"{group_counts.group_count}. Label a larger area, or prepare the dataset with smaller blocks or groups."
        )
    elif group_counts.group_count < _MIN_RECOMMENDED_GROUP_COUNT:
        yield (
            f"With only {group_counts.group_count} spatial blocks or groups, the intervals are wide and only a large "
            "difference is significant."
        )
    labeled_classes = [
        crop
        for crop, count in zip(group_counts.classes, group_counts.counts[:, 0, 1].sum(axis=0), strict=True)
        if count
    ]
    for evaluator, unobserved_count in zip(evaluators, group_counts.unobserved_counts, strict=True):
        run_directory, class_keys = evaluator.run.folder, {crop.key for crop in evaluator.run.info.classes}
        yield from (f"{run_directory}: {caveat}" for caveat in evaluator.list_caveats())
        if missing_names := [crop.name for crop in labeled_classes if crop.key not in class_keys]:
            yield f"{run_directory} lacks the class(es) {format_list(missing_names)}, which count as its errors."
        if unobserved_count:
            yield (
                f"{run_directory} has no valid observation of {unobserved_count:,} {evaluator.unit}, "
                "which count as its errors."
            )
