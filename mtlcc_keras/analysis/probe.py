"""Extracting a model's features, attention weights and gradients without changing its outputs."""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras import layers
from mtlcc_keras.analysis.attention import Attention, make_attention_titles, map_attention_to_dates, normalize_weights
from mtlcc_keras.layers.base import Tensor, use_cpu_routes
from mtlcc_keras.layers.conv_rnn import ConvRNN
from mtlcc_keras.runs.device import has_gpu
from mtlcc_keras.runs.predictor import get_input_signature

ATTENTION_LAYERS = (layers.SelfAttention, layers.SoftAttention, layers.DateAttention)
_RECURRENT_LAYERS = (ConvRNN, keras.layers.Bidirectional, keras.layers.RNN)
_RESAMPLING_LAYERS = (layers.EvenlySpacedDates, layers.InterpolatedDates)
_TILE_LAYERS = (ConvRNN, layers.DateAttention)
_BLOCK_SUFFIX_LAYERS = (
    keras.layers.Add,
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.LayerNormalization,
    keras.layers.ReLU,
)


def find_feature_stages(model: keras.Model, stage_titles: Mapping[str, str]) -> dict[str, list[Tensor]]:
    """Return the symbolic tensors of each stage, from input to logits. A time axis, if any, is axis 1.

    Args:
        model: A functional model.
        stage_titles: Layer-name patterns and their titles, as in `ModelDefinition`. Layers with the same title, such as
            those of ensemble members and parallel branches, form one stage.
    """
    consumers = defaultdict(list)
    for layer in model.layers:
        for tensor in keras.tree.flatten(layer.input):
            consumers[id(tensor)].append(layer)

    def find_block_output(layer: keras.layers.Layer) -> Tensor:
        """Follow the output of `layer` through its normalization, activation and residual sum."""
        tensor = keras.tree.flatten(layer.output)[0]
        successors = consumers[id(tensor)]
        if len(successors) == 1 and isinstance(successors[0], _BLOCK_SUFFIX_LAYERS):
            return find_block_output(successors[0])
        return tensor

    stages: dict[str, list[Tensor]] = defaultdict(list)
    for layer in model.layers:
        if isinstance(layer, layers.DecisionForest):
            stages["features of the trees"].append(layer.input)
        if isinstance(layer, layers.DateAttention):
            series, *_, valid = _get_input_tensors(layer)
            stages["embedding"].append(layers.DatePooling("mean")(keras.ops.moveaxis(series, 3, 1), valid))
        name = re.sub(r"^member\d+_", "", layer.name)
        for pattern, title in stage_titles.items():
            if match := re.fullmatch(pattern, name):
                stages[match.expand(title)].append(find_block_output(layer))
    return {**stages, "logits": [model.output["logits"]]}


@dataclasses.dataclass(frozen=True)
class ProbeOutput:
    """A model's intermediate values for one batch. `[pixels]` denotes the row and column axes of tiles.

    Attributes:
        valid: `(batch, dates, [pixels])`, the observations that the model uses.
        probabilities: `(batch, [pixels,] classes)`.
        gradient: `(batch, dates, [pixels,] bands)`, of the top probability with respect to the reflectance. A tile's
            top probabilities are summed over its observed pixels. None if the model is not differentiable.
        attention: By layer title.
        features: By stage title, `(batch, [pixels,] features)`. Series are averaged over their dates.
        cells: By recurrent layer and then by gate or state, `(batch, dates, [pixels,] directions, cells)`. For parcels,
            NaN on the dates that the layer does not use.
    """

    valid: np.ndarray
    probabilities: np.ndarray
    gradient: np.ndarray | None
    attention: dict[str, Attention]
    features: dict[str, np.ndarray]
    cells: dict[str, dict[str, np.ndarray]]


