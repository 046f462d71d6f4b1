"""Dropout, and mixup for series whose dates differ."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from mtlcc_keras.layers.base import Tensor, register
from mtlcc_keras.layers.resampling import interpolate

_BLENDS_LABELS = contextvars.ContextVar("blends_labels", default=False)


@register
class Dropout(keras.layers.Dropout):
    """`keras.layers.Dropout` that draws only one random byte for each value, which is faster on a CPU.

    The threshold is rounded stochastically, so the expected rate is `rate`. With a `noise_shape`, or a `rate` above
    255 / 256, it falls back to Keras's implementation.

    Args:
        rate: The fraction of the values to set to 0.
        **kwargs: The other arguments of `keras.layers.Dropout`, such as `noise_shape` and `seed`.

    Call arguments:
        inputs: Float tensor of any shape `(batch, ...)`.
        training: Whether to apply dropout. Otherwise the layer is the identity.

    Returns:
        A tensor of the shape of `inputs`. In training, the remaining values are divided by `1 - rate`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.Dropout(0.5)(np.ones((2, 100), "float32"), training=True)
        assert np.unique(outputs).tolist() == [0, 2]
        ```
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        if self.noise_shape is not None or self.rate > 255 / 256:
            return super().call(inputs, training=training)
        element_count = ops.size(inputs)
        random_words = keras.random.randint((element_count // 4 + 1, 1), -(2**31), 2**31 - 1, seed=self.seed_generator)
        random_bytes = ops.reshape(ops.view(random_words, "uint8"), (-1,))
        threshold = ops.minimum(256 * self.rate + ops.cast(random_bytes[-1], "float32") / 256, 255.0)
        keep_mask = ops.reshape(random_bytes[:element_count] >= ops.cast(threshold, "uint8"), ops.shape(inputs))
        return inputs * (ops.cast(keep_mask, inputs.dtype) * (1 / (1 - self.rate)))


@contextlib.contextmanager
def enable_mixup() -> Iterator[None]:
    """Declare that the loss of the model that is called in this context blends its labels."""
    token = _BLENDS_LABELS.set(True)
    try:
        yield
    finally:
        _BLENDS_LABELS.reset(token)


def get_mixup_partners(batch: Tensor) -> Tensor:
    """Return the mixup partner of each example: the previous one in `batch`, and the last for the first."""
    return ops.concatenate([batch[-1:], batch[:-1]], axis=0)


@register
class SeriesMixup(keras.layers.Layer):
    """Mixup for series with different dates.

    In training, each series is blended with its partner, the previous series in the batch, interpolated to its own
    days. The loss must blend the labels by the returned fraction.

    Args:
        most: The maximum fraction of the partner. The fraction is `most * u**2`, with `u` uniform from 0 to 1.
        only_in_crop_model: Whether to blend only within a `CropModel`. A plain `keras.Model` on the same layers would
            not blend the labels.

    Call arguments:
        series: Float tensor of shape `(batch, dates, channels)`.
        days: Float tensor of shape `(batch, dates)`: days since the start of the season.
        valid: Boolean tensor of shape `(batch, dates)`. Only the partner's valid dates are interpolated.
        training: Whether to blend. Otherwise `series` is returned unchanged.

    Returns:
        A tuple of the blended series, of shape `(batch, dates, channels)`, and the partner's fraction, of shape
        `(batch,)`. The fraction is 0 in inference and for a partner without a valid date.

    Example:
        ```python
        series, days = np.array([[[0.0], [0.0]], [[1.0], [1.0]]]), np.array([[10.0, 20.0], [5.0, 30.0]])
        mixed, fraction = mtlcc_keras.layers.SeriesMixup(0.5)(series, days, np.ones((2, 2), bool), training=True)
        assert np.allclose(mixed[0], fraction[0])
        ```
    """

    def __init__(self, most: float, only_in_crop_model: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.most = most
        self.only_in_crop_model = only_in_crop_model
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, series: Tensor, days: Tensor, valid: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        if not training or (self.only_in_crop_model and not _BLENDS_LABELS.get()):
            return series, ops.zeros_like(days[:, 0])
        partner_fraction = self.most * ops.square(
            keras.random.uniform(ops.shape(days)[:1], dtype="float32", seed=self.seed_generator)
        )
        partner_fraction = ops.where(ops.any(get_mixup_partners(valid), axis=1), partner_fraction, 0.0)
        partner_series = interpolate(
            get_mixup_partners(series), get_mixup_partners(days), get_mixup_partners(valid), days
        )
        return series + partner_fraction[:, None, None] * (partner_series - series), partner_fraction
