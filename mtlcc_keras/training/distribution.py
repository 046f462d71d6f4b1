"""Training one run on several devices and machines."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A strategy, and this process's index among its workers. Worker 0 is the chief, which writes."""

    strategy: tf.distribute.Strategy
    worker_index: int = 0
    worker_count: int = 1

    @classmethod
    def from_strategy(cls, strategy: tf.distribute.Strategy | None = None) -> Self:
        """Use `strategy`, or by default all machines in TF_CONFIG, else all local GPUs, else the one device."""
        strategy = strategy or _get_default_strategy()
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return cls(strategy)
        resolver = strategy.cluster_resolver
        jobs = resolver.cluster_spec().as_dict()
        chief_count = len(jobs.get("chief", ()))
        worker_index = (resolver.task_id or 0) + (chief_count if resolver.task_type == "worker" else 0)
        return cls(strategy, worker_index, max(1, chief_count + len(jobs.get("worker", ()))))

    @property
    def replica_count(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of every worker's values, once all have made this call."""
        if self.worker_count == 1:
            return values
        # Only a worker's first replica adds its values.
        local_count = len(self.strategy.extended.worker_devices)
        per_replica = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values * (context.replica_id_in_sync_group % local_count == 0))
        )
        return self.strategy.reduce("SUM", per_replica, axis=None).numpy()

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Broadcast `content` from the chief to all workers, because a network file system can return stale data."""
        if self.worker_count == 1:
            return content
        [size] = self.sum_over_workers(np.array([len(content) * self.is_chief]))
        words = np.frombuffer((content if self.is_chief else b"").ljust(size // 8 * 8 + 8, b"\0"), np.int64)
        return self.sum_over_workers(words).tobytes()[:size]

    def require_on_all_workers(self, condition: bool, description: str) -> None:
        if self.sum_over_workers(np.array([float(not condition)]))[0]:
            raise InputError(f"The workers were not all given {description}. Start each with the same command.")

    @contextlib.contextmanager
    def synchronize_workers(self) -> Iterator[None]:
        """Wait for all workers at the end of a block. If the chief raises an input or file error, all do."""
        try:
            yield
        except (InputError, OSError) as error:
            if self.is_chief:
                self.broadcast_bytes(str(error).encode())
            raise
        if reason := self.broadcast_bytes(b""):
            raise InputError(reason.decode())


@contextlib.contextmanager
def report_lost_workers(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if cluster.worker_count == 1:
            raise
        raise ConnectionError(
            f"Another worker has stopped. Start them all again to resume.\n{error.message.strip()[:200]}"
        ) from error


@functools.cache
def _get_default_strategy() -> tf.distribute.Strategy:
    if _count_configured_workers() > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def _count_configured_workers() -> int:
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        jobs = config.get("cluster", {})
        if jobs and not (
            jobs.keys() <= {"chief", "worker"}
            and all(isinstance(addresses, list) for addresses in jobs.values())
            and 0 <= int(config["task"]["index"]) < len(jobs[config["task"]["type"]])
        ):
            raise ValueError("its task is not among the workers, or it has other jobs than chief and worker")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"TF_CONFIG cannot be used ({error}).\nFound: {text}\nExpected: "
            '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from None
    return sum(map(len, jobs.values()))


def join_batch_norms(model: keras.Model) -> bool:
    """Let batch norms take their statistics from all replicas. Return whether there is any."""
    norms = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.synchronized = True
    return bool(norms)


def separate_generators(model: keras.Model, strategy: tf.distribute.Strategy) -> None:
    """Give each replica noise and dropout of its own. The first keeps its seeds, which are those in the checkpoint."""
    weights = {id(weight) for weight in model.weights}
    states = [variable for variable in model.variables if id(variable) not in weights]

    def offset_seeds() -> None:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        for state in states:
            state.assign(state.value + tf.cast([replica, 0], state.dtype))

    tf.function(lambda: strategy.run(offset_seeds), autograph=False)()
