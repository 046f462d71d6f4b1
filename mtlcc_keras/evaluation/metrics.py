"""Scores from a confusion matrix, accumulated batch by batch. An undefined score is NaN, and null in JSON."""

import datetime as dt
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import log_softmax

from mtlcc_keras.core.classes import UNLABELED, CropClass, Label
from mtlcc_keras.core.errors import format_list
from mtlcc_keras.core.records import Record
from mtlcc_keras.datasets.metadata import Split
from mtlcc_keras.reporting.tables import format_text_table

_BIN_COUNT = 10

METRICS_FILE = "metrics.json"
Splits = Split | Literal["all"]


class ClassScores(Record):
    """The scores of one class. `conditional_kappa` is the MTLCC paper's: recall corrected for chance agreement."""

    id: Label
    name: str
    count: int
    predicted: int
    precision: float
    recall: float
    f1: float
    iou: float
    conditional_kappa: float


class ReliabilityBin(Record):
    """The mean confidence and the accuracy of the predictions with a confidence in (`low`, `high`]."""

    low: float
    high: float
    count: int
    confidence: float
    accuracy: float


class Scores(Record):
    """Scores over labeled pixels or parcels.

    Attributes:
        macro_f1: The mean over the classes that occur as a reference label or a prediction, as is `mean_iou`.
        weighted_precision: The mean weighted by each class's count, as is `weighted_f1`. Weighted recall is accuracy.
        largest_class_share: The accuracy of always predicting the majority class.
        calibration_error: The expected calibration error over the bins of `reliability`.
        confusion_matrix: Rows are reference labels and columns predicted classes, in the order of `classes`.
    """

    loss: float
    overall_accuracy: float
    kappa: float
    macro_f1: float
    mean_iou: float
    weighted_precision: float
    weighted_f1: float
    largest_class_share: float
    calibration_error: float
    count: int
    classes: tuple[ClassScores, ...]
    confusion_matrix: tuple[tuple[int, ...], ...]
    reliability: tuple[ReliabilityBin, ...]


