import datetime as dt

import numpy as np
import pandas as pd
import pytest

from mtlcc_keras.core.cutoff import resolve_cutoff
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.prediction.seasons import fit_season

WINTER_CALENDAR = SeasonCalendar(start_month=10, start_day=1, days=240)
LONG_CALENDAR = SeasonCalendar(start_month=8, start_day=1, days=480)


def make_cutoff(until, calendar=WINTER_CALENDAR, years=(2018, 2019)):
    return resolve_cutoff(dt.date.fromisoformat(until), calendar, years, "data")


@pytest.mark.parametrize(
    ("until", "calendar", "expected_dates"),
    [
        ("2018-12-24", WINTER_CALENDAR, ["2018-12-24", "2019-12-24"]),
        ("2020-02-29", WINTER_CALENDAR, ["2019-02-28", "2020-02-29"]),
        ("2020-07-31", WINTER_CALENDAR, ["2019-07-31", "2020-07-31"]),
        ("2018-10-01", LONG_CALENDAR, ["2018-10-01", "2019-10-01"]),
        ("2020-10-01", LONG_CALENDAR, ["2019-10-01", "2020-10-01"]),
    ],
)
def test_cutoff_is_relative_to_each_season(until, calendar, expected_dates):
    cutoff = make_cutoff(until, calendar)
    assert [str(cutoff.get_date(year)) for year in (2018, 2019)] == expected_dates
    encoded_dates = np.array([int(date.replace("-", "")) for date in expected_dates])
    assert cutoff.includes(np.array([encoded_dates, encoded_dates + 100]), np.array([2018, 2019])).tolist() == [
        [1, 1],
        [0, 0],
    ]


@pytest.mark.parametrize(
    ("until", "calendar", "message"),
    [
        ("2019-10-01", LONG_CALENDAR, "2018-10-01 for early in each season, 2020-10-01 for late"),
        ("2019-07-31", WINTER_CALENDAR, "lies in no season"),
        ("2024-01-01", WINTER_CALENDAR, "a date from 2018-10-01 to 2019-05-28, 2019-10-01"),
    ],
)
def test_until_in_two_seasons_or_in_none_raises(until, calendar, message):
    with pytest.raises(InputError, match=message):
        make_cutoff(until, calendar)


def fit_dates(calendar, first, until, year=None, start=None):
    dates = list(pd.date_range(first, until, freq="10D").date)
    return fit_season(calendar, dates, "scenes", year, start, dt.date.fromisoformat(until))


def test_until_selects_the_season_even_with_few_dates():
    assert fit_dates(WINTER_CALENDAR, "2018-10-01", "2019-10-20").year == 2019
    assert fit_dates(LONG_CALENDAR, "2018-07-10", "2018-10-20").year == 2018
    assert fit_dates(LONG_CALENDAR, "2018-08-01", "2019-10-20").year == 2018
    assert fit_dates(WINTER_CALENDAR, "2019-04-01", "2019-08-01", start=dt.date(2019, 4, 1)).year == 2019
    with pytest.raises(InputError, match="lies in no season"):
        fit_dates(WINTER_CALENDAR, "2018-10-01", "2019-12-20", year=2018)
    with pytest.raises(InputError, match="no scene of the season up to `until`"):
        fit_dates(WINTER_CALENDAR, "2018-10-01", "2019-09-20")
