"""Writing a page's figures and arrays, and formatting labels and date axes."""

import datetime as dt
import textwrap
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import SeasonCalendar, decode_date
from mtlcc_keras.imagery.legend import replace_control_characters
from mtlcc_keras.layers.observations import count_days_since
from mtlcc_keras.reporting.figures import encode_figure_png

FIGURE_WIDTH = 11.5
_MAX_LABEL_WIDTH = 30
_MIN_BIN_DAYS = 10
_SINGLE_DATE_MARGIN_DAYS = 5


class FigureWriter:
    """Writes `figures/NAME.png` and `arrays/NAME.npz` to `output_directory`. Figures of simulated data are labeled."""

    def __init__(self, output_directory: Path, simulated: bool) -> None:
        self.figure_names: list[str] = []
        self._output_directory = output_directory
        self._simulated = simulated

    def write_figure(self, name: str, figure: Figure) -> bytes:
        """Write `figure` and return the content of its PNG file."""
        if self._simulated:
            figure.text(1, 1, "simulated data", ha="right", va="bottom", color="firebrick", size=9)
        png = encode_figure_png(figure, dpi=100)
        self._prepare_path("figures", f"{name}.png").write_bytes(png)
        self.figure_names.append(name)
        return png

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        np.savez_compressed(self._prepare_path("arrays", f"{name}.npz"), allow_pickle=False, **arrays)

    def _prepare_path(self, subdirectory: str, file_name: str) -> Path:
        (self._output_directory / subdirectory).mkdir(exist_ok=True)
        return self._output_directory / subdirectory / file_name


def number_class_names(classes: Sequence[CropClass]) -> list[str]:
    """Prefix each name with a number, which identifies the class if a figure truncates its name or lacks its glyphs."""
    return [f"{number}. {crop.name}" for number, crop in enumerate(classes, 1)]


def truncate_text(text: str, max_width: int = _MAX_LABEL_WIDTH) -> str:
    """Return `text` as one line of at most `max_width` columns. A wide East Asian character occupies two."""
    text = replace_control_characters(text)
    widths = np.cumsum([1 + (unicodedata.east_asian_width(character) in "WF") for character in text])
    return text[: int(np.sum(widths < max_width))] + "\N{HORIZONTAL ELLIPSIS}" if (widths > max_width).any() else text


def wrap_text(text: str, width: int = 110) -> str:
    return textwrap.fill(replace_control_characters(text), width)


def convert_to_plot_days(dates: np.ndarray) -> np.ndarray:
    """Convert YYYYMMDD integers to Matplotlib date numbers."""
    return matplotlib.dates.date2num([decode_date(date) for date in dates])


def compute_season_days(dates: np.ndarray, season_year: np.ndarray, calendar: SeasonCalendar) -> np.ndarray:
    """Return `(examples, dates)` days since the start of each example's season. Values for padding are undefined."""
    return np.asarray(count_days_since(dates, season_year[:, None], calendar.start_month, calendar.start_day))


def compute_bin_edges(days: np.ndarray) -> np.ndarray:
    """Return the edges of equal-width bins that are wider than at least 75 % of the gaps between `days`."""
    gaps = np.diff(np.unique(days))
    width = max(_MIN_BIN_DAYS, int(np.quantile(gaps, 0.75)) + 1 if gaps.size else 0)
    return np.arange(days.min() - width // 2, days.max() + width + 1, width)


def compute_date_edges(days: np.ndarray) -> np.ndarray:
    """Return the edges of one interval around each of the sorted `days`."""
    if not np.ptp(days):
        return np.linspace(days[0] - _SINGLE_DATE_MARGIN_DAYS, days[0] + _SINGLE_DATE_MARGIN_DAYS, len(days) + 1)
    midpoints = (days[1:] + days[:-1]) / 2
    return np.r_[2 * days[0] - midpoints[0], midpoints, 2 * days[-1] - midpoints[-1]]


def format_date_axis(axes: Axes, max_ticks: int = 14) -> None:
    """Set the ticks of an x axis of Matplotlib date numbers."""
    locator = matplotlib.dates.AutoDateLocator(minticks=min(3, max_ticks // 2), maxticks=max_ticks)
    axes.xaxis.set(major_locator=locator, major_formatter=matplotlib.dates.ConciseDateFormatter(locator))


def format_season_axis(axes: Axes, calendar: SeasonCalendar, max_ticks: int = 14) -> None:
    """Label an x axis of days since the start of the season with months, without a year."""
    low, high = axes.get_xlim()
    start = calendar.get_start_date(2001)
    dates = {day: start + dt.timedelta(day) for day in range(int(np.ceil(low)), int(high) + 1)}
    month_starts = [day for day, date in dates.items() if date.day == 1]
    ticks, date_format = (month_starts, "%b") if len(month_starts) > 1 else (list(dates)[::7], "%d %b")
    ticks = ticks[:: -(-len(ticks) // max_ticks) or 1]
    axes.set_xticks(ticks, [dates[day].strftime(date_format) for day in ticks])
