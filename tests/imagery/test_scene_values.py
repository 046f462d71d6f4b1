import dataclasses
import datetime as dt

import numpy as np
import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import SceneSelection, open_scenes
from tests.helpers.scene_files import make_season, write_bands, write_raster, write_safe, write_stacks

SEASON = make_season(12, bands=("B02", "B04", "B08"))


def read_values(source, **selection):
    stack = open_scenes(source, SceneSelection(**selection))
    values = stack.read(stack.grid.window)
    stack.storage.encode(values)
    return values


def test_unstated_offset_is_refused_and_removed_on_request(tmp_path):
    write_stacks(SEASON.add_offset(1000), tmp_path)
    with pytest.raises(InputError, match="`offset=1000`"):
        open_scenes(tmp_path)
    for offset in (1000, -1000):
        np.testing.assert_array_equal(read_values(tmp_path, offset=offset), SEASON.expected())
    np.testing.assert_array_equal(read_values(tmp_path, offset=0), SEASON.expected() + 1000)


def test_cloudy_scenes_are_accepted(tmp_path):
    cloudy = SEASON.map_values(lambda values: values + np.uint16([4000, 4000, 0])[:, None, None])
    np.testing.assert_array_equal(read_values(write_stacks(cloudy, tmp_path)), cloudy.expected())
    np.testing.assert_array_equal(read_values(tmp_path, end=SEASON.dates[0]), cloudy.expected()[:1])


def test_offset_that_begins_within_the_season_is_refused(tmp_path):
    write_stacks(SEASON, tmp_path)
    later = tuple(date + dt.timedelta(365) for date in SEASON.dates)
    write_stacks(dataclasses.replace(SEASON.add_offset(1000), dates=later), tmp_path)
    with pytest.raises(InputError, match="from 2022-04-01 to 2022-05-11"):
        open_scenes(tmp_path)


def test_declared_offset_is_subtracted_once_per_scene(tmp_path):
    later = dataclasses.replace(SEASON, dates=tuple(date + dt.timedelta(100) for date in SEASON.dates))
    write_safe(SEASON, tmp_path, baseline="05.00")
    write_safe(later, tmp_path, baseline="03.01")
    np.testing.assert_array_equal(read_values(tmp_path, offset=1000), np.concatenate([SEASON.expected()] * 2))


@pytest.mark.parametrize(
    "options", [{"scaling": (0.0001, -0.1)}, {"scaling": (1, -1000)}, {"tags": {"BOA_ADD_OFFSET": -1000}}]
)
def test_zero_and_saturation_are_missing_before_the_offset(options, tmp_path):
    write_raster(tmp_path / "20210401.tif", np.uint16([[0, 1, 1000, 3000, 65535]]), ["B04"], **options)
    np.testing.assert_array_equal(read_values(tmp_path).ravel(), [np.nan, -999, 0, 2000, np.nan])


def test_fill_values_are_missing_and_negative_reflectance_is_kept(tmp_path):
    write_raster(tmp_path / "20210401.tif", np.int16([[-32768, -9999, -50, 7, 300]]), ["B04"], nodata=7)
    np.testing.assert_array_equal(read_values(tmp_path).ravel(), [np.nan, np.nan, -50, np.nan, 300])
    assert open_scenes(tmp_path).storage.dtype == "uint16"


def test_fractions_are_scaled_scene_by_scene(tmp_path):
    for date, values, scale in zip(SEASON.dates, SEASON.expected(), (1e-4, 1, 1e-4), strict=True):
        write_raster(tmp_path / f"{date}.tif", np.float32(values * scale).transpose(2, 0, 1), tuple(SEASON.native))
    np.testing.assert_allclose(read_values(tmp_path), SEASON.expected(), rtol=1e-6)


def test_zero_is_valid_in_other_bands(tmp_path):
    write_raster(tmp_path / "a/20210401_NDVI.tif", np.float32([[0, -0.5, np.nan, np.inf, -9]]), nodata=-9)
    np.testing.assert_array_equal(read_values(tmp_path / "a").ravel(), [0, -0.5, np.nan, np.nan, np.nan])
    write_raster(tmp_path / "b/20210401.tif", np.uint8([[0, 255]]), ["CLP"])
    np.testing.assert_array_equal(read_values(tmp_path / "b").ravel(), [0, 255])
    assert open_scenes(tmp_path / "b").storage.dtype == "uint16"


def test_8_bit_scenes_are_refused(tmp_path):
    with pytest.raises(InputError, match="8-bit"):
        open_scenes(write_bands(SEASON.map_values(lambda values: values.astype(np.uint8)), tmp_path))


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_later_processing_takes_precedence_within_a_date(names, tmp_path):
    for name, processed, values in zip(names, ("120000", "150000"), ([1, 1, 0], [2, 0, 0]), strict=True):
        product = f"{name}_MSIL2A_20210401T101031_N0300_R022_T32UPU_20210401T{processed}.tif"
        write_raster(tmp_path / product, np.uint16([values]), ["B04"])
    np.testing.assert_array_equal(read_values(tmp_path).ravel(), [2, 1, np.nan])
    assert open_scenes(tmp_path).notes == {"scenes were mosaicked with another of their day": 1}


@pytest.mark.parametrize(("suffix", "expected"), [("jp2", 500), ("tif", 1500)])
def test_baseline_implies_the_offset_only_for_jp2_files(suffix, expected, tmp_path):
    write_raster(tmp_path / f"B04.{suffix}", np.uint16([[1500]]))
    (tmp_path / "granule_metadata.xml").write_text(
        "<Tile><TILE_ID>S2A_OPER_MSI_L2A_TL_T32TMS_N05.09</TILE_ID>"
        "<SENSING_TIME>2022-12-07T10:28:04Z</SENSING_TIME></Tile>"
    )
    assert read_values(tmp_path).item() == expected
