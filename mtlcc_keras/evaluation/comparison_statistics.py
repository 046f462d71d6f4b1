"""Counts by spatial block or group, and jackknife confidence intervals from them."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

from mtlcc_keras.core.classes import UNLABELED, CropClass, join_classes
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.evaluation.evaluator import Evaluator

MAX_GROUP_COUNT = 2000
"""Each further group is merged into a random earlier one, which bounds memory and splits no group."""

MIN_GROUP_COUNT = 5
"""With fewer groups, one of two equally accurate runs wins in every group with a probability above 0.05."""


@dataclasses.dataclass(frozen=True)
class GroupCounts:
    """Counts over the labeled pixels or parcels that at least one run observes and no run excludes.

    Attributes:
        classes: The union, by id, of the classes of all runs and of the dataset.
        counts: `(groups, runs, 3, classes)`: true positives, labels and predictions. Each group has a label.
        group_count: The number of groups before any were merged.
        unobserved_counts: For each run, the number of labels without a prediction. They count as its errors.
    """

    classes: tuple[CropClass, ...]
    counts: np.ndarray
    group_count: int
    unobserved_counts: list[int]


def count_by_group(evaluators: Sequence[Evaluator]) -> GroupCounts:
    classes = join_classes(
        {evaluators[0].dataset: evaluators[0].metadata.classes}
        | {evaluator.run.folder: evaluator.run.info.classes for evaluator in evaluators}
    )
    index_by_key = {crop.key: index for index, crop in enumerate(classes)}
    class_mappings = [np.array([index_by_key[crop.key] for crop in evaluator.classes]) for evaluator in evaluators]
    counts = np.zeros((MAX_GROUP_COUNT, len(evaluators), 3, len(classes)))
    unobserved_counts = [0] * len(evaluators)
    slot_by_group: dict[bytes, int] = {}
    rng = np.random.default_rng(0)

    with track_progress("Comparing", evaluators[0].size) as advance:
        for results in zip(*(evaluator.predict_batches() for evaluator in evaluators), strict=True):
            batch = results[0][0]
            is_labeled = np.all([run_batch["label"] != UNLABELED for run_batch, _ in results], axis=0)
            is_scored = is_labeled & np.any([outputs["observed"] for _, outputs in results], axis=0)
            scored_counts = is_scored.reshape(len(is_scored), -1).sum(axis=1)
            group_names = batch["group"][scored_counts > 0]
            for name in group_names:
                if name not in slot_by_group:
                    slot_by_group[name] = (
                        len(slot_by_group)
                        if len(slot_by_group) < MAX_GROUP_COUNT
                        else int(rng.integers(MAX_GROUP_COUNT))
                    )
            group_slots = np.repeat(
                np.array([slot_by_group[name] for name in group_names], int), scored_counts[scored_counts > 0]
            )
            labels = class_mappings[0][batch["label"][is_scored]]
            for run_index, (_, outputs) in enumerate(results):
                predictions, observed = (
                    class_mappings[run_index][outputs["logits"][is_scored].argmax(axis=-1)],
                    outputs["observed"][is_scored],
                )
                unobserved_counts[run_index] += int((~observed).sum())
                for row, (class_indices, weights) in enumerate(
                    [(labels, observed & (predictions == labels)), (labels, 1), (predictions, observed)]
                ):
                    np.add.at(counts[:, run_index, row], (group_slots, class_indices), weights)
            advance(len(is_scored))
    if not slot_by_group:
        raise max(evaluators, key=lambda evaluator: evaluator.trained_count).make_empty_split_error()
    return GroupCounts(classes, counts[: len(slot_by_group)], len(slot_by_group), unobserved_counts)


@np.errstate(divide="ignore", invalid="ignore")
def compute_jackknife_intervals(
    counts: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], sizes: np.ndarray, confidence: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the statistics and their lower and upper limits, which are NaN with fewer than `MIN_GROUP_COUNT` groups.

    The limits are Student's t intervals with the jackknife standard error. The effective degrees of freedom decrease
    when groups differ in size, and when a few groups dominate the variance. The variance includes one
    pseudo-disagreement in each direction, so that runs that agree on a few labels do not get an interval of width 0.

    Args:
        counts: Additive counts of shape `(groups, ...)`.
        statistic: Maps counts of shape `(..., *counts.shape[1:])` to `(..., statistics)`.
        sizes: `(groups, statistics)`: the number of labels in each group that each statistic depends on.
        confidence: The confidence level, such as 0.95.
    """
    total = counts.sum(axis=0)
    value, leave_one_out = statistic(total), statistic(total - counts)
    squared_deviations = (leave_one_out - value) ** 2
    group_counts = np.count_nonzero(sizes, axis=0)
    standard_error = np.sqrt(squared_deviations.sum(axis=0) + 2 / sizes.sum(axis=0) ** 2)
    effective_group_count = sizes.sum(axis=0) ** 2 / (sizes**2).sum(axis=0)
    satterthwaite = 2 / np.maximum(
        (squared_deviations**2).sum(axis=0) / squared_deviations.sum(axis=0) ** 2 - 1 / len(counts), 0
    )
    degrees_of_freedom = np.fmin(effective_group_count - 1, satterthwaite).clip(1)
    half_width = np.where(
        group_counts >= MIN_GROUP_COUNT,
        scipy.stats.t.ppf((1 + confidence) / 2, degrees_of_freedom) * standard_error,
        np.nan,
    )
    return value, value - half_width, value + half_width
