"""Scoring a model on the validation split, and calibrating it by temperature scaling (Guo and others, 2017)."""

from typing import Any

import keras
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.evaluation.metrics import MetricsAccumulator, compute_scores
from mtlcc_keras.runs.predictor import Predictor
from mtlcc_keras.training.data import TrainingData
from mtlcc_keras.training.distribution import Cluster

_CACHE_BYTES = 256 * 2**20
_MAX_SAMPLED_LABELS = 200_000

_MAX_FACTOR = 8.0
_SHRINKAGE_PRIOR_COUNT = 30
"""With this many tiles or parcels, half of the factor's logarithm is applied, because small splits overfit."""


class Validation:
    """The model runs in inference mode, so validation data change neither weights nor batch norm."""

    def __init__(self, model: keras.Model, data: TrainingData, xla: bool | None, cluster: Cluster) -> None:
        self._predictor = Predictor(model, xla)
        self._data = data
        self._cluster = cluster
        self._batches = data.decode_batches(
            data.read_records("validation").shard(cluster.worker_count, cluster.worker_index)
        )
        if data.count_examples("validation") * data.estimate_example_bytes("validation") < _CACHE_BYTES:
            self._batches = list(self._batches)

    def compute_scores(self) -> dict[str, Any]:
        """Return the scores of the whole split. Each worker scores its shard."""
        classes = self._data.info.classes
        accumulator = MetricsAccumulator(classes)
        for batch in self._batches:
            accumulator.add(batch["label"].numpy(), self._predictor(batch))
        local = accumulator.compute_scores()
        sums = self._cluster.sum_over_workers(
            np.append(local.confusion_matrix, local.loss * local.count if local.count else 0.0)
        )
        confusion = sums[:-1].astype(int).reshape(len(classes), -1)
        scores = compute_scores(confusion, sums[-1] / (confusion.sum() or np.nan), classes)
        return {
            "validation_loss": scores.loss,
            "validation_accuracy": scores.overall_accuracy,
            "validation_kappa": scores.kappa,
        }

    def sample_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and labels of the whole split, or of a random part of a large one."""
        data, random = self._data, np.random.default_rng(0)
        fraction = _MAX_SAMPLED_LABELS / max(1, data.count_labels("validation").sum())
        logits, labels = [], []
        for batch in (
            self._batches if self._cluster.worker_count == 1 else data.decode_batches(data.read_records("validation"))
        ):
            outputs, label = self._predictor(batch), batch["label"].numpy()
            is_sampled = (label != UNLABELED) & outputs["observed"] & (random.random(label.shape) < fraction)
            logits.append(outputs["logits"][is_sampled])
            labels.append(label[is_sampled])
        return np.concatenate(logits), np.concatenate(labels)


def fit_logit_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor with the lowest Brier score, which one confident error moves far less than cross-entropy.

    The targets are softened as if two more labels had been seen and one were wrong (Platt, 1999), or a small split
    without errors would call for certainty.
    """
    count, class_count = logits.shape
    if not count or class_count < 2:
        return 1.0
    smoothing = 1 / (count + 2)
    targets = np.where(labels[:, None] == np.arange(class_count), 1 - smoothing, smoothing / (class_count - 1))

    def compute_brier_score(exponent: float) -> float:
        return float(np.square(softmax(logits.astype(float) * _MAX_FACTOR**exponent, axis=-1) - targets).sum())

    return float(_MAX_FACTOR ** minimize_scalar(compute_brier_score, bounds=(-1, 1), options={"xatol": 1e-3}).x)


def add_calibration(model: keras.Model, logits: np.ndarray, labels: np.ndarray, example_count: int) -> keras.Model:
    """Return the model with a last layer that is fitted to its `logits` on `example_count` validation examples."""
    factor = fit_logit_scale(logits, labels) ** (example_count / (example_count + _SHRINKAGE_PRIOR_COUNT))
    # A user's model may be built on the calibrated logits of another.
    earlier_count = sum(layer.name.startswith("calibration") for layer in model.layers)
    scale = keras.layers.Rescaling(factor, dtype="float32", name=f"calibration{earlier_count or ''}")
    return keras.Model(model.input, model.output | {"logits": scale(model.output["logits"])}, name=model.name)


def remove_calibration(model: keras.Model) -> keras.Model:
    """Return a functional model that shares the layers of `model`, without the one of `add_calibration`."""
    logits = model.output["logits"]
    for layer in model.layers:
        logits = layer.input if layer.name.startswith("calibration") and layer.output is logits else logits
    return keras.Model(model.input, model.output | {"logits": logits}, name=model.name)
