"""Writing the HTML page of a dataset, with its figures and tables."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from mtlcc_keras.analysis.dataset_statistics import DatasetStatistics, compute_dataset_statistics
from mtlcc_keras.analysis.figure_writer import (
    FIGURE_WIDTH,
    FigureWriter,
    compute_bin_edges,
    format_season_axis,
    number_class_names,
    truncate_text,
)
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.seasons import decode_date
from mtlcc_keras.datasets.metadata import DatasetMetadata, read_metadata
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.reporting.figures import use_plot_style
from mtlcc_keras.reporting.pages import write_page
from mtlcc_keras.reporting.tables import write_csv

_SPLIT_COLORS = {"train": "#4477aa", "validation": "#eeaa33", "test": "#aa3377"}
_CURVES_PER_ROW = 4
_NESTED_TILE_SCALE = 0.6

_PAGE_FILE = "dataset.html"


@use_plot_style()
def plot_class_counts(metadata: DatasetMetadata, unit: str) -> Figure:
    """Plot the label count of each class by split, and the split percentages, which stay visible for rare classes."""
    rows = np.arange(len(metadata.classes))
    figure = Figure(figsize=(FIGURE_WIDTH, 1.1 + 0.22 * len(rows)))
    count_axes, percent_axes = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    total, left = np.maximum(sum(split.class_counts for split in metadata.splits.values()), 1), np.zeros(len(rows))
    for name, split in metadata.splits.items():
        count_axes.barh(rows, split.class_counts, left=left, color=_SPLIT_COLORS[name], label=name)
        percent_axes.barh(rows, 100 * split.class_counts / total, left=100 * left / total, color=_SPLIT_COLORS[name])
        left = left + split.class_counts
    count_axes.set_yticks(rows, map(truncate_text, number_class_names(metadata.classes)), size=9)
    count_axes.set(xlabel=f"labeled {unit}", ylim=(len(rows) - 0.4, -0.6))
    count_axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))
    percent_axes.set(xlabel="% of the class", xlim=(0, 100))
    figure.legend(loc="outside upper center", ncols=len(metadata.splits))
    return figure


@use_plot_style()
def plot_dates(statistics: DatasetStatistics, kind: str) -> Figure:
    """Plot one row per season and one bar per date, scaled by the fraction of examples that have the date."""
    sizes = statistics.examples.season.value_counts()
    figure = Figure(figsize=(FIGURE_WIDTH, 1 + 0.4 * len(sizes)))
    axes = figure.add_subplot(ylabel="season", title=f"Dates. The bar height is the fraction of {kind} with that date")
    names = []
    for row, (season, dates) in enumerate(statistics.dates.groupby("season")):
        heights = 0.8 * (dates.examples / sizes[season]).clip(0.04, 1)
        axes.vlines(dates.day, row + 0.4, row + 0.4 - heights, color=_SPLIT_COLORS["train"])
        names.append(f"{truncate_text(season)} ({len(dates)} dates)")
    axes.set_yticks(range(len(names)), names, size=9)
    axes.set_ylim(len(names) - 0.5, -0.5)
    format_season_axis(axes, statistics.calendar, 18)
    return figure


@use_plot_style()
def plot_class_curves(means: pd.DataFrame, classes: Sequence[CropClass], statistics: DatasetStatistics) -> Figure:
    """Plot one panel per column (class) of `means`, whose index is the day. The other classes are gray."""
    column_count = min(len(means.columns), _CURVES_PER_ROW)
    row_count = -(-len(means.columns) // column_count)
    figure = Figure(figsize=(FIGURE_WIDTH, 0.4 + row_count * (1.7 if row_count > 1 else 2.8)))
    figure.supylabel(f"mean {truncate_text(statistics.quantity)}", size=10)
    names, colors = number_class_names(classes), assign_class_colors(classes)
    interpolated = means.interpolate("index", limit_area="inside")
    for index, (label, curve) in enumerate(means.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.plot(interpolated.index, interpolated.to_numpy(), color="0.88", linewidth=0.7)
        axes.plot(curve.dropna(), ".-", color=np.array(colors[label]) * 0.85 / 255, linewidth=1.8)
        axes.set_title(truncate_text(names[label]), size=9)
        axes.tick_params(labelsize=8, labelleft=index % column_count == 0)
        format_season_axis(axes, statistics.calendar, 24 // column_count)
    return figure


@use_plot_style()
def plot_split_map(statistics: DatasetStatistics) -> Figure:
    """Plot parcels as points and tiles as polygons. The copies of a tile in several splits are nested."""
    examples = statistics.examples.dropna(subset=["lon", "lat"]).drop_duplicates(["lon", "lat", "split"])
    scales = _NESTED_TILE_SCALE ** examples.groupby(["lon", "lat"]).cumcount()
    figure = Figure(figsize=(8, 7))
    axes = figure.add_subplot(xlabel="longitude", ylabel="latitude")
    for split, rows in examples.groupby("split", sort=False):
        outlines, color = statistics.outlines[rows.index], _SPLIT_COLORS[split]
        if outlines.shape[1] > 1:
            centers = outlines.mean(axis=1, keepdims=True)
            outlines = centers + (outlines - centers) * scales[rows.index].to_numpy()[:, None, None]
            axes.add_collection(PolyCollection(list(outlines), color=color, linewidths=0.8))
        else:
            axes.scatter(rows.lon, rows.lat, s=np.clip(20_000 / len(examples), 1, 25), color=color, linewidths=0)
    axes.autoscale_view()
    axes.set_aspect(1 / np.cos(np.radians(statistics.examples.lat.mean())), adjustable="datalim")
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(nbins=6)
    splits = examples.split.unique()
    handles = [Patch(color=_SPLIT_COLORS[split]) for split in splits]
    figure.legend(handles, splits, loc="outside upper center", ncols=3)
    return figure


def draw_dataset(dataset: Path | str, out: Path | str, *, overwrite: bool = False) -> Path:
    """Plot a dataset's class counts, dates, mean NDVI curves and splits, and return the path of the HTML page.

    The directory `out` also receives the figures as PNG files and their data as CSV files.

    Args:
        dataset: A directory from `prepare`.
        out: The output directory.
        overwrite: Whether to replace an existing page in `out`.

    Returns:
        The path of the HTML page.

    Raises:
        InputError: If `dataset` cannot be read, or `out` exists.

    Example:
        ```python
        page = mtlcc_keras.draw_dataset("dataset", "figures")
        ```
    """
    dataset, out = as_path(dataset), as_path(out)
    metadata = read_metadata(dataset)
    unit = "pixels" if metadata.kind == "tiles" else "parcels"
    names = np.array([crop.name for crop in metadata.classes])
    counts = pd.DataFrame({name: split.class_counts for name, split in metadata.splits.items()})
    with stage_output(out, overwrite, _PAGE_FILE, inputs=[dataset]) as staging_directory, use_plot_style():
        statistics, writer = (
            compute_dataset_statistics(dataset, metadata),
            FigureWriter(staging_directory, metadata.simulated),
        )
        figures = {"classes": plot_class_counts(metadata, unit), "dates": plot_dates(statistics, metadata.kind)}
        edges = compute_bin_edges(statistics.dates.day.to_numpy())
        means = _bin_curves(statistics.curves, edges)
        if len(means):
            figures["curves"] = plot_class_curves(means["mean"].unstack("label"), metadata.classes, statistics)
        if located_count := len(statistics.examples.dropna(subset=["lon", "lat"])):
            figures["splits"] = plot_split_map(statistics)
        curves = means.reset_index().rename(columns={"label": "class"})
        tables = {
            "classes": pd.DataFrame([dict(crop) for crop in metadata.classes]).join(counts),
            "dates": statistics.dates.assign(
                date=[decode_date(number).isoformat() for number in statistics.dates.date]
            ),
            "curves": curves.assign(**{"class": names[curves["class"]]}),
            "examples": statistics.examples,
        }
        for name, table in tables.items():
            write_csv(table, staging_directory / f"{name}.csv")
        write_page(
            "analysis/dataset.html",
            staging_directory / _PAGE_FILE,
            dataset=dataset,
            metadata=metadata,
            statistics=statistics,
            unit=unit,
            class_names=number_class_names(metadata.classes),
            colors=assign_class_colors(metadata.classes),
            counts=counts.to_numpy(),
            bin_days=edges[1] - edges[0],
            unlocated_count=len(statistics.examples) - located_count,
            figures={name: writer.write_figure(name, figure) for name, figure in figures.items()},
        )
    return out / _PAGE_FILE


def _bin_curves(curves: pd.DataFrame, edges: np.ndarray) -> pd.DataFrame:
    """Return the `mean` and the observation `count`, indexed by class and by the mean day of each bin."""
    table = curves.reset_index()
    bin_days = table.day.groupby(np.digitize(table.day, edges)).transform("mean").round().astype(int)
    sums = table.groupby(["label", bin_days])[["sum", "count"]].sum()
    return pd.DataFrame({"mean": sums["sum"] / sums["count"], "count": sums["count"].astype(int)})
