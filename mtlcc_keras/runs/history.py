"""A run's `history.csv`."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mtlcc_keras.core.outputs import replace_atomically
from mtlcc_keras.runs.files import HISTORY_FILE


@dataclasses.dataclass
class Epoch:
    """One row. `seconds` is the time in training steps and their input; the last `best` one gives the weights."""

    epoch: int
    examples: int
    seconds: float
    loss: float
    learning_rate: float
    validation_loss: float
    validation_accuracy: float
    validation_kappa: float
    best: bool = True


def read_history(run_directory: Path) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO((run_directory / HISTORY_FILE).read_bytes()))


def get_best_epoch(history: pd.DataFrame) -> pd.Series:
    """Return the row that gave the run's weights."""
    return history[history.best].iloc[-1]


def write_history(epochs: Sequence[Epoch], run_directory: Path) -> None:
    columns = [field.name for field in dataclasses.fields(Epoch)]
    with replace_atomically(run_directory / HISTORY_FILE) as staging_path, staging_path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([columns, *(vars(epoch).values() for epoch in epochs)])
