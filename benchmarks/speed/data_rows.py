"""The rows of `prepare ijgi18` and of the input pipeline alone."""

import functools
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path

from isal import igzip

from benchmarks.speed.data_path import time_decompression
from benchmarks.speed.data_sources import write_archive, write_parcels, write_tiles
from benchmarks.speed.session import BenchmarkSession, cache_outcome
from benchmarks.speed.table import Measurement, Row, Target
from benchmarks.speed.usage import run_mtlcc

_PREPARE_TARGET = Target(ratio=1 / 1.5)
_INPUT_TARGET = Target(min_value=300)


def make_data_rows(session: BenchmarkSession) -> Iterator[Row]:
    tile_count, parcel_count = (64, 512) if session.quick else (2048, 16384)
    work_directory = session.work_directory

    @cache_outcome
    def get_archive() -> Path:
        return write_archive(work_directory / "archive", tile_count)

    @cache_outcome
    def measure_decompression(decompress_bytes: Callable[[bytes], bytes]) -> Measurement:
        return Measurement(time_decompression(get_archive(), decompress_bytes).per_second)

    @cache_outcome
    def measure_prepare_command() -> Measurement:
        usage = run_mtlcc("prepare", "ijgi18", get_archive(), "--out", work_directory / "ijgi18")
        return Measurement(tile_count / usage.seconds, usage.megabytes)

    def run_reading_timer(function_name: str, *paths: Path, **kwargs: object) -> dict[str, Measurement]:
        return session.run_timer("reading", {"function": function_name, "paths": paths, "kwargs": kwargs})

    @cache_outcome
    def measure_prepare_function() -> Measurement:
        return run_reading_timer("time_prepare", get_archive(), work_directory / "ijgi18-again")["per_second"]

    def measure_pipeline(dataset: Path, model: str, recipe: str, batch_size: int, epochs: int = 3) -> Measurement:
        kwargs = {"model": model, "recipe": recipe, "settings": {"batch_size": batch_size}, "epochs": epochs}
        return run_reading_timer("time_training_input", dataset, **kwargs)["per_core"]

    @cache_outcome
    def measure_ijgi18_input() -> Measurement:
        measure_prepare_command()
        return measure_pipeline(work_directory / "ijgi18", "convgru", "paper", 32, epochs=1)

    def measure_scene_input() -> Measurement:
        return measure_pipeline(write_tiles(work_directory / "scene-tiles", tile_count // 4), "convgru", "default", 32)

    def measure_parcel_input() -> Measurement:
        return measure_pipeline(write_parcels(work_directory / "parcels", parcel_count), "transformer", "default", 256)

    def measure_original_reader() -> Measurement:
        return session.run_original({"archive": get_archive()})["per_core"]

    measure_gzip, measure_isal = (
        functools.partial(measure_decompression, module.decompress) for module in (gzip, igzip)
    )
    yield Row("prepare ijgi18", "tiles/s", measure_prepare_command, _PREPARE_TARGET, "gzip alone", measure_gzip)
    for baseline, measure in {"gzip alone": measure_gzip, "ISA-L alone": measure_isal}.items():
        yield Row(
            "prepare ijgi18 after start-up", "tiles/s", measure_prepare_function, _PREPARE_TARGET, baseline, measure
        )
    yield Row("input of ijgi18 tiles", "tiles/s per core", measure_ijgi18_input, _INPUT_TARGET)
    measure_reader = measure_original_reader if session.originals else None
    yield Row(
        "input of ijgi18 tiles", "tiles/s per core", measure_ijgi18_input, Target(ratio=3), "original", measure_reader
    )
    yield Row("input of scene tiles", "tiles/s per core", measure_scene_input, _INPUT_TARGET)
    yield Row("input of parcels", "parcels/s per core", measure_parcel_input)
