"""The result records of `compare`, and their output files."""

import datetime as dt
import math
from pathlib import Path
from typing import Literal

import pandas as pd

from mtlcc_keras.core.classes import Label
from mtlcc_keras.core.records import Record
from mtlcc_keras.evaluation.metrics import Splits, format_until_note
from mtlcc_keras.reporting.pages import write_page
from mtlcc_keras.reporting.tables import format_text_table, write_csv

COMPARISON_FILE = "comparison.json"
Metric = Literal["overall_accuracy", "kappa", "macro_f1", "mean_iou"]
Verdict = Literal["better", "no worse", "unclear", "worse"]
METRIC_TITLES = {
    "overall_accuracy": "overall accuracy",
    "kappa": "kappa",
    "macro_f1": "macro F1",
    "mean_iou": "mean IoU",
}


class Difference(Record):
    """A candidate's score minus the served run's. The limits are NaN where there are too few groups."""

    served: float
    candidate: float
    difference: float
    low: float
    high: float

    def get_verdict(self, margin: float = 0) -> Verdict:
        if self.low > 0:
            return "better"
        if margin and self.low > -margin:
            return "no worse"
        return "worse" if self.high < 0 else "unclear"

    @property
    def max_magnitude(self) -> float:
        """The largest absolute value of the difference and its limits, and at least 0.01. It scales the plot."""
        return max(abs(value) for value in (self.difference, self.low, self.high, 0.01) if not math.isnan(value))

    @property
    def formatted_cells(self) -> list[str]:
        """The two scores, their difference and its interval, as text."""
        scores = ["-" if math.isnan(score) else f"{score:.3f}" for score in (self.served, self.candidate)]
        interval = "too few groups" if math.isnan(self.low) else f"{self.low:+.3f} to {self.high:+.3f}"
        return [*scores, f"{self.difference:+.3f}", interval]


class ClassDifference(Difference):
    """The difference in the F1 of one class, which has `count` labels."""

    id: Label
    name: str
    count: int


class Candidate(Record):
    """The differences of one run from the served run. `classes` has only the classes with labels."""

    run: str
    verdict: Verdict
    scores: dict[Metric, Difference]
    classes: tuple[ClassDifference, ...]


class Comparison(Record):
    """The comparison of candidates with the served run. `str()` returns the summary that the command prints.

    Attributes:
        replacement: The run that should replace the served one, if any.
        confidence: The confidence level of each interval, after the Bonferroni correction for several candidates.
        groups: The number of spatial blocks or groups that contain the `count` labeled pixels or parcels.
    """

    served: str
    replacement: str | None
    metric: Metric
    margin: float
    confidence: float
    split: Splits
    until: dict[str, dt.date]
    unit: str
    count: int
    groups: int
    simulated: bool
    caveats: tuple[str, ...]
    candidates: tuple[Candidate, ...]

    @property
    def exit_status(self) -> int:
        """0 to replace the served run, 4 if every candidate is worse, and otherwise 3."""
        if self.replacement is not None:
            return 0
        return 4 if all(candidate.verdict == "worse" for candidate in self.candidates) else 3

    @property
    def notes(self) -> list[str]:
        return [*format_until_note(self.until), *self.caveats]

    @property
    def formatted_confidence(self) -> str:
        return f"{100 * self.confidence:.3g} %"

    @property
    def conclusion(self) -> str:
        title = METRIC_TITLES[self.metric]
        for candidate in self.candidates:
            if candidate.run == self.replacement:
                reason = "higher" if candidate.verdict == "better" else f"at most {self.margin:g} lower"
                return f"Replace {self.served} with {candidate.run}: its {title} is {reason}."
        subject = "the candidate's" if len(self.candidates) == 1 else "every candidate's"
        if self.exit_status == 4:
            return f"Keep {self.served}: {subject} {title} is lower."
        criterion = f"at most {self.margin:g} lower" if self.margin else "higher"
        return f"Keep {self.served}: these data do not show that a candidate's {title} is {criterion}."

    def __str__(self) -> str:
        lines = []
        header = ["served", "candidate", "difference", f"{self.formatted_confidence} interval", ""]
        for candidate in self.candidates:
            rows: list[tuple[str, Difference]] = [
                (METRIC_TITLES[name], score) for name, score in candidate.scores.items()
            ]
            rows += [(f"F1 of {crop.name}", crop) for crop in candidate.classes]
            cells = [[name, *row.formatted_cells, row.get_verdict().replace("unclear", "")] for name, row in rows]
            lines += [f"{candidate.run} against {self.served}", format_text_table(["score", *header], cells), ""]
        sample_description = f"{self.count:,} {'simulated ' if self.simulated else ''}{self.unit}"
        return "\n".join(
            [
                *lines,
                f"On {sample_description} in {self.groups:,} spatial blocks or groups.",
                *self.notes,
                self.conclusion,
            ]
        )


def write_comparison(comparison: Comparison, dataset: Path, output_directory: Path) -> None:
    (output_directory / COMPARISON_FILE).write_text(comparison.model_dump_json(indent=2) + "\n", encoding="utf-8")
    rows: list[dict[str, object]] = []
    for candidate in comparison.candidates:
        rows += [{"run": candidate.run, "score": name, **dict(score)} for name, score in candidate.scores.items()]
        rows += [{"run": candidate.run, "score": "f1", **dict(crop)} for crop in candidate.classes]
    table = pd.DataFrame(rows, columns=["run", "score", "id", "name", "count", *Difference.model_fields], dtype=object)
    write_csv(table, output_directory / "differences.csv")
    write_page(
        "evaluation/compare.html",
        output_directory / "report.html",
        comparison=comparison,
        dataset=dataset,
        titles=METRIC_TITLES,
    )
