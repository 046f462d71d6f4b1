"""Training a network with `keras.Model.fit`."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.process import record_sigterm
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.datasets.reader import Tensors
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.device import choose_training_precision, has_gpu, pad_dates
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.model import make_step, make_trainable
from mtlcc_keras.training.callbacks import CheckpointWriter, EpochSelector, has_stalled, make_progress_callback
from mtlcc_keras.training.checkpoint import TrainingState
from mtlcc_keras.training.data import TrainingData, make_training_batches
from mtlcc_keras.training.distribution import Cluster, join_batch_norms, separate_generators
from mtlcc_keras.training.models import build_graph, describe_origin
from mtlcc_keras.training.plan import RunPlan
from mtlcc_keras.training.run_directory import RunDirectoryLock
from mtlcc_keras.training.validation import Validation


def fit_network(
    plan: RunPlan,
    info: RunInfo,
    data: TrainingData,
    cluster: Cluster,
    lock: RunDirectoryLock | None,
    checkpoint_seconds: float,
    callbacks: Sequence[keras.callbacks.Callback],
) -> tuple[keras.Model, Validation]:
    """Train from the run's checkpoint, if it has one, and return the kept weights in a float32 model.

    Every worker makes this call. `lock` is None on all but the chief.
    """
    settings = info.recipe.settings
    assert isinstance(settings, NetworkSettings) and settings.batch_size and settings.epochs
    if (batch_size := min(settings.batch_size, data.count_examples("train"))) < cluster.replica_count:
        raise InputError(
            f"{cluster.replica_count} devices cannot share a batch of {batch_size}. Raise `batch_size`, or use fewer."
        )
    xla = has_gpu() if settings.xla is None else settings.xla
    with cluster.strategy.scope():
        graph = build_graph(plan, info, settings.precision or choose_training_precision())
    # Keras distributes a model that is created in a strategy's scope, and then fails on several workers and turns XLA
    # off. Only the variables are created there, and our `train_function` divides each batch among the replicas.
    model = make_trainable(graph, describe_origin(plan, info, data, graph, cluster.replica_count))
    with cluster.strategy.scope():
        model.compile(jit_compile=False)
        model.optimizer.build(model.trainable_weights)
    has_joined_norms = cluster.replica_count > 1 and join_batch_norms(model)
    step_xla = xla and not has_joined_norms
    # Series that are all cut to one length let XLA compile a single step, with its loop unrolled.
    is_fixed_length = step_xla and not settings.date_dropout and settings.sample_dates
    date_count = min(settings.sample_dates, data.get_max_date_count("train")) if is_fixed_length else None
    steps_per_epoch, state = model.origin.steps_per_epoch, TrainingState(model)
    validation = Validation(model, data, xla, cluster)
    # A tile counts as one label, because its pixels mostly share a field and so their errors. With a single class,
    # kappa would favor an untrained model that always predicts it.
    selects_best = settings.keep == "best" and np.count_nonzero(data.count_labels("validation")) > 1
    selector = EpochSelector(
        state, validation, data.count_examples("validation") if selects_best else None, settings.patience
    )

    with contextlib.ExitStack() as stack:
        writer = CheckpointWriter(state, lock, cluster, checkpoint_seconds, stack.enter_context(record_sigterm()))
        stack.callback(writer.close)
        if cluster.replica_count > 1:
            separate_generators(model, cluster.strategy)
        first_step = len(state.history) * steps_per_epoch + state.step_count
        batches = make_training_batches(
            data, settings, steps_per_epoch, first_step, cluster.worker_index, cluster.worker_count
        )
        if step_xla:
            batches = batches.map(lambda batch: pad_dates(batch, date_count)).prefetch(1)
        step = make_step(model, step_xla, date_count, cluster.strategy)
        model.train_function = _make_train_function(step, state, steps_per_epoch, logs_loss=bool(callbacks))
        advance = stack.enter_context(track_progress("Training", steps_per_epoch * settings.epochs, first_step))
        model.fit(
            batches,
            initial_epoch=len(state.history),
            epochs=len(state.history) if has_stalled(state.history, settings.patience) else settings.epochs,
            steps_per_epoch=steps_per_epoch,
            shuffle=False,
            verbose=0,
            callbacks=[selector, make_progress_callback(advance, state, settings.epochs), *callbacks, writer],
        )
    state.restore_best_weights(model)  # After all callbacks, which may restore weights of their own.
    if graph.dtype_policy.name == "float32" and cluster.replica_count == 1:
        return graph, validation
    float32_graph = build_graph(plan, info)
    float32_graph.set_weights(graph.get_weights())
    return float32_graph, validation


def _make_train_function(
    step: Callable[[Tensors], tf.Tensor], state: TrainingState, steps_per_epoch: int, logs_loss: bool
) -> Callable[[Iterator[Tensors]], dict[str, tf.Tensor]]:
    """Return what `fit` calls for each step. Only with `logs_loss` does it wait for the device within an epoch."""
    skip_count = state.step_count

    def train_function(iterator: Iterator[Tensors]) -> dict[str, tf.Tensor]:
        nonlocal skip_count
        if skip_count:
            skip_count -= 1
        else:
            started = time.perf_counter()
            state.totals += step(next(iterator))
            state.step_count += 1
            if state.step_count == steps_per_epoch:
                state.totals.numpy()
            state.seconds += time.perf_counter() - started
        return {"loss": tf.math.divide_no_nan(state.totals[2], state.totals[1])} if logs_loss else {}

    return train_function
