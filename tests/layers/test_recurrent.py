"""`scan_time_steps` and the layers that use it: gradients, XLA, export, mixed precision and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.layers import BidirectionalLSTM, ConvGRU, ConvLSTM, SequenceGRU
from mtlcc_keras.layers.recurrent import scan_time_steps

LAYER_OPTIONS = {
    ConvGRU: {"pool": True},
    ConvLSTM: {"peephole": True, "return_sequences": True},
    BidirectionalLSTM: {"return_sequences": True},
    SequenceGRU: {},
}
parametrize_layers = pytest.mark.parametrize("layer_class", LAYER_OPTIONS)


def make_inputs(layer_class, date_count=3):
    rng = np.random.default_rng(0)
    if layer_class in (ConvGRU, ConvLSTM):
        shape = (2, date_count, 3, 3)
        return [tf.constant(rng.normal(size=(*shape, 2)), "float32"), tf.constant(rng.random(shape) < 0.8)]
    return [tf.constant(rng.normal(size=(2, date_count, 2)), "float32")]


def build_layer(layer_class, **options):
    layer = layer_class(2, **LAYER_OPTIONS[layer_class], **options)
    layer(*make_inputs(layer_class))
    return layer


def get_dynamic_signature(inputs):
    return [tf.TensorSpec((None, None, *tensor.shape[2:]), tensor.dtype) for tensor in inputs]


@parametrize_layers
def test_call_creates_no_layers(layer_class, monkeypatch):
    layer, created_layers, initialize = build_layer(layer_class), [], keras.Layer.__init__

    def record_layer(self, *args, **kwargs):
        created_layers.append(type(self).__name__)
        initialize(self, *args, **kwargs)

    monkeypatch.setattr(keras.Layer, "__init__", record_layer)
    layer(*make_inputs(layer_class))
    assert created_layers == []


@parametrize_layers
@pytest.mark.parametrize("jit_compile", [False, True])
def test_graph_gradients_with_dynamic_length_match_eager(layer_class, jit_compile):
    layer, inputs = build_layer(layer_class), make_inputs(layer_class)

    def compute_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[0])
            loss = sum(tf.reduce_sum(tf.sin(output)) for output in keras.tree.flatten(layer(*inputs)))
        return tape.gradient(loss, [inputs[0], *layer.trainable_weights])

    graph_function = tf.function(compute_gradients, get_dynamic_signature(inputs), jit_compile=jit_compile)
    for actual, expected in zip(graph_function(*inputs), compute_gradients(*inputs), strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@parametrize_layers
def test_saved_model_accepts_any_length(layer_class, tmp_path):
    layer, module = build_layer(layer_class), tf.Module()
    module.weights = [weight.value for weight in layer.weights]
    module.serve = tf.function(
        lambda *inputs: keras.tree.flatten(layer(*inputs))[0], get_dynamic_signature(make_inputs(layer_class))
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for date_count in (1, 5):
        inputs = make_inputs(layer_class, date_count)
        np.testing.assert_allclose(loaded.serve(*inputs), keras.tree.flatten(layer(*inputs))[0], atol=1e-5)


@parametrize_layers
def test_mixed_precision_outputs_have_compute_dtype(layer_class):
    layer, inputs = build_layer(layer_class, dtype="mixed_bfloat16"), make_inputs(layer_class)
    outputs = [layer(*inputs), layer.trace(*inputs) if layer_class in (ConvGRU, ConvLSTM) else []]
    assert {output.dtype for output in keras.tree.flatten(outputs)} == {tf.bfloat16}


@pytest.mark.parametrize("unroll", [False, True])
def test_concurrent_scans_use_their_own_step_functions(unroll):
    barrier, series = threading.Barrier(2, timeout=60), np.arange(3, dtype="float32").reshape(1, 3, 1)

    def compute_scaled_cumsum(scale):
        def step(inputs, states):
            barrier.wait()
            total = states[0] + scale * inputs
            return total, [total]

        return scan_time_steps(step, tf.constant(series), [tf.zeros((1, 1))], unroll)[0]

    with ThreadPoolExecutor(2) as executor:
        outputs = list(executor.map(compute_scaled_cumsum, [1, 10]))
    np.testing.assert_array_equal(outputs, [series.cumsum(axis=1), 10 * series.cumsum(axis=1)])
