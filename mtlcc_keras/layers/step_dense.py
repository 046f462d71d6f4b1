"""A dense layer for series."""

import keras
from keras import ops

from mtlcc_keras.layers.base import Tensor, register


@register
class StepDense(keras.layers.Dense):
    """`keras.layers.Dense` that flattens the leading axes, so that TensorFlow fuses product, bias and activation.

    With an activation other than linear or ReLU, it falls back to Keras's implementation.

    Args:
        units: The number of output channels.
        **kwargs: The other arguments of `keras.layers.Dense`, such as `activation` and `use_bias`.

    Call arguments:
        inputs: Float tensor of shape `(batch, ..., channels)`.

    Returns:
        A tensor of shape `(batch, ..., units)`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.StepDense(8, activation="relu")(np.ones((2, 5, 3), "float32"))
        assert outputs.shape == (2, 5, 8)
        ```
    """

    def call(self, inputs: Tensor) -> Tensor:
        if self.activation not in (keras.activations.linear, keras.activations.relu):
            return super().call(inputs)  # Another activation may depend on the shape.
        *leading, channels = ops.shape(inputs)
        return ops.reshape(super().call(ops.reshape(inputs, (-1, channels))), (*leading, self.units))
