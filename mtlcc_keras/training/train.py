"""From datasets to a run."""

import contextlib
import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.datasets.metadata import SPLITS, Split
from mtlcc_keras.datasets.reader import MODEL_INPUTS, report_damaged_records
from mtlcc_keras.models.inputs import BuildFunction
from mtlcc_keras.models.random_forest import ForestSettings, fit_random_forest
from mtlcc_keras.runs.files import EXAMPLES_FILE, MODEL_FILE
from mtlcc_keras.runs.history import Epoch, write_history
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.model_file import write_model
from mtlcc_keras.runs.predictor import get_input_signature
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.runs.trained_examples import TrainedExamples
from mtlcc_keras.training.data import TrainingData
from mtlcc_keras.training.distribution import Cluster, report_lost_workers
from mtlcc_keras.training.models import complete_info
from mtlcc_keras.training.network import fit_network
from mtlcc_keras.training.plan import Datasets, RunPlan, plan_run
from mtlcc_keras.training.run_directory import RunDirectoryLock, get_run_identity, lock_run_directory
from mtlcc_keras.training.validation import Validation, add_calibration


def train(
    dataset: Datasets,
    out: Path | str,
    *,
    model: str | BuildFunction | None = None,
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    init: Run | Path | str | None = None,
    hold_out: str | Sequence[str] = (),
    any_level: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    checkpoint_seconds: float = 300,
    strategy: tf.distribute.Strategy | None = None,
    overwrite: bool = False,
) -> Run:
    """Train a model with `keras.Model.fit`, keep its best epoch, calibrate it, and store it as a run.

    The same call again resumes an interrupted run exactly, and returns a finished one as it is.

    Args:
        dataset: A directory from `prepare`, or several. Nothing is learned from their test splits.
        out: The run's directory.
        model: A model's name, by default `convgru` for tiles and `transformer` for parcels. Or a function that takes
            `ModelInputs` and returns logits.
        recipe: `default` or `paper`.
        settings: Changes to the recipe, such as `{"epochs": 10, "filters": 64}`.
        seed: Fixes the initial weights, the order of the data and all augmentation.
        init: A run to fine-tune. It gives the model, the bands and the calendar; the datasets give the classes.
        hold_out: The name of a season to leave out entirely, or several.
        any_level: Whether datasets of different processing levels may be mixed.
        callbacks: Keras callbacks, which run on every worker. An epoch's logs hold `loss`, `learning_rate`, `val_loss`,
            `val_accuracy` and `val_cohen_kappa`. Their own state is not part of a checkpoint.
        checkpoint_seconds: The longest time between checkpoints. Each epoch ends with one too.
        strategy: By default, all machines in TF_CONFIG or all local GPUs.
        overwrite: Whether to replace a run that is already in `out`. A finished one stays until the new one ends.

    Returns:
        The finished run.

    Raises:
        InputError: If the arguments do not fit the data, `out` holds another run, or the loss becomes NaN.
        SystemExit: With status 143 on SIGTERM, after a checkpoint has been written.

    Example:
        ```python
        stopping = keras.callbacks.EarlyStopping("val_cohen_kappa", patience=10)
        run = mtlcc_keras.train("dataset", "run", model="tempcnn", settings={"epochs": 50}, callbacks=[stopping])
        ```
    """
    cluster, out = Cluster.from_strategy(strategy), as_path(out)
    plan = plan_run(
        dataset,
        model=model,
        recipe=recipe,
        settings=settings,
        seed=seed,
        init=init,
        hold_out=hold_out,
        any_level=any_level,
    )
    if plan.init and plan.init.folder.resolve() == out.resolve():
        raise InputError(f"`init` and `out` are both {out}. Choose another `out`, and compare the two runs afterwards.")
    if callbacks and isinstance(plan.recipe.settings, ForestSettings):
        raise InputError(f"`callbacks` need a network, and `model` is {plan.recipe.model}.")
    if backups := [callback for callback in callbacks if isinstance(callback, keras.callbacks.BackupAndRestore)]:
        warnings.warn("`train` resumes from its own checkpoints, and ignores BackupAndRestore.", stacklevel=2)
        callbacks = [callback for callback in callbacks if callback not in backups]
    load_data = functools.cache(lambda: TrainingData(plan))
    load_info = functools.cache(lambda: complete_info(plan, load_data()))
    with (
        report_lost_workers(cluster),
        report_damaged_records(format_list(plan.datasets)),
        contextlib.ExitStack() as stack,
    ):
        # A custom architecture is part of the run's identity, and building it takes the statistics.
        requested, lock = load_info() if plan.build_function else plan.info, None
        with cluster.synchronize_workers():
            if cluster.is_chief:
                lock = stack.enter_context(lock_run_directory(requested, load_info, out, overwrite))
            if lock and not (lock.directory / EXAMPLES_FILE).is_file():
                examples = index_examples(plan.info, load_data(), plan.init.folder if plan.init else None)
                with lock.guard_write():
                    examples.write(lock.directory)
        unfinished = lock.info.model_dump_json() if lock and not (lock.directory / MODEL_FILE).is_file() else ""
        if content := cluster.broadcast_bytes(unfinished.encode()):
            identity = repr(get_run_identity(requested)).encode()
            cluster.require_on_all_workers(
                cluster.broadcast_bytes(identity) == identity, "the same datasets and options"
            )
            _fit_model(
                plan, RunInfo.model_validate_json(content), load_data(), cluster, lock, checkpoint_seconds, callbacks
            )
        with cluster.synchronize_workers():
            stack.close()
    return load_run(out)


