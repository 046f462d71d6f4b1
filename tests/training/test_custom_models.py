"""A user's own architecture, from the dataset to the SavedModel."""

import shutil
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mtlcc_keras
from mtlcc_keras import InputError, build_model, load_dataset, save_run, train
from mtlcc_keras.layers import DatePooling
from tests.helpers.small_runs import BANDS, SMALL_SETTINGS, make_example_batch, write_small_dataset

SETTINGS = {"epochs": 15, "batch_size": 4, "learning_rate": 0.05}


def build_gru(inputs):
    series = inputs.fill_gaps(inputs.scale_bands())
    return keras.layers.Dense(inputs.spec.class_count)(keras.layers.GRU(8)(series))


def build_pooled_conv(inputs):
    features = DatePooling("mean")(keras.layers.Dense(8, activation="relu")(inputs.scale_bands()), inputs.valid)
    residual = keras.layers.Conv2D(8, 5, padding="same", kernel_initializer="zeros")(features)
    return keras.layers.Dense(inputs.spec.class_count)(features + residual)


@pytest.fixture(scope="module")
def parcels(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("parcels"), "parcels", sizes=(24, 9, 9))


@pytest.fixture(scope="module")
def run(parcels, tmp_path_factory):
    return train(parcels, tmp_path_factory.mktemp("run"), model=build_gru, settings=SETTINGS)


def assert_export_equals_run(run, directory):
    batch = make_example_batch(run.info.kind)
    serve = tf.saved_model.load(str(mtlcc_keras.export(run, directory))).signatures["serving_default"]
    served = serve(**{name: batch[name] for name in run.model.input})
    np.testing.assert_allclose(served["probabilities"], run.predictor(batch)["probabilities"], atol=1e-5)


def test_parcel_model_is_scored_applied_and_exported_by_the_commands(mtlcc, run, parcels, tmp_path):
    assert mtlcc_keras.score(run, parcels).kappa == 1
    mtlcc("evaluate", run.folder, parcels, "--out", tmp_path / "report")
    rows = [
        [index, f"2020-0{month}-01", *(1500 + 1500 * np.eye(4)[index])] for index in range(3) for month in (4, 5, 6)
    ]
    pd.DataFrame(rows, columns=["id", "date", *BANDS]).to_csv(tmp_path / "table.csv", index=False)
    mtlcc("predict", run.folder, tmp_path / "table.csv", "--out", tmp_path / "labels.csv")
    assert pd.read_csv(tmp_path / "labels.csv").label.tolist() == [3, 7, 1200]
    assert_export_equals_run(run, tmp_path / "serving")


def test_tile_model_gets_its_measured_halo(tmp_path):
    dataset = write_small_dataset(tmp_path / "dataset")
    run = train(dataset, tmp_path / "run", model=build_pooled_conv, settings=SETTINGS)
    assert (run.info.halo, run.info.fixed_size, run.info.native_window) == (2, None, None)
    assert mtlcc_keras.score(run, dataset).kappa > 0.7
    assert_export_equals_run(run, tmp_path / "serving")


def test_another_architecture_is_another_run(run, parcels):
    assert train(parcels, run.folder, model=build_gru, settings=SETTINGS).fingerprint == run.fingerprint

    def build_lstm(inputs):
        return keras.layers.Dense(3)(keras.layers.LSTM(8)(inputs.fill_gaps(inputs.scale_bands())))

    with pytest.raises(InputError, match=r"another run \(architecture"):
        train(parcels, run.folder, model=build_lstm, settings=SETTINGS)


def test_fine_tuning_needs_the_build_function(run, parcels):
    with pytest.raises(InputError, match="build function"):
        build_model(None, parcels, init=run)
    for actual, expected in zip(build_model(build_gru, parcels, init=run).weights, run.model.weights, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_plain_functional_model_on_our_inputs_becomes_a_run(parcels, tmp_path):
    base = build_model("tempcnn", parcels, settings=SMALL_SETTINGS["tempcnn"])
    model = keras.Model(base.input, keras.layers.Dense(3)(base.get_layer("classes").input))
    model.compile(keras.optimizers.Adam(0.02), mtlcc_keras.losses.MaskedCrossEntropy())
    model.fit(load_dataset(parcels, batch_size=4), epochs=15, shuffle=False, verbose=0)
    assert mtlcc_keras.score(save_run(model, parcels, tmp_path / "run"), parcels).kappa == 1


class UnregisteredLayer(keras.layers.Layer):
    def call(self, features):
        return 2 * features


def pool_dates(inputs):
    return DatePooling("mean")(inputs.scale_bands(), inputs.valid)


@pytest.mark.parametrize(
    ("build_function", "message"),
    [
        (
            lambda inputs: keras.layers.Dense(3, kernel_initializer="zeros")(
                keras.ops.mean(inputs.scale_bands(), axis=1)
            ),
            "Padded dates",
        ),
        (lambda inputs: keras.ops.softmax(keras.layers.Dense(3)(pool_dates(inputs))), "softmax"),
        (lambda inputs: keras.layers.Dense(5)(pool_dates(inputs)), r"shape \(batch, 3\)"),
        (lambda inputs: keras.layers.Dense(3)(keras.layers.Lambda(lambda x: x)(pool_dates(inputs))), "stored code"),
        (lambda inputs: keras.layers.Dense(3)(UnregisteredLayer()(pool_dates(inputs))), "register_keras_serializable"),
        (lambda inputs: keras.Sequential([keras.layers.Dense(3)]), "on our input layers"),
    ],
)
def test_invalid_architecture_is_refused_before_training(parcels, tmp_path, build_function, message):
    with pytest.raises(InputError, match=message):
        train(parcels, tmp_path / "run", model=build_function)
    assert not (tmp_path / "run").exists()


def test_loading_never_executes_stored_code(run, tmp_path):
    directory, marker = shutil.copytree(run.folder, tmp_path / "run"), str(tmp_path / "executed")
    layer = keras.layers.Lambda(lambda x, path: open(path, "w").close() or x, arguments={"path": marker})  # noqa: PTH123
    logits = layer(run.model.output["logits"])
    keras.Model(run.model.input, run.model.output | {"logits": logits}).save(directory / "model.keras")
    assert zipfile.is_zipfile(directory / "model.keras")
    (tmp_path / "executed").unlink()
    with keras.src.saving.serialization_lib.SafeModeScope(False), pytest.raises(InputError, match="stored code"):
        mtlcc_keras.load_run(directory).predictor(make_example_batch("parcels"))
    assert not (tmp_path / "executed").exists()
