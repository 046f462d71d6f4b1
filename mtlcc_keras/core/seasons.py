"""Seasons, and the calendar that aligns the seasons of different years."""

import datetime as dt
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from mtlcc_keras.core.records import Record

MARGIN_DAYS = 31
"""The maximum distance in days between a usable date and the calendar's range."""

MAX_SEASON_LENGTH = dt.timedelta(550)


def encode_dates(dates: Iterable[dt.date]) -> np.ndarray:
    """Encode `dates` as int32 YYYYMMDD."""
    return np.array([date.year * 10000 + date.month * 100 + date.day for date in dates], np.int32)


def decode_date(encoded_date: int) -> dt.date:
    """Decode a YYYYMMDD integer."""
    return dt.date(int(encoded_date) // 10000, int(encoded_date) // 100 % 100, int(encoded_date) % 100)


class Season(Record):
    """A named date range of observations. It may cross a year boundary and be longer than a year."""

    name: str
    start: dt.date
    end: dt.date

    @classmethod
    def from_dates(cls, first: dt.date, last: dt.date, name: str | None = None, start: dt.date | None = None) -> Self:
        """Create the season of observations from `first` to `last`.

        `start` defaults to the first day of `first`'s month, and `name` to the year of `start`.
        """
        start = start or first.replace(day=1)
        return cls(name=name or str(start.year), start=start, end=last)


class SeasonCalendar(Record):
    """The date range that a model was trained on: `days` days from the same month and day in any year."""

    start_month: int
    start_day: int
    days: int

    @classmethod
    def from_start(cls, start: dt.date, days: int) -> Self:
        day = 28 if (start.month, start.day) == (2, 29) else start.day
        return cls(start_month=start.month, start_day=day, days=days)

    @classmethod
    def from_seasons(cls, seasons: Sequence[Season]) -> Self:
        """Create the shortest calendar that contains all `seasons`, each aligned to the longest by whole years."""
        longest = max(seasons, key=lambda season: (season.end - season.start, season.start))
        anchor = cls.from_start(longest.start, (longest.end - longest.start).days + 1)
        years = [anchor.find_season_year(season.start, season.end) for season in seasons]
        earliest_index = min(range(len(seasons)), key=lambda i: seasons[i].start - anchor.get_start_date(years[i]))
        shift = seasons[earliest_index].start.year - years[earliest_index]
        calendar = cls.from_start(seasons[earliest_index].start, 0)
        days = max(
            (season.end - calendar.get_start_date(year + shift)).days
            for season, year in zip(seasons, years, strict=True)
        )
        return calendar.model_copy(update={"days": days + 1})

    def get_start_date(self, season_year: int) -> dt.date:
        return dt.date(season_year, self.start_month, self.start_day)

    def get_end_date(self, season_year: int) -> dt.date:
        return self.get_start_date(season_year) + dt.timedelta(self.days - 1)

    def format_season(self, year: int) -> str:
        """Format the season that starts in `year`: "2018/19" if it crosses a year boundary, otherwise "2018"."""
        end_year = self.get_end_date(year).year
        return str(year) if end_year == year else f"{year}/{end_year % 100:02d}"

    def contains(self, date: dt.date, season_year: int, margin: int = MARGIN_DAYS) -> bool:
        """Whether `date` is in the season that starts in `season_year`, extended by `margin` days at both ends."""
        return -margin <= (date - self.get_start_date(season_year)).days < self.days + margin

    def find_season_year(self, first: dt.date, last: dt.date) -> int:
        """Return the start year of the season with the largest overlap with the range from `first` to `last`.

        If the calendar is longer than a year, a short range can overlap two seasons equally. The season whose start is
        closest to `first` is then selected, which is correct for an in-season series.
        """

        def score_year(year: int) -> tuple[int, int]:
            margin = dt.timedelta(MARGIN_DAYS)
            overlap = min(last, self.get_end_date(year) + margin) - max(first, self.get_start_date(year) - margin)
            return overlap.days, -abs((first - self.get_start_date(year)).days)

        return max(range(first.year - self.days // 365 - 2, last.year + 2), key=score_year)

    def __str__(self) -> str:
        return f"{self.days} days from {self.start_day} {self.get_start_date(2001):%B}"


def find_season_start(first: dt.date, last: dt.date, start: dt.date | None, is_only_season: bool = True) -> dt.date:
    """Return the start date of the season from `first` to `last`: `start`, shifted by whole years if necessary.

    `start` keeps its year if `is_only_season` and prediction would assign the same dates to that year. If `start` is
    None, the result is the first day of `first`'s month.
    """
    if start is None:
        return Season.from_dates(first, last).start
    if is_only_season and (first - start).days < 366 and start <= last:
        candidate = SeasonCalendar.from_start(start, (last - start).days + 1)
        if candidate.find_season_year(max(first, start), last) == start.year:
            return start
    calendar = SeasonCalendar.from_start(start, max((last - first).days + 1, 365))
    start_date = calendar.get_start_date(calendar.find_season_year(first, last))
    return start_date if start_date <= last else calendar.get_start_date(start_date.year - 1)
