"""Temporal resampling of parcel series of shape `(batch, dates, channels)`."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mtlcc_keras.layers.base import Tensor, register
from mtlcc_keras.layers.observations import take_dates


@register
class EvenlySpacedDates(keras.layers.Layer):
    """Selects a fixed number of the valid dates, evenly spaced by rank from the first to the last.

    Args:
        steps: The number of dates to select. A series with fewer valid dates repeats some.

    Call arguments:
        series: Float tensor of shape `(batch, dates, channels)`, sorted by date.
        valid: Boolean tensor of shape `(batch, dates)`.

    Returns:
        A float32 tensor of shape `(batch, steps, channels)`.

    Example:
        ```python
        series, valid = np.arange(6.0).reshape(1, 6, 1), np.array([[True] * 5 + [False]])
        assert np.allclose(mtlcc_keras.layers.EvenlySpacedDates(steps=3)(series, valid), [[[0], [2], [4]]])
        ```
    """

    def __init__(self, steps: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.steps = steps

    def call(self, series: Tensor, valid: Tensor) -> Tensor:
        last_rank = ops.maximum(ops.sum(ops.cast(valid, "int32"), axis=1, keepdims=True) - 1, 0)
        interval_count = max(self.steps - 1, 1)
        ranks = (2 * ops.arange(self.steps, dtype="int32") * last_rank + interval_count) // (2 * interval_count)
        date_indices = ops.arange(ops.shape(valid)[1], dtype="int32")
        valid_first = ops.argsort(ops.where(valid, date_indices, date_indices + 10**6), axis=1)
        return take_dates(series, ops.take_along_axis(valid_first, ranks, axis=1))


def interpolate(series: Tensor, days: Tensor, valid: Tensor, target_days: Tensor) -> Tensor:
    """Interpolate `series` linearly to `target_days` `(batch or 1, steps)`, with constant extrapolation."""
    sentinel_day = 1e9
    days = ops.where(valid, days, sentinel_day)
    # The reciprocal of the offset has its maximum at the previous date and its minimum at the next date.
    inverse_offsets = ops.reciprocal(target_days[..., None] - days[:, None, :])
    previous_indices, next_indices = ops.argmax(inverse_offsets, axis=2), ops.argmin(inverse_offsets, axis=2)
    start_days, end_days = take_dates(days, previous_indices), take_dates(days, next_indices)
    has_start, has_end = start_days <= target_days, (end_days > target_days) & (end_days < sentinel_day)
    is_interior = has_start & has_end
    fraction = ops.where(is_interior, target_days - start_days, 0.0) / ops.where(
        is_interior, end_days - start_days, 1.0
    )
    earlier = take_dates(series, ops.where(has_start, previous_indices, next_indices))
    later = take_dates(series, next_indices)
    return earlier + fraction[..., None] * (later - earlier)


@register
class InterpolatedDates(keras.layers.Layer):
    """Interpolates each series linearly to a regular grid of days, with constant extrapolation.

    Args:
        first_day: The first day of the grid, in days since the start of the season.
        last_day: The last day of the grid.
        steps: The number of days in the grid.

    Call arguments:
        series: Float tensor of shape `(batch, dates, channels)`, without NaN.
        days: Float tensor of shape `(batch, dates)`: days since the start of the season.
        valid: Boolean tensor of shape `(batch, dates)`. Only valid dates are interpolated.

    Returns:
        A float32 tensor of shape `(batch, steps, channels)`.

    Example:
        ```python
        layer = mtlcc_keras.layers.InterpolatedDates(first_day=0, last_day=30, steps=4)
        outputs = layer(np.array([[[1.0], [5.0]]]), np.array([[0.0, 20.0]]), np.ones((1, 2), bool))
        assert np.allclose(outputs, [[[1], [3], [5], [5]]])
        ```
    """

    def __init__(self, first_day: float, last_day: float, steps: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.first_day = first_day
        self.last_day = last_day
        self.steps = steps

    def call(self, series: Tensor, days: Tensor, valid: Tensor) -> Tensor:
        grid = np.linspace(self.first_day, self.last_day, self.steps, dtype=np.float32)
        return interpolate(series, days, valid, ops.convert_to_tensor(grid[None]))


@register
class LocalChange(keras.layers.Layer):
    """Appends backward and forward differences in time, which distinguish trends from outliers.

    Args:
        span_days: The offset in days, in both directions, at which the series is interpolated.

    Call arguments:
        series: Float tensor of shape `(batch, dates, channels)`, without NaN.
        days: Float tensor of shape `(batch, dates)`: days since the start of the season.
        valid: Boolean tensor of shape `(batch, dates)`. Only valid dates are interpolated.

    Returns:
        A float32 tensor of shape `(batch, dates, 3 * channels)`: `series`, the earlier values minus `series`, and the
        later values minus `series`.

    Example:
        ```python
        series, days = np.array([[[0.0], [4.0], [6.0]]]), np.array([[0.0, 20.0, 40.0]])
        outputs = mtlcc_keras.layers.LocalChange(span_days=10)(series, days, np.ones((1, 3), bool))
        assert np.allclose(outputs[0, 1], [4, -2, 1])
        ```
    """

    def __init__(self, span_days: float, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.span_days = span_days

    def call(self, series: Tensor, days: Tensor, valid: Tensor) -> Tensor:
        shifted_series = [interpolate(series, days, valid, days + sign * self.span_days) for sign in (-1, 1)]
        return ops.concatenate([series, *(shifted - series for shifted in shifted_series)], axis=-1)
