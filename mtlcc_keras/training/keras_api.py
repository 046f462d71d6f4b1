"""Training with Keras's own `compile` and `fit`: an untrained model, its `tf.data` pipeline, and the way to a run."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.classes import join_classes
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import check_replaceable, stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.datasets.metadata import SPLITS, Split
from mtlcc_keras.datasets.reader import MODEL_INPUTS, Tensors, report_damaged_records, without_autograph
from mtlcc_keras.models.crop_model import CropModel
from mtlcc_keras.models.inputs import BuildFunction
from mtlcc_keras.models.registry import CUSTOM_MODELS, Recipe
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.custom_models import describe_custom_model
from mtlcc_keras.runs.device import has_gpu, pad_dates
from mtlcc_keras.runs.files import RUN_FILE
from mtlcc_keras.runs.fit_inputs import DatasetSource, has_same_indices
from mtlcc_keras.runs.history import Epoch, write_history
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.model import get_origin, make_trainable
from mtlcc_keras.runs.model_file import write_model
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.training.data import TrainingData, make_training_batches
from mtlcc_keras.training.distribution import Cluster
from mtlcc_keras.training.models import build_graph, complete_info, describe_origin
from mtlcc_keras.training.plan import Datasets, RunPlan, count_steps_per_epoch, plan_run
from mtlcc_keras.training.run_directory import TRAINING_FILES
from mtlcc_keras.training.train import index_examples
from mtlcc_keras.training.validation import Validation, add_calibration, remove_calibration

_NO_AUGMENTATION = {"date_dropout": 0.0, "cut_off": 0.0, "sample_dates": 0, "flips": 0.0}
_MODEL_FIELDS = ("bands", "classes", "calendar", "statistics", "seed", "init", "custom_model")
_HISTORY_KEYS = {
    "loss": "loss",
    "learning_rate": "learning_rate",
    "validation_loss": "val_loss",
    "validation_accuracy": "val_accuracy",
    "validation_kappa": "val_cohen_kappa",
}


def build_model(
    model: str | BuildFunction | None,
    dataset: Datasets,
    *,
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    init: Run | Path | str | None = None,
    any_level: bool = False,
) -> CropModel:
    """Build an untrained Keras model for a dataset.

    The model takes raw reflectance and dates. Its band scaling comes from the dataset's train split, and its precision
    from the setting `precision` or else from Keras's global policy.

    Args:
        model: A network's name, or a function that takes `ModelInputs` and returns logits. None is the default model,
            or that of `init`.
        dataset: A directory from `prepare`, or several.
        recipe: `default` or `paper`.
        settings: Changes to the recipe, such as `{"filters": 64}`.
        seed: Passed to `keras.utils.set_random_seed` first.
        init: A run whose weights to start from. The dataset gives the classes.
        any_level: Whether datasets of different processing levels may be mixed.

    Returns:
        A `CropModel`, to `compile` and `fit`.

    Raises:
        InputError: If the model is unknown or not a network, or does not fit the dataset.

    Example:
        ```python
        model = mtlcc_keras.build_model("convgru", "dataset")
        model.compile(optimizer="adamw", loss=mtlcc_keras.losses.MaskedCrossEntropy())
        model.fit(mtlcc_keras.load_dataset("dataset", "train", batch_size=8), epochs=3)
        run = mtlcc_keras.save_run(model, "dataset", "run")
        ```
    """
    options: dict[str, Any] = {"recipe": recipe, "settings": settings, "init": init, "any_level": any_level}
    plan = plan_run(dataset, model=model, seed=seed or 0, **options)
    if not isinstance(plan.recipe.settings, NetworkSettings):
        raise InputError(f"`model` is {plan.recipe.model}, which `fit` cannot train. Use `mtlcc_keras.train`.")
    with report_damaged_records(format_list(plan.datasets)):
        data = TrainingData(plan)
        info = complete_info(plan, data)
    if seed is not None:
        keras.utils.set_random_seed(seed)
    graph = build_graph(plan, info, plan.recipe.settings.precision or keras.config.dtype_policy().name)
    return make_trainable(graph, describe_origin(plan, info, data, graph))


@without_autograph
def load_dataset(
    dataset: Datasets,
    split: Split = "train",
    batch_size: int | None = None,
    *,
    model: CropModel | None = None,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Load a split as batches of `(inputs, labels)`, for `fit`, `evaluate` and `predict`.

    `inputs` holds `reflectance` `(batch, dates, [rows, columns,] bands)`, `dates` and `season_year`. `labels` holds
    class indices `(batch, [rows, columns])`, with -1 for unlabeled. One pass is one epoch. The train split is shuffled
    anew for each, and drops a last batch of a single example, on which batch normalization would fail.

    Args:
        dataset: A directory from `prepare`, or several.
        split: `train`, `validation` or `test`.
        batch_size: By default the recipe's, which follows the dataset's size.
        model: A model whose bands, classes and season calendar to read the dataset with. The train split then also has
            its recipe's date dropout, truncation and flips.
        seed: Fixes the order and the augmentation. By default that of `model`, or 0.

    Returns:
        A finite dataset of known cardinality.

    Raises:
        InputError: If the dataset lacks the split, or a band of `model`.

    Example:
        ```python
        train = mtlcc_keras.load_dataset("dataset", "train", model=model)
        model.fit(train, validation_data=mtlcc_keras.load_dataset("dataset", "validation"), epochs=30)
        ```
    """
    plan = (
        _plan_for_model(model.origin.info, model.recipe, dataset)
        if model is not None
        else plan_run(dataset, any_level=True)
    )
    if split not in SPLITS or any(split not in metadata.splits for metadata in plan.datasets.values()):
        available = [name for name in SPLITS if all(name in metadata.splits for metadata in plan.datasets.values())]
        raise InputError(f"`split` is {split!r}. {format_list(plan.datasets)} has {format_list(available)}.")
    changes = (
        {} if model is not None else {k: v for k, v in _NO_AUGMENTATION.items() if hasattr(plan.recipe.settings, k)}
    )
    settings = plan.recipe.changed(changes | ({} if batch_size is None else {"batch_size": batch_size})).settings
    assert isinstance(settings, NetworkSettings) and settings.batch_size
    info = plan.info if seed is None else plan.info.model_copy(update={"seed": seed})
    data = TrainingData(dataclasses.replace(plan, info=info))
    if split == "train":
        batch_count, epoch_counter = (
            count_steps_per_epoch(data.count_examples(split), settings.batch_size),
            itertools.count(),
        )
        # `from_generator` would change the process's malloc settings, which slows every training step.
        count_epoch = functools.partial(tf.numpy_function, lambda: np.int64(next(epoch_counter)), [], tf.int64)
        next_epoch = tf.data.Dataset.range(1).map(lambda _: tf.ensure_shape(count_epoch(), ()))
        batches = make_training_batches(data, settings, batch_count, epoch_indices=next_epoch)
    else:
        batch_count = math.ceil(data.count_examples(split) / settings.batch_size)
        batches = data.decode_batches(data.read_records(split), settings.batch_size)

    def split_batch(batch: Tensors) -> tuple[Tensors, tf.Tensor]:
        batch = pad_dates(batch) if has_gpu() else batch
        return {name: batch[name] for name in MODEL_INPUTS}, batch["label"]

    batches = batches.map(split_batch).apply(tf.data.experimental.assert_cardinality(batch_count))
    return DatasetSource(info, split).attach(batches)


