import dataclasses
import datetime as dt
import shutil
from pathlib import PurePath

import numpy as np
import pytest
import rasterio

from mtlcc_keras.core.bands import SENTINEL2_BANDS
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import SceneSelection, open_scenes, summarise_scenes
from mtlcc_keras.imagery.file_names import parse_band, parse_path_time
from tests.helpers.scene_files import (
    LAYOUTS,
    TRANSFORM,
    make_season,
    write_bands,
    write_raster,
    write_safe,
    write_stacks,
)

SMALL = make_season(12, bands=("B02", "B04", "B11"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_to_the_same_array(layout, tmp_path):
    season = make_season(12, dates=2)
    stack = open_scenes(LAYOUTS[layout](season, tmp_path / "scenes"))
    values = stack.read(stack.grid.window)

    assert (stack.dates, stack.bands, stack.grid.transform) == (season.dates, SENTINEL2_BANDS, TRANSFORM)
    np.testing.assert_allclose(values, season.expected(), atol=0.501, rtol=0)
    assert stack.storage.dtype == "uint16"
    np.testing.assert_array_equal(stack.storage.encode(values).astype(int) + stack.storage.offset, values)
    assert stack.local_paths and all(path.is_file() for path in stack.local_paths)
    assert not any("ignored" in note for note in stack.notes)


@pytest.mark.parametrize(
    ("path", "time", "band"),
    [
        ("T32UPU_20210401T101031_B8A_20m.jp2", dt.datetime(2021, 4, 1, 10, 10, 31), "B8A"),
        ("20200101/2021-04-01_b2.tif", dt.datetime(2021, 4, 1), "B02"),
        ("2021_04_01/B11/x.tif", dt.datetime(2021, 4, 1), "B11"),
        ("2021/4/1/0/NDVI.tif", dt.datetime(2021, 4, 1), "NDVI"),
        ("S2B_20211341_B02_B03.tif", None, None),
    ],
)
def test_dates_and_bands_are_parsed_from_paths(path, time, band):
    assert (parse_path_time(PurePath(path)), parse_band(PurePath(path))) == (time, band)


def test_bands_are_matched_by_name(tmp_path):
    stack = open_scenes(write_stacks(SMALL, tmp_path), bands=["b4", "B02"])
    np.testing.assert_array_equal(stack.read(stack.grid.window), SMALL.expected()[..., [1, 0]])


def test_unnamed_bands_require_explicit_names(tmp_path):
    write_stacks(SMALL, tmp_path, named=False)
    with pytest.raises(InputError, match=r"(?s)S2_20210401.tif has 3 band.*`bands`"):
        open_scenes(tmp_path, bands=["B02", "B04", "B11"])
    with pytest.raises(InputError, match="`bands` lists 2 names"):
        open_scenes(tmp_path, SceneSelection(bands=("B02", "B04")))
    stack = open_scenes(tmp_path, SceneSelection(bands=("B02", "B04", "B11")), bands=["B04"])
    np.testing.assert_array_equal(stack.read(stack.grid.window), SMALL.expected()[..., [1]])


def test_missing_band_error_lists_expected_and_actual_bands(tmp_path):
    (write_bands(SMALL, tmp_path) / "S2_20210421_B04.tif").unlink()
    with pytest.raises(InputError, match=r"(?s)20210421.*B04.*Expected: B02, B04, B11.*Found: B02, B11"):
        open_scenes(tmp_path)


def test_labels_sidecars_and_hidden_files_are_ignored(tmp_path):
    directory = write_stacks(SMALL, tmp_path / "season_20210101")
    for name in ("labels.tif", "y.tif", "dem.tif"):
        write_raster(directory / name, np.ones((12, 12), np.uint8))
    for name in ("._S2_20210401.tif", "S2_20210401.tif.aux.xml", "notes.json", "metadata.xml"):
        (directory / name).write_text("<notes/>")
    stack = open_scenes(directory)
    assert (stack.dates, stack.notes) == (SMALL.dates, {"rasters without a date were ignored": 1})


def test_date_falls_back_to_the_acquisition_tag(tmp_path):
    values = SMALL.native["B02"][0]
    write_raster(tmp_path / "a.tif", values, ["B02"], tags={"ACQUISITION_TIME": "2021-05-06 10:00:00"})
    assert open_scenes(tmp_path).dates == (dt.date(2021, 5, 6),)
    write_raster(tmp_path / "b.tif", values, ["B02"])
    with pytest.raises(InputError, match=r"b\.tif contains Sentinel-2 bands but has no date"):
        open_scenes(tmp_path)


def test_the_finest_file_of_a_band_is_read(tmp_path):
    write_bands(SMALL, tmp_path, "{date}_{band}_{meters}m.tif")
    write_raster(tmp_path / "2021-04-01_B02_20m.tif", SMALL.native["B11"][0], transform=SMALL.get_transform("B11"))
    stack = open_scenes(tmp_path, bands=["B02"])
    np.testing.assert_array_equal(stack.read(stack.grid.window)[..., 0], SMALL.native["B02"])


def test_mixed_levels_are_refused(tmp_path):
    write_safe(SMALL, tmp_path, "L1C")
    assert open_scenes(tmp_path).level == "L1C"
    write_safe(SMALL, tmp_path, "L2A")
    with pytest.raises(InputError, match="mixes processing levels"):
        open_scenes(tmp_path)


def test_no_scenes_and_no_crs_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_scenes(tmp_path / "absent")
    with pytest.raises(InputError, match="Found no scenes"):
        open_scenes(tmp_path)
    with pytest.raises(InputError, match=r"S2_20210401\.tif has no CRS"):
        open_scenes(write_stacks(dataclasses.replace(SMALL, crs=None), tmp_path))


@pytest.mark.parametrize("fraction", [0.01, 0.7])
@pytest.mark.parametrize("suffix", ["tif", "jp2"])
def test_truncated_file_error_names_the_file(suffix, fraction, tmp_path):
    blocks = {"tiled": True} if suffix == "tif" else {}
    season = make_season(132, dates=2, bands=["B02"])
    write_bands(season, tmp_path, "{date}_{band}." + suffix, blockxsize=64, blockysize=64, **blocks)
    path = tmp_path / f"2021-04-21_B02.{suffix}"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=f"Cannot read .*{path.name}"):
        open_scenes(tmp_path).read(rasterio.windows.Window(0, 0, 132, 132))
    assert open_scenes(tmp_path, SceneSelection(end=season.dates[0])).dates == season.dates[:1]


def test_truncated_tags_raise(tmp_path):
    path = write_raster(tmp_path / "20210401_B02.tif", SMALL.native["B02"][0])
    with rasterio.open(path, "r+") as file:
        file.scales, file.offsets = [0.0001], [-0.1]
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"Cannot read .*{path.name}"):
        open_scenes(tmp_path)


def test_truncated_zip_and_empty_product_raise(tmp_path):
    path = min(write_safe(SMALL, tmp_path / "zips", zipped=True).iterdir())
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=f"Cannot read .*{path.name}"):
        open_scenes(path.parent)
    path = min(write_safe(SMALL, tmp_path / "directories").iterdir())
    shutil.rmtree(path / "GRANULE")
    with pytest.raises(InputError, match=f"{path.name} lacks the band"):
        open_scenes(path.parent)


def test_summary_lists_dates_bands_and_grid(tmp_path):
    stack = open_scenes(write_stacks(SMALL, tmp_path, "S2_L2A_{date}.tif", tags={"SIMULATED": "yes"}))
    assert summarise_scenes(stack).splitlines()[:4] == [
        "Simulated scenes on 3 dates, from 2021-04-01 to 2021-05-11",
        "Longest gap: 20 days, after 2021-04-21",
        "Bands: B02, B04, B11 (L2A)",
        "Grid: 12 x 12 px of 10 m, EPSG:32632",
    ]
    assert not open_scenes(write_stacks(SMALL, tmp_path)).simulated
