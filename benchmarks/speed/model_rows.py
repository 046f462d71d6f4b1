"""The rows of training, inference and the SavedModel."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.cases import (
    BAND_COUNT,
    CASES,
    CLASS_COUNT,
    LARGE_BATCH_FACTOR,
    PAPER_CONVGRU,
    Baseline,
    BenchmarkCase,
)
from benchmarks.speed.data_sources import write_parcels, write_tiles
from benchmarks.speed.operations import TRAINING_PASSES, count_forward_flops
from benchmarks.speed.session import BenchmarkSession, cache_outcome
from benchmarks.speed.table import Measurement, Row, Target
from benchmarks.speed.usage import run_mtlcc
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.runs.history import read_history

_TIMERS = {"plain PyTorch": "plain_torch", "stock Keras": "stock_keras"}


@cache_outcome
def _get_dataset(work_directory: Path, pixels: int | None, example_count: int) -> Path:
    if pixels:
        return write_tiles(work_directory / f"{example_count}-tiles-of-{pixels}", example_count, pixels)
    return write_parcels(work_directory / f"{example_count}-parcels", example_count)


class CaseRunner:
    """Runs the timer processes of one case, each lazily and at most once."""

    def __init__(self, case: BenchmarkCase, session: BenchmarkSession) -> None:
        self.case = case = case.shrink() if session.quick else case
        self._session, self._directory = session, session.work_directory / case.name
        # Every example has exactly the case's dates, as in the baselines.
        self._setting_overrides = {
            **case.setting_overrides,
            "sample_dates": case.dates,
            "date_dropout": 0,
            "cut_off": 0,
        }
        settings = Recipe.named(case.model, case.recipe, self._setting_overrides).settings.model_dump(mode="json")
        self._request: dict[str, Any] = {
            "model": case.model,
            "settings": settings,
            "bands": BAND_COUNT,
            "classes": CLASS_COUNT,
        }
        self._request |= {"pixels": case.pixels, "dates": case.dates, "batch": case.batch_size}
        self.saved_model_row_names = f"{case.name}, SavedModel", f"{case.name}, SavedModel latency"
        throughput_row, latency_row = self.saved_model_row_names
        needs_export = session.is_selected(throughput_row, "Python") or session.is_selected(latency_row)
        self._serving_directory = self._directory / "serving" if case.has_saved_model_rows and needs_export else None

    @cache_outcome
    def measure_training(self) -> Measurement:
        megabytes = self._train(
            self.case.epochs, self.case.steps_per_epoch * self.case.batch_size, self.case.batch_size
        )
        epochs = read_history(self._directory / "run").iloc[1:]
        return self._add_flops(Measurement((epochs.examples / epochs.seconds).median(), megabytes), TRAINING_PASSES)

    def measure_inference(self) -> Measurement:
        return self._add_flops(self.run_python_timer()["inference"])

    def measure_saved_model(self) -> Measurement:
        return self._add_flops(self.run_saved_model_timer()["served"])

    @cache_outcome
    def run_python_timer(self) -> dict[str, Measurement]:
        if not (self._directory / "run").exists():
            self._train(epochs=1, example_count=2, batch_size=2)
        request = self._request | {"run": self._directory / "run", "serving": self._serving_directory}
        return self._session.run_timer("python_api", request)

    def measure_unthreaded(self) -> Measurement:
        """Time inference on the large batch with one intra-op thread."""
        self.run_python_timer()
        request = self._request | {
            "run": self._directory / "run",
            "serving": None,
            "batch": LARGE_BATCH_FACTOR * self.case.batch_size,
        }
        return self._add_flops(self._session.run_timer("python_api", request, "TF_NUM_INTRAOP_THREADS=1")["inference"])

    @cache_outcome
    def run_saved_model_timer(self) -> dict[str, Measurement]:
        self.run_python_timer()
        return self._session.run_timer(
            "saved_model", {"run": self._directory / "run", "serving": self._serving_directory}
        )

    def measure_baseline(self, name: Baseline, workload: str) -> Measurement:
        return self._run_baseline_timer(name)[workload]

    @cache_outcome
    def _run_baseline_timer(self, name: Baseline) -> dict[str, Measurement]:
        if name == "original":
            return self._session.run_original(self._request)
        return self._session.run_timer(_TIMERS[name], self._request)

    def _train(self, epochs: int, example_count: int, batch_size: int) -> float:
        dataset = _get_dataset(self._session.work_directory, self.case.pixels, example_count)
        options = [f"--model={self.case.model}", f"--recipe={self.case.recipe}"]
        options += [f"--epochs={epochs}", f"--batch-size={batch_size}"]
        options += [f"--set={key}={value}" for key, value in (self._setting_overrides | {"calibrate": False}).items()]
        return run_mtlcc("train", dataset, *options, "--overwrite", "--out", self._directory / "run").megabytes

    def _add_flops(self, rate: Measurement, passes: int = 1) -> Measurement:
        """Add FLOP/s to `rate`, except for default recipes, whose time is not dominated by matrix products."""
        if self.case.recipe != "paper":
            return rate
        return dataclasses.replace(rate, flops=rate.value * passes * count_forward_flops(self._request))


def make_model_rows(session: BenchmarkSession) -> Iterator[Row]:
    runners = {case.name: CaseRunner(case, session) for case in CASES}
    for runner in runners.values():
        yield from _make_case_rows(runner, runners[PAPER_CONVGRU.name], session)


def _make_case_rows(runner: CaseRunner, paper_runner: CaseRunner, session: BenchmarkSession) -> Iterator[Row]:
    case = runner.case
    unit = "tiles/s" if case.pixels else "parcels/s"

    def get_baseline_function(baseline: Baseline, workload: str) -> Callable[[], Measurement] | None:
        if baseline == "paper ConvGRU 256":
            return getattr(paper_runner, f"measure_{workload}")
        if baseline == "original" and not session.originals:
            return None
        return functools.partial(runner.measure_baseline, baseline, workload)

    for workload in ("training", "inference"):
        measure = getattr(runner, f"measure_{workload}")
        for baseline, target in case.baselines.items():
            yield Row(
                f"{case.name}, {workload}", unit, measure, target, baseline, get_baseline_function(baseline, workload)
            )
        if not case.baselines:
            yield Row(f"{case.name}, {workload}", unit, measure)
    if case.has_unthreaded_row:
        yield Row(
            f"{case.name}, inference unthreaded",
            unit,
            runner.measure_unthreaded,
            Target(),
            "original",
            get_baseline_function("original", "inference"),
        )
    if case.has_saved_model_rows:
        throughput_row, latency_row = runner.saved_model_row_names
        yield Row(
            throughput_row,
            unit,
            runner.measure_saved_model,
            Target(ratio=0.9),
            "Python",
            lambda: runner.run_saved_model_timer()["python"],
        )
        yield Row(latency_row, "ms", lambda: runner.run_saved_model_timer()["latency"])
