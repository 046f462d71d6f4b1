"""Batch and layer normalization."""

import math
from collections.abc import Callable
from typing import Any, Literal

import keras
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, register

Norm = Literal["tile", "pixel", "none"]


@register
class BatchNorm(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization` with a faster, closed-form gradient.

    It falls back to Keras's implementation in inference, with a mask, in float64, and if `axis`, `center`, `scale`,
    `renorm` or `synchronized` is not the default.

    Args:
        **kwargs: The arguments of `keras.layers.BatchNormalization`, such as `momentum` and `epsilon`.

    Call arguments:
        inputs: Float tensor of shape `(batch, ..., channels)`.
        training: Whether to use the batch statistics and update the moving statistics.
        mask: Optional boolean tensor of shape `(batch, ...)`. The batch statistics ignore positions where it is false.

    Returns:
        A tensor of the shape of `inputs`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.BatchNorm(momentum=0.9)(np.array([[10.0], [30.0]]), training=True)
        assert np.allclose(outputs, [[-1], [1]], atol=1e-3)
        ```
    """

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        has_default_options = self.axis == -1 and self.center and self.scale and not (self.renorm or self.synchronized)
        if not (
            training and self.trainable and has_default_options and mask is None and self.compute_dtype != "float64"
        ):
            return super().call(inputs, training=training, mask=mask)
        inputs = ops.cast(inputs, "float32")
        axes = tuple(range(len(inputs.shape) - 1))
        detached = ops.stop_gradient(inputs)
        mean = ops.mean(detached, axes)
        centered = ops.add(detached, -mean)
        variance = ops.mean(ops.square(centered), axes)
        inverse_stddev = ops.rsqrt(variance + self.epsilon)
        for moving_statistic, batch_statistic in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving_statistic.assign(moving_statistic * self.momentum + batch_statistic * (1 - self.momentum))

        @ops.custom_gradient
        def normalize(_: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
            def compute_gradients(upstream: Tensor) -> tuple[Tensor, ...]:
                count = ops.cast(ops.size(centered) // centered.shape[-1], "float32")
                scale_gradient, shift_gradient = ops.sum(upstream * centered, axes), ops.sum(upstream, axes)
                # Remove the components of `upstream` that only change the batch mean or variance.
                projected = ops.add(
                    upstream - centered * (scale_gradient * ops.square(inverse_stddev) / count), -shift_gradient / count
                )
                return projected * scale, scale_gradient, shift_gradient

            return ops.add(centered * scale, shift), compute_gradients

        return ops.cast(normalize(inputs, self.gamma * inverse_stddev, ops.copy(self.beta)), self.compute_dtype)


@register
class ValidBatchNorm(keras.layers.BatchNormalization):
    """Batch normalization with statistics from the valid positions only, also across replicas.

    The mask is an explicit argument, so no Keras mask propagates to later layers.

    Args:
        **kwargs: The arguments of `keras.layers.BatchNormalization`, such as `momentum` and `synchronized`.

    Call arguments:
        inputs: Float tensor of shape `(batch, ..., channels)`.
        valid: Boolean tensor of shape `(batch, ...)`. The batch statistics ignore positions where it is false.
        training: Whether to use the batch statistics and update the moving statistics.

    Returns:
        A tensor of the shape of `inputs`. Invalid positions are normalized too.

    Example:
        ```python
        series, valid = np.array([[[10.0], [30.0], [999.0]]]), np.array([[True, True, False]])
        outputs = mtlcc_keras.layers.ValidBatchNorm()(series, valid, training=True)
        assert np.allclose(outputs[0, :2], [[-1], [1]], atol=1e-3)
        ```
    """

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)

    def call(self, inputs: Tensor, valid: Tensor, training: bool = False) -> Tensor:
        return super().call(inputs, training=training, mask=valid)

    def _moments(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Compute masked moments over all replicas, because Keras ignores `synchronized` when there is a mask."""
        if not self.synchronized:
            mean, variance = super()._moments(inputs, mask)
            return ops.ravel(mean), ops.ravel(variance)  # Keras squeezes a single channel to a scalar.
        weights = ops.cast(mask[..., None], inputs.dtype)

        def compute_weighted_mean(values: Tensor) -> Tensor:
            return ops.moments(values * weights, list(self._reduction_axes), keepdims=True, synchronized=True)[0]

        valid_fraction = ops.maximum(compute_weighted_mean(1.0), 1e-12)
        mean = compute_weighted_mean(inputs) / valid_fraction
        return ops.ravel(mean), ops.ravel(compute_weighted_mean(ops.square(inputs - mean)) / valid_fraction)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


@register
class GateNorm(keras.layers.Layer):
    """Layer normalization for the gates of a convolutional RNN, with a scale and an offset for each channel.

    Args:
        over: `"tile"` normalizes over rows, columns and channels, as the original MTLCC does, so each output pixel
            depends on the whole tile. `"pixel"` normalizes over the channels only. `"none"` is the identity.

    Call arguments:
        inputs: Float tensor of shape `(batch, rows, columns, channels)`.

    Returns:
        A tensor of the shape of `inputs`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.GateNorm("pixel")(np.array([[[[10.0, 30.0]]]]))
        assert np.allclose(outputs, [[[[-1, 1]]]], atol=1e-3)
        ```
    """

    def __init__(self, over: Norm, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.over = over

    def build(self, input_shape: Shape) -> None:
        if self.over != "none":
            self.gamma = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gamma", autocast=False)
            self.beta = self.add_weight(shape=input_shape[-1:], initializer="zeros", name="beta", autocast=False)

    def call(self, inputs: Tensor) -> Tensor:
        if self.over == "none":
            return inputs
        inputs = ops.cast(inputs, "float32")
        if self.over == "pixel":
            return ops.cast(ops.layer_normalization(inputs, self.gamma, self.beta, epsilon=1e-3), self.compute_dtype)
        # Both moments come from one pass. Subtracting one element avoids cancellation for a nearly constant tile.
        inputs -= ops.stop_gradient(inputs[:, :1, :1, :1])
        count = ops.cast(math.prod(ops.shape(inputs)[1:]), "float32")
        mean, mean_square = (
            ops.sum(values, (1, 2, 3), keepdims=True) / count for values in (inputs, ops.square(inputs))
        )
        scale = ops.rsqrt(ops.relu(mean_square - mean * mean) + 1e-12) * self.gamma
        return ops.cast(inputs * scale + (self.beta - mean * scale), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
