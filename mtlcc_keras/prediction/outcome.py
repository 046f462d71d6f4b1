"""The summary of a prediction."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.reporting.tables import format_text_table


def format_title(title: str, simulated: bool) -> str:
    """Return `title` for display, with a prefix if the data are `simulated`."""
    return f"Simulated: {title}" if simulated else title


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The summary of a finished prediction. `str()` returns the text that the command prints.

    Attributes:
        title: The product and the dates from which it was predicted.
        files: The written files, with the main output first.
        unit: The unit of `counts`, such as pixels.
        counts: The number of predictions for each of `classes`.
        notes: The counts of dropped inputs and of missing labels.
        simulated: Whether the input or the run's training data are simulated.
    """

    title: str
    files: Sequence[Path]
    unit: str
    classes: Sequence[CropClass]
    counts: Sequence[int]
    notes: Mapping[str, int]
    simulated: bool = False

    def __str__(self) -> str:
        rows = [[str(crop.id), crop.name, count] for crop, count in zip(self.classes, self.counts, strict=True)]
        return "\n".join(
            [
                format_title(self.title, self.simulated),
                format_text_table(["id", "class", self.unit], rows),
                *(f"Note: {count:,} {note}" for note, count in self.notes.items() if count),
                *([f"Wrote {', '.join(str(path) for path in self.files)}"] if self.files else []),
            ]
        )
