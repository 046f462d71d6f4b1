"""The state of an unfinished run, and its `checkpoint.npz`."""

import io
import itertools
import json
import math
import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.runs.history import Epoch
from mtlcc_keras.runs.optimizer import unwrap_optimizer

FORMAT_VERSION = 2
"""Version 1 has no `format_version`, `names`, `shapes` or `learning_rate_override`."""


class TrainingState:
    """The model with its random generators, the optimizer, the history, and the best weights so far.

    The learning rate follows from the optimizer's step count, and the best score and early stopping from the history.

    Attributes:
        step_count: Of the current epoch, as are `seconds` and `totals`: its examples, labels and summed loss.
    """

    def __init__(self, model: keras.Model) -> None:
        self.history: list[Epoch] = []
        self._variables = variables = [*model.variables, *model.optimizer.variables]
        self._learning_rate_override = unwrap_optimizer(model.optimizer).schedule.override
        ends = itertools.accumulate((math.prod(variable.shape) for variable in variables), initial=0)
        slices = {id(v): slice(*span) for v, span in zip(variables, itertools.pairwise(ends), strict=True)}
        self._weight_slices = [slices[id(weight)] for weight in model.weights]
        # One float64 vector holds all their types exactly, and is quick to fetch every epoch.
        self._pack_variables = tf.function(
            lambda: tf.concat([tf.reshape(tf.cast(variable.value, tf.float64), [-1]) for variable in variables], 0),
            autograph=False,
        ).get_concrete_function()
        self._captured = self._best_weights = np.empty(0)
        self._reset_epoch()

    def _reset_epoch(self) -> None:
        self.step_count, self.seconds, self.totals = 0, 0.0, tf.zeros(3, tf.float64)

    def capture_variables(self) -> bool:
        """Fetch the variables for `record_epoch` and `to_bytes`. Return whether they and the loss are finite."""
        self._captured = self._pack_variables().numpy()
        return bool(np.isfinite(self.totals).all() and np.isfinite(self._captured).all())

    def record_epoch(self, epoch: Epoch) -> None:
        self.history.append(epoch)
        self._reset_epoch()
        if epoch.best:
            self._best_weights = np.concatenate([self._captured[span] for span in self._weight_slices])

    def restore_best_weights(self, model: keras.Model) -> None:
        _unpack_variables(self._best_weights, model.weights)

    def to_bytes(self) -> bytes:
        np.savez(
            file := io.BytesIO(),
            format_version=FORMAT_VERSION,
            names=json.dumps([variable.path for variable in self._variables]).encode(),
            shapes=json.dumps([tuple(variable.shape) for variable in self._variables]).encode(),
            history=json.dumps([vars(epoch) for epoch in self.history]).encode(),
            variables=self._captured,
            best=self._best_weights,
            under_way=[self.step_count, self.seconds, *self.totals.numpy()],
            learning_rate_override=self._learning_rate_override.numpy(),
        )
        return file.getvalue()

    def restore(self, content: bytes) -> None:
        """Restore the state from `to_bytes`.

        Raises:
            ValueError: If it has a later format version, or other variables.
        """
        with np.load(io.BytesIO(content)) as stored:
            if (version := stored.get("format_version", 1)) > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
            if version > 1:
                self._check_layout(json.loads(stored["names"].item()), json.loads(stored["shapes"].item()))
                self._learning_rate_override.assign(stored["learning_rate_override"])
            _unpack_variables(stored["variables"], self._variables)
            self._best_weights = stored["best"]
            self.history = [Epoch(**fields) for fields in json.loads(stored["history"].item())]
            step_count, self.seconds, *totals = stored.get("under_way", np.zeros(5)).tolist()
            self.step_count, self.totals = int(step_count), tf.constant(totals, tf.float64)

    def _check_layout(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        def describe(name: str, shape: Sequence[int]) -> str:
            # Keras numbers unnamed layers by how many the process has created.
            return f"{re.sub(r'_[0-9]+(?=[/_]|$)', '', name)} {tuple(shape)}"

        expected = (describe(variable.path, variable.shape) for variable in self._variables)
        for own, stored in itertools.zip_longest(expected, map(describe, names, shapes), fillvalue="none"):
            if own != stored:
                raise ValueError(f"expected the variable {own}, and found {stored}")


def _unpack_variables(values: np.ndarray, variables: Sequence[keras.Variable]) -> None:
    ends = np.cumsum([math.prod(variable.shape) for variable in variables])
    for variable, part in zip(variables, np.split(values, ends[:-1]), strict=True):
        variable.assign(part.reshape(variable.shape).astype(variable.dtype))
