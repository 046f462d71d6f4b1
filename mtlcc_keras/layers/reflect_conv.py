"""Convolution with reflect padding.

Padding is a gather for TensorFlow's CPU kernels and a concatenation of slices for XLA. Both are faster than the
backends' own reflect padding.

On a CPU, 3 x 3 kernels with many channels use the Winograd algorithm F(4 x 4, 3 x 3). Each 6 x 6 patch and the kernel
are evaluated as polynomials at 6 x 6 points, multiplied, and interpolated to a 4 x 4 block of outputs. Each of these
steps is one matrix product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, get_cpu_purpose, register

_BLOCK_SIZE, _PATCH_SIZE = 4, 6
_INTERPOLATION_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
"""The sixth is infinity. The rounding error is about 4.5 times a direct convolution's; with integers, 10 times."""

Convolve = Callable[[Tensor], list[Tensor]]


def reflect_indices(indices: Tensor, size: Tensor) -> Tensor:
    """Map `indices`, which may be out of bounds, to the range 0 to `size - 1` by reflection."""
    return ops.clip(ops.where(indices < size, ops.abs(indices), 2 * (size - 1) - indices), 0, size - 1)


def make_pixel_gather(pixel_indices: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that gathers pixels of images into shape `(*pixel_indices.shape, channels)`.

    `pixel_indices` index the flattened batch, row and column axes, and must include every pixel.
    """
    flat_indices = ops.reshape(pixel_indices, (-1,))
    gather_rows = (
        _make_gather_with_sorted_gradient(flat_indices)
        if get_cpu_purpose() == "gradients"
        else lambda rows: ops.take(rows, flat_indices, axis=0)
    )

    def gather_pixels(images: Tensor) -> Tensor:
        channels = images.shape[-1]
        return ops.reshape(gather_rows(ops.reshape(images, (-1, channels))), (*ops.shape(pixel_indices), channels))

    return gather_pixels


def _make_gather_with_sorted_gradient(indices: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a gather whose gradient is a sorted segment sum, which is 3 times as fast as the default unsorted one."""
    order = ops.argsort(indices)
    sorted_indices = ops.take(indices, order, axis=0)

    def compute_gradient(upstream: Tensor) -> Tensor:
        return ops.segment_sum(ops.take(upstream, order, axis=0), sorted_indices, sorted=True)

    return ops.custom_gradient(lambda rows: (ops.take(rows, indices, axis=0), compute_gradient))


def make_gather_pad(shape: tuple[Tensor, ...], rows: int, columns: int) -> Callable[[Tensor], Tensor]:
    """Return a function that reflect-pads images of `shape` by `rows` and `columns` on each side."""
    batch, height, width = shape[:3]
    row_indices, column_indices = (
        reflect_indices(ops.arange(-margin, size + margin, dtype="int32"), size)
        for size, margin in ((height, rows), (width, columns))
    )
    batch_rows = ops.arange(batch, dtype="int32")[:, None] * height + row_indices
    return make_pixel_gather(batch_rows[..., None] * width + column_indices)


def pad_by_slices(images: Tensor, rows: int, columns: int) -> Tensor:
    """Reflect-pad `images` by `rows` and `columns` on each side, by concatenating slices."""
    for axis, margin in ((1, rows), (2, columns)):
        leading = (slice(None),) * axis
        before = [images[(*leading, slice(offset + 1))][(*leading, slice(-1, None))] for offset in range(margin, 0, -1)]
        after = [images[(*leading, slice(-offset - 1, None))][(*leading, slice(1))] for offset in range(1, margin + 1)]
        if margin:
            images = ops.concatenate([*before, images, *after], axis=axis)
    return images


def _make_evaluation_matrix(term_count: int) -> np.ndarray:
    return np.vstack([np.vander(_INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


_KERNEL_TRANSFORM, _INPUT_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        _make_evaluation_matrix(3),
        np.linalg.inv(_make_evaluation_matrix(_PATCH_SIZE)).T,
        _make_evaluation_matrix(_BLOCK_SIZE).T,
    )
)


def should_use_winograd(kernel: Tensor) -> bool:
    """Return whether Winograd, including its transforms, halves the multiplications, which offsets its extra copies."""
    *kernel_size, channels, filters = kernel.shape
    products = _PATCH_SIZE**2 * channels * filters + _INPUT_TRANSFORM.size * channels + _OUTPUT_TRANSFORM.size * filters
    return kernel_size == [3, 3] and 2 * products < 9 * _BLOCK_SIZE**2 * channels * filters


def make_winograd_conv(shape: tuple[Tensor, ...], kernel: Tensor, groups: int) -> Callable[[Tensor], list[Tensor]]:
    """Return a function that convolves float32 images of `shape` and splits the filters into `groups` tensors."""
    batch, height, width = shape[:3]
    *_, channels, filters = kernel.shape
    transformed_kernel = ops.reshape(
        ops.matmul(_KERNEL_TRANSFORM, ops.reshape(kernel, (9, -1))), (_PATCH_SIZE**2, channels, filters)
    )
    block_rows, block_columns = (-(-size // _BLOCK_SIZE) for size in (height, width))
    row_indices, column_indices = (
        reflect_indices(
            ops.arange(-1, _PATCH_SIZE - 1, dtype="int32")[:, None] + _BLOCK_SIZE * ops.arange(count, dtype="int32"),
            size,
        )
        for count, size in ((block_rows, height), (block_columns, width))
    )
    batch_rows = ops.arange(batch, dtype="int32")[:, None] * height + row_indices[:, None]
    gather_patches = make_pixel_gather(
        ops.reshape(batch_rows, (_PATCH_SIZE, 1, -1, 1)) * width + column_indices[:, None]
    )

    def convolve(images: Tensor) -> list[Tensor]:
        patches = ops.matmul(_INPUT_TRANSFORM, ops.reshape(gather_patches(images), (_PATCH_SIZE**2, -1)))
        products = ops.matmul(ops.reshape(patches, (_PATCH_SIZE**2, -1, channels)), transformed_kernel)
        blocks = ops.matmul(_OUTPUT_TRANSFORM, ops.reshape(products, (_PATCH_SIZE**2, -1)))
        blocks = ops.reshape(blocks, (_BLOCK_SIZE, _BLOCK_SIZE, -1, block_columns, groups, filters // groups))
        # One transpose restores the pixel order and separates the groups.
        outputs = ops.transpose(blocks, (4, 2, 0, 3, 1, 5))
        outputs = ops.reshape(
            outputs, (groups, batch, block_rows * _BLOCK_SIZE, block_columns * _BLOCK_SIZE, filters // groups)
        )
        return ops.unstack(ops.slice(outputs, (0,) * 5, (groups, batch, height, width, filters // groups)), groups)

    return convolve


@register
class ReflectConv(keras.layers.Layer):
    """A 2D convolution with stride 1 and reflect padding, which preserves the rows and columns.

    Args:
        filters: The number of output channels.
        kernel_size: The rows and columns of the kernel, both odd.
        use_bias: Whether to add a bias.
        bias_start: The initial value of the bias.

    Call arguments:
        images: Float tensor of shape `(batch, ..., rows, columns, channels)`.

    Returns:
        A tensor of shape `(batch, ..., rows, columns, filters)`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.ReflectConv(8, kernel_size=(3, 3))(np.ones((2, 5, 4, 4, 3), "float32"))
        assert outputs.shape == (2, 5, 4, 4, 8)
        ```
    """

    def __init__(
        self, filters: int, kernel_size: Sequence[int], use_bias: bool = False, bias_start: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = tuple(kernel_size)
        self.use_bias = use_bias
        self.bias_start = bias_start

    def build(self, input_shape: Shape) -> None:
        self.input_spec = keras.layers.InputSpec(axes={-1: input_shape[-1]})
        shape = (*self.kernel_size, input_shape[-1], self.filters)
        self.kernel = self.add_weight(shape=shape, initializer="glorot_uniform", autocast=False, name="kernel")
        if self.use_bias:
            initializer = keras.initializers.Constant(self.bias_start)
            self.bias = self.add_weight(shape=(self.filters,), initializer=initializer, autocast=False, name="bias")

    def call(self, images: Tensor) -> Tensor:
        *leading, rows, columns, channels = ops.shape(images)
        if len(leading) > 1:
            images = ops.reshape(images, (-1, rows, columns, channels))
        [outputs] = self.make_step_function(ops.shape(images))(images)
        return ops.reshape(outputs, (*leading, rows, columns, self.filters)) if len(leading) > 1 else outputs

    def make_step_function(self, shape: tuple[Tensor, ...], groups: int = 1) -> Convolve:
        """Return the convolution as a function, with the loop-invariant indices and weights precomputed.

        Args:
            shape: The input shape `(batch, rows, columns, channels)`. Leading channels in excess of those that the
                layer was built for are ignored.
            groups: The number of equal tensors that the function splits the filters into.
        """
        kernel = ops.pad(self.kernel, [(0, 0), (0, 0), (shape[-1] - self.kernel.shape[2], 0), (0, 0)])
        bias = ops.convert_to_tensor(self.bias) if self.use_bias else None
        if get_cpu_purpose() and self.compute_dtype == "float32" and should_use_winograd(kernel):
            convolve = make_winograd_conv(shape, kernel, groups)
            biases = [None] * groups if bias is None else ops.split(bias, groups)
            return lambda images: list(map(_add_bias, convolve(images), biases))
        margins = [size // 2 for size in self.kernel_size]
        pad = make_gather_pad(shape, *margins) if get_cpu_purpose() else lambda images: pad_by_slices(images, *margins)

        def convolve_directly(images: Tensor) -> Tensor:
            weights = ops.cast(kernel, images.dtype)  # Cast in the loop, so that gradients accumulate in float32.
            if any(margins):
                return _add_bias(ops.conv(pad(images), weights), bias)
            outputs = ops.matmul(ops.reshape(images, (-1, shape[-1])), ops.squeeze(weights, (0, 1)))
            return ops.reshape(_add_bias(outputs, bias), (*shape[:-1], self.filters))

        return lambda images: ops.split(convolve_directly(images), groups, axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.filters)


def _add_bias(outputs: Tensor, bias: Tensor) -> Tensor:
    return outputs if bias is None else ops.add(outputs, ops.cast(bias, outputs.dtype))
