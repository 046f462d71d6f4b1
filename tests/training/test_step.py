"""The optimized paths of a training step equal the reference ones."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras import train
from mtlcc_keras.core import process
from mtlcc_keras.layers import Dropout
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.microbatches import concatenate_microbatches
from mtlcc_keras.runs.optimizer import make_optimizer
from mtlcc_keras.runs.predictor import Predictor, get_input_signature
from tests.helpers.small_runs import (
    build_small_model,
    make_compiled_step,
    make_example_batch,
    make_run_info,
    write_small_dataset,
)


def test_fused_adam_equals_keras_adamw():
    settings = NetworkSettings(learning_rate=0.1, weight_decay=0.5, epsilon=0.01, warmup_steps=2)
    fused, rng = make_optimizer(settings, 5), np.random.default_rng(0)
    actual, expected = (keras.layers.Dense(2, kernel_initializer="ones") for _ in range(2))
    actual.build((1, 3))
    expected.build((1, 3))
    stock = keras.optimizers.AdamW(fused.schedule, 0.5, 0.9, 0.99, 0.01, global_clipnorm=1.0)
    stock.exclude_from_weight_decay([expected.bias])
    for _ in range(4):
        gradients = [tf.constant(rng.normal(size=weight.shape), tf.float32) for weight in actual.weights]
        fused.apply(gradients, actual.weights)
        stock.apply(gradients, expected.weights)
    assert_weights_close(actual, expected.get_weights(), 1e-6)


def assert_weights_close(model, expected_weights, tolerance):
    for actual, expected in zip(model.weights, expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_loss_scaling_leaves_the_step_unchanged():
    settings = {"dropout": 0, "attention_dropout": 0, "layers": 1, "l2": 0.1, "epsilon": 0.01, "schedule": "constant"}
    model, batch = build_small_model(kind="parcels", recipe="paper", settings=settings), make_example_batch("parcels")
    initial_weights = model.get_weights()
    make_compiled_step(model, make_optimizer(model.recipe.settings, 1))(batch)
    expected = model.get_weights()
    model.set_weights(initial_weights)
    make_compiled_step(model, keras.optimizers.LossScaleOptimizer(make_optimizer(model.recipe.settings, 1)))(batch)
    assert_weights_close(model, expected, 1e-5)
    assert np.abs(expected[0] - initial_weights[0]).max() > 1e-4


def test_uneven_microbatches_sum_to_the_whole_batch():
    settings = {"dropout": 0, "attention_dropout": 0, "layers": 1}
    model = build_small_model(kind="parcels", recipe="paper", settings=settings)
    batch = make_example_batch("parcels", count=71)
    batch["label"][:40] = -1
    inputs = {name: tf.constant(batch[name]) for name in model.input}
    with tf.GradientTape() as tape:
        logits = model(inputs)["logits"]
        loss = MaskedCrossEntropy()(batch["label"], logits)
    gradients, initial_weights = tape.gradient(loss, model.weights), model.get_weights()
    expected = [weight - gradient for weight, gradient in zip(initial_weights, gradients, strict=True)]
    np.testing.assert_allclose(Predictor(model)(batch)["logits"], logits, atol=1e-5)

    totals = make_compiled_step(model, keras.optimizers.SGD(1.0))(batch)
    np.testing.assert_allclose(totals, [71, 31, 31 * loss], rtol=1e-5)
    assert_weights_close(model, expected, 1e-5)

    model.set_weights(initial_weights)
    logs = model.train_on_batch(inputs, batch["label"], return_dict=True)
    assert_weights_close(model, expected, 1e-5)
    assert logs["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert logs["accuracy"] == pytest.approx(np.mean((np.argmax(logits, -1) == batch["label"])[40:]))


def test_microbatches_preserve_the_row_order_of_a_large_request():
    series = keras.Input((None, 1), name="reflectance")
    model = keras.Model({"reflectance": series}, {"logits": series[:, 0]}, name="transformer")
    rows = tf.range(270_000, dtype=tf.float32)[:, None, None]
    joined = tf.function(lambda: concatenate_microbatches(model, {"reflectance": rows}, ("logits",)), autograph=False)()
    np.testing.assert_array_equal(joined["logits"], rows[:, 0])


def test_unrolled_xla_training_equals_looped_training(tmp_path):
    dataset = write_small_dataset(tmp_path / "data", "tiles", sizes=(2, 1, 1))
    settings = {"filters": 2, "sample_dates": 3, "epochs": 2, "batch_size": 2, "epsilon": 0.01, "calibrate": False}
    looped, unrolled = (
        train(dataset, tmp_path / str(xla), recipe="paper", settings=settings | {"xla": xla}) for xla in (False, True)
    )
    assert_weights_close(unrolled.model, looped.model.get_weights(), 1e-4)


@pytest.mark.parametrize("rate", [0.002, 0.1, 0.710883])
def test_dropout_rate_is_exact_between_byte_thresholds(rate):
    layer = Dropout(rate, seed=0)
    draw = tf.function(lambda: layer(tf.ones((101, 199)), training=True), autograph=False)
    outputs = np.array([draw() for _ in range(300)])
    assert (outputs == 0).mean() == pytest.approx(rate, abs=5e-4)
    np.testing.assert_allclose(outputs[outputs != 0], 1 / (1 - rate), rtol=1e-6)
    assert np.abs((outputs == 0).mean(axis=(0, 1)) - rate).max() < 0.015


@pytest.mark.parametrize(("cores", "configured", "threads"), [(2, None, "1"), (2, "2", "2"), (3, None, None)])
def test_intra_op_threads_are_limited_on_two_cores_unless_set(monkeypatch, cores, configured, threads):
    environment = {"TF_NUM_INTRAOP_THREADS": configured} if configured else {}
    monkeypatch.setattr(process, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setattr(process, "count_usable_cores", lambda: cores)
    process.limit_intra_op_threads()
    assert environment.get("TF_NUM_INTRAOP_THREADS") == threads


def test_single_threaded_microbatches_equal_the_whole_batch(monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "1")
    info, batch = make_run_info("tiles"), make_example_batch("tiles", count=5, pixels=(16, 16))
    model = info.recipe.build(info.spec)
    whole = model({name: tf.constant(batch[name]) for name in model.input})["logits"]
    np.testing.assert_allclose(Predictor(model)(batch)["logits"], whole, atol=1e-5)


def test_date_loop_is_stateless_so_microbatches_run_in_parallel():
    info = make_run_info("tiles", recipe="paper")
    model = info.recipe.build(info.spec)
    function = tf.function(lambda batch: concatenate_microbatches(model, batch, ("logits",)), autograph=False)
    graph = function.get_concrete_function(get_input_signature(model)).graph.as_graph_def()
    inner = {node.op for body in graph.library.function for node in body.node_def}
    assert "StatelessWhile" in inner and "While" not in inner
