"""What every model promises, under each of its recipes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.models.registry import MODELS
from mtlcc_keras.runs.optimizer import make_optimizer
from mtlcc_keras.runs.predictor import Predictor
from mtlcc_keras.serving.export import export
from tests.helpers.small_runs import (
    build_small_model,
    make_compiled_step,
    make_example_batch,
    make_run_info,
    write_untrained_run,
)

NETWORKS = [name for name in MODELS if name != "random-forest"]


def make_arguments(model, recipe):
    stacked = {"lstm": {"layers": 2}, "transformer": {"members": 2}}.get(model, {})
    fast = {"learning_rate": 0.02, "schedule": "constant", "warmup_steps": 0, "epsilon": 1e-8}
    return {"kind": MODELS[model].kind, "model": model, "recipe": recipe, "settings": stacked | fast}


@pytest.fixture(scope="module", params=[f"{model}/{recipe}" for model in NETWORKS for recipe in MODELS[model].recipes])
def run(request, tmp_path_factory):
    """Its model has been through `model.keras`."""
    return write_untrained_run(tmp_path_factory.mktemp("run"), **make_arguments(*request.param.split("/")))


@pytest.fixture
def batch(run):
    return make_example_batch(run.info.kind)


def predict_logits(run, batch):
    return run.predictor(batch)["logits"]


def test_batch_date_and_pixel_counts_are_dynamic(run):
    for count, dates, pixels in [(1, 1, (1, 1)), (2, 90, (2, 7))]:
        batch = make_example_batch(run.info.kind, count, dates, pixels)
        probabilities = run.predictor(batch)["probabilities"]
        assert probabilities.shape == (*batch["label"].shape, 3)
        np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-5)


def test_padding_at_any_index_with_any_value_is_ignored(run, batch):
    if run.info.kind == "tiles":
        batch["reflectance"][:, :, 1, 1] = np.nan  # A pixel that was never seen still has neighbors.
    padded = batch | {
        "dates": np.insert(batch["dates"], [0, 2, 5], 0, axis=1),
        "reflectance": np.insert(batch["reflectance"], [0, 2, 5], 9999, axis=1),
    }
    padded["reflectance"][:, 0] = np.nan
    np.testing.assert_allclose(predict_logits(run, padded), predict_logits(run, batch), atol=1e-5)


def test_nan_time_step_is_masked(run, batch):
    without = batch | {name: np.delete(batch[name], 2, axis=1) for name in ("dates", "reflectance")}
    batch["reflectance"][:, 2] = np.nan
    np.testing.assert_allclose(predict_logits(run, batch), predict_logits(run, without), atol=1e-5)
    batch["reflectance"][:, 2] = 0
    assert np.abs(predict_logits(run, batch) - predict_logits(run, without)).max() > 1e-4


def test_output_is_deterministic_and_independent_of_batch_and_date_order(run, batch):
    expected = predict_logits(run, batch)
    np.testing.assert_array_equal(predict_logits(run, batch), expected)
    np.testing.assert_allclose(
        predict_logits(run, {name: value[:1] for name, value in batch.items()}), expected[:1], atol=1e-5
    )
    shuffled = batch | {name: batch[name][:, [3, 0, 4, 1, 2]] for name in ("dates", "reflectance")}
    np.testing.assert_array_equal(predict_logits(run, shuffled), expected)


def test_unobserved_example_has_zero_probabilities(run, batch):
    batch["reflectance"][0] = np.nan
    outputs = run.predictor(batch)
    assert not outputs["probabilities"][0].any()
    assert outputs["observed"][1:].all()
    assert np.isfinite(outputs["logits"]).all()


def test_only_paper_tile_models_depend_on_the_year(run, batch):
    later = batch | {"dates": batch["dates"] + 80000, "season_year": batch["season_year"] + 8}
    same = np.array_equal(predict_logits(run, later), predict_logits(run, batch))
    assert same == (run.info.kind == "parcels" or run.info.recipe.name == "default")


def test_keras_file_round_trip(run, batch):
    keras.utils.set_random_seed(run.info.seed)
    rebuilt = run.info.recipe.build(run.info.spec)
    inputs = {name: tf.constant(batch[name]) for name in rebuilt.input}
    np.testing.assert_allclose(rebuilt(inputs)["logits"], predict_logits(run, batch), atol=1e-5)


def test_saved_model_equals_keras(run, batch, tmp_path):
    serve = tf.saved_model.load(str(export(run, tmp_path))).signatures["serving_default"]
    served = serve(**{name: batch[name] for name in run.model.input})
    expected = run.predictor(batch)["probabilities"]
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)
    np.testing.assert_allclose(served["confidence"], expected.max(axis=-1), atol=1e-5)
    np.testing.assert_array_equal(served["class_id"], np.array([3, 7, 1200])[np.argmax(served["probabilities"], -1)])


def test_fit_reduces_the_loss_in_mixed_precision(run):
    recipe = run.info.recipe
    model = build_small_model("mixed_bfloat16", **make_arguments(recipe.model, recipe.name))
    assert model.get_layer("observations").compute_dtype == "float32"
    assert any(layer.compute_dtype == "bfloat16" for layer in model.layers if layer.weights)
    model.compile(make_optimizer(model.recipe.settings, 1))
    batch = make_example_batch(run.info.kind, count=4 if run.info.kind == "tiles" else 12)
    labels = batch.pop("label")
    batches = tf.data.Dataset.from_tensors((batch, labels)).repeat()
    losses = model.fit(batches, epochs=30, steps_per_epoch=1, shuffle=False, verbose=0).history["loss"]
    assert np.mean(losses[-5:]) < 0.75 * losses[0]


def test_size_one_kernels_have_no_stride():
    """Its gradient crashes oneDNN, for a batch of 3 on two cores among others."""
    info = make_run_info(model="msresnet")
    layers = info.recipe.build(info.spec).layers
    assert {layer.strides for layer in layers if getattr(layer, "kernel_size", None) == (1,)} == {(1,)}


@pytest.mark.parametrize("kind", ["tiles", "parcels"])
def test_xla_training_and_prediction_equal_those_without(kind):
    deterministic = {"mixup": 1e-9, "dropout": 0, "date_shift": 0, "noise": 0} if kind == "parcels" else {}
    model, batch = build_small_model(kind=kind, settings=deterministic), make_example_batch(kind)
    initial_weights, initial_logits = model.get_weights(), Predictor(model, xla=False)(batch)["logits"]
    np.testing.assert_allclose(Predictor(model, xla=True)(batch)["logits"], initial_logits, atol=1e-4)
    results = []
    for xla in (False, True):
        model.set_weights(initial_weights)
        totals = make_compiled_step(model, keras.optimizers.SGD(0.1), xla)(batch)
        results.append([totals, *model.get_weights()])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert (
        max(np.abs(after - before).max() for after, before in zip(results[1][1:], initial_weights, strict=True)) > 0.01
    )
