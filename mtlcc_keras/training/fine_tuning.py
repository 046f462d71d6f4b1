"""Starting from another run's weights."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from mtlcc_keras.core.bands import find_band_indices
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.seasons import Season
from mtlcc_keras.datasets.metadata import DatasetMetadata
from mtlcc_keras.models.inputs import BuildFunction
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.compatibility import (
    check_dataset_compatibility,
    list_out_of_calendar_seasons,
    list_reading_differences,
)
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.run import Run

_LEARNING_RATE_FRACTION = 0.3
STEP_FRACTION = 0.5
_INPUT_SETTINGS = {"encoding", "band_ratios"}
_REGULARIZERS = {"flips", "mixup", "dropout", "attention_dropout", "recurrent_dropout"}


def make_fine_tuning_recipe(init: Run, model: str | None, name: str, changes: Mapping[str, object]) -> Recipe:
    """Return the named recipe with the architecture of `init`, a lower learning rate and fewer steps."""
    old = init.info.recipe
    if not isinstance(old.settings, NetworkSettings):
        raise InputError(f"{init.folder} is a {old.model}, which cannot be fine-tuned. Train on both datasets instead.")
    if model not in (None, old.model):
        raise InputError(f"`model` is {model}, and {init.folder} is a {old.model}. With `init`, leave `model` out.")
    fixed = type(old.settings).model_fields.keys() - NetworkSettings.model_fields.keys() - _REGULARIZERS
    inherited = {key: getattr(old.settings, key) for key in fixed | _INPUT_SETTINGS}
    recipe = Recipe.named(old.model, name)
    assert isinstance(recipe.settings, NetworkSettings)
    reduced = {
        "learning_rate": round(recipe.settings.learning_rate * _LEARNING_RATE_FRACTION, 12),
        "min_steps": round(recipe.settings.min_steps * STEP_FRACTION),
    }
    if old.settings.encoding == "paper":
        # Its bands are not standardized, so the default's noise would exceed their values.
        reduced |= {"noise": 0.0, "sample_dates": old.settings.sample_dates}
    recipe = recipe.changed({**inherited, **reduced, **changes})
    if conflicts := [f"{key}={value}" for key, value in inherited.items() if getattr(recipe.settings, key) != value]:
        raise InputError(
            f"The weights of {init.folder} need {format_list(sorted(conflicts))}. Keep that, or train without `init`."
        )
    return recipe


def check_init_compatibility(
    init: Run, datasets: Mapping[Path, DatasetMetadata], seasons: Sequence[Season], held_out: Sequence[str]
) -> None:
    """Refuse datasets that `init` cannot read. Fine-tuning may move a model to another processing level."""
    for directory, metadata in datasets.items():
        check_dataset_compatibility(init, directory, metadata, geotiffs=False, any_level=True)
        find_band_indices(init.info.bands, metadata.bands, directory)
        for text in list_reading_differences(init.info, metadata):
            warnings.warn(f"{directory}: {text} The new run will read as this dataset was read.", stacklevel=2)
        names = {season.name for season in metadata.seasons}
        if trained_seasons := [
            name for name in held_out if name in names and init.info.was_trained_on(metadata.fingerprint, name)
        ]:
            raise InputError(
                f"Season {format_list(trained_seasons)} cannot be held out, as {init.folder} was trained on it. "
                "Leave out `init`, or start from a run that has not seen it."
            )
    class_keys = {crop.key for metadata in datasets.values() for crop in metadata.classes}
    if dropped := [crop.name for crop in init.info.classes if crop.key not in class_keys]:
        warnings.warn(
            f"The new run will not know {format_list(dropped)}. To keep these classes, add a dataset that has them.",
            stacklevel=2,
        )
    for text in list_out_of_calendar_seasons(init.info.calendar, seasons):
        warnings.warn(f"{text} Fine-tuning keeps the calendar, and leaves such dates out.", stacklevel=2)


def transfer_weights(init: Run, info: RunInfo, model: keras.Model, build_function: BuildFunction | None) -> None:
    """Copy the weights of `init` to a new model. Those of a class follow its id; a new class keeps its own."""
    old_indices = {crop.key: index for index, crop in enumerate(init.info.classes)}
    index_map = {index: old_indices[crop.key] for index, crop in enumerate(info.classes) if crop.key in old_indices}
    # A weight belongs to the classes if its shape follows their number.
    wider_spec = dataclasses.replace(info.spec, class_count=len(info.classes) + 1)
    try:
        wider_model = info.recipe.build(wider_spec, build_function=build_function)
    except InputError as error:
        raise InputError(
            "With `init`, `model` must take its number of classes from `inputs.spec.class_count`."
        ) from error
    try:
        for weight, old, wider in zip(model.weights, init.model.weights, wider_model.weights, strict=True):
            value = np.array(old)
            if wider.shape != weight.shape:
                value, by_old_class = np.array(weight), value
                value[..., list(index_map)] = by_old_class[..., list(index_map.values())]
            weight.assign(value)
    except ValueError as error:
        raise InputError(f"`model` has other weights than {init.folder}. Pass the function that built it.") from error
