"""Layers that encode dates."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from mtlcc_keras.layers.base import Tensor, register
from mtlcc_keras.layers.observations import count_days_since, expand_to_pixels


def _append_date_channels(images: Tensor, date_channels: list[Tensor]) -> Tensor:
    if images is None:
        return ops.stack(date_channels, axis=-1)
    channels = expand_to_pixels(ops.stack(date_channels, axis=-1), images)
    return ops.concatenate([images, channels + ops.zeros_like(images[..., :1])], axis=-1)


@register
class PaperDateChannels(keras.layers.Layer):
    """Appends the two date channels of the MTLCC paper: `day_of_year / 365` and `year - 2016`.

    Args:
        **kwargs: The base layer arguments, such as `name`. The dtype is always float32.

    Call arguments:
        images: Float tensor of shape `(batch, dates, ..., channels)`.
        dates: int32 tensor of shape `(batch, dates)`, as YYYYMMDD.

    Returns:
        A float32 tensor of shape `(batch, dates, ..., channels + 2)`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.PaperDateChannels()(np.zeros((1, 1, 3)), np.array([[20170314]], "int32"))
        assert np.allclose(outputs, [[[0, 0, 0, 73 / 365, 1]]])
        ```
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def call(self, images: Tensor, dates: Tensor) -> Tensor:
        year = dates // 10000
        day_of_year = ops.cast(count_days_since(dates, year, 1, 1) + 1, "float32")
        return _append_date_channels(images, [day_of_year / 365, ops.cast(year - 2016, "float32")])


@register
class SeasonDateChannels(keras.layers.Layer):
    """Appends date channels that do not depend on the year: the position in the season, and annual harmonics.

    Args:
        season_days: The length of the season. Days from 0 to `season_days` map linearly to the range -1 to 1.
        harmonics: The number of sine and of cosine channels, with 1 to `harmonics` cycles a year.

    Call arguments:
        images: Float tensor of shape `(batch, dates, ..., channels)`, or None for the date channels only.
        days: Float tensor of shape `(batch, dates)`: days since the start of the season.

    Returns:
        A float32 tensor of shape `(batch, dates, ..., channels + 1 + 2 * harmonics)`, or of shape
        `(batch, dates, 1 + 2 * harmonics)` if `images` is None.

    Example:
        ```python
        layer = mtlcc_keras.layers.SeasonDateChannels(season_days=365, harmonics=2)
        outputs = layer(np.ones((1, 2, 4, 4, 3)), np.array([[30.0, 200.0]]))
        assert outputs.shape == (1, 2, 4, 4, 8)
        ```
    """

    def __init__(self, season_days: int, harmonics: int = 4, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.season_days = season_days
        self.harmonics = harmonics

    def call(self, images: Tensor, days: Tensor) -> Tensor:
        angles = [days * (2 * math.pi * (cycles + 1) / 365.25) for cycles in range(self.harmonics)]
        return _append_date_channels(
            images, [2 * days / self.season_days - 1, *map(ops.sin, angles), *map(ops.cos, angles)]
        )


@register
class SinusoidalPositions(keras.layers.Layer):
    """Sinusoidal positional encoding, with sines in the even channels and cosines in the odd ones.

    It always computes in float32, because bfloat16 cannot represent every day above 256.

    Args:
        width: The number of output channels.
        longest: The ratio of the longest wavelength to the shortest.
        unit: The number of days per radian at the shortest wavelength.

    Call arguments:
        days: Float tensor of shape `(batch, dates)` with the positions to encode. For a series of shape
            `(batch, dates, channels)`, the positions are 1 to `dates`.

    Returns:
        A float32 tensor of shape `(batch, dates, width)`, or `(1, dates, width)` for a series.

    Example:
        ```python
        encoding = mtlcc_keras.layers.SinusoidalPositions(width=8)(np.array([[0.0, 10.0, 45.0]]))
        assert encoding.shape == (1, 3, 8)
        ```
    """

    def __init__(self, width: int, longest: float = 10_000.0, unit: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.width = width
        self.longest = longest
        self.unit = unit

    def call(self, days: Tensor) -> Tensor:
        if len(days.shape) == 3:
            days = ops.cast(ops.arange(1, ops.shape(days)[1] + 1), "float32")[None]
        channels = np.arange(self.width)
        angles = days[..., None] * np.float32(self.longest ** -(channels // 2 * 2 / self.width) / self.unit)
        return ops.where(channels % 2 == 0, ops.sin(angles), ops.cos(angles))
