"""Running a model on batches of any size."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.layers import BatchNorm
from mtlcc_keras.layers.base import Shape, Tensor, use_cpu_routes
from mtlcc_keras.models.date_limits import MAX_DATE_COUNT, attends_to_all_dates, limit_batch_size
from mtlcc_keras.runs.device import has_gpu, pad_dates, runs_on_cpu
from mtlcc_keras.runs.microbatches import concatenate_microbatches


class _FoldedConv(keras.layers.Layer):
    """Reads both layers' weights on each call, and so follows their training."""

    def __init__(self, conv: keras.layers.Conv1D, norm: BatchNorm) -> None:
        super().__init__(dtype=conv.dtype_policy, name=norm.name)
        self.conv, self.norm = conv, norm
        self.built = True

    def call(self, steps: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        scale = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
        bias = norm.beta + scale * ((conv.bias if conv.use_bias else 0) - norm.moving_mean)
        return ops.add(conv.convolution_op(steps, conv.kernel * scale), bias)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.conv.compute_output_shape(input_shape)


def _is_foldable(layer: keras.Layer) -> bool:
    is_linear = type(layer) is keras.layers.Conv1D and layer.activation is keras.activations.linear
    return is_linear and layer.padding != "causal" and layer.compute_dtype == "float32"


def fold_batch_norms(model: keras.Model) -> keras.Model:
    """Return a model with the same weights, and the same outputs in inference."""
    if not any(map(_is_foldable, model.layers)):
        return model
    convolved: dict[str, tuple[keras.layers.Conv1D, Tensor]] = {}

    def apply_layer(layer: keras.Layer, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_affine_norm = isinstance(layer, BatchNorm) and layer.scale and layer.center and layer.axis in (-1, 2)
        if is_affine_norm and inputs.name in convolved:
            conv, steps = convolved[inputs.name]
            return _FoldedConv(conv, layer)(steps)
        outputs = layer(inputs, *args, **kwargs)
        if _is_foldable(layer):
            convolved[outputs.name] = layer, inputs
        return outputs

    graph = keras.Model(model.input, model.output, name=model.name)  # A clone of a compiled model would be compiled.
    return keras.models.clone_model(graph, clone_function=lambda layer: layer, call_function=apply_layer)


def get_input_signature(model: keras.Model, date_count: int | None = None) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(
            [date_count if axis == 1 else size for axis, size in enumerate(tensor.shape)], tensor.dtype, name
        )
        for name, tensor in model.input.items()
    }


def run_inference(model: keras.Model, inputs: Mapping[str, tf.Tensor], for_cpu: bool = False) -> dict[str, tf.Tensor]:
    """Return `logits`, `observed`, and `probabilities` that are all 0 where nothing was observed.

    Args:
        for_cpu: Whether to take the path that is fastest in TensorFlow's CPU kernels, which XLA cannot compile.
    """
    if for_cpu:
        with use_cpu_routes("outputs"), tf.control_dependencies(_assert_date_count(model, inputs["dates"])):
            outputs = concatenate_microbatches(fold_batch_norms(model), inputs, ("logits", "observed"))
    else:
        outputs = model(dict(inputs), training=False)
    probabilities = tf.where(outputs["observed"][..., None], tf.nn.softmax(outputs["logits"]), 0.0)
    return {"logits": outputs["logits"], "observed": outputs["observed"], "probabilities": probabilities}


def _assert_date_count(model: keras.Model, dates: tf.Tensor) -> list[tf.Operation]:
    """Return the assertions that make an exported model refuse series that are too long for it."""
    if not attends_to_all_dates(model):
        return []
    date_count = tf.shape(dates)[1]
    message = f"Expected at most {MAX_DATE_COUNT} dates, including padding. Found:"
    return [tf.debugging.Assert(date_count <= MAX_DATE_COUNT, [message, date_count])]


def choose_prediction_batch_size(pixels: tuple[int, ...]) -> int:
    """Return how many tiles of this many rows and columns, or how many parcels, to run at once."""
    scale = 4 if has_gpu() else max(1, count_usable_cores() // 2)
    return scale * (max(1, 9216 // math.prod(pixels)) if pixels else 512)


class Predictor:
    """A model's graph, traced once for all shapes. Calling it gives the outputs of `run_inference` as arrays."""

    def __init__(self, model: keras.Model, xla: bool | None = None) -> None:
        self._xla = has_gpu() if xla is None else xla
        self._model = model
        self._signature = get_input_signature(model)
        # With a lambda, TensorFlow would take the traces of all models for retraces of one function, and warn.
        self._infer = tf.function(
            functools.partial(run_inference, model, for_cpu=runs_on_cpu(self._xla)),
            [self._signature],
            autograph=False,
            jit_compile=self._xla,
        )

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        inputs = {name: np.asarray(batch[name], spec.dtype.as_numpy_dtype) for name, spec in self._signature.items()}
        size = choose_prediction_batch_size(inputs["reflectance"].shape[2:-1])
        size = limit_batch_size(self._model, size, inputs["dates"].shape[1])
        results = [
            self._predict_batch({name: array[start : start + size] for name, array in inputs.items()})
            for start in range(0, len(inputs["dates"]), size)
        ]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _predict_batch(self, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        count = len(inputs["dates"])
        if self._xla:
            repeated = np.arange(1 << (count - 1).bit_length()) % count
            inputs = pad_dates({name: array[repeated] for name, array in inputs.items()})
        return {name: output.numpy()[:count] for name, output in self._infer(inputs).items()}