def save_run(model: keras.Model, dataset: Datasets, out: Path | str, *, overwrite: bool = False) -> Run:
    """Store a model that you trained yourself as a run, which `evaluate`, `predict` and `export` then take.

    The stored model is calibrated on the validation split, unless its setting `calibrate` is false. `model` itself does
    not change. The run counts the train and validation splits as seen, and the test split if `fit` received it.

    Args:
        model: From `build_model` or `Run.model`, or a functional model of your own on the `input` of such a model.
        dataset: The directory from `prepare` that it was trained on, or all of them.
        out: The run's directory.
        overwrite: Whether to replace a run that is already in `out`.

    Returns:
        The run.

    Raises:
        InputError: If the model does not fit the dataset, has weights that are not finite, or would need stored code.

    Example:
        ```python
        run = mtlcc_keras.save_run(model, "dataset", "run")
        print(mtlcc_keras.score(run, "dataset").kappa)
        ```
    """
    out = as_path(out)
    check_replaceable(out, overwrite, RUN_FILE)
    origin = get_origin(model)
    if not all(keras.ops.all(keras.ops.isfinite(weight)) for weight in model.trainable_weights):
        raise InputError("`model` has NaN or infinite weights. Train it again with a lower learning rate.")
    plan = _plan_for_model(origin.info, getattr(model, "recipe", origin.info.recipe), dataset)
    if missing := {fingerprint for fingerprint, _ in origin.fitted_splits}.difference(plan.info.datasets):
        raise InputError(f"`model` was also fitted on {len(missing)} other dataset(s). Pass them all as `dataset`.")
    graph, info = _extract_graph(model, plan)
    splits = SPLITS if any(split == "test" for _, split in origin.fitted_splits) else SPLITS[:2]
    with report_damaged_records(format_list(plan.datasets)):
        data = TrainingData(plan)
        validation = Validation(graph, data, None, Cluster(tf.distribute.get_strategy()))
        history = _convert_history(model, validation)
        if info.recipe.settings.calibrate:
            graph = add_calibration(graph, *validation.sample_logits(), data.count_examples("validation"))
        examples = index_examples(info, data, as_path(origin.run_directory) if origin.run_directory else None, splits)
    with stage_output(out, overwrite, RUN_FILE, TRAINING_FILES) as staging_path:
        write_model(graph, staging_path)
        write_history(history, staging_path)
        examples.write(staging_path)
        info.model_copy(update={"trainer": "fit"}).write(staging_path / RUN_FILE)
    return load_run(out)


