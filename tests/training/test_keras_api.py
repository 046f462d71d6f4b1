"""`build_model`, `load_dataset`, `save_run`, and callbacks in `train`."""

import keras
import numpy as np
import pytest

import mtlcc_keras
from mtlcc_keras import InputError, build_model, load_dataset, save_run, train
from tests.helpers.small_runs import CLASSES, SMALL_SETTINGS, write_small_dataset

SETTINGS = SMALL_SETTINGS["tempcnn"] | {"epochs": 4, "batch_size": 8}


@pytest.fixture(scope="module")
def parcels(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("parcels"), "parcels", sizes=(30, 9, 9))


@pytest.fixture(scope="module")
def run(parcels, tmp_path_factory):
    return train(parcels, tmp_path_factory.mktemp("run"), model="tempcnn", settings=SETTINGS)


def test_readme_example_trains_scores_and_exports_tiles(tmp_path):
    dataset = write_small_dataset(tmp_path / "dataset", sizes=(24, 5, 5))
    model = build_model("convgru", dataset, settings=SMALL_SETTINGS["convgru"], seed=0)
    model.compile(
        keras.optimizers.AdamW(0.03),
        mtlcc_keras.losses.MaskedCrossEntropy(),
        metrics=[mtlcc_keras.metrics.CohenKappa()],
    )
    stopping = keras.callbacks.EarlyStopping("val_cohen_kappa", patience=20, restore_best_weights=True)
    validation = load_dataset(dataset, "validation")
    history = model.fit(
        load_dataset(dataset, split="train", batch_size=8),
        validation_data=validation,
        epochs=20,
        callbacks=[stopping],
        verbose=0,
    ).history
    run = save_run(model, dataset, tmp_path / "run")
    assert run.history.validation_kappa.iloc[-1] == pytest.approx(max(history["val_cohen_kappa"]), abs=1e-5)
    assert run.history.loss.tolist() == pytest.approx(history["loss"])
    assert mtlcc_keras.evaluate(run, dataset, tmp_path / "report").kappa > 0.8
    assert (mtlcc_keras.export(run, tmp_path / "serving") / "saved_model.pb").is_file()
    assert "save_run" in repr(run)


def test_fit_with_the_recipe_gives_the_weights_of_train(parcels, tmp_path):
    settings = SMALL_SETTINGS["transformer"] | {
        "epochs": 3,
        "batch_size": 8,
        "keep": "last",
        "balance": 1,
    }
    expected = train(parcels, tmp_path / "train", settings=settings, seed=3)
    model = build_model("transformer", parcels, settings=settings, seed=3)
    model.compile()
    history = model.fit(load_dataset(parcels, model=model), epochs=3, verbose=0).history
    actual = save_run(model, parcels, tmp_path / "fit")
    assert history["loss"] == pytest.approx(expected.history.loss.tolist(), rel=1e-4)
    inputs, _ = next(iter(load_dataset(parcels, "test")))
    np.testing.assert_allclose(actual.predictor(inputs)["logits"], expected.predictor(inputs)["logits"], atol=1e-3)


def test_each_pass_has_every_example_in_a_new_order(parcels):
    batches = load_dataset(parcels, batch_size=8)
    first, second = (
        [value for inputs, _ in batches for value in np.nansum(inputs["reflectance"], (1, 2))] for _ in range(2)
    )
    assert len(batches) == 4 and len(set(first)) == 30
    assert first != second and sorted(first) == sorted(second)
    assert [len(labels) for _, labels in load_dataset(parcels, "test", 4)] == [4, 4, 1]
    with pytest.raises(InputError, match="has train, validation"):
        load_dataset(parcels, "val")


def test_stored_model_trains_further_and_keeps_its_provenance(run, parcels, tmp_path):
    season = write_small_dataset(tmp_path / "2021", "parcels", year=2021)
    model = mtlcc_keras.load_run(run.folder).model
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(load_dataset(season, model=model), verbose=0)
    with pytest.raises(InputError, match="also fitted on 1 other"):
        save_run(model, parcels, tmp_path / "run")
    tuned = save_run(model, season, tmp_path / "run")
    assert tuned.info.init == run.fingerprint != tuned.fingerprint
    assert tuned.info.was_trained_on(run.info.datasets[0], "2020")
    assert [layer.name for layer in tuned.model.layers].count("calibration") == 1
    plain = save_run(keras.Model(model.input, model.output["logits"]), season, tmp_path / "plain")
    assert plain.info.training_provenance == tuned.info.training_provenance
    assert (plain.folder / "examples.parquet").stat().st_size == (tuned.folder / "examples.parquet").stat().st_size


