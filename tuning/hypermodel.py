"""The models as a KerasTuner `HyperModel`."""

from collections.abc import Mapping
from typing import Any

import keras
import keras_tuner

import mtlcc_keras
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.training.plan import Datasets, plan_run
from tuning.planning import Ranges, resolve_search_space


class CropHyperModel(keras_tuner.HyperModel):
    """A network with the search space of `tune`, for any KerasTuner tuner.

    Trials train on the dataset's train split with their recipe's augmentation, and log `val_loss`, `val_accuracy` and
    `val_cohen_kappa`. The tuner's best model goes to `mtlcc_keras.save_run`.

    Args:
        model: A network's name, such as `"transformer"`.
        dataset: A directory from `prepare`, or several.
        recipe: `"default"` or `"paper"`.
        settings: Settings that are fixed, and so not searched.
        ranges: Other ranges, as for `tune`: `{"width": [16, 32], "dropout": "0:0.5"}`.
        **kwargs: Further arguments of `keras_tuner.HyperModel`.

    Raises:
        InputError: If the model is not a network, or a setting or range is invalid.

    Example:
        ```python
        objective = keras_tuner.Objective("val_cohen_kappa", "max")
        tuner = keras_tuner.Hyperband(tuning.CropHyperModel("transformer", "dataset"), objective, max_epochs=27)
        tuner.search()
        run = mtlcc_keras.save_run(tuner.get_best_models()[0], "dataset", "run")
        ```
    """

    def __init__(
        self,
        model: str,
        dataset: Datasets,
        *,
        recipe: str = "default",
        settings: Mapping[str, object] | None = None,
        ranges: Ranges | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset, self.settings = dataset, dict(settings or {})
        plan = plan_run(dataset, model=model, recipe=recipe, settings=self.settings)
        if not hasattr(plan.recipe.settings, "epochs"):
            raise InputError(f"`model` is {model}, which `fit` cannot train. Search it with `tuning.tune`.")
        self.recipe = plan.recipe
        self.space = resolve_search_space(plan, self.settings, ranges or {})

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Return a compiled model. Each hyperparameter has the name and the value of a setting."""
        settings = self.settings | {name: values.sample(name, hp) for name, values in self.space.items()}
        try:
            model = mtlcc_keras.build_model(self.recipe.model, self.dataset, recipe=self.recipe.name, settings=settings)
        except InputError as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        model.compile()
        return model

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        """Call `model.fit`, by default on the dataset and for the recipe's epochs.

        The learning rate schedule spans the epochs of this call, which for Hyperband are one round's.
        """
        epochs = kwargs.setdefault("epochs", model.recipe.settings.epochs)
        model.recipe = model.recipe.changed({"epochs": max(1, epochs - kwargs.get("initial_epoch", 0))})
        model.compile()
        if not args and "x" not in kwargs:
            kwargs |= {"x": mtlcc_keras.load_dataset(self.dataset, "train", model=model)}
        if "validation_data" not in kwargs:
            kwargs["validation_data"] = mtlcc_keras.load_dataset(self.dataset, "validation", model=model)
        return model.fit(*args, **kwargs)
