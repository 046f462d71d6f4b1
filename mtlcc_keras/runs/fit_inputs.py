"""Inspecting and adapting the data that a user passes to `fit`, `evaluate` or `predict`."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.runs.info import RunInfo

_KERAS_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class DatasetSource:
    """What `load_dataset` read, and with which bands, classes and calendar."""

    info: RunInfo
    split: str

    def attach(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        dataset.mtlcc_source = self
        return dataset


def find_sources(data: Any) -> Iterator[DatasetSource]:
    """Yield the sources of `data`, if it is a result of `load_dataset` or a transformation of some."""
    if hasattr(data, "mtlcc_source"):
        yield data.mtlcc_source
    elif isinstance(data, tf.data.Dataset):
        for upstream in data._inputs():
            yield from find_sources(upstream)


def has_same_indices(first: RunInfo, second: RunInfo) -> bool:
    """Return whether each band index and class index means the same for both."""
    return first.bands == second.bands and [c.key for c in first.classes] == [c.key for c in second.classes]


def check_sources(data: Any, info: RunInfo) -> None:
    """Refuse `data` that was loaded with other bands, classes or another calendar than those of `info`."""
    if not all(has_same_indices(s.info, info) and s.info.calendar == info.calendar for s in find_sources(data)):
        raise InputError(
            "The dataset has other bands, classes or another season calendar than the model. "
            "Load it with `load_dataset(..., model=model)`."
        )


def count_fit_steps(arguments: Mapping[str, Any]) -> int | None:
    """Return the steps in an epoch of `fit` with these `arguments`, or None if they are unknown."""
    data = arguments["x"]
    if arguments.get("steps_per_epoch"):
        return arguments["steps_per_epoch"]
    if isinstance(data, tf.data.Dataset):
        return max(int(data.cardinality()), 0) or None
    if isinstance(data, Mapping):
        example_count = len(data["dates"]) * (1 - arguments.get("validation_split", 0))
        return math.ceil(example_count / (arguments.get("batch_size") or _KERAS_BATCH_SIZE))
    return None


def convert_class_weight(arguments: Mapping[str, Any], class_count: int) -> dict[str, Any]:
    """Return the `arguments` of `fit` with `class_weight` as sample weights. Keras misreads a tile's labels."""
    data, converted = arguments["x"], {**arguments, "class_weight": None}
    table = np.array([arguments["class_weight"].get(index, 1.0) for index in range(class_count)], np.float32)
    if isinstance(data, tf.data.Dataset) and len(data.element_spec) == 2:
        weighted = data.map(lambda inputs, labels: (inputs, labels, tf.gather(table, tf.maximum(labels, 0))))
        return converted | {"x": weighted}
    if arguments.get("y") is None or arguments.get("sample_weight") is not None:
        raise ValueError(
            "`class_weight` needs arrays or a tf.data.Dataset of (inputs, labels), without sample weights."
        )
    return converted | {"sample_weight": table[np.maximum(keras.ops.convert_to_numpy(arguments["y"]), 0).astype(int)]}
