"""The loss and metrics of `compile` and `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import cohen_kappa_score

from mtlcc_keras.losses import MaskedCrossEntropy
from mtlcc_keras.metrics import CohenKappa
from tests.helpers.small_runs import build_small_model, make_example_batch

LOGITS = np.log(np.float32([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1]]))


def compute_loss(labels, outputs, model_name="tempcnn", loss=None, training=True):
    model = build_small_model(kind="parcels", model=model_name)
    model.compile("sgd", loss or MaskedCrossEntropy())
    outputs = {"logits": LOGITS, "observed": np.ones(2, bool)} | outputs
    outputs = keras.tree.map_structure(keras.ops.convert_to_tensor, outputs)
    return float(model.compute_loss(None, np.array(labels), outputs, training=training))


@pytest.mark.parametrize(
    "loss",
    [
        MaskedCrossEntropy(),
        "sparse_categorical_crossentropy",
        keras.losses.SparseCategoricalCrossentropy(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
)
def test_any_loss_is_averaged_over_labeled_and_observed_examples(loss):
    assert compute_loss([-1, 1], {}, loss=loss) == pytest.approx(-np.log(0.7), rel=1e-5)
    assert compute_loss([0, 1], {"observed": np.array([True, False])}, loss=loss) == pytest.approx(
        -np.log(0.8), rel=1e-5
    )
    assert compute_loss([-1, -1], {}, loss=loss) == 0


def test_mixup_blends_the_targets():
    fractions = {"partner_share": np.float32([0.3, 0.1])}
    expected = -(0.7 * np.log(0.8) + 0.3 * np.log(0.1) + 0.9 * np.log(0.7) + 0.1 * np.log(0.2)) / 2
    assert compute_loss([0, 1], fractions) == pytest.approx(expected, rel=1e-5)
    assert compute_loss([-1, 1], fractions) == pytest.approx(-np.log(0.7), rel=1e-5)


def test_members_and_auxiliary_outputs_have_losses_only_in_training():
    plain, uniform = -np.log(0.8 * 0.7) / 2, np.zeros((2, 3), np.float32)
    members = {"member_logits": np.stack([LOGITS, uniform], axis=1)}
    assert compute_loss([0, 1], members) == pytest.approx((plain + np.log(3)) / 2, rel=1e-5)
    assert compute_loss([0, 1], members, training=False) == pytest.approx(plain, rel=1e-5)
    weights = build_small_model(kind="parcels", model="duplo").recipe.definition.auxiliary_losses
    expected = plain + sum(weights.values()) * np.log(3)
    assert weights and compute_loss([0, 1], dict.fromkeys(weights, uniform), "duplo") == pytest.approx(
        expected, rel=1e-5
    )


def test_mixup_is_off_in_a_plain_model_on_the_same_layers():
    model, batch = build_small_model(kind="parcels"), make_example_batch("parcels")
    inputs = {name: keras.ops.convert_to_tensor(batch[name]) for name in model.input}
    assert np.all(model(inputs, training=True)["partner_share"] > 0)
    assert np.all(keras.Model(model.input, model.output)(inputs, training=True)["partner_share"] == 0)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_class_weight_applies_to_each_pixel(as_dataset):
    model, batch = build_small_model(model="tile-attention", settings={"dropout": 0}), make_example_batch("tiles")
    labels = batch.pop("label")
    logits = model(keras.tree.map_structure(keras.ops.convert_to_tensor, batch), training=True)["logits"]
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    data = {"x": tf.data.Dataset.from_tensors((batch, labels))} if as_dataset else {"x": batch, "y": labels}
    [loss] = model.fit(**data, class_weight={2: 5.0}, shuffle=False, verbose=0).history["loss"]
    assert loss == pytest.approx(float(MaskedCrossEntropy(class_weights=[1, 1, 5])(labels, logits)), rel=1e-4)


def test_cohen_kappa_equals_scikit_learn_over_several_batches():
    rng, metric = np.random.default_rng(0), CohenKappa()
    labels = rng.integers(-1, 4, (3, 5, 6, 6))
    logits = rng.normal(size=(*labels.shape, 4)) + np.eye(4)[labels]
    for batch_labels, batch_logits in zip(labels, logits, strict=True):
        metric.update_state(batch_labels, batch_logits)
    expected = cohen_kappa_score(labels[labels >= 0], logits.argmax(-1)[labels >= 0])
    assert float(metric.result()) == pytest.approx(expected, abs=1e-6)
    metric.reset_state()
    assert float(metric.result()) == 0


def test_compiled_model_survives_a_keras_file(tmp_path):
    model, batch = build_small_model(kind="parcels", model="tempcnn"), make_example_batch("parcels")
    labels = batch.pop("label")
    model.compile("adamw", MaskedCrossEntropy(0.1), metrics=[CohenKappa()])
    model.train_on_batch(batch, labels)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.recipe, loaded.origin, int(loaded.optimizer.iterations)) == (model.recipe, model.origin, 1)
    expected = model.evaluate(batch, labels, verbose=0, return_dict=True)
    assert loaded.evaluate(batch, labels, verbose=0, return_dict=True) == pytest.approx(expected)
