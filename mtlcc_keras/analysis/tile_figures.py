"""Figures of one tile: rows of per-date maps below its true-color images."""

import dataclasses
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, SubFigure

from mtlcc_keras.analysis.attention import normalize_weights
from mtlcc_keras.analysis.example_attributions import ExampleAttributions
from mtlcc_keras.analysis.figure_writer import FIGURE_WIDTH, truncate_text, wrap_text
from mtlcc_keras.analysis.series_figures import add_side_legend, draw_date_background
from mtlcc_keras.core.seasons import decode_date
from mtlcc_keras.reporting.colors import render_true_color, select_composite_bands
from mtlcc_keras.reporting.figures import use_plot_style

MAX_PLOTTED_DATES = 20
_STRIP_WIDTH = FIGURE_WIDTH - 2.3
_MAX_IMAGE_SIZE = 0.8
_BACKGROUND_COLOR = "#d9cfb6"
"""The color of gaps and missing pixels, which must differ from the white of clouds."""


@dataclasses.dataclass(frozen=True)
class _ImageRow:
    """`values` are `(dates, rows, columns)`, and `low` and `high` are the limits of the colormap."""

    name: str
    values: np.ndarray
    colormap: str
    low: float
    high: float


@use_plot_style()
def plot_attribution_maps(
    example: ExampleAttributions, bands: Sequence[str], band_spread: np.ndarray, title: str
) -> Figure:
    """Plot the gradient share and each head's attention weight for each pixel and date."""
    maps = (
        {} if example.gradient is None else {"share of |gradient|": _normalize_gradient(example.gradient * band_spread)}
    )
    for layer, received in example.received.items():
        maps |= {
            f"{truncate_text(layer, 14)}, head {head + 1}": received[..., head] for head in range(received.shape[-1])
        }
    rows = [_ImageRow(name, values, "Purples", 0, np.nanquantile(values, 0.995) or 1) for name, values in maps.items()]
    figure = Figure(
        figsize=(min(FIGURE_WIDTH, 2.5 + _MAX_IMAGE_SIZE * len(example.dates)), _compute_height(example, rows))
    )
    _draw_strips(figure, example, bands, rows, title)
    return figure


@use_plot_style()
def plot_cell(example: ExampleAttributions, bands: Sequence[str], layer: str, cell: int, title: str) -> Figure:
    """Plot one cell's gates and states as maps, and below them their spatial means for all dates."""
    rows = list(_make_cell_rows(example, layer, cell))
    heights = [_compute_height(example, rows), 2.0]
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights)))
    map_figure, curve_figure = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    _draw_strips(map_figure, example, bands, rows, f"{title}: cell {cell} of {layer}")
    axes = curve_figure.add_subplot(ylabel="mean over the tile")
    for row in rows:
        axes.plot(
            example.plot_days, example.average_pixels(row.values), ".-", linewidth=1, markersize=3, label=row.name
        )
    draw_date_background(axes, example)
    add_side_legend(axes, 8)
    return figure


def _normalize_gradient(gradient: np.ndarray) -> np.ndarray:
    """Normalize each pixel over its dates. Otherwise the few low-confidence pixels would dominate the color scale."""
    magnitude = np.abs(gradient)
    return np.where(np.isnan(magnitude).all(axis=-1), np.nan, normalize_weights(np.nansum(magnitude, axis=-1), axis=0))


def _make_cell_rows(example: ExampleAttributions, layer: str, cell: int) -> Iterator[_ImageRow]:
    signals = example.cells[layer]
    for name, values in signals.items():
        values, title = values[..., cell], name.replace("_", " ")
        if name.endswith("_gate"):
            yield _ImageRow(title, values[..., 0], "viridis", 0, 1)
            continue
        limit = np.nanmax(np.abs(values)) or 1
        yield _ImageRow(title, values[..., 0], "RdBu_r", -limit, limit)
        if name == list(signals)[-1] and values.shape[-1] > 1:
            yield _ImageRow(f"{title}, backward", values[..., 1], "RdBu_r", -limit, limit)


def _select_date_indices(example: ExampleAttributions) -> np.ndarray:
    return np.unique(np.linspace(0, len(example.dates) - 1, MAX_PLOTTED_DATES).round().astype(int))


def _has_cloud_labels(example: ExampleAttributions) -> bool:
    return not np.isnan(example.cloudy).all()


def _compute_height(example: ExampleAttributions, rows: Sequence[_ImageRow]) -> float:
    image_size = min(_STRIP_WIDTH / len(_select_date_indices(example)), _MAX_IMAGE_SIZE)
    return (len(rows) + 1 + _has_cloud_labels(example)) * (image_size + 0.07) + 0.75


def _draw_strips(
    figure: Figure | SubFigure, example: ExampleAttributions, bands: Sequence[str], rows: list[_ImageRow], title: str
) -> None:
    date_indices, size = _select_date_indices(example), example.cloudy.shape[-1]
    gap = max(1, size // 12)
    rows = [_ImageRow("cloud", example.cloudy, "Greys", -0.15, 1.5)] * _has_cloud_labels(example) + rows
    figure.suptitle(wrap_text(title), size=11)
    top_axes, *lower_axes = figure.subplots(len(rows) + 1, squeeze=False)[:, 0]
    images_by_axes = {
        top_axes: (
            truncate_text(select_composite_bands(bands)[1], 22),
            render_true_color(example.reflectance, bands)[date_indices],
        )
    }
    for axes, row in zip(lower_axes, rows, strict=True):
        scale = ScalarMappable(Normalize(row.low, row.high), matplotlib.colormaps[row.colormap])
        images_by_axes[axes] = (
            row.name,
            scale.cmap(scale.norm(np.ma.masked_invalid(row.values[date_indices])), bytes=True),
        )
        if row.name != "cloud":
            color_bar = figure.colorbar(scale, axes.inset_axes((1.004, 0.12, 0.008, 0.76)))
            color_bar.set_ticks([row.low, row.high], labels=[f"{row.low:.2g}", f"{row.high:.2g}"], size=7)
    for axes, (name, images) in images_by_axes.items():
        strip = np.hstack(list(np.pad(images, [(0, 0), (0, 0), (0, gap), (0, 0)])))
        axes.imshow(strip[:, :-gap], interpolation="nearest")
        axes.set_ylabel(name, rotation=0, ha="right", va="center", size=9)
        axes.set(xticks=[], yticks=[], facecolor=_BACKGROUND_COLOR)
        axes.spines[:].set_visible(False)
    labels = [decode_date(date).strftime("%d %b\n%Y") for date in example.dates[date_indices]]
    top_axes.set_xticks(np.arange(len(date_indices)) * (size + gap) + (size - 1) / 2, labels, size=7.5)
    top_axes.tick_params(labeltop=True, labelbottom=False, length=0)
