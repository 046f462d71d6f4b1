"""Figures of the whole sample: the seasonal gradient, the cloud test and the feature embeddings."""

from collections.abc import Mapping, Sequence

import matplotlib.patheffects
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from mtlcc_keras.analysis.figure_writer import FIGURE_WIDTH, format_season_axis, number_class_names, truncate_text
from mtlcc_keras.analysis.result import CloudShare
from mtlcc_keras.analysis.sample_attributions import SeasonalGradient
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.reporting.figures import use_plot_style

_STAGES_PER_ROW = 3
_ANNOTATION_SIZE = (0.07, 0.05)
"""The width and height of a class number, as fractions of the panel."""


@use_plot_style()
def plot_seasonal_gradient(
    gradient: SeasonalGradient, bands: Sequence[str], classes: Sequence[CropClass], calendar: SeasonCalendar
) -> Figure:
    class_indices = np.flatnonzero(~np.isnan(gradient.by_class).all(axis=1))
    panels = {
        "By band": (gradient.by_band, bands),
        "By true class": (
            gradient.by_class[class_indices],
            [number_class_names(classes)[index] for index in class_indices],
        ),
    }
    panels = {title: panel for title, panel in panels.items() if len(panel[1])}
    heights = [0.4 + 0.18 * len(names) for _, names in panels.values()]
    figure = Figure(figsize=(FIGURE_WIDTH, sum(heights) + 0.9))
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    norm = PowerNorm(0.6, 0, max(np.nanquantile(values, 0.99) for values, _ in panels.values() if values.size))
    for axes, (title, (values, names)) in zip(grid, panels.items(), strict=True):
        mesh = axes.pcolormesh(gradient.edges, np.arange(len(names) + 1) - 0.5, values, cmap="Purples", norm=norm)
        axes.set(ylim=(len(names) - 0.5, -0.5), facecolor="#f6ecd5")
        axes.set_title(title, loc="left", size=10)
        axes.set_yticks(range(len(names)), [truncate_text(name) for name in names], size=8)
        format_season_axis(axes, calendar, 18)
    figure.colorbar(mesh, ax=grid, label="|gradient|, 1 if uniform", shrink=min(1, 3 / sum(heights)), pad=0.01)
    return figure


@use_plot_style()
def plot_cloud_shares(shares: Sequence[CloudShare]) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(shares)))
    axes = figure.add_subplot(xlabel="ratio: share on cloudy dates / share if uniform")
    axes.axvline(1, color="grey", linestyle=":")
    for row, share in enumerate(shares):
        axes.plot([share.low, share.high], [row, row], color="0.6")
        axes.plot(share.untrained, row, "x", color="0.6", markersize=5)
        axes.plot(share.ratio, row, "o", color="indigo" if share.head else "firebrick", markersize=5)
    names = [f"{share.name}, head {share.head}" if share.head else share.name for share in shares]
    axes.set_yticks(range(len(shares)), names, size=9)
    figure.legend([axes.lines[-1], axes.lines[-2]], ["this run", "untrained"], loc="outside upper center", ncols=2)
    axes.set(xlim=(0, max(axes.get_xlim()[1], 1.2)), ylim=(len(shares) - 0.5, -0.5))
    return figure


@use_plot_style()
def plot_embeddings(
    coordinates_by_stage: Mapping[str, np.ndarray], labels: np.ndarray, classes: Sequence[CropClass], method: str
) -> Figure:
    """Plot one panel per stage, and annotate a central point of each class with the class number."""
    column_count = min(
        len(coordinates_by_stage),
        _STAGES_PER_ROW + (len(coordinates_by_stage) in (4, 7, 8) or len(coordinates_by_stage) > 9),
    )
    row_count = -(-len(coordinates_by_stage) // column_count)
    figure = Figure(figsize=(FIGURE_WIDTH, row_count * min(FIGURE_WIDTH / column_count, 4) * 0.9 + 0.3))
    figure.suptitle(method, size=11)
    colors = np.array(assign_class_colors(classes))[labels] / 255
    text_outline = [matplotlib.patheffects.withStroke(linewidth=2.5, foreground="white")]
    for panel_number, (stage, coordinates) in enumerate(coordinates_by_stage.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number, xticks=[], yticks=[])
        xs, ys = coordinates.T
        axes.scatter(xs, ys, s=np.clip(5000 / len(coordinates), 9, 40), c=colors, edgecolors="0.3", linewidths=0.2)
        axes.set_title(stage, size=10)
        axes.spines[:].set(visible=True, color="0.8")
        for label, (x, y) in _position_annotations(coordinates, labels).items():
            axes.annotate(
                str(label + 1),
                (x, y),
                (2, 2),
                textcoords="offset points",
                size=8,
                path_effects=text_outline,
                in_layout=False,
            )
    return figure


def _position_annotations(coordinates: np.ndarray, labels: np.ndarray) -> dict[int, np.ndarray]:
    """Return for each class the most central point of its inner half that overlaps no earlier annotation, if any."""
    scaled = coordinates / np.ptp(coordinates, axis=0).clip(1e-30)
    point_by_label: dict[int, int] = {}
    for label in np.unique(labels).tolist():
        class_points = np.flatnonzero(labels == label)
        distances = np.linalg.norm(scaled[class_points] - np.median(scaled[class_points], axis=0), axis=1)
        central_points = class_points[np.argsort(distances)][: len(class_points) // 2 + 1]
        offsets = np.abs(scaled[central_points, None] - scaled[list(point_by_label.values())])
        overlaps = (offsets < _ANNOTATION_SIZE).all(axis=2).any(axis=1)
        if not overlaps.all():
            point_by_label[label] = central_points[overlaps.argmin()]
    return {label: coordinates[point] for label, point in point_by_label.items()}
