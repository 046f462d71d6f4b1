"""The last date to use in each season, for in-season prediction and evaluation."""

import dataclasses
import datetime as dt
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.seasons import SeasonCalendar

Day = dt.date | str
"""A date, or an ISO 8601 date string."""


def parse_day(until: Day | None) -> dt.date | None:
    if isinstance(until, dt.datetime):
        return until.date()
    try:
        return dt.date.fromisoformat(until) if isinstance(until, str) else until
    except ValueError:
        raise InputError(f"`until` must be a date such as 2024-06-30, got {until!r}.") from None


@dataclasses.dataclass(frozen=True)
class Cutoff:
    """A month and day, `years` after the year in which a season starts. Day 31 is the end of any month."""

    years: int
    month: int
    day: int

    def includes(self, dates: np.ndarray, season_years: np.ndarray) -> np.ndarray:
        """Whether each YYYYMMDD date is on or before the cutoff of its season. False for padding."""
        return (dates > 0) & (dates <= (season_years + self.years) * 10000 + self.month * 100 + self.day)

    def get_date(self, season_year: int) -> dt.date:
        month_start = pd.Timestamp(season_year + self.years, self.month, 1)
        return month_start.replace(day=min(self.day, month_start.days_in_month)).date()

    def truncate_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Replace dates after the cutoff with padding, and drop trailing steps that are padding in every example."""
        is_included = self.includes(batch["dates"], batch["season_year"][:, None])
        length = 1 + np.flatnonzero(is_included.any(axis=0)).max(initial=0)
        dates = np.where(is_included, batch["dates"], 0)
        return batch | {"dates": dates[:, :length], "reflectance": batch["reflectance"][:, :length]}


def resolve_cutoff(
    until: dt.date, calendar: SeasonCalendar, years: Collection[int], source: object, advice: str = ""
) -> Cutoff:
    """Convert `until` to a season-relative cutoff. It must be in exactly one of the seasons that start in `years`.

    Args:
        advice: Replaces the default advice in the error for a date that is in two seasons.
    """
    years = sorted({int(year) for year in years})
    last_year = years[-1]
    matching_years = (
        [year for year in years if calendar.contains(until, year, margin=0)]
        or [year for year in years if calendar.contains(until, year)]
        or ([last_year] if calendar.get_end_date(last_year) < until < calendar.get_start_date(last_year + 1) else [])
    )
    date_ranges = format_list(
        f"{calendar.get_start_date(year)} to {calendar.get_end_date(year)}" for year in matching_years or years
    )
    if not matching_years:
        raise InputError(
            f"`until` {until} lies in no season of {source}.\nExpected: a date from {date_ranges}\n"
            "Specify such a date, or omit `until` to use all dates."
        )
    cutoffs = [Cutoff(until.year - year, until.month, until.day) for year in matching_years]
    if len(cutoffs) > 1:
        advice = advice or (
            f"Specify the date in an unambiguous year: {cutoffs[-1].get_date(years[0])} for early in each season, "
            f"{cutoffs[0].get_date(last_year)} for late."
        )
        raise InputError(
            f"`until` {until} is late in one season of {source} and early in the next: {date_ranges}.\n{advice}"
        )
    return cutoffs[0]


def list_month_ends(calendar: SeasonCalendar, season_year: int) -> list[Cutoff]:
    """List a cutoff for each month end of the calendar. A final month of one day (a leap year effect) is omitted."""
    start, end = calendar.get_start_date(season_year), calendar.get_end_date(season_year)
    months = pd.period_range(start, max(start, end - dt.timedelta(1)), freq="M")
    return [Cutoff(month.year - season_year, month.month, 31) for month in months]
