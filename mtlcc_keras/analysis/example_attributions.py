"""Gradients, attention weights and cell activations of a single tile or parcel."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd

from mtlcc_keras.analysis.examples import Sample
from mtlcc_keras.analysis.figure_writer import convert_to_plot_days
from mtlcc_keras.analysis.probe import Probe
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.errors import InputError

_DEFAULT_PARCEL_COUNT = 4
_DEFAULT_CELL_COUNT = 3


@dataclasses.dataclass(frozen=True)
class ExampleAttributions:
    """A `ProbeOutput` without the batch axis. Dates without a valid pixel are dropped, and invalid pixels are NaN.

    Attributes:
        received: By attention layer, `(dates, [pixels,] heads)`.
        matrices: By self-attention layer, `(heads, query, key)`.
    """

    id: str
    season: str
    dates: np.ndarray
    reflectance: np.ndarray
    cloudy: np.ndarray
    label: np.ndarray
    probabilities: np.ndarray
    gradient: np.ndarray | None
    received: dict[str, np.ndarray]
    matrices: dict[str, np.ndarray]
    cells: dict[str, dict[str, np.ndarray]]

    @classmethod
    def from_sample(cls, probe: Probe, sample: Sample) -> Self:
        """Run `probe` on a `sample` of one example."""
        output = probe(sample.inputs)
        valid = output.valid[0]
        is_valid_date = valid.reshape(len(valid), -1).any(axis=1)
        if not is_valid_date.any():
            raise InputError(f"Example {sample.id[0]} has no valid observation in the run's season. Choose another.")

        def mask_invalid(array: np.ndarray) -> np.ndarray:
            mask = np.expand_dims(valid, tuple(range(valid.ndim, array.ndim - 1)))
            return np.where(mask, array[0], np.float32(np.nan))[is_valid_date]

        return cls(
            id=str(sample.id[0]),
            season=str(sample.season[0]),
            dates=sample.dates[0, is_valid_date],
            reflectance=mask_invalid(sample.reflectance),
            cloudy=mask_invalid(sample.cloudy),
            label=sample.label[0],
            probabilities=output.probabilities[0],
            gradient=None if output.gradient is None else mask_invalid(output.gradient),
            received={title: mask_invalid(layer.received) for title, layer in output.attention.items()},
            matrices={
                title: matrices[:, is_valid_date][..., is_valid_date]
                for title, layer in output.attention.items()
                if (matrices := layer.compute_date_matrices(0)) is not None
            },
            cells={
                layer: {name: mask_invalid(values) for name, values in signals.items()}
                for layer, signals in output.cells.items()
            },
        )

    @property
    def is_tile(self) -> bool:
        return self.cloudy.ndim > 1

    @property
    def plot_days(self) -> np.ndarray:
        return convert_to_plot_days(self.dates)

    @property
    def prediction(self) -> np.ndarray:
        return np.where(self.probabilities.any(axis=-1), self.probabilities.argmax(axis=-1), UNLABELED)

    def average_pixels(self, array: np.ndarray) -> np.ndarray:
        """Return the mean over a tile's pixels, ignoring NaN. For a parcel, return `array` unchanged."""
        return np.ma.masked_invalid(array).mean(axis=(1, 2)).filled(np.nan) if self.is_tile else array

    def select_default_cells(self, layer: str, correlations: pd.DataFrame) -> list[int]:
        """Return the cell most correlated with clouds, then those whose final state has the most spatial variance."""
        final_state = list(self.cells[layer].values())[-1][-1, :, :, 0]
        by_variance = np.argsort(-np.nanstd(final_state, axis=(0, 1)))
        most_correlated = correlations.cell[correlations.layer == layer].head(1)
        return list(dict.fromkeys([*most_correlated.tolist(), *by_variance.tolist()]))[:_DEFAULT_CELL_COUNT]

    def list_arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield all arrays except `cells`, each with its key in the NPZ file."""
        for name in ("dates", "reflectance", "cloudy", "label", "probabilities", "gradient"):
            if (array := getattr(self, name)) is not None:
                yield name, array
        yield from ((f"received_{slugify_title(title)}", array) for title, array in self.received.items())
        yield from ((f"matrices_{slugify_title(title)}", array) for title, array in self.matrices.items())


def select_default_examples(sample: Sample, valid: np.ndarray) -> Sequence[int]:
    """Return the index of the tile with the most diverse classes, or of one parcel of each of the largest classes.

    Examples with cloudy observations are preferred.
    """
    has_clouds = (valid & (sample.cloudy == 1)).reshape(len(sample), -1).any(axis=1)
    indices = [index for index in np.argsort(~has_clouds, kind="stable").tolist() if valid[index].any()]
    if sample.label.ndim > 1:
        diversity = [np.sqrt(np.bincount(label[label != UNLABELED])).sum() for label in sample.label]
        return [max(indices, key=lambda index: (has_clouds[index], diversity[index]))]
    largest_classes = pd.Series(sample.label[indices]).value_counts().index[:_DEFAULT_PARCEL_COUNT]
    return [next(index for index in indices if sample.label[index] == label) for label in largest_classes]


def slugify_title(title: str) -> str:
    """Convert the title of a layer or stage for use in a file name or array key."""
    return title.replace(",", "").replace(" ", "_")
