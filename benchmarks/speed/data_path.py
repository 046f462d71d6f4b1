"""The speed of `prepare ijgi18` and of the input pipeline alone, on simulated files.

All files are in the page cache, so the disk is not measured.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.training.data import TrainingData, make_training_batches
from mtlcc_keras.training.plan import count_steps_per_epoch, plan_run
from tfds_builders.ijgi18 import prepare_ijgi18


@dataclasses.dataclass(frozen=True)
class Throughput:
    """The wall time and the CPU time, summed over all cores, for `example_count` tiles or parcels."""

    example_count: int
    seconds: float
    cpu_seconds: float

    @property
    def per_second(self) -> float:
        return self.example_count / self.seconds

    @property
    def per_core(self) -> float:
        """Examples per second of CPU time."""
        return self.example_count / self.cpu_seconds


def time_decompression(archive: Path, decompress_bytes: Callable[[bytes], bytes]) -> Throughput:
    """Time only reading and decompressing the tiles of `archive`, on all usable cores."""

    def decompress_tiles() -> int:
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            return len(list(pool.map(lambda file: len(decompress_bytes(file.read_bytes())), _list_tile_files(archive))))

    return _measure_throughput(decompress_tiles)


def time_prepare(archive: Path, output_directory: Path) -> Throughput:
    """Time `prepare_ijgi18` without imports, which is the rate that the command approaches on a large archive."""
    return _measure_throughput(
        lambda: sum(split.size for split in prepare_ijgi18(archive, output_directory, overwrite=True).splits.values())
    )


def time_training_input(
    dataset: Path,
    model: str,
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    epochs: int = 3,
) -> Throughput:
    """Time `epochs` epochs of the augmented training input pipeline, after one warm-up epoch."""
    plan = plan_run(dataset, model=model, recipe=recipe, settings={**(settings or {}), "epochs": 100 * epochs})
    data, resolved_settings = TrainingData(plan), plan.recipe.settings
    assert isinstance(resolved_settings, NetworkSettings) and resolved_settings.batch_size
    steps_per_epoch = count_steps_per_epoch(data.count_examples("train"), resolved_settings.batch_size)
    batches = iter(make_training_batches(data, resolved_settings, steps_per_epoch))
    for _ in range(steps_per_epoch):
        next(batches)
    return _measure_throughput(lambda: sum(len(next(batches)["label"]) for _ in range(steps_per_epoch * epochs)))


def _list_tile_files(archive: Path) -> list[Path]:
    return list(archive.glob("data*/*.tfrecord.gz"))


def _measure_throughput(workload: Callable[[], int]) -> Throughput:
    start_time, cpu_start_time = time.perf_counter(), sum(os.times()[:4])
    example_count = workload()
    return Throughput(example_count, time.perf_counter() - start_time, sum(os.times()[:4]) - cpu_start_time)
