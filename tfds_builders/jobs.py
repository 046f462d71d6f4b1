"""Running one job of a plan and writing its shards."""

import contextlib
import dataclasses
import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.datasets.examples import Example, ExampleFormat, Tile
from mtlcc_keras.datasets.metadata import Split
from tfds_builders.plan import Plan


@dataclasses.dataclass
class Shard:
    """The TFRecord file that one job writes for one split. `example_counts` and `label_counts` are keyed by season."""

    file_name: str
    digest: bytes = b""
    example_counts: Counter[str] = dataclasses.field(default_factory=Counter)
    label_counts: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    max_date_count: int = 0

    def update_counts(self, example: Example, class_count: int) -> None:
        if example.season not in self.label_counts:
            self.label_counts[example.season] = np.zeros(class_count, int)
        label_counts = self.label_counts[example.season]
        if isinstance(example, Tile):
            label_counts += np.bincount(example.label[example.label != UNLABELED], minlength=class_count)
        elif example.label != UNLABELED:
            label_counts[example.label] += 1
        self.example_counts[example.season] += 1
        self.max_date_count = max(self.max_date_count, len(example.dates))


@dataclasses.dataclass(frozen=True)
class JobResult:
    shards: dict[Split, Shard]
    notes: Counter[str]


def run_job(plan: Plan, job_index: int, output_directory: Path) -> JobResult:
    """Write the shards of one job to the local `output_directory`. The output is deterministic."""
    example_format, result = ExampleFormat(plan.spec), JobResult({}, Counter())
    writers, hashers = {}, {}
    try:
        with contextlib.ExitStack() as stack:
            for split, example in plan.jobs[job_index](result.notes):
                if split not in writers:
                    file_name = f"job{job_index}.{split}"
                    result.shards[split], hashers[split] = Shard(file_name), hashlib.sha256()
                    writers[split] = stack.enter_context(tf.io.TFRecordWriter(str(output_directory / file_name)))
                record = example_format.serialize(example)
                writers[split].write(record)
                hashers[split].update(record)
                result.shards[split].update_counts(example, len(plan.spec.classes))
    except tf.errors.OpError as error:
        raise OSError(f"The dataset cannot be written. Is the disk full?\n{error.message}") from error
    for split, shard in result.shards.items():
        shard.digest = hashers[split].digest()
    return result
