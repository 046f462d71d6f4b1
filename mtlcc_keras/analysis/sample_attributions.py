"""Gradients, attention weights and features of a whole sample."""

import dataclasses
from collections import defaultdict
from typing import Self

import numpy as np
import pandas as pd

from mtlcc_keras.analysis.attention import Attention
from mtlcc_keras.analysis.examples import Sample
from mtlcc_keras.analysis.figure_writer import compute_bin_edges, compute_season_days
from mtlcc_keras.analysis.probe import Probe
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.models.date_limits import limit_batch_size

_PIXELS_PER_BATCH = 512
_PARCELS_PER_BATCH = 64


@dataclasses.dataclass(frozen=True)
class SampleAttributions:
    """The `ProbeOutput` of all batches of a sample.

    Attributes:
        gradient_magnitude: The absolute gradient times each band's spread, which makes the bands comparable.
        cell_correlations: The columns `layer`, `signal`, `cell` and `correlation` with the cloud labels, sorted by
            descending absolute correlation.
    """

    valid: np.ndarray
    gradient_magnitude: np.ndarray | None
    attention: dict[str, Attention]
    features: dict[str, np.ndarray]
    cell_correlations: pd.DataFrame


class CloudCorrelation:
    """Accumulates the Pearson correlation of each cell with the cloud labels over batches."""

    def __init__(self) -> None:
        self._counts = np.zeros(2)
        self._sums: np.ndarray | float = 0.0
        self._squared_sums: np.ndarray | float = 0.0

    def add_batch(self, values: np.ndarray, cloudy: np.ndarray) -> None:
        """Add `values` `(..., directions, cells)` and `cloudy` `(...)`, ignoring entries where either is NaN."""
        sums = []
        for cloud_label in (0, 1):
            rows = values[(cloudy == cloud_label) & ~np.isnan(values[..., 0, 0])].reshape(-1, values.shape[-1])
            self._counts[cloud_label] += len(rows)
            self._squared_sums += np.einsum("rc,rc->c", rows, rows, dtype=np.float64)
            sums.append(rows.sum(axis=0, dtype=np.float64))
        self._sums += np.array(sums)

    def compute_coefficients(self) -> np.ndarray:
        """Return one coefficient per cell: NaN for a constant cell, or if only one cloud label occurs."""
        sums, total_count = np.asarray(self._sums), self._counts.sum()
        with np.errstate(divide="ignore", invalid="ignore"):
            clear_mean, cloudy_mean = sums / self._counts[:, None]
            variance = self._squared_sums / total_count - (sums.sum(axis=0) / total_count) ** 2
            variance = np.where(variance > 1e-12, variance, np.nan)
            return (cloudy_mean - clear_mean) * np.sqrt(self._counts.prod() / variance) / total_count


def compute_sample_attributions(probe: Probe, sample: Sample, band_spread: np.ndarray) -> SampleAttributions:
    """Run `probe` on `sample` in batches. `band_spread` is in the units of the reflectance."""
    batch_size = max(1, _PIXELS_PER_BATCH // sample.label[0].size) if sample.label.ndim > 1 else _PARCELS_PER_BATCH
    batch_size = limit_batch_size(probe.model, batch_size, sample.dates.shape[1])
    outputs = []
    correlations = defaultdict[tuple[str, str], CloudCorrelation](CloudCorrelation)
    with track_progress("Computing attributions", len(sample)) as advance:
        for start in range(0, len(sample), batch_size):
            batch = sample[start : start + batch_size]
            output = probe(batch.inputs)
            for layer, signals in output.cells.items():
                for signal, values in signals.items():
                    correlations[layer, signal].add_batch(values, np.where(output.valid, batch.cloudy, np.nan))
            attention = {title: Attention(full.received, full.uniform) for title, full in output.attention.items()}
            outputs.append(dataclasses.replace(output, attention=attention, cells={}))
            advance(len(batch))
    rows = [
        (*key, cell, coefficient)
        for key, correlation in correlations.items()
        for cell, coefficient in enumerate(correlation.compute_coefficients())
    ]
    cell_correlations = pd.DataFrame(rows, columns=["layer", "signal", "cell", "correlation"]).dropna()
    gradients = [output.gradient for output in outputs if output.gradient is not None]
    return SampleAttributions(
        np.concatenate([output.valid for output in outputs]),
        np.abs(np.concatenate(gradients)) * band_spread if gradients else None,
        {
            title: Attention(
                np.concatenate([output.attention[title].received for output in outputs]),
                np.concatenate([output.attention[title].uniform for output in outputs]),
            )
            for title in outputs[0].attention
        },
        {title: np.concatenate([output.features[title] for output in outputs]) for title in outputs[0].features},
        cell_correlations.sort_values("correlation", key=abs, ascending=False, ignore_index=True),
    )


@dataclasses.dataclass(frozen=True)
class SeasonalGradient:
    """The mean gradient magnitude in bins of days, after normalizing each pixel or parcel to a mean of 1.

    Attributes:
        edges: The bin edges, in days since the start of the season.
        by_band: `(bands, bins)`, NaN for a bin without observations.
        by_class: `(classes, bins)`, by true class.
    """

    edges: np.ndarray
    by_band: np.ndarray
    by_class: np.ndarray

    @classmethod
    def from_sample(
        cls,
        sample: Sample,
        valid: np.ndarray,
        gradient_magnitude: np.ndarray,
        class_count: int,
        calendar: SeasonCalendar,
    ) -> Self:
        """`valid` and `gradient_magnitude` are the attributes of the `SampleAttributions` of `sample`."""
        mean = gradient_magnitude.mean(axis=-1).sum(axis=1) / np.maximum(valid.sum(axis=1), 1)
        example, date, *pixel = indices = np.nonzero(valid & (mean > 0)[:, None])
        normalized = pd.DataFrame(gradient_magnitude[indices] / mean[example, *pixel][:, None])
        days = compute_season_days(sample.dates, sample.season_year, calendar)[example, date]
        edges = compute_bin_edges(days)
        bin_indices, all_bins = np.digitize(days, edges) - 1, range(len(edges) - 1)
        by_class = normalized.mean(axis=1).groupby([sample.label[example, *pixel], bin_indices]).mean().unstack()
        return cls(
            edges,
            normalized.groupby(bin_indices).mean().reindex(all_bins).to_numpy().T,
            by_class.reindex(index=range(class_count), columns=all_bins).to_numpy(),
        )
