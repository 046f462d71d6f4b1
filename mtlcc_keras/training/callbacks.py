"""The Keras callbacks of `train`. Every worker runs them, and only the chief writes."""

import contextlib
import math
import threading
import time
import zipfile
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import write_atomically
from mtlcc_keras.core.process import Terminated
from mtlcc_keras.runs.files import CHECKPOINT_FILE, LOGS_DIRECTORY
from mtlcc_keras.runs.history import Epoch, write_history
from mtlcc_keras.runs.optimizer import unwrap_optimizer
from mtlcc_keras.training.checkpoint import TrainingState
from mtlcc_keras.training.distribution import Cluster
from mtlcc_keras.training.run_directory import RunDirectoryLock
from mtlcc_keras.training.validation import Validation

Logs = dict[str, float]

_STANDARD_ERROR_COUNT = 2
_LOGGED_COLUMNS = ("loss", "learning_rate", "validation_loss", "validation_accuracy", "validation_kappa")


class CheckpointWriter(keras.callbacks.Callback):
    """Writes the checkpoint, `history.csv` and TensorBoard's logs, and ends training on SIGTERM or a NaN loss.

    Keras's `BackupAndRestore` does not serve: it is not atomic, and stores neither the position within an epoch nor
    the best weights.

    Args:
        state: Restored from the checkpoint, if there is one.
        lock: The run's directory on the chief, and None on other workers.
        cluster: The workers.
        interval_seconds: The longest time between two checkpoints.
        sigterm: Set once this process has received SIGTERM.
    """

    def __init__(
        self,
        state: TrainingState,
        lock: RunDirectoryLock | None,
        cluster: Cluster,
        interval_seconds: float,
        sigterm: threading.Event,
    ) -> None:
        super().__init__()
        self._state, self._lock, self._cluster = state, lock, cluster
        self._interval_seconds, self._sigterm = interval_seconds, sigterm
        self._summary_writer: tf.summary.SummaryWriter | None = None
        self._deadline = math.inf
        self._restore()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._deadline = time.monotonic() + self._interval_seconds

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        state, is_last = self._state, batch + 1 == self.params["steps"]
        if batch + 1 < state.step_count:
            return  # A resumed epoch skips the steps that are in its checkpoint.
        if self._reduce_any(self._sigterm.is_set() or (time.monotonic() > self._deadline and not is_last)):
            capture_finite_state(state)
            self._save()
            self._deadline = time.monotonic() + self._interval_seconds

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._save()

    def close(self) -> None:
        if self._summary_writer:
            with contextlib.suppress(tf.errors.OpError):  # All was flushed, or the failure has been reported.
                self._summary_writer.close()

    def _reduce_any(self, flag: bool) -> bool:
        """Workers must stop after the same step, whichever of them has a reason to."""
        return bool(self._cluster.sum_over_workers(np.array([float(flag)]))[0])

    def _restore(self) -> None:
        path = self._lock.directory / CHECKPOINT_FILE if self._lock else None
        if content := self._cluster.broadcast_bytes(path.read_bytes() if path and path.is_file() else b""):
            try:
                self._state.restore(content)
            except (zipfile.BadZipFile, ValueError, KeyError) as error:
                raise InputError(
                    f"{path or CHECKPOINT_FILE} is damaged, or was written at another precision ({error}). "
                    "Resume on the same kind of device, or delete the file to start again."
                ) from error
            with self._cluster.synchronize_workers():
                if self._lock:
                    with self._lock.guard_write():
                        write_history(self._state.history, self._lock.directory)

    def _save(self) -> None:
        state, lock = self._state, self._lock
        with self._cluster.synchronize_workers():
            if lock:
                with lock.guard_write():
                    write_atomically(lock.directory / CHECKPOINT_FILE, state.to_bytes())
                    if not state.step_count:
                        write_history(state.history, lock.directory)
                        self._write_summaries(state.history[-1], str(lock.directory / LOGS_DIRECTORY))
        if self._reduce_any(self._sigterm.is_set()):
            raise Terminated

    def _write_summaries(self, epoch: Epoch, directory: str) -> None:
        self._summary_writer = self._summary_writer or tf.summary.create_file_writer(directory)
        with self._summary_writer.as_default(step=epoch.epoch):
            for name in _LOGGED_COLUMNS:
                tf.summary.scalar(name, getattr(epoch, name))
            tf.summary.scalar("examples_per_second", epoch.examples / epoch.seconds)
        self._summary_writer.flush()


