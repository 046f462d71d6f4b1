"""Options of the original MTLCC that no recorded checkpoint covers, and per-pixel masks."""

import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.layers import ConvGRU, ConvLSTM, GateNorm, ReflectConv
from mtlcc_keras.layers.base import use_cpu_routes
from mtlcc_keras.layers.reflect_conv import make_gather_pad, pad_by_slices, should_use_winograd
from tests.helpers.small_runs import make_example_batch, make_run_info


def build_model(recipe="paper", **settings):
    info = make_run_info(recipe=recipe, settings=settings)
    return info.recipe.build(info.spec)


def compute_logits(model, batch, training=False):
    return model({name: tf.constant(batch[name]) for name in model.input}, training=training)["logits"].numpy()


def pad_by_gather(images, rows, columns):
    return make_gather_pad(images.shape, rows, columns)(images)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 0), (0, 3)])
@pytest.mark.parametrize("reflect_pad", [pad_by_gather, pad_by_slices])
def test_reflect_padding_matches_numpy(reflect_pad, rows, columns):
    images = np.random.default_rng(0).random((2, 3, 4, 2), np.float32)
    expected = np.pad(images, [(0, 0), (rows, rows), (columns, columns), (0, 0)], "reflect")
    np.testing.assert_array_equal(reflect_pad(tf.constant(images), rows, columns), expected)


@pytest.mark.parametrize("pixels", [(8, 4), (1, 2), (3, 5), (6, 7)])
@pytest.mark.parametrize(("filters", "winograd"), [(64, True), (4, False)])
def test_cpu_convolution_matches_default_outputs_and_gradients(pixels, filters, winograd):
    images = tf.constant(np.random.default_rng(0).normal(size=(2, *pixels, 80)), tf.float32)
    layer, results = ReflectConv(filters, (3, 3), use_bias=True), []
    for purpose in (None, "gradients"):
        with tf.GradientTape() as tape, use_cpu_routes(purpose):
            tape.watch(images)
            outputs = layer(images)
            loss = tf.reduce_sum(tf.sin(outputs))
        results.append([outputs, *tape.gradient(loss, [images, layer.kernel])])
    assert should_use_winograd(layer.kernel) == winograd
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_tile_norm_is_accurate_for_nearly_constant_input():
    tile = np.random.default_rng(0).normal(1.3, 1e-3, (1, 24, 24, 1)).astype(np.float32).astype(float)
    np.testing.assert_allclose(GateNorm("tile")(tile), (tile - tile.mean()) / tile.std(), atol=1e-4)


def test_convolution_rejects_wrong_channel_count():
    layer = ReflectConv(2, (3, 3))
    layer(np.ones((1, 4, 4, 3)))
    with pytest.raises(ValueError, match="axis -1"):
        layer(np.ones((1, 4, 4, 6)))


def test_sum_aggregation_equals_mean_times_valid_date_count():
    mean, total = (build_model(aggregation=name, head_filters=0) for name in ("mean", "sum"))
    total.set_weights(mean.get_weights())
    batch = make_example_batch("tiles")
    batch["dates"][0, 3:] = 0
    np.testing.assert_allclose(
        compute_logits(total, batch), compute_logits(mean, batch) * [[[[3]]], [[[5]]], [[[5]]]], atol=1e-5
    )


def test_batch_norm_ignores_padding_in_training():
    model = build_model(compression_filters=3, aggregation="mean", layers=2)
    batch = make_example_batch("tiles")
    padded = batch | {name: np.insert(batch[name], [5, 5], 0, axis=1) for name in ("dates", "reflectance")}
    np.testing.assert_allclose(compute_logits(model, padded, True), compute_logits(model, batch, True), atol=1e-3)


@pytest.mark.parametrize("setting", ["dropout", "recurrent_dropout"])
def test_dropout_applies_only_in_training(setting):
    model, batch = build_model(**{setting: 0.5}), make_example_batch("tiles")
    np.testing.assert_array_equal(compute_logits(model, batch), compute_logits(model, batch))
    assert np.abs(compute_logits(model, batch, True) - compute_logits(model, batch, True)).max() > 0.01


@pytest.mark.parametrize("layer_class", [ConvGRU, ConvLSTM])
def test_date_is_masked_per_pixel(layer_class):
    layer = layer_class(3, kernel_size=(1, 1), norm="pixel")
    images = np.random.default_rng(0).normal(size=(1, 4, 2, 2, 5)).astype(np.float32)
    all_valid = np.ones(images.shape[:-1], bool)
    valid = all_valid.copy()
    valid[0, 1, 0] = False
    state = layer(images, valid)
    np.testing.assert_allclose(state[0, 0], layer(images[:, [0, 2, 3]], all_valid[:, 1:])[0, 0], atol=1e-6)
    np.testing.assert_allclose(state[0, 1], layer(images, all_valid)[0, 1], atol=1e-6)


def test_pooled_state_matches_pooled_outputs():
    rng = np.random.default_rng(0)
    images, valid = rng.normal(size=(2, 5, 3, 3, 2)).astype(np.float32), rng.random((2, 5, 3, 3)) < 0.6
    valid[0, :, 0, 0] = False
    state, outputs = ConvLSTM(4, return_sequences=True, pool=True)(images, valid)
    _, mean, maximum = np.moveaxis(np.reshape(state, (2, 3, 3, 2, 3, 4)), 4, 0).reshape(3, 2, 3, 3, 8)
    outputs = np.ma.masked_array(outputs, np.repeat(~valid[..., None], 8, axis=-1))
    np.testing.assert_allclose(mean, outputs.mean(axis=1).filled(0), atol=1e-6)
    np.testing.assert_allclose(maximum, outputs.max(axis=1).filled(0), atol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "settings", "independent"),
    [("default", {}, True), ("paper", {"norm": "pixel"}, True), ("paper", {}, False)],
)
def test_only_tile_norm_depends_on_distant_pixels(recipe, settings, independent):
    model, wide = build_model(recipe, **settings), make_example_batch("tiles", count=1, dates=2, pixels=(4, 40))
    wide["reflectance"][:, :, :, 20:] *= 3
    narrow = wide | {"reflectance": wide["reflectance"][:, :, :, :12]}
    assert (
        np.allclose(compute_logits(model, narrow)[:, :, :4], compute_logits(model, wide)[:, :, :4], atol=1e-5)
        == independent
    )
