"""Attention and pooling over dates."""

from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, register
from mtlcc_keras.layers.regularization import Dropout
from mtlcc_keras.layers.step_dense import StepDense

_INITIAL_DISTANCE_PENALTY = 4.0
"""The initial decrease of a head's score between its own center day and that of the next head."""


@register
class SelfAttention(keras.layers.Layer):
    """Multi-head self-attention over dates.

    Args:
        heads: The number of heads. Each has `width // heads` channels, so `heads` need not divide `width`.
        dropout: The dropout rate for the attention weights.

    Call arguments:
        series: Float tensor of shape `(batch, dates, width)`.
        valid: Optional boolean tensor of shape `(batch, dates)`. Dates where it is false are masked as keys.
        training: Whether to apply dropout.

    Returns:
        A tuple of the outputs, of shape `(batch, dates, width)`, and the attention weights before dropout, of shape
        `(batch, heads, query_dates, key_dates)`.

    Example:
        ```python
        series, valid = np.ones((2, 5, 8), "float32"), np.ones((2, 5), bool)
        outputs, weights = mtlcc_keras.layers.SelfAttention(heads=4)(series, valid)
        assert outputs.shape == (2, 5, 8) and weights.shape == (2, 4, 5, 5)
        ```
    """

    def __init__(self, heads: int, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.dropout = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, series_shape: Any) -> None:
        width = series_shape[-1]
        self.head_width = width // self.heads
        inner_width = self.heads * self.head_width
        self.project = StepDense(3 * inner_width, dtype=self.dtype_policy, name="project")
        self.merge = StepDense(width, dtype=self.dtype_policy, name="merge")
        self.project.build(series_shape)
        self.merge.build((*series_shape[:-1], inner_width))

    def call(self, series: Tensor, valid: Tensor = None, training: bool = False) -> tuple[Tensor, Tensor]:
        batch, dates, _ = ops.shape(series)
        projected = ops.reshape(self.project(series), (batch, dates, 3, self.heads, self.head_width))
        # Unstacking the first axis needs no copy.
        queries, keys, values = ops.unstack(ops.transpose(projected, (2, 0, 3, 1, 4)), 3)
        scores = ops.einsum("bhqc,bhkc->bhqk", queries * self.head_width**-0.5, keys)
        if valid is not None:
            scores += (ops.cast(valid, scores.dtype)[:, None, None, :] - 1) * 1e4
        weights = ops.softmax(scores)
        attended = ops.transpose(ops.matmul(self.dropout(weights, training=training), values), (0, 2, 1, 3))
        return self.merge(ops.reshape(attended, (batch, dates, self.heads * self.head_width))), weights

    def compute_output_shape(self, series_shape: Shape) -> tuple[Shape, Shape]:
        batch, dates, _ = series_shape
        return series_shape, (batch, self.heads, dates, dates)


@register
class SoftAttention(keras.layers.Layer):
    """Additive attention pooling: a weighted mean over all dates, with a learned query. It has no mask.

    Args:
        **kwargs: The base layer arguments, such as `name` and `dtype`.

    Call arguments:
        series: Float tensor of shape `(batch, dates, width)`.

    Returns:
        A tuple of the weighted mean, of shape `(batch, width)`, and the weights, of shape `(batch, dates)`.

    Example:
        ```python
        pooled, weights = mtlcc_keras.layers.SoftAttention()(np.ones((2, 5, 8), "float32"))
        assert pooled.shape == (2, 8) and weights.shape == (2, 5)
        ```
    """

    def build(self, input_shape: Any) -> None:
        self.hidden = StepDense(input_shape[-1], "tanh", dtype=self.dtype_policy, name="hidden")
        self.hidden.build(input_shape)
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        self.query = self.add_weight(shape=input_shape[-1:], initializer=initializer, name="query")

    def call(self, series: Tensor) -> tuple[Tensor, Tensor]:
        weights = ops.softmax(ops.matmul(self.hidden(series), self.query))
        return ops.squeeze(ops.matmul(ops.expand_dims(weights, 1), series), 1), weights

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        return (input_shape[0], input_shape[2]), input_shape[:2]


