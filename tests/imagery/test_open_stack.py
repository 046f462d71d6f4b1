"""`open_scenes` with an open `SceneStack` as its source."""

import datetime as dt

import numpy as np
import pytest
import rasterio.windows

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import open_scenes
from tests.helpers.scene_files import TRANSFORM, make_season, write_raster, write_stacks

SEASON = make_season(24, bands=("B02", "B03", "B08"))
AOI = rasterio.windows.bounds(rasterio.windows.Window(4, 2, 12, 8), TRANSFORM)


@pytest.fixture
def directory(tmp_path):
    return write_stacks(SEASON, tmp_path / "images")


def read_all(stack):
    return stack.read(stack.grid.window)


def test_selection_and_date_subset_are_kept_and_run_settings_apply(directory):
    selection, settings = SceneSelection(aoi=AOI, bands=("B03",)), {"bands": ("B08", "B02"), "pixel_size": 20}
    stack = open_scenes(directory, selection).with_dates(SEASON.dates[::2])
    actual = open_scenes(stack, **settings)
    expected = open_scenes(directory, selection, **settings).with_dates(stack.dates)
    assert (actual.selection, actual.dates, actual.grid) == (selection, stack.dates, expected.grid)
    np.testing.assert_array_equal(read_all(actual), read_all(expected))
    assert (stack.bands, read_all(stack).shape) == (("B03",), (2, 8, 12, 1))


def test_settings_default_to_those_of_the_stack_in_any_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    stack = open_scenes(directory.name, bands=("B08",), resampling="tf1", pixel_size=20)
    monkeypatch.chdir(directory)
    actual = open_scenes(stack)
    assert (actual.bands, actual.resampling, actual.grid) == (stack.bands, "tf1", stack.grid)
    np.testing.assert_array_equal(read_all(actual), read_all(stack))


def test_cloud_mask_applies_to_a_stack_opened_without_it(directory):
    write_raster(directory.parent / "scl" / f"SCL_{SEASON.dates[0]:%Y%m%d}.tif", np.full((24, 24), 9, np.uint8))
    stack = open_scenes(directory)
    assert np.isnan(read_all(open_scenes(stack, SceneSelection(cloud_mask=True)))[0]).all()
    assert not np.isnan(read_all(stack)).any()


def test_date_range_can_only_be_narrowed(directory):
    first, second, third = SEASON.dates
    stack = open_scenes(directory, SceneSelection(end=second))
    assert open_scenes(stack, SceneSelection(start=second, end=third)).dates == (second,)
    assert open_scenes(stack, until=first).dates == (first,)
    with pytest.raises(InputError, match="No date of the SceneStack"):
        open_scenes(stack.with_dates([second]), until=first)


def test_cutoff_errors_name_until(directory):
    with pytest.raises(InputError, match="are after `until` 2020-01-01"):
        open_scenes(directory, until=dt.date(2020, 1, 1))
    with pytest.raises(InputError, match="is after `until`"):
        open_scenes(directory, SceneSelection(start=SEASON.dates[1]), until=SEASON.dates[0])
