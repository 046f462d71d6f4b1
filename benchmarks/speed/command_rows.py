"""The wall time and peak memory of every command, start-up included, on a small and a larger simulated input."""

import functools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.session import BenchmarkSession, cache_outcome
from benchmarks.speed.table import Measurement, Row, Target
from benchmarks.speed.table_scale import write_parcel_table
from benchmarks.speed.usage import run_mtlcc
from tfds_builders.demo.simulation import simulate_season

_REFERENCE_DIRECTORY = Path(__file__).parents[2] / "tests/reference"
_SIZES = {"small": (144, 2_000), "large": (576, 32_000)}
"""The side length of 14 scenes with 6 bands, and the parcel count of a table with 70 dates and 13 bands."""
_QUICK_SIZES = {"small": (96, 200)}
_COMPARE_EXIT_STATUSES = (0, 3, 4)
"""The exit statuses with which `compare` reports a result."""

# {name} is an input of the row's size, or the output of the row with that name. {name:small} uses the small size.
_ALL_SIZE_COMMANDS = {
    "prepare scenes": "prepare scenes {scenes} --labels {fields} --label-field crop_id --out {out}",
    "prepare table": "prepare table {table} --out {out}",
    "info of scenes": "info {scenes}",
    "info of a dataset": "info {prepare_scenes}",
    "evaluate tiles": "evaluate {train_tiles:small} {prepare_scenes} --split validation --out {out}",
    "evaluate parcels": "evaluate {train_parcels:small} {prepare_table} --split validation --out {out}",
    "compare": "compare {train_parcels:small} {train_forest:small} --on {prepare_table} --split validation",
    "predict a map": "predict {train_tiles:small} {scenes} --out {out}.tif",
    "predict polygons": "predict {train_tiles:small} {scenes} --parcels {fields} --out {out}.gpkg",
    "predict a table": "predict {train_parcels:small} {table} --out {out}.csv",
    "explain tiles": "explain {train_tiles:small} {prepare_scenes} --embedding pca --out {out}",
}
_SMALL_SIZE_COMMANDS = {
    "train tiles": "train {prepare_scenes} --epochs 2 --out {out}",
    "train parcels": "train {prepare_table} --epochs 2 --out {out}",
    "train forest": "train {prepare_table} --model random-forest --out {out}",
    "export": "export {train_tiles} --out {out}",
    "import": "import {reference}/checkpoints/gru --classes {reference}/ijgi18/classes.txt --out {out}",
    "tune": "tune {prepare_table} --model tempcnn --method random --trials 2 --epochs 1 --out {out}",
}
_COMMANDS = _ALL_SIZE_COMMANDS | _SMALL_SIZE_COMMANDS


class CommandRunner:
    """Runs the commands at one input size, each lazily and at most once."""

    def __init__(self, directory: Path, side: int, parcel_count: int, small_runner: "CommandRunner | None") -> None:
        self._directory, self._side, self._parcel_count, self._small_runner = (
            directory,
            side,
            parcel_count,
            small_runner or self,
        )
        directory.mkdir()

    @cache_outcome
    def run(self, name: str) -> Measurement:
        arguments = [
            re.sub(r"{(\w+)(:small)?}", functools.partial(self._resolve_placeholder, name), argument)
            for argument in _COMMANDS[name].split()
        ]
        usage = run_mtlcc(*arguments, expected_statuses=_COMPARE_EXIT_STATUSES if name == "compare" else (0,))
        return Measurement(usage.seconds, usage.megabytes)

    def _resolve_placeholder(self, name: str, match: re.Match[str]) -> str:
        if match[1] == "out":
            return str(self._directory / name)
        return str((self._small_runner if match[2] else self).get_input_path(match[1].replace("_", " ")))

    @cache_outcome
    def get_input_path(self, name: str) -> Path:
        match name:
            case "reference":
                return _REFERENCE_DIRECTORY
            case "scenes":
                simulate_season(self._directory, self._side)
            case "fields":
                return self.get_input_path("scenes").with_name("fields.gpkg")
            case "table":
                write_parcel_table(table := self._directory / "table.parquet", self._parcel_count, date_count=70)
                return table
            case _:
                self.run(name)
        return self._directory / name


def _time_help() -> Measurement:
    usages = [run_mtlcc("--help") for _ in range(6)][1:]
    return Measurement(statistics.median(usage.seconds for usage in usages), usages[-1].megabytes)


def make_command_rows(session: BenchmarkSession) -> Iterator[Row]:
    yield Row("command --help", "s", _time_help, Target(max_value=0.5))
    runners: dict[str, CommandRunner] = {}
    for size, (side, parcel_count) in (_QUICK_SIZES if session.quick else _SIZES).items():
        runners[size] = CommandRunner(session.work_directory / size, side, parcel_count, runners.get("small"))
    for name in _COMMANDS:
        for size in runners if name in _ALL_SIZE_COMMANDS else ["small"]:
            yield Row(f"command {name}, {size}", "s", functools.partial(runners[size].run, name))