@np.errstate(divide="ignore", invalid="ignore")
def compute_class_scores(
    true_positives: np.ndarray, support: np.ndarray, predicted_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute per-class scores from float counts `(..., classes)` of true positives, labels and predictions."""
    total = support.sum(axis=-1, keepdims=True)
    return {
        "precision": true_positives / predicted_counts,
        "recall": true_positives / support,
        "f1": 2 * true_positives / (support + predicted_counts),
        "iou": true_positives / (support + predicted_counts - true_positives),
        "conditional_kappa": (total * true_positives - support * predicted_counts)
        / (support * (total - predicted_counts)),
    }


@np.errstate(divide="ignore", invalid="ignore")
def compute_overall_scores(
    true_positives: np.ndarray, support: np.ndarray, predicted_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute the scores `(...)` over all classes, from the same counts as `compute_class_scores`."""
    by_class = compute_class_scores(true_positives, support, predicted_counts)
    total, chance_agreement, present_class_count = (
        support.sum(axis=-1),
        (support * predicted_counts).sum(axis=-1),
        (support + predicted_counts > 0).sum(axis=-1),
    )
    return {
        "overall_accuracy": true_positives.sum(axis=-1) / total,
        "kappa": (total * true_positives.sum(axis=-1) - chance_agreement) / (total**2 - chance_agreement),
        "macro_f1": np.nansum(by_class["f1"], axis=-1) / present_class_count,
        "mean_iou": np.nansum(by_class["iou"], axis=-1) / present_class_count,
    }


@np.errstate(divide="ignore", invalid="ignore")
def compute_scores(
    confusion: np.ndarray, loss: float, classes: Sequence[CropClass], reliability: Sequence[ReliabilityBin] = ()
) -> Scores:
    counts = confusion.astype(np.float64)
    total, true_positives, support, predicted_counts = (
        counts.sum(),
        counts.diagonal(),
        counts.sum(axis=1),
        counts.sum(axis=0),
    )
    by_class = compute_class_scores(true_positives, support, predicted_counts)
    weighted_errors = [
        reliability_bin.count * abs(reliability_bin.confidence - reliability_bin.accuracy)
        for reliability_bin in reliability
        if reliability_bin.count
    ]
    return Scores(
        loss=loss,
        **{
            name: float(value)
            for name, value in compute_overall_scores(true_positives, support, predicted_counts).items()
        },
        weighted_precision=np.nansum(by_class["precision"] * support) / total,
        weighted_f1=np.nansum(by_class["f1"] * support) / total,
        largest_class_share=support.max() / total,
        calibration_error=sum(weighted_errors) / total if weighted_errors else np.nan,
        count=int(total),
        classes=tuple(
            ClassScores(
                id=crop.id,
                name=crop.name,
                count=int(support[index]),
                predicted=int(predicted_counts[index]),
                **{name: values[index] for name, values in by_class.items()},
            )
            for index, crop in enumerate(classes)
        ),
        confusion_matrix=confusion.tolist(),
        reliability=tuple(reliability),
    )


def compute_cross_entropies(labels: np.ndarray, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the loss of each pixel or parcel, or NaN if it is unlabeled, unobserved or of an unknown class."""
    logits = outputs["logits"]
    is_defined = (labels != UNLABELED) & (labels < logits.shape[-1]) & outputs["observed"]
    losses = -np.take_along_axis(log_softmax(logits, axis=-1), np.where(is_defined, labels, 0)[..., None], axis=-1)
    return np.where(is_defined, losses[..., 0], np.nan)


class MetricsAccumulator:
    """Accumulates confusion matrix, loss and calibration. `classes` are the model's, then the dataset's others."""

    def __init__(self, classes: Sequence[CropClass]) -> None:
        self.classes = classes
        self.unobserved = 0
        self._confusion = np.zeros((len(classes), len(classes)), np.int64)
        self._loss_sum = 0.0
        self._loss_count = 0
        self._bin_sums = np.zeros((3, _BIN_COUNT))

    def add(self, labels: np.ndarray, outputs: Mapping[str, np.ndarray]) -> None:
        """Accumulate one batch of class indices `labels` and the `outputs` of a `Predictor`."""
        is_labeled = labels != UNLABELED
        is_scored = is_labeled & outputs["observed"]
        self.unobserved += int(is_labeled.sum() - is_scored.sum())
        labels, logits = labels[is_scored], outputs["logits"][is_scored]
        rows, predictions, log_probabilities = (
            np.arange(len(labels)),
            logits.argmax(axis=-1),
            log_softmax(logits, axis=-1),
        )
        np.add.at(self._confusion, (labels, predictions), 1)

        is_known_class = labels < logits.shape[-1]
        self._loss_sum -= float(log_probabilities[rows[is_known_class], labels[is_known_class]].sum(dtype=np.float64))
        self._loss_count += int(is_known_class.sum())

        confidence = np.exp(log_probabilities[rows, predictions])
        bin_indices = np.digitize(confidence, np.arange(1, _BIN_COUNT) / _BIN_COUNT, right=True)
        self._bin_sums += [
            np.bincount(bin_indices, weights, _BIN_COUNT) for weights in (None, confidence, predictions == labels)
        ]

    def compute_scores(self) -> Scores:
        loss = self._loss_sum / self._loss_count if self._loss_count else float("nan")
        reliability = [
            ReliabilityBin(
                low=bin_index / _BIN_COUNT,
                high=(bin_index + 1) / _BIN_COUNT,
                count=int(count),
                confidence=confidence_sum / count if count else np.nan,
                accuracy=correct_count / count if count else np.nan,
            )
            for bin_index, (count, confidence_sum, correct_count) in enumerate(self._bin_sums.T)
        ]
        return compute_scores(self._confusion, loss, self.classes, reliability)


class MonthScores(Record):
    """The scores with only the dates up to a month's end. `until` is that date in the latest season."""

    until: dt.date
    count: int
    unobserved: int
    overall_accuracy: float
    kappa: float
    macro_f1: float
    calibration_error: float


def format_until_note(until: Mapping[str, dt.date]) -> list[str]:
    days = format_list(f"{day} in season {name}" for name, day in until.items())
    return [f"Only dates up to {days} are used."] if until else []


class Metrics(Scores):
    """The scores of a split, and those of each of its seasons.

    Attributes:
        unobserved: Labeled pixels or parcels with no valid observation. They get no class and are not scored.
        trained: Those that the run was trained or validated on. Only the splits `train` and `validation` score them.
        unknown_classes: Classes that the model lacks. They count as errors in all scores but the loss.
        caveats: Differences between the dataset and the training data that affect the scores.
        until: The cutoff date of each season. Empty if all dates are used.
        examples: The number of tiles or parcels. `months` is computed from a sample of `month_sample` of them.
    """

    model: str
    split: Splits
    unit: str
    simulated: bool
    unobserved: int
    trained: int
    unknown_classes: tuple[Label, ...]
    caveats: tuple[str, ...]
    seasons: dict[str, Scores]
    until: dict[str, dt.date]
    examples: int
    month_sample: int = 0
    months: tuple[MonthScores, ...] = ()

    @property
    def notes(self) -> list[str]:
        notes = [*format_until_note(self.until), *self.caveats]
        if self.unobserved:
            notes.append(f"{self.unobserved:,} labeled {self.unit} have no valid observation and were not scored.")
        if self.unknown_classes:
            notes.append(f"The model lacks the class(es) {format_list(self.unknown_classes)}, which count as errors.")
        return notes

    def __str__(self) -> str:
        rows = [
            [crop.name, crop.count, crop.precision, crop.recall, crop.f1, crop.iou, crop.conditional_kappa]
            for crop in self.classes
            if crop.count or crop.predicted
        ]
        qualifier = ("simulated " if self.simulated else "") + ("" if self.split == "all" else f"{self.split} ")
        return "\n".join(
            [
                format_text_table(["class", self.unit, "precision", "recall", "F1", "IoU", "cond. kappa"], rows),
                f"On {self.count:,} {qualifier}{self.unit}: "
                f"overall accuracy {self.overall_accuracy:.3f} "
                f"(majority-class baseline: {self.largest_class_share:.3f}), "
                f"kappa {self.kappa:.3f}, macro F1 {self.macro_f1:.3f}, calibration error {self.calibration_error:.3f}",
                *self.notes,
            ]
        )
