import keras_tuner
import pytest

import mtlcc_keras
import tuning
from tests.helpers.small_runs import SMALL_SETTINGS, write_small_dataset


def test_hyperband_searches_a_hypermodel_and_its_best_model_becomes_a_run(tmp_path):
    dataset = write_small_dataset(tmp_path / "dataset", "parcels")
    settings = {name: value for name, value in SMALL_SETTINGS["transformer"].items() if name != "width"}
    hypermodel = tuning.CropHyperModel("transformer", dataset, settings=settings, ranges={"width": [4, 8]})
    tuner = keras_tuner.Hyperband(
        hypermodel, keras_tuner.Objective("val_loss", "min"), max_epochs=2, seed=1, directory=tmp_path
    )
    tuner.search(verbose=0)
    assert {trial.status for trial in tuner.oracle.trials.values()} == {"COMPLETED"}
    [best] = tuner.oracle.get_best_trials()
    run = mtlcc_keras.save_run(tuner.get_best_models()[0], dataset, tmp_path / "run")
    assert run.info.recipe.settings.width == best.hyperparameters["width"]
    assert run.info.recipe.settings.learning_rate == best.hyperparameters["learning_rate"]
    assert run.history.validation_loss.iloc[-1] == pytest.approx(best.score, abs=0.2)


def test_forest_is_refused(tmp_path):
    with pytest.raises(mtlcc_keras.InputError, match="cannot train"):
        tuning.CropHyperModel("random-forest", write_small_dataset(tmp_path, "parcels"))
