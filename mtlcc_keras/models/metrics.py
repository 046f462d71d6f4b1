"""Keras metrics, on any backend."""

from typing import Any

import keras
from keras import ops

from mtlcc_keras.layers.base import Tensor, register


@register
class CohenKappa(keras.metrics.Metric):
    """Cohen's kappa over all labeled pixels or parcels. It is 0 while it is undefined.

    `y_true` holds class indices with shape `(batch, [rows, columns])`, in which -1 is unlabeled. `y_pred` holds logits
    or probabilities with shape `(batch, [rows, columns,] classes)`.

    Args:
        name: The name in logs, which is `val_cohen_kappa` on validation data by default.
        **kwargs: Further arguments of `keras.metrics.Metric`.

    Example:
        ```python
        model.compile(optimizer="adamw", metrics=[mtlcc_keras.metrics.CohenKappa()])
        model.fit(train, validation_data=validation, callbacks=[keras.callbacks.EarlyStopping("val_cohen_kappa")])
        ```
    """

    def __init__(self, name: str = "cohen_kappa", **kwargs: Any) -> None:
        super().__init__(name=name, **{"dtype": "float32", **kwargs})
        self._direction = "up"  # Keras's callbacks and KerasTuner read this to maximize the metric.
        self.counts: keras.Variable | None = None

    def build(self, class_count: int) -> None:
        if self.counts is None:
            self.counts = self.add_variable((3, class_count), "zeros", name="counts")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        class_count = y_pred.shape[-1]
        self.build(class_count)
        assert self.counts is not None
        labels = ops.reshape(ops.cast(y_true, "int32"), (-1,))
        weights = ops.cast(labels >= 0, self.dtype)
        if sample_weight is not None:
            example_weights = ops.reshape(ops.cast(sample_weight, self.dtype), (ops.shape(y_pred)[0], -1))
            weights = ops.reshape(ops.reshape(weights, (ops.shape(y_pred)[0], -1)) * example_weights, (-1,))
        reference, predicted = (
            ops.one_hot(indices, class_count, dtype=self.dtype)
            for indices in (ops.maximum(labels, 0), ops.reshape(ops.argmax(y_pred, axis=-1), (-1,)))
        )
        rows = ops.stack([reference * predicted, reference, predicted])
        self.counts.assign_add(ops.sum(rows * weights[:, None], axis=1))

    def result(self) -> Tensor:
        if self.counts is None:
            return ops.zeros((), self.dtype)
        correct, reference, predicted = ops.unstack(ops.divide_no_nan(self.counts, ops.sum(self.counts[1])))
        chance_agreement = ops.sum(reference * predicted)
        return ops.divide_no_nan(ops.sum(correct) - chance_agreement, 1 - chance_agreement)
