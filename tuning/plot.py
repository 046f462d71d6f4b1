"""The plot of a search: validation kappa against the trial number and against each setting."""

import math

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from mtlcc_keras.reporting.figures import encode_figure_png, use_plot_style
from tuning.ranges import Choices, Range
from tuning.results import SearchResult

_MAX_COLUMNS = 4
_BEST_COLOR, _RECIPE_COLOR, _FAILED_COLOR = "#e69f00", "black", "#c0392b"


@use_plot_style()
def plot_search(result: SearchResult) -> bytes:
    """Return the content of `trials.png`."""
    setup, trials = result.search.setup, result.trials
    trials["length"] = trials.epochs if setup.method == "hyperband" else 0
    row_count = math.ceil(len(setup.space) / _MAX_COLUMNS)
    column_count = math.ceil(len(setup.space) / row_count)
    figure = Figure(figsize=(11, 3.6 + 2.3 * row_count))
    grid = figure.add_gridspec(row_count + 1, column_count, height_ratios=[1.5] + [1] * row_count)

    history_axes = figure.add_subplot(grid[0, :])
    running_best = trials.validation_kappa.cummax().ffill()
    history_axes.step(trials.trial, running_best, where="post", color=_BEST_COLOR, linewidth=1, label="best so far")
    promotions = [[trial.parent, trial.number] for trial in result.search.trials if trial.parent is not None]
    for index, pair in enumerate(promotions):
        label = None if index else "promoted"
        history_axes.plot(pair, trials.validation_kappa[pair], color="0.8", linewidth=0.8, zorder=0, label=label)
    _scatter_trials(history_axes, trials, trials.trial)
    history_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    title_suffix = ", simulated data" if result.simulated else ""
    title = f"{setup.recipe.model}, {setup.recipe.name} recipe, {setup.method} search{title_suffix}"
    history_axes.set(title=title, xlabel="trial", ylabel=f"kappa on {result.validation_labels:,} validation labels")

    for index, (name, value_range) in enumerate(setup.space.items()):
        row, column = divmod(index, column_count)
        panel = figure.add_subplot(grid[row + 1, column], sharey=history_axes)
        _scatter_trials(panel, trials, _configure_x_axis(panel, trials[name], value_range))
        panel.set(xlabel=name, ylabel=None if column else "kappa")
        panel.tick_params(labelleft=not column)
    figure.legend(*history_axes.get_legend_handles_labels(), loc="outside upper center", ncols=8, columnspacing=1)
    return encode_figure_png(figure)


def _configure_x_axis(panel: Axes, values: pd.Series, value_range: Range) -> pd.Series:
    """Set the scale and ticks of `panel` for `value_range`, and return the x coordinates of `values`."""
    if isinstance(value_range, Choices):
        categories = list(dict.fromkeys([*value_range.values, *values.dropna()]))
        panel.set_xticks(range(len(categories)), map(str, categories), rotation=90 if len(categories) > 6 else 0)
        panel.set_xlim(-0.5, len(categories) - 0.5)
        return values.map(categories.index, na_action="ignore").astype(float)
    if value_range.log:
        panel.set_xscale("log", nonpositive="mask")
        # The default tick labels are mathtext, which the plot style does not parse.
        ticks = LogLocator(numticks=4) if value_range.high / value_range.low > 30 else LogLocator(subs=(1, 2, 5))
        panel.xaxis.set(major_locator=ticks, minor_locator=NullLocator())
        panel.xaxis.set_major_formatter("{x:g}")
    else:
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=value_range.whole))
    panel.update_datalim([(value_range.low, 0), (value_range.high, 0)], updatey=False)
    return pd.to_numeric(values, errors="coerce")


def _scatter_trials(axes: Axes, trials: pd.DataFrame, x: pd.Series) -> None:
    """Plot kappa against `x`, with shorter Hyperband trials in lighter colors and failed trials on the x axis."""
    kappa, lengths = trials.validation_kappa, trials.length
    unique_lengths = sorted(set(lengths), reverse=True)
    for index, length in enumerate(unique_lengths):
        mask, color = lengths == length, matplotlib.colormaps["Blues"](0.9 - 0.8 * index / len(unique_lengths))
        label = f"{length} epochs" if length else "trial"
        axes.scatter(x[mask], kappa[mask], 26, color=color, label=label, zorder=10 - index)
    axes.margins(0.08, 0.1)
    if trials.status[0] == "completed":
        axes.axhline(kappa[0], color=_RECIPE_COLOR, linestyle=":", linewidth=0.8, zorder=0)
        axes.scatter(x[0], kappa[0], 90, marker="s", facecolors="none", edgecolors=_RECIPE_COLOR, label="recipe")
    best_index = trials["rank"].idxmin()
    label = f"best: trial {best_index}, {kappa[best_index]:.3f}"
    axes.scatter(
        x[best_index], kappa[best_index], 150, facecolors="none", edgecolors=_BEST_COLOR, linewidths=2, label=label
    )
    if (is_failed := trials.status == "failed").any():
        edge_transform = axes.get_xaxis_transform()
        axes.plot(
            x[is_failed],
            [0] * is_failed.sum(),
            "x",
            color=_FAILED_COLOR,
            transform=edge_transform,
            clip_on=False,
            label="failed",
        )