def test_fitted_test_split_is_not_scored(parcels, tmp_path):
    model = build_model("tempcnn", parcels, settings=SETTINGS)
    model.compile()
    model.fit(load_dataset(parcels, batch_size=4).concatenate(load_dataset(parcels, "test", 4)), epochs=5, verbose=0)
    assert model.optimizer.schedule.total_steps == 5 * (8 + 3)
    with pytest.warns(UserWarning, match="reached 0"):
        model.fit(load_dataset(parcels), verbose=0)
    with pytest.raises(InputError, match="train"):
        mtlcc_keras.score(save_run(model, parcels, tmp_path), parcels)


def test_dataset_with_other_class_indices_is_refused_or_remapped(run, tmp_path):
    reversed_classes = write_small_dataset(tmp_path / "reversed", "parcels", classes=CLASSES[::-1])
    with pytest.raises(InputError, match="model=model"):
        run.model.predict(load_dataset(reversed_classes, "test").cache().prefetch(1))
    with pytest.raises(InputError, match="other bands or classes"):
        save_run(keras.Model(run.model.input, run.model.output["logits"]), reversed_classes, tmp_path / "run")
    [(_, stored)], [(_, remapped)] = (load_dataset(reversed_classes, "test", model=m) for m in (None, run.model))
    np.testing.assert_array_equal(remapped, 2 - stored)
    new_class = CLASSES[0].model_copy(update={"id": 99, "name": "rye"})
    extended = write_small_dataset(tmp_path / "extended", "parcels", classes=(new_class, *CLASSES[1:]))
    with pytest.raises(InputError, match="lacks the classes rye"):
        save_run(run.model, extended, tmp_path / "run")


def test_mixed_precision_model_is_stored_in_float32(parcels, tmp_path):
    model = build_model("tempcnn", parcels, settings=SETTINGS | {"precision": "mixed_bfloat16"})
    stored = save_run(model, parcels, tmp_path / "run").model
    assert {layer.compute_dtype for layer in stored.layers if layer.weights} == {"float32"}
    np.testing.assert_array_equal(stored.weights[0], model.weights[0])


def test_save_run_refuses_an_existing_run_and_nan_weights(run, parcels, tmp_path):
    model = build_model("tempcnn", parcels, settings=SETTINGS)
    with pytest.raises(InputError, match="overwrite"):
        save_run(model, parcels, run.folder)
    model.weights[0].assign(model.weights[0] * np.nan)
    with pytest.raises(InputError, match="NaN"):
        save_run(model, parcels, tmp_path / "run")


def test_forest_and_model_instances_are_refused(run, parcels, tmp_path):
    with pytest.raises(InputError, match="`fit` cannot train"):
        build_model("random-forest", parcels)
    with pytest.raises(InputError, match="save_run"):
        train(parcels, tmp_path, model=run.model)


def test_stock_callbacks_run_in_train(run, parcels, tmp_path):
    logs = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, values: logs.append(dict(values))),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_cohen_kappa", save_best_only=True),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2, restore_best_weights=True),
        keras.callbacks.BackupAndRestore(tmp_path / "backup"),
    ]
    settings = SETTINGS | {"keep": "last", "calibrate": False}
    with pytest.warns(UserWarning, match="ignores BackupAndRestore"):
        stopped = train(parcels, tmp_path / "run", model="tempcnn", settings=settings, callbacks=callbacks)
    stored_loss = mtlcc_keras.score(stopped, parcels, split="validation").loss
    assert stored_loss == pytest.approx(stopped.history.validation_loss.iloc[-1], rel=1e-4)
    assert stopped.history.loss.tolist() == run.history.loss.tolist()[:3]
    assert [values["val_cohen_kappa"] for values in logs] == pytest.approx(stopped.history.validation_kappa.tolist())
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert isinstance(keras.saving.load_model(tmp_path / "best.keras"), mtlcc_keras.CropModel)


def test_learning_rate_callback_overrides_the_schedule(parcels, tmp_path):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.5**epoch / 128)]
    run = train(parcels, tmp_path, model="tempcnn", settings=SETTINGS, callbacks=callbacks)
    assert run.history.learning_rate.tolist() == [1 / 128, 1 / 256, 1 / 512, 1 / 1024]