@register
class DateAttention(keras.layers.Layer):
    """Attention pooling over the dates of each pixel, with a cost that is linear in the number of dates.

    Each head computes one temporal composite. Its score for a date is the product of the features and a learned query,
    minus a penalty for the distance from a learned center day.

    Args:
        heads: The number of heads. Their center days are initially spaced evenly from `first_day` to `last_day`.
        first_day: The start of that range, in days since the start of the season.
        last_day: The end of that range.

    Call arguments:
        features: Tensor of shape `(batch, rows, columns, dates, channels)`, in the layer's compute dtype.
        days: float32 tensor of shape `(batch, dates)`: days since the start of the season.
        valid: Boolean tensor of shape `(batch, dates, rows, columns)`. The weight is 0 where it is false.

    Returns:
        A tuple of the composites, of shape `(batch, rows, columns, heads * channels)`, and the weights, of shape
        `(batch, dates, rows, columns, heads)`.

    Example:
        ```python
        features, valid = np.ones((1, 4, 4, 3, 8), "float32"), np.ones((1, 3, 4, 4), bool)
        layer = mtlcc_keras.layers.DateAttention(heads=2, first_day=0, last_day=300)
        composites, weights = layer(features, np.array([[20, 150, 280]], "float32"), valid)
        assert composites.shape == (1, 4, 4, 16) and weights.shape == (1, 3, 4, 4, 2)
        ```
    """

    def __init__(self, heads: int, first_day: float, last_day: float, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # bfloat16 cannot represent every day above 256.
        self.heads = heads
        self.first_day = first_day
        self.last_day = last_day

    def build(self, features_shape: Any) -> None:
        self.queries = self.add_weight(
            shape=(features_shape[-1], self.heads), initializer="glorot_uniform", name="queries"
        )
        self.shifts, self.sharpness = (
            self.add_weight(shape=(self.heads,), initializer="zeros", autocast=False, name=name)
            for name in ("shifts", "sharpness")
        )

    def call(self, features: Tensor, days: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        batch, rows, columns, dates, channels = ops.shape(features)
        scores = ops.reshape(
            ops.matmul(ops.reshape(features, (-1, channels)), self.queries), (batch, -1, dates, self.heads)
        )
        scores = ops.transpose(ops.cast(scores, "float32"), (0, 1, 3, 2)) + self._compute_distance_scores(days)
        mask = ops.transpose(ops.reshape(ops.cast(valid, "float32"), (batch, dates, -1)), (0, 2, 1))[:, :, None]
        weights = ops.cast(ops.softmax(scores + (mask - 1) * 1e6) * mask, features.dtype)
        composites = ops.matmul(
            ops.reshape(weights, (-1, self.heads, dates)), ops.reshape(features, (-1, dates, channels))
        )
        date_weights = ops.transpose(ops.reshape(weights, (batch, rows, columns, self.heads, dates)), (0, 4, 1, 2, 3))
        return ops.reshape(composites, (batch, rows, columns, self.heads * channels)), date_weights

    def _compute_distance_scores(self, days: Tensor) -> Tensor:
        """Return the score term for each date's distance from each head's center, as `(batch, 1, heads, dates)`."""
        spacing = max(self.last_day - self.first_day, 1) / self.heads
        centers = self.shifts + np.arange(self.heads, dtype=np.float32) + 0.5
        distances = (days[:, None, None, :] - self.first_day) / spacing - centers[:, None]
        return -ops.abs(distances) * ops.exp(self.sharpness)[:, None] * _INITIAL_DISTANCE_PENALTY

    def compute_output_shape(self, features_shape: Any) -> tuple[Shape, Shape]:
        batch, rows, columns, dates, channels = features_shape
        return (batch, rows, columns, self.heads * channels), (batch, dates, rows, columns, self.heads)


@register
class DatePooling(keras.layers.Layer):
    """Masked pooling over dates.

    Args:
        mode: The reduction: `"mean"`, `"sum"` or `"max"`.

    Call arguments:
        series: Float tensor of shape `(batch, dates, ..., channels)`, without NaN.
        valid: Boolean tensor of shape `(batch, dates, ...)`. Dates where it is false are ignored.

    Returns:
        A tensor of shape `(batch, ..., channels)`, which is 0 where no date is valid.

    Example:
        ```python
        series, valid = np.array([[[1.0], [3.0], [99.0]]]), np.array([[True, True, False]])
        assert np.allclose(mtlcc_keras.layers.DatePooling("mean")(series, valid), [[2]])
        ```
    """

    def __init__(self, mode: Literal["mean", "sum", "max"], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = mode

    def call(self, series: Tensor, valid: Tensor) -> Tensor:
        weights = ops.cast(valid[..., None], series.dtype)
        if self.mode == "max":
            return ops.max(series + (weights - 1) * 1e4, axis=1) * ops.max(weights, axis=1)
        total = ops.sum(series * weights, axis=1)
        return total if self.mode == "sum" else total / ops.maximum(ops.sum(weights, axis=1), 1)
