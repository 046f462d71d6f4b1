"""Time-series figures of one example: reflectance, gradient and attention weights."""

from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from mtlcc_keras.analysis.example_attributions import ExampleAttributions
from mtlcc_keras.analysis.figure_writer import (
    FIGURE_WIDTH,
    compute_date_edges,
    format_date_axis,
    truncate_text,
    wrap_text,
)
from mtlcc_keras.core.bands import REFLECTANCE_SCALE, is_sentinel2
from mtlcc_keras.core.seasons import decode_date
from mtlcc_keras.reporting.figures import use_plot_style

_HEADS_PER_ROW = 4
_MAX_GRAPH_EDGES = 600
_CLOUD_COLOR, _CLEAR_COLOR = "0.6", "seagreen"


def draw_date_background(axes: Axes, example: ExampleAttributions) -> None:
    """Set the x axis to the example's dates and shade the cloudy dates, for a tile by its cloud fraction."""
    date_edges, cloud_fraction = compute_date_edges(example.plot_days), example.average_pixels(example.cloudy)
    for date in np.flatnonzero(cloud_fraction > 0):
        axes.axvspan(
            *date_edges[date : date + 2], color="0.5", alpha=0.3 * float(cloud_fraction[date]), linewidth=0, zorder=0
        )
    axes.set_xlim(date_edges[0], date_edges[-1])
    format_date_axis(axes)


def add_side_legend(axes: Axes, row_count: int) -> None:
    """Add a legend to the right of `axes`, with at most `row_count` entries per column."""
    labels = [str(line.get_label()) for line in axes.lines]
    column_count = -(-len(labels) // row_count)
    axes.legend(
        axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), ncols=column_count, fontsize=8, columnspacing=1
    )


def _draw_series(axes: Axes, example: ExampleAttributions, bands: Sequence[str]) -> None:
    colors = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, len(bands)))
    for band, values, color in zip(bands, example.average_pixels(example.reflectance).T, colors, strict=True):
        values = values / (REFLECTANCE_SCALE if is_sentinel2(band) else 1)
        axes.plot(
            example.plot_days, values, ".-", color=color, linewidth=1, markersize=3, label=truncate_text(band, 12)
        )
    axes.set_ylabel("reflectance" if all(map(is_sentinel2, bands)) else "value")
    draw_date_background(axes, example)
    add_side_legend(axes, 7)


@use_plot_style()
def plot_gradient(example: ExampleAttributions, bands: Sequence[str], band_spread: np.ndarray, title: str) -> Figure:
    """Plot the series and, if available, the gradient: signed for a parcel, as the mean magnitude for a tile."""
    heights = [2.1] if example.gradient is None else [2.1, 1.0, 0.5 + 0.13 * len(bands)]
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights) + 0.6))
    series_axes, *lower_axes = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    series_axes.set_title(wrap_text(title), size=11)
    _draw_series(series_axes, example, bands)
    if example.gradient is None:
        return figure
    total_axes, band_axes = lower_axes
    gradient = example.average_pixels(np.abs(example.gradient) if example.is_tile else example.gradient) * band_spread
    total_axes.bar(
        example.plot_days,
        np.abs(gradient).sum(axis=1),
        0.7 * np.median(np.diff(compute_date_edges(example.plot_days))),
        color="0.15",
    )
    total_axes.set_ylabel("|gradient|,\nall bands")
    draw_date_background(total_axes, example)
    limit = np.abs(gradient).max() or 1
    style = {"cmap": "Purples", "vmin": 0} if example.is_tile else {"cmap": "RdBu_r", "vmin": -limit}
    mesh = band_axes.pcolormesh(
        compute_date_edges(example.plot_days), np.arange(len(bands) + 1) - 0.5, gradient.T, vmax=limit, **style
    )
    band_axes.set_yticks(range(len(bands)), [truncate_text(band, 12) for band in bands], size=8)
    band_axes.invert_yaxis()
    label = "|gradient|" if example.is_tile else "gradient"
    figure.colorbar(mesh, band_axes.inset_axes((1.015, 0, 0.012, 1)), label=label, format="%.2g")
    return figure


