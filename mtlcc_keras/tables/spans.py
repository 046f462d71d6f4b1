"""The date ranges (spans) of a table's series and seasons."""

import datetime as dt
import functools
from collections.abc import Callable

import pandas as pd

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import SeasonCalendar

_MAX_SEASON_SPAN = pd.Timedelta(days=731)


def compute_spans(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    """Return the `first` and `last` observed date for each value of the column `key` that has an observation."""
    return rows[rows["observed"]].groupby(key, observed=True)["date"].agg(first="min", last="max")


def merge_spans(partial_spans: list[pd.DataFrame]) -> pd.DataFrame:
    """Merge spans with the same key across `partial_spans`. The result is sorted by key."""
    spans = pd.concat(frame.set_axis(frame.index.astype(object)) for frame in partial_spans)
    return spans.groupby(level=0).agg({"first": "min", "last": "max"})


def map_spans(spans: pd.DataFrame, function: Callable[[dt.date, dt.date], object]) -> pd.Series:
    """Return `function(first, last)` for each span. Results are cached for equal spans."""
    first, last = (spans[column].to_numpy().astype("M8[D]").tolist() for column in ("first", "last"))
    return pd.Series(list(map(functools.cache(function), first, last)), spans.index, object)


def assign_season_years(spans: pd.DataFrame, calendar: SeasonCalendar) -> pd.Series:
    """Return the year in which each span's season starts."""
    return map_spans(spans, calendar.find_season_year)


def check_season_lengths(spans: pd.DataFrame, source: object) -> None:
    """Raise `InputError` if a span exceeds two years. `spans` is indexed by season name."""
    for name, first, last in spans[["first", "last"]].itertuples():
        if last - first > _MAX_SEASON_SPAN:
            raise InputError(
                f"The season {name} of {source} runs from {first:%Y-%m-%d} to {last:%Y-%m-%d}, and the maximum is "
                "two years. Assign a separate season to each year's rows, or let seasons be inferred from the dates."
            )