class Probe:
    """Computes a `ProbeOutput` from model inputs whose dates are sorted, with any padding at the end.

    The model can be any functional model with a layer named `observations` and the outputs `logits` and `observed`.
    Layers whose time steps or pixels cannot be mapped to those of the input are omitted.
    """

    def __init__(self, model: keras.Model, stage_titles: Mapping[str, str]) -> None:
        self.model = model
        self._observations = model.get_layer("observations")
        self._is_differentiable = not any(isinstance(layer, layers.DecisionForest) for layer in model.layers)
        self._stages = find_feature_stages(model, stage_titles)
        self._resampler_by_layer = _find_temporal_layers(model)
        temporal_layers = [model.get_layer(name) for name in self._resampler_by_layer]
        attention_layers = [layer for layer in temporal_layers if isinstance(layer, ATTENTION_LAYERS)]
        self._attention_titles = make_attention_titles([layer.name for layer in attention_layers])
        self._recurrent_layers = [layer for layer in temporal_layers if isinstance(layer, _RECURRENT_LAYERS)]
        self._resamplers = [model.get_layer(name) for name in sorted(set(self._resampler_by_layer.values()) - {""})]
        self._symbolic_outputs = {
            "outputs": {name: model.output[name] for name in ("logits", "observed")},
            "weights": {layer.name: layer.output[1] for layer in attention_layers},
            "features": self._stages,
            "arguments": {layer.name: _get_input_tensors(layer) for layer in self._recurrent_layers + self._resamplers},
        }
        self._extractor = keras.Model(model.input, keras.tree.flatten(self._symbolic_outputs))
        self._signature = get_input_signature(model)
        self._graph = tf.function(self._compute_tensors, [self._signature], autograph=False)

    def __call__(self, batch: Mapping[str, Any]) -> ProbeOutput:
        inputs = {name: tf.cast(batch[name], spec.dtype) for name, spec in self._signature.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")
            warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")  # From `_trace_cells`.
            arrays = tf.nest.map_structure(_convert_to_array, self._graph(inputs))
        valid, probabilities = arrays["valid"], arrays["probabilities"]
        # Strides and pooling change the sizes of dynamic axes, which is only visible in the computed arrays.
        attention, cells, features = {}, {}, {}
        for name, title in self._attention_titles.items():
            weights, matrix = arrays["weights"][name], arrays["resampling"].get(self._resampler_by_layer[name])
            step_shape = weights.shape[:-1] if valid.ndim > 2 else (len(weights), weights.shape[-1])
            if matrix is not None or step_shape == valid.shape:
                attention[title] = map_attention_to_dates(weights, valid, matrix)
        for layer in self._recurrent_layers:
            signals, matrix = (
                arrays["cells"][layer.name],
                arrays["resampling"].get(self._resampler_by_layer[layer.name]),
            )
            if matrix is not None or all(values.shape[:-2] == valid.shape for values in signals.values()):
                cells[layer.name] = {
                    name: values if isinstance(layer, ConvRNN) else _map_cells_to_dates(values, valid, matrix)
                    for name, values in signals.items()
                }
        for title in self._stages:
            if parts := [part for part in arrays["features"][title] if part.shape[:-1] == probabilities.shape[:-1]]:
                features[title] = np.concatenate(parts, axis=-1)
        return ProbeOutput(valid, probabilities, arrays.get("gradient"), attention, features, cells)

    def _compute_tensors(self, inputs: dict[str, tf.Tensor]) -> dict[str, Any]:
        reflectance = inputs["reflectance"]
        with tf.GradientTape() as tape, use_cpu_routes(None if has_gpu() else "gradients"):
            tape.watch(reflectance)
            flat_outputs = keras.tree.flatten(self._extractor(inputs, training=False))
            extracted = keras.tree.pack_sequence_as(self._symbolic_outputs, flat_outputs)
            observed = tf.cast(extracted["outputs"]["observed"], tf.float32)
            probabilities = tf.nn.softmax(tf.cast(extracted["outputs"]["logits"], tf.float32)) * observed[..., None]
            top_probability = tf.reduce_max(probabilities, axis=-1)
        valid = self._observations(reflectance, inputs["dates"], inputs["season_year"])["valid"]
        arguments = extracted["arguments"]
        # Resampling is linear, so resampling the identity matrix gives the contribution of each date to each step.
        identity = tf.eye(tf.shape(valid)[1], batch_shape=tf.shape(valid)[:1])
        tensors = {
            "valid": valid,
            "probabilities": probabilities,
            "weights": extracted["weights"],
            "features": {
                title: [
                    _average_over_time(tensor, valid, symbolic.shape)
                    for tensor, symbolic in zip(extracted["features"][title], symbolic_tensors, strict=True)
                ]
                for title, symbolic_tensors in self._stages.items()
            },
            "cells": {layer.name: _trace_cells(layer, *arguments[layer.name]) for layer in self._recurrent_layers},
            "resampling": {layer.name: layer(identity, *arguments[layer.name][1:]) for layer in self._resamplers},
        }
        if self._is_differentiable and (gradient := tape.gradient(top_probability, reflectance)) is not None:
            tensors["gradient"] = tf.convert_to_tensor(gradient)
        return tensors


def _find_temporal_layers(model: keras.Model) -> dict[str, str]:
    """Return the names of the attention and recurrent layers whose time steps may be mapped to the dates.

    Each value is the name of the resampling layer that produces those steps, or "" if the time axis is dynamic.
    """
    is_tile_model = len(model.input["reflectance"].shape) > 3
    resampler_by_layer = {}
    for layer in model.layers:
        if not isinstance(layer, ATTENTION_LAYERS + _RECURRENT_LAYERS):
            continue
        series, *other_inputs = _get_input_tensors(layer)
        if is_tile_model or isinstance(layer, _TILE_LAYERS):
            if is_tile_model and isinstance(layer, _TILE_LAYERS):
                resampler_by_layer[layer.name] = ""
        elif len(series.shape) != 3 or any(tensor.dtype != "bool" for tensor in other_inputs):
            continue  # A convolutional cell or an initial state, which `_trace_cells` does not reproduce.
        elif (step_count := series.shape[1]) is None:
            resampler_by_layer[layer.name] = ""
        else:
            upstream_layers = keras.Model(model.input, [series, model.output["observed"]]).layers
            resamplers = [upstream for upstream in upstream_layers if isinstance(upstream, _RESAMPLING_LAYERS)]
            if len(resamplers) == 1 and resamplers[0].steps == step_count:
                resampler_by_layer[layer.name] = resamplers[0].name
    return resampler_by_layer


def _get_input_tensors(layer: keras.layers.Layer) -> list[Tensor]:
    """Return the symbolic inputs with the series first, even if it was passed as a keyword argument."""
    tensors = keras.tree.flatten(layer.input)
    series = max(tensors, key=lambda tensor: len(tensor.shape))
    return [series, *(tensor for tensor in tensors if tensor is not series)]


def _convert_to_array(tensor: tf.Tensor) -> np.ndarray:
    return (tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor).numpy()


def _average_over_time(features: tf.Tensor, valid: tf.Tensor, static_shape: tuple[int | None, ...]) -> tf.Tensor:
    """Average a series over its valid dates, or over all time steps if their count is static."""
    features = tf.cast(features, tf.float32)
    if len(static_shape) == len(valid.shape):
        return features
    return tf.reduce_mean(features, axis=1) if static_shape[1] else layers.DatePooling("mean")(features, valid)


def _trace_cells(layer: keras.layers.Layer, series: tf.Tensor, valid: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
    """Return the gates and states of a `ConvRNN` at each time step, or only the outputs of a Keras recurrent layer."""
    if isinstance(layer, ConvRNN):
        return layer.trace(series, valid)

    def compute_outputs(direction: keras.layers.RNN) -> tf.Tensor:
        options = {"go_backwards": direction.go_backwards, "dtype": layer.dtype_policy, "name": direction.name}
        outputs = keras.layers.RNN(direction.cell, return_sequences=True, **options)(series, mask=valid)[:, :, None]
        return outputs[:, ::-1] if direction.go_backwards else outputs

    if isinstance(layer, keras.layers.Bidirectional):
        return {
            "forward_output": compute_outputs(layer.forward_layer),
            "backward_output": compute_outputs(layer.backward_layer),
        }
    return {"output": compute_outputs(layer)}


def _map_cells_to_dates(values: np.ndarray, valid: np.ndarray, resampling_matrix: np.ndarray | None) -> np.ndarray:
    if resampling_matrix is not None:
        values = np.einsum("bsd,bsrc->bdrc", normalize_weights(resampling_matrix), values, optimize=True)
        valid = valid & resampling_matrix.any(axis=1)
    return np.where(valid[..., None, None], values, np.nan)