@use_plot_style()
def plot_received_attention(
    example: ExampleAttributions, bands: Sequence[str], other_runs: Mapping[str, ExampleAttributions], title: str
) -> Figure:
    """Plot each head's attention weight per date. `other_runs` has the same example's attributions by model name."""
    panels = [
        (f"{name}{layer}", attributions, received)
        for name, attributions in {"": example, **{f"{name}: ": other for name, other in other_runs.items()}}.items()
        for layer, received in attributions.received.items()
    ]
    height, legend_rows = (1.15, 4) if len(panels) > 2 else (1.8, 7)
    heights = [1.8] + [height] * len(panels)
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights) + 0.6))
    series_axes, *lower_axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    series_axes.set_title(wrap_text(title), size=11)
    _draw_series(series_axes, example, bands)
    for axes, (name, attributions, received) in zip(lower_axes, panels, strict=True):
        if (head_count := received.shape[-1]) > len(matplotlib.rcParams["axes.prop_cycle"]):
            axes.set_prop_cycle(color=matplotlib.colormaps["turbo"](np.linspace(0, 1, head_count)))
        for head, weights in enumerate(attributions.average_pixels(received).T, 1):
            axes.plot(attributions.plot_days, weights, ".-", linewidth=1, markersize=3, label=f"head {head}")
        axes.set_title(truncate_text(name, 90), loc="left", size=9, pad=2)
        axes.set(ylim=(0, None), ylabel="share")
        draw_date_background(axes, example)
        if head_count > 1:
            add_side_legend(axes, legend_rows)
    return figure


@use_plot_style()
def plot_attention_matrices(example: ExampleAttributions, layer: str, title: str) -> Figure:
    """Plot each head's attention matrix, and below it the same weights as a bipartite graph of the dates."""
    matrices, date_count = example.matrices[layer], len(example.dates)
    row_count = -(-len(matrices) // _HEADS_PER_ROW)
    column_count = -(-len(matrices) // row_count)
    figure = Figure(figsize=(FIGURE_WIDTH * max(column_count, 2) / _HEADS_PER_ROW, 4.2 * row_count + 0.4))
    figure.suptitle(wrap_text(f"{title}: {layer}", 27 * max(column_count, 2)), size=11)
    grid = figure.add_gridspec(2 * row_count, column_count, height_ratios=[1.7, 1] * row_count)
    ticks = np.unique(np.linspace(0, date_count - 1, 4).round().astype(int))
    labels = [decode_date(date).strftime("%d %b\n%Y") for date in example.dates[ticks]]
    for head, matrix in enumerate(matrices):
        row, column = divmod(head, column_count)
        axes = figure.add_subplot(grid[2 * row, column])
        axes.imshow(matrix, cmap="magma_r", vmin=0, aspect="auto", interpolation="nearest")
        axes.set_title(f"head {head + 1}, maximum {matrix.max():.2f}", size=9)
        axes.set_xticks(ticks, labels, size=8)
        axes.set_yticks(ticks, labels if column == 0 else [], size=8)
        graph_axes = figure.add_subplot(grid[2 * row + 1, column], xlim=axes.get_xlim(), ylim=(-0.1, 1.1), xticks=[])
        _draw_graph(graph_axes, matrix, example.cloudy)
        graph_axes.set_yticks([0, 1], ["query", "key"] if column == 0 else [], size=8)
        axes.set_ylabel("query" if column == 0 else "", size=8)
    return figure


def _draw_graph(axes: Axes, matrix: np.ndarray, cloudy: np.ndarray) -> None:
    queries, keys = np.unravel_index(np.argsort(matrix, axis=None)[-_MAX_GRAPH_EDGES:], matrix.shape)
    segments = [[(key, 1), (query, 0)] for key, query in zip(keys, queries, strict=True)]
    opacity = matrix[queries, keys] / matrix.max() * min(1, 15 / len(matrix) + 0.1)
    axes.add_collection(LineCollection(segments, colors="indigo", alpha=opacity, linewidths=0.8))
    for level in (0, 1):
        node_coordinates = np.arange(len(matrix)), np.full(len(matrix), level)
        size = min(16, (150 / len(matrix)) ** 2 + 2)
        axes.scatter(
            *node_coordinates,
            size,
            np.where(cloudy == 0, _CLEAR_COLOR, np.where(cloudy == 1, _CLOUD_COLOR, "black")),
            lw=0,
            zorder=3,
        )
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