def _extract_graph(model: keras.Model, plan: RunPlan) -> tuple[keras.Model, RunInfo]:
    """Return the functional model to store, without an earlier calibration, and its description."""
    info = plan.info
    if isinstance(model, CropModel):
        if model.dtype_policy.name == "float32" or info.custom_model:
            return remove_calibration(model), info
        graph = info.recipe.build(info.spec)
        graph.set_weights(model.get_weights())
        return graph, info
    # Nothing checked which indices a plain model was fitted on, so both possibilities must be the same.
    if not has_same_indices(info, plan_run(list(plan.datasets), any_level=True).info):
        raise InputError(
            f"{format_list(plan.datasets)} has other bands or classes than the base of `model`. "
            "Start from `build_model` for this dataset, whose `init` takes a run's weights."
        )
    shared = {name: getattr(info.recipe.settings, name) for name in ("batch_size", "epochs", "calibrate", "encoding")}
    recipe = Recipe.named(CUSTOM_MODELS[info.kind], changes=shared)
    graph = recipe.build(info.spec, build_function=lambda inputs: model)
    return graph, info.model_copy(update={"recipe": recipe, "custom_model": describe_custom_model(graph, info.spec)})


def _plan_for_model(origin: RunInfo, recipe: Recipe, dataset: Datasets) -> RunPlan:
    """Plan to train a model on `dataset`, which may be another than it was built for."""
    plan = plan_run(dataset, any_level=True)
    names = format_list(plan.datasets)
    if origin.kind != plan.info.kind or origin.fixed_size not in (None, plan.info.tile_size):
        raise InputError(f"`model` was built for other {origin.kind} than {names} holds.")
    if not isinstance(recipe.settings, NetworkSettings):
        raise InputError(f"`model` is a {recipe.model}, which `fit` cannot train. Use `mtlcc_keras.train`.")
    if unknown := join_classes({"`model`": origin.classes, names: plan.info.classes})[len(origin.classes) :]:
        raise InputError(
            f"`model` lacks the classes {format_list(crop.name for crop in unknown)} of {names}. "
            "Build one for this dataset with `build_model`, whose `init` takes a run's weights."
        )
    sizes = {
        key: getattr(recipe.settings, key) or getattr(plan.recipe.settings, key) for key in ("batch_size", "epochs")
    }
    fields = {name: getattr(origin, name) for name in _MODEL_FIELDS} | {"recipe": recipe.changed(sizes)}
    is_same_data = set(origin.datasets) <= set(plan.info.datasets)
    fields["inherited"] = origin.inherited if is_same_data else origin.training_provenance
    return dataclasses.replace(plan, info=plan.info.model_copy(update=fields))


def _convert_history(model: keras.Model, validation: Validation) -> list[Epoch]:
    """Return the rows of the last `fit`. The last one has the scores of the weights as they are now."""
    history = getattr(model, "history", None)
    epochs, logs = (history.epoch, history.history) if history and history.epoch else ([-1], {})
    rows = []
    for index, epoch in enumerate(epochs):
        values: dict[str, Any] = {
            column: float(logs[key][index]) if len(logs.get(key, ())) == len(epochs) else math.nan
            for column, key in _HISTORY_KEYS.items()
        }
        rows.append(Epoch(epoch + 1, examples=0, seconds=math.nan, **values, best=False))
    return [*rows[:-1], dataclasses.replace(rows[-1], **validation.compute_scores(), best=True)]
