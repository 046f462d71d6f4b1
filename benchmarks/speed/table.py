"""The rows of the speed table, their targets, and the table's files."""

import csv
import dataclasses
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

COLUMNS = (
    "row",
    "ours",
    "unit",
    "baseline",
    "baseline value",
    "ratio",
    "target",
    "met",
    "peak MB",
    "utilization",
    "error",
)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A rate or a duration, with the peak memory of its process and the nominal FLOP/s of the rate."""

    value: float
    megabytes: float | None = None
    flops: float | None = None


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on the ratio to the baseline, or on the measured value.

    `utilization` of the matmul peak suffices only if reaching `ratio` would need a utilization above 100%.
    """

    ratio: float | None = None
    utilization: float | None = None
    min_value: float | None = None
    max_value: float | None = None

    def __str__(self) -> str:
        formats = {
            "ratio": "{:.2g}x",
            "utilization": "{:.0%} utilization",
            "min_value": "at least {:g}",
            "max_value": "at most {:g}",
        }
        return " or ".join(formats[name].format(bound) for name, bound in vars(self).items() if bound is not None)

    def is_met(self, value: float | None, ratio: float | None, utilization: float | None) -> bool | None:
        """Return whether the target is met, or None if it has no bound or a required measurement is missing."""
        if self.ratio and ratio and utilization and self.ratio * utilization / ratio <= 1:
            return ratio >= self.ratio
        actual: dict[str, Any] = {"ratio": ratio, "utilization": utilization, "min_value": value, "max_value": value}
        checks = [
            None if actual[name] is None else (operator.le if name == "max_value" else operator.ge)(actual[name], bound)
            for name, bound in vars(self).items()
            if bound is not None
        ]
        return True if any(checks) else False if checks and None not in checks else None


@dataclasses.dataclass(frozen=True)
class Row:
    """One benchmark. `measure_baseline` is None if the baseline cannot be run."""

    name: str
    unit: str
    measure: Callable[[], Measurement]
    target: Target = Target()
    baseline: str = ""
    measure_baseline: Callable[[], Measurement] | None = None


@dataclasses.dataclass
class Result:
    """The measurements of a row, which are partial if `error` is set."""

    row: Row
    measurement: Measurement | None = None
    baseline_measurement: Measurement | None = None
    utilization: float | None = None
    error: str = ""

    def format_cells(self) -> list[str]:
        value, baseline_value = (
            measured.value if measured else None for measured in (self.measurement, self.baseline_measurement)
        )
        ratio = value / baseline_value if value and baseline_value else None
        status = {True: "yes", False: "NO", None: ""}[self.row.target.is_met(value, ratio, self.utilization)]
        return [
            self.row.name,
            _format_number(value),
            self.row.unit,
            self.row.baseline,
            _format_number(baseline_value),
            _format_number(ratio),
            str(self.row.target),
            "FAILED" if self.error else status,
            _format_number(self.measurement.megabytes if self.measurement else None),
            "" if self.utilization is None else f"{self.utilization:.0%}",
            self.error.strip().rpartition("\n")[2],
        ]


def measure_row(row: Row, peak_flops: float) -> Result:
    """Measure `row`, then its baseline. An exception is stored in the result, so that the other rows still run."""
    result = Result(row)
    try:
        result.measurement = measurement = row.measure()
        result.utilization = measurement.flops / peak_flops if measurement.flops else None
        result.baseline_measurement = row.measure_baseline() if row.measure_baseline else None
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"
    return result


def format_markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


MARKDOWN_HEADER = f"{format_markdown_row(COLUMNS)}\n{format_markdown_row(['---'] * len(COLUMNS))}"


def write_table(results: Sequence[Result], caption: str, output_directory: Path) -> None:
    """Write `speed.md` and `speed.csv`."""
    rows = [result.format_cells() for result in results]
    output_directory.mkdir(parents=True, exist_ok=True)
    lines = [caption, "", MARKDOWN_HEADER, *map(format_markdown_row, rows), ""]
    (output_directory / "speed.md").write_text("\n".join(lines), "utf-8")
    with (output_directory / "speed.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMNS, *rows])


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
