import datetime as dt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtlcc_keras.core.seasons import Season, SeasonCalendar, encode_dates
from mtlcc_keras.layers import Observations
from mtlcc_keras.layers.observations import count_days_since

parse_date = dt.date.fromisoformat
DATES = st.dates(parse_date("1980-01-01"), parse_date("2120-01-01"))


def make_calendar(*spans):
    return SeasonCalendar.from_seasons(
        [Season.from_dates(parse_date(first), parse_date(last)) for first, last in spans]
    )


@given(DATES, DATES)
def test_count_days_since_matches_datetime(date, start):
    days = count_days_since(encode_dates([date]), np.array([start.year], np.int32), start.month, start.day)
    assert int(days[0]) == (date - start).days


@pytest.mark.parametrize(
    ("training_span", "first", "last", "year"),
    [
        (("2018-01-03", "2018-11-20"), "2020-12-29", "2021-11-18", 2021),
        (("2017-12-28", "2018-11-20"), "2021-01-02", "2021-11-18", 2020),
        (("2017-08-04", "2018-11-27"), "2022-07-30", "2023-11-30", 2022),
        (("2017-08-04", "2018-11-27"), "2022-08-10", "2022-10-30", 2022),
        (("2017-08-04", "2018-11-27"), "2023-02-01", "2023-11-30", 2022),
        (("2015-07-11", "2017-12-22"), "2019-07-01", "2021-12-30", 2019),
    ],
)
def test_later_season_is_aligned_with_the_calendar(training_span, first, last, year):
    assert make_calendar(training_span).find_season_year(parse_date(first), parse_date(last)) == year


def test_seasons_across_a_year_boundary_share_a_calendar():
    calendar = make_calendar(("2018-01-03", "2018-12-20"), ("2019-12-28", "2020-10-01"))
    assert (calendar.get_start_date(2017), calendar.get_end_date(2017)) == (
        parse_date("2017-12-01"),
        parse_date("2018-12-20"),
    )


@given(st.lists(st.tuples(DATES, st.integers(0, 900)), min_size=1, max_size=4))
def test_calendar_contains_its_source_seasons(spans):
    seasons = [Season.from_dates(first, first + dt.timedelta(length)) for first, length in spans]
    calendar = SeasonCalendar.from_seasons(seasons)
    for season in seasons:
        year = calendar.find_season_year(season.start, season.end)
        assert calendar.contains(season.start, year)
        assert calendar.contains(season.end, year)


def test_observations_mask_matches_calendar_contains():
    calendar = SeasonCalendar(start_month=9, start_day=15, days=200)
    dates = [parse_date("2019-06-01") + dt.timedelta(offset) for offset in range(400)]
    observations = Observations(9, 15, 200)(
        np.ones((1, 400, 1), "f"), encode_dates(dates)[None], np.array([2019], np.int32)
    )
    assert observations["valid"][0].numpy().tolist() == [calendar.contains(date, 2019) for date in dates]


@pytest.mark.parametrize(
    ("start_month", "days", "year", "expected"),
    [(1, 365, 2018, "2018"), (3, 200, 2018, "2018"), (9, 365, 2018, "2018/19"), (9, 365, 1999, "1999/00")],
)
def test_format_season(start_month, days, year, expected):
    assert SeasonCalendar(start_month=start_month, start_day=1, days=days).format_season(year) == expected
