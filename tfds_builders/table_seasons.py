"""Assigning a season to each row of a table."""

import datetime as dt
from collections.abc import Callable

import numpy as np
import pandas as pd

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import MARGIN_DAYS, MAX_SEASON_LENGTH, Season, SeasonCalendar, find_season_start
from mtlcc_keras.tables.spans import assign_season_years, check_season_lengths, compute_spans, merge_spans
from mtlcc_keras.tables.table import LongTable

SeasonRule = Callable[[pd.DataFrame], pd.Series]
"""Maps the rows of one bucket to season names. The name may be null for ids without an observation."""

_YEAR = pd.Timedelta(days=366)
_MIN_OFF_SEASON = pd.Timedelta(days=90)


def choose_season_rule(table: LongTable, name: str | None, start: dt.date | None) -> SeasonRule:
    """Select the source of seasons, in order of precedence: the `season` column, `name`, or the dates.

    A series of up to 18 months is one season, unless it exceeds a year and the table has an annual off-season.
    Otherwise all series are split into years.
    """
    if "season" in table.roles:
        if name:
            raise InputError(f"{table.source} has a season column. Omit `season`, or remove the column.")
        return lambda rows: rows["season"]
    if name:
        return _make_constant_rule(name)

    bucket_spans, observed_dates = [], set()
    for bucket_index in table.bucket_indices:
        rows, _ = table.read_rows(bucket_index)
        bucket_spans.append(compute_spans(rows, "id"))
        observed_dates |= set(rows["date"][rows["observed"]].unique())
    spans = merge_spans(bucket_spans)
    lengths = spans["last"] - spans["first"]
    off_season_end = _find_off_season_end(sorted(observed_dates))
    if lengths.max() > (_YEAR if off_season_end else MAX_SEASON_LENGTH):
        return _make_yearly_rule(start or off_season_end or min(observed_dates).date().replace(day=1))
    if max(observed_dates) - min(observed_dates) <= lengths.max() + pd.Timedelta(days=2 * MARGIN_DAYS):
        return _make_constant_rule(
            str(find_season_start(min(observed_dates).date(), max(observed_dates).date(), start).year)
        )
    first = start or off_season_end or spans["first"][lengths.idxmax()].date().replace(day=1)
    calendar = SeasonCalendar.from_start(first, max(lengths.max().days + MARGIN_DAYS, 365))
    return lambda rows: rows["id"].map(assign_season_years(compute_spans(rows, "id"), calendar).astype(str).to_dict())


def create_seasons(table: LongTable, spans: pd.DataFrame, start: dt.date | None) -> tuple[Season, ...]:
    """Create the seasons, sorted by start date, from `spans`, which is indexed by season name."""
    check_season_lengths(spans, table.source)
    seasons = []
    for name, first, last in spans[["first", "last"]].itertuples():
        start_date = find_season_start(first.date(), last.date(), start, is_only_season=len(spans) == 1)
        seasons.append(Season(name=name, start=start_date, end=max(last.date(), start_date)))
    return tuple(sorted(seasons, key=lambda season: season.start))


def _make_constant_rule(name: str) -> SeasonRule:
    return lambda rows: pd.Series(pd.Categorical.from_codes(np.zeros(len(rows), np.int8), [name]), rows.index)


def _make_yearly_rule(start: dt.date) -> SeasonRule:
    def assign_seasons(rows: pd.DataFrame) -> pd.Series:
        date = rows["date"].dt
        is_before_start = date.month * 100 + date.day < start.month * 100 + start.day
        return (date.year - is_before_start).astype("category").map(str)

    return assign_seasons


def _find_off_season_end(dates: list[pd.Timestamp]) -> dt.date | None:
    """Return the first day of the month in which the off-season (90 days or more without a date in any year) ends."""
    days = sorted({date.replace(year=2000) for date in dates})
    gap, end = max(zip(np.diff([days[-1] - _YEAR, *days]), days, strict=True))
    if gap < _MIN_OFF_SEASON:
        return None
    return next(date for date in dates if date.replace(year=2000) == end).date().replace(day=1)
