"""Assigning scenes and table rows to the seasons of a model's calendar."""

import dataclasses
import datetime as dt
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtlcc_keras.core.cutoff import resolve_cutoff
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import MARGIN_DAYS, SeasonCalendar, encode_dates
from mtlcc_keras.tables.spans import assign_season_years, check_season_lengths, compute_spans, map_spans, merge_spans
from mtlcc_keras.tables.table import LongTable

_UNNAMED_SEASON = ""


@dataclasses.dataclass(frozen=True)
class SeasonFit:
    """The `dates` of the season that starts in `year`. `shift` is added to each date for the model."""

    year: int
    dates: tuple[dt.date, ...]
    shift: dt.timedelta

    @property
    def model_dates(self) -> np.ndarray:
        return encode_dates(date + self.shift for date in self.dates)


def fit_season(
    calendar: SeasonCalendar,
    dates: Sequence[dt.date],
    source: object,
    year: int | None,
    start: dt.date | None,
    until: dt.date | None = None,
) -> SeasonFit:
    """Assign ascending `dates` to one season. Raises `InputError` if they match no season or several.

    Args:
        year: The start year of the season. Inferred if None.
        start: The date to align with the calendar's first day, for a season that covers other months.
        until: The cutoff date that was applied to `dates`. It selects the season that contains it.
    """
    if year is not None and start is not None:
        raise InputError("`season_year` and `season_start` both select the season. Specify only one of them.")
    requested_year = start.year if start else year
    year = calendar.find_season_year(dates[0], dates[-1]) if requested_year is None else requested_year
    candidate_years = range(dates[0].year - calendar.days // 365 - 1, dates[-1].year + 2)
    if until:
        later_dates = [date for date in dates if requested_year is None and date > calendar.get_end_date(year)]
        later_years = [
            other for other in candidate_years if any(calendar.contains(date, other) for date in later_dates)
        ]
        years = [year, *later_years]
        input_calendar = SeasonCalendar.from_start(start, calendar.days) if start else calendar
        year = until.year - resolve_cutoff(until, input_calendar, years, source, "Select one with `season_year`.").years
    shift = calendar.get_start_date(year) - start if start else dt.timedelta()
    season_start, season_end = calendar.get_start_date(year) - shift, calendar.get_end_date(year) - shift
    used_dates = tuple(date for date in dates if calendar.contains(date + shift, year))
    range_text = f"The scenes run from {dates[0]} to {dates[-1]}."

    def is_in_season(date: dt.date, season_year: int) -> bool:
        return calendar.contains(date + shift, season_year, margin=0)

    in_season_dates = [date for date in dates if is_in_season(date, year)]
    has_low_overlap = not in_season_dates or (
        not until
        and 2 * len(in_season_dates) < len(dates)
        and 4 * (in_season_dates[-1] - in_season_dates[0]).days < calendar.days
    )
    if until and not (used_dates if requested_year else in_season_dates):
        raise InputError(
            f"{source} has no scene of the season up to `until` {until}.\nExpected scenes from "
            f"{season_start} on. {range_text}\nSpecify a later date, or add the season's first scenes."
        )
    if not used_dates or (requested_year is None and has_low_overlap):
        raise InputError(
            f"{'Most' if in_season_dates else 'All'} scenes of {source} fall outside the model's season, "
            f"which is {calendar}.\n"
            f"Expected scenes from {season_start} to {season_end}. {range_text}\n"
            "Provide scenes of those months, from any year. If the season starts on another date, specify it with "
            "`season_start`."
        )
    if until:
        return SeasonFit(year, used_dates, shift)
    unused_dates = set(dates) - set(used_dates)
    alternative_years = [
        candidate
        for candidate in candidate_years
        if 2 * sum(is_in_season(date, candidate) for date in unused_dates) >= len(used_dates)
    ]
    if requested_year is None and alternative_years:
        choices = " or ".join(_format_choice(calendar, season) for season in sorted([year, *alternative_years]))
        raise InputError(
            f"The scenes of {source} cover several of the model's seasons, each {calendar}.\n{range_text}\n"
            f"Select one with `season_year` ({choices}), or with `start` and `end`."
        )
    if requested_year is not None and len(unused_dates) > len(used_dates):
        date_counts = {
            candidate: sum(is_in_season(date, candidate) for date in dates) for candidate in alternative_years
        }
        better_years = [candidate for candidate in alternative_years if date_counts[candidate] > len(in_season_dates)]
        shared_count = sum(any(is_in_season(date, candidate) for candidate in better_years) for date in in_season_dates)
        # In a multi-year archive, the selected season has exclusive dates. Otherwise they belong to an adjacent one.
        is_archive = bool(alternative_years) and 2 * shared_count < len(in_season_dates)
        is_half_covered = bool(in_season_dates) and 2 * (in_season_dates[-1] - in_season_dates[0]).days >= calendar.days
        if not (is_archive or is_half_covered):
            option = f"`season_start={start}`" if start else f"`season_year={year}`"
            best_year = max(better_years, key=date_counts.__getitem__, default=None)
            advice = "" if best_year is None else f"Most belong to season {calendar.format_season(best_year)}. "
            raise InputError(
                f"{option} would drop {len(unused_dates)} of the {len(dates)} dates of {source}.\n"
                f"It selects season {calendar.format_season(year)}, from {season_start} to "
                f"{season_end}. {range_text}\n{advice}Specify the year in which the season starts. "
                f"To use only the remaining dates, add `start={used_dates[0]}` `end={used_dates[-1]}`."
            )
    return SeasonFit(year, used_dates, shift)


def _format_choice(calendar: SeasonCalendar, year: int) -> str:
    season = calendar.format_season(year)
    return season if season == str(year) else f"{year} for {season}"


def find_season_years(table: LongTable, calendar: SeasonCalendar) -> dict[str, int]:
    """Return the start year of each named season, or of the table if it fits in one season. Otherwise empty.

    A series with few valid dates can match two years of a long calendar. The other series of its season disambiguate.
    """
    buckets = (table.read_rows(bucket_index)[0] for bucket_index in table.bucket_indices)
    has_season_column = "season" in table.roles
    spans = merge_spans(
        [
            compute_spans(rows if has_season_column else rows.assign(season=_UNNAMED_SEASON), "season")
            for rows in buckets
        ]
    )
    years = assign_season_years(spans, calendar).to_dict()
    if has_season_column:
        check_season_lengths(spans, table.source)
        return years
    fits_one_season = map_spans(
        spans, lambda *bounds: all(calendar.contains(date, years[_UNNAMED_SEASON]) for date in bounds)
    )
    return years if fits_one_season.all() else {}


def assign_rows_to_series(
    rows: pd.DataFrame, calendar: SeasonCalendar, years: dict[str, int]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Group the rows of one bucket into series.

    Returns:
        The series: `id`, `season`, `year`, the first `row_number`, and the `first` and `last` date with a value.
        The memberships: `row_index`, `date`, `observed`, `year` and `series_index`. A row may be in several series.
    """
    keys = ["id", "season"] if "season" in rows else ["id"]
    rows = rows.assign(row_index=rows.index, observed_date=rows["date"].where(rows["observed"]))
    groups = rows.groupby(keys, observed=True, sort=False)
    series = groups.agg(
        first=("observed_date", "min"), last=("observed_date", "max"), row_number=("row_number", "min")
    ).reset_index()
    series = series.astype(dict.fromkeys(keys, object))
    if "season" in rows:
        series["year"] = series["season"].map(years)
    else:
        observed_series = series.dropna(subset="first")
        series["year"] = years.get(_UNNAMED_SEASON) or map_spans(
            observed_series, lambda *bounds: _list_covered_years(calendar, *bounds)
        )
        series = series.explode("year")
        series["season"] = series["year"].map(str, na_action="ignore")
    series["year"] = series["year"].astype(float).fillna(0).astype(np.int32)
    series_groups = pd.DataFrame(
        {"group": series.index, "year": series["year"].to_numpy(), "series_index": range(len(series))}
    )
    memberships = rows[["row_index", "date", "observed"]].assign(group=groups.ngroup()).merge(series_groups, on="group")
    return series.reset_index(drop=True), memberships


def collect_season_years(table: LongTable, calendar: SeasonCalendar, years: dict[str, int]) -> set[int]:
    """Return the start years of the seasons of all series. `years` is the result of `find_season_years`."""
    if years:
        return set(years.values())
    buckets = (table.read_rows(bucket_index)[0] for bucket_index in table.bucket_indices)
    bucket_series = (assign_rows_to_series(rows, calendar, years)[0] for rows in buckets)
    return {year for series in bucket_series for year in series["year"].unique().tolist()} - {0}


def compute_in_season_mask(
    memberships: pd.DataFrame, calendar: SeasonCalendar, margin: int = MARGIN_DAYS
) -> np.ndarray:
    """Return whether each membership's date is within `margin` days of its season. Year 0 means no season."""
    groups = memberships.groupby(["date", "year"])
    is_in_season = [year > 0 and calendar.contains(date.date(), year, margin) for date, year in groups.size().index]
    return np.array(is_in_season, bool)[groups.ngroup()]


def _list_covered_years(calendar: SeasonCalendar, first: dt.date, last: dt.date) -> list[int]:
    """List the best-matching season year and, if the range exceeds that season, all that it covers over half of."""
    best_year = calendar.find_season_year(first, last)
    if calendar.contains(first, best_year) and calendar.contains(last, best_year):
        return [best_year]
    return [
        year
        for year in range(first.year - 2, last.year + 2)
        if year == best_year
        or (min(last, calendar.get_end_date(year)) - max(first, calendar.get_start_date(year))).days > calendar.days / 2
    ]
