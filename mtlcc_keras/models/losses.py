"""The training loss, on any backend."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.layers.base import Tensor, register


def compute_mean_weights(mask: Tensor) -> Tensor:
    """Return weights that turn a mean over all elements into a mean over those where `mask` is nonzero."""
    mask = ops.cast(mask, "float32")
    return mask * ops.cast(ops.size(mask), "float32") / ops.maximum(ops.sum(mask), 1.0)


@register
class MaskedCrossEntropy(keras.losses.Loss):
    """The mean cross-entropy over the labeled pixels or parcels of a batch, and 0 if it has none.

    `y_true` holds class indices with shape `(batch, [rows, columns])`, in which -1 is unlabeled. `y_pred` holds logits
    with shape `(batch, [rows, columns,] classes)`.

    Args:
        label_smoothing: The fraction of each target that is spread evenly over the classes.
        class_weights: One factor for the labels of each class.
        name: The name of the loss.
        **kwargs: Further arguments of `keras.losses.Loss`.

    Example:
        ```python
        model.compile(optimizer="adamw", loss=mtlcc_keras.losses.MaskedCrossEntropy(label_smoothing=0.1))
        ```
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        name: str = "masked_cross_entropy",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **{"dtype": "float32", **kwargs})
        self.label_smoothing = label_smoothing
        self.class_weights = None if class_weights is None else [float(weight) for weight in class_weights]

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = ops.reshape(ops.cast(y_true, "int32"), ops.shape(y_pred)[:-1])
        targets = ops.one_hot(ops.maximum(labels, 0), y_pred.shape[-1], dtype=y_pred.dtype)
        if self.class_weights is not None:
            targets *= ops.convert_to_tensor(self.class_weights, y_pred.dtype)
        targets += self.label_smoothing * (ops.mean(targets, axis=-1, keepdims=True) - targets)
        return -ops.sum(targets * ops.log_softmax(y_pred), axis=-1) * compute_mean_weights(labels != UNLABELED)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"label_smoothing": self.label_smoothing, "class_weights": self.class_weights}