class EpochSelector(keras.callbacks.Callback):
    """Validates each epoch, adds its scores to the logs and the history, keeps the best weights, and stops early.

    Keras's `EarlyStopping` does not serve: its state does not survive a resumed run.

    Args:
        state: Receives the history.
        validation: Scores the model on all workers.
        example_count: The validation tiles or parcels by which epochs are told apart. None keeps the last epoch.
        patience: The epochs without a higher kappa after which training stops. 0 never stops.
    """

    def __init__(self, state: TrainingState, validation: Validation, example_count: int | None, patience: int) -> None:
        super().__init__()
        self._state, self._validation, self._example_count, self._patience = state, validation, example_count, patience

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        state, optimizer = self._state, unwrap_optimizer(self.model.optimizer)
        capture_finite_state(state)
        example_count, label_count, summed_loss = state.totals.numpy().tolist()
        learning_rate = float(optimizer.schedule((epoch + 1) * self.params["steps"] - 1))
        loss, scores = summed_loss / max(label_count, 1), self._validation.compute_scores()
        row = Epoch(epoch + 1, int(example_count), state.seconds, loss, learning_rate, **scores)
        row.best = self._example_count is None or is_among_best(row, state.history, self._example_count)
        state.record_epoch(row)
        self.model.stop_training |= has_stalled(state.history, self._patience)
        if logs is not None:
            logs.update(loss=loss, learning_rate=learning_rate, val_loss=row.validation_loss)
            logs.update(val_accuracy=row.validation_accuracy, val_cohen_kappa=row.validation_kappa)


def make_progress_callback(
    advance: Callable[..., None], state: TrainingState, epoch_count: int
) -> keras.callbacks.Callback:
    def show_scores(epoch: int, logs: Logs) -> None:
        advance(
            0,
            f"epoch {epoch + 1}/{epoch_count}, loss {logs['loss']:.3f}, validation kappa {logs['val_cohen_kappa']:.3f}",
        )

    return keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: advance(int(batch >= state.step_count)), on_epoch_end=show_scores
    )


def capture_finite_state(state: TrainingState) -> None:
    """Capture the variables, and raise `InputError` if they or the loss are not finite."""
    if not state.capture_variables():
        raise InputError(
            f"The loss became NaN or infinite in epoch {len(state.history) + 1}. Any earlier checkpoint is kept.\n"
            "Train with a lower setting learning_rate, or with the setting precision=float32, and with "
            "`overwrite=True` or another `out`."
        )


def _get_kappa(epoch: Epoch) -> float:
    """Kappa is undefined only if reference and prediction are one and the same class, which is no error."""
    return 1.0 if math.isnan(epoch.validation_kappa) else epoch.validation_kappa


def is_among_best(epoch: Epoch, earlier: Sequence[Epoch], example_count: int) -> bool:
    """Return whether an epoch's kappa is the highest so far, within the sampling error of `example_count` examples.

    The last such epoch is kept. On a small split the highest score is mostly chance, and its epoch is undertrained.
    """
    best = max([epoch, *earlier], key=_get_kappa)
    accuracy = (best.validation_accuracy * example_count + 2) / (example_count + 4)  # Agresti and Coull's; never 1.
    standard_error = math.sqrt(accuracy * (1 - accuracy) / (example_count + 4))
    return _get_kappa(epoch) >= _get_kappa(best) - _STANDARD_ERROR_COUNT * standard_error


def has_stalled(history: Sequence[Epoch], patience: int) -> bool:
    """Return whether the last `patience` epochs brought no higher kappa. A `patience` of 0 never stalls."""
    kappas = [_get_kappa(epoch) for epoch in history]
    return 0 < patience < len(kappas) and max(kappas[-patience:]) <= max(kappas[:-patience])
