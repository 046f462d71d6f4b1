import datetime as dt
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio.windows import Window

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.imagery import window_reader
from mtlcc_keras.imagery.stack import SceneStack, open_scenes
from mtlcc_keras.imagery.windows import (
    enclose_windows,
    get_shard_range,
    list_lattice_windows,
    plan_inference_windows,
    split_by_cell,
    split_window,
)
from mtlcc_keras.prediction.seasons import fit_season
from mtlcc_keras.reporting.colors import assign_class_colors
from tests.helpers.scene_files import make_season, write_stacks

sides = st.integers(1, 70)
offsets = st.integers(-50, 50)
areas = st.builds(Window, offsets, offsets, sides, sides)


@given(sides, sides, st.integers(1, 40), st.integers(0, 12), st.integers(1, 40))
def test_windows_keep_each_pixel_once_with_its_halo(width, height, core_size, halo, min_size):
    keep_counts = np.zeros((height, width), int)
    windows = plan_inference_windows(width, height, core_size, halo, min_size)
    for read, keep in windows:
        keep_counts[keep.toslices()] += 1
        assert keep.width > 0 and keep.height > 0
        for (start, stop), (first, last), length in zip(read.toranges(), keep.toranges(), (height, width), strict=True):
            assert 0 <= start <= max(0, first - halo)
            assert min(length, last + halo) <= stop <= max(length, min_size)
            assert min_size <= stop - start <= max(core_size + 2 * halo, min_size)
    assert (keep_counts == 1).all()
    assert len({(read.width, read.height) for read, _ in windows}) == 1


@given(st.integers(1, 11_000), st.integers(16, 600), st.integers(0, 32))
def test_windows_read_little_more_than_their_halos(length, core_size, halo):
    windows = plan_inference_windows(length, 1, core_size, halo)
    assert len(windows) <= -(-length // core_size)
    assert sum(read.width for read, _ in windows) < length + (len(windows) - 1) * 2 * halo + len(windows)


@given(areas, st.integers(3, 30), offsets, offsets)
def test_lattice_is_fixed_to_its_origin_and_covers_the_area(area, size, column, row):
    squares = list_lattice_windows(area, size, (column, row))
    assert all((square.col_off - column) % size == 0 == (square.row_off - row) % size for square in squares)
    assert sum(part.width * part.height for part in map(area.intersection, squares)) == area.width * area.height


@given(areas, st.integers(3, 30))
def test_split_window_preserves_the_area(area, size):
    windows = split_window(area, size)
    assert enclose_windows(windows) == area
    assert sum(window.width * window.height for window in windows) == area.width * area.height


@given(st.integers(0, 500), st.integers(1, 40))
def test_shards_partition_the_windows_evenly(window_count, count):
    shard_ranges = [get_shard_range(window_count, number, count) for number in range(1, count + 1)]
    assert list(itertools.chain(*shard_ranges)) == list(range(window_count))
    assert max(map(len, shard_ranges)) - min(map(len, shard_ranges)) <= 1


@pytest.mark.parametrize("blocks", [{"tiled": True, "blockxsize": 16, "blockysize": 16}, {"blockysize": 3}])
def test_overlapping_windows_equal_direct_reads_and_no_block_is_decoded_twice(blocks, tmp_path, monkeypatch):
    scenes = open_scenes(write_stacks(make_season(48, bands=("B02", "B03")), tmp_path, **blocks))
    windows = [window.read for window in plan_inference_windows(48, 48, 10, 2)] + [Window(-3, 40, 9, 12)]
    expected = [scenes.read(window) for window in windows]
    decode_counts, read = Counter(), SceneStack.read

    def read_and_count(self, window):
        decode_counts.update(itertools.product(self.dates, split_by_cell(window, scenes.block_shape)))
        return read(self, window)

    monkeypatch.setattr(SceneStack, "read", read_and_count)
    monkeypatch.setattr(window_reader, "CELL_SIDE", 16)
    monkeypatch.setattr(window_reader, "_DECODE_CHUNK_BYTES", 1)
    np.testing.assert_equal(list(window_reader.read_windows(scenes, windows, threads=2)), expected)
    assert set(decode_counts.values()) == {1}


def test_forty_classes_have_distinct_colors():
    colors = np.array(assign_class_colors([CropClass(id=number, name="") for number in range(200)]))
    assert np.linalg.norm(colors[:40, None] - colors[:40], axis=-1)[np.triu_indices(40, 1)].min() > 20
    assert len(np.unique(colors, axis=0)) == 200


SUMMER = SeasonCalendar(start_month=4, start_day=1, days=180)
WINTER = SeasonCalendar(start_month=10, start_day=1, days=300)
SIXTEEN_MONTHS = SeasonCalendar(start_month=8, start_day=1, days=484)


def make_monthly_dates(year, month, count):
    return [dt.date(year + (month - 1 + step) // 12, (month - 1 + step) % 12 + 1, 15) for step in range(count)]


@pytest.mark.parametrize(
    ("calendar", "dates", "given_year", "year", "date_count"),
    [
        (SUMMER, make_monthly_dates(2030, 1, 12), None, 2030, 8),
        (WINTER, make_monthly_dates(2031, 1, 5), None, 2030, 5),
        (SUMMER, make_monthly_dates(2030, 1, 24), 2031, 2031, 8),
        (SUMMER, make_monthly_dates(2028, 1, 41), 2031, 2031, 3),
        (SUMMER, [dt.date(year, 6, 1) for year in (2029, 2030, 2031)], 2030, 2030, 1),
        (SIXTEEN_MONTHS, make_monthly_dates(2016, 8, 52), 2018, 2018, 18),
    ],
)
def test_season_is_inferred_for_any_year(calendar, dates, given_year, year, date_count):
    fit = fit_season(calendar, dates, "scenes", given_year, None)
    assert (fit.year, len(fit.dates)) == (year, date_count)


@pytest.mark.parametrize(
    ("dates", "year", "message"),
    [
        (make_monthly_dates(2030, 10, 6), None, "outside the model's season"),
        (make_monthly_dates(2030, 4, 6), 2029, "outside the model's season"),
        (make_monthly_dates(2030, 1, 24), None, r"`season_year` \(2030 or 2031\)"),
    ],
)
def test_scenes_outside_or_across_seasons_are_refused(dates, year, message):
    with pytest.raises(InputError, match=message):
        fit_season(SUMMER, dates, "scenes", year, None)


def test_season_year_that_selects_only_the_end_of_another_season_is_refused():
    with pytest.raises(InputError, match=r"(?s)drop 11 of the 16 dates.*season 2019/20.*belong to season 2018/19"):
        fit_season(SIXTEEN_MONTHS, make_monthly_dates(2018, 8, 16), "scenes", 2019, None)


def test_choices_name_both_years_of_a_season_that_crosses_new_year():
    with pytest.raises(InputError, match=r"\(2030 for 2030/31 or 2031 for 2031/32\)"):
        fit_season(WINTER, make_monthly_dates(2030, 10, 22), "scenes", None, None)


def test_season_start_shifts_other_months_onto_the_calendar():
    fit = fit_season(SUMMER, make_monthly_dates(2030, 11, 2), "scenes", None, dt.date(2030, 11, 1))
    assert fit.model_dates.tolist() == [20300415, 20300515]