def index_examples(
    info: RunInfo, data: TrainingData, init_directory: Path | None, splits: Sequence[Split] = SPLITS[:2]
) -> TrainedExamples:
    """Return the examples in `splits` of `data`, and those of the run that the weights started from."""
    inherited = TrainedExamples.read(init_directory, info) if init_directory else TrainedExamples.make_empty(info)
    return inherited.add_rows(data.describe_examples(splits), frozenset(info.datasets))


def _fit_model(
    plan: RunPlan,
    info: RunInfo,
    data: TrainingData,
    cluster: Cluster,
    lock: RunDirectoryLock | None,
    checkpoint_seconds: float,
    callbacks: Sequence[keras.callbacks.Callback],
) -> None:
    keras.utils.set_random_seed(info.seed)
    settings = info.recipe.settings
    if not isinstance(settings, ForestSettings):
        model, validation = fit_network(plan, info, data, cluster, lock, checkpoint_seconds, callbacks)
    with cluster.synchronize_workers():
        if lock:
            if isinstance(settings, ForestSettings):
                model, validation = _fit_forest(info, settings, data, lock.directory)
            if settings.calibrate:
                model = add_calibration(model, *validation.sample_logits(), data.count_examples("validation"))
            with lock.guard_write():
                write_model(model, lock.directory)


def _fit_forest(
    info: RunInfo, settings: ForestSettings, data: TrainingData, run_directory: Path
) -> tuple[keras.Model, Validation]:
    started = time.perf_counter()
    feature_model = info.recipe.build(info.spec)
    extract = tf.function(lambda inputs: feature_model(inputs), [get_input_signature(feature_model)], autograph=False)
    features, labels = [], []
    for batch in data.decode_batches(data.read_records("train")):
        outputs = extract({name: batch[name] for name in MODEL_INPUTS})
        features.append(outputs["features"][outputs["observed"]])
        labels.append(batch["label"][outputs["observed"]])
    label = np.concatenate(labels)
    model = fit_random_forest(feature_model, np.concatenate(features), label, len(info.classes), settings, info.seed)
    seconds = time.perf_counter() - started
    validation = Validation(model, data, None, Cluster(tf.distribute.get_strategy()))
    epoch = Epoch(1, len(label), seconds, loss=np.nan, learning_rate=np.nan, **validation.compute_scores())
    write_history([epoch], run_directory)
    return model, validation
