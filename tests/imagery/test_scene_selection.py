import datetime as dt
import subprocess
import sys

import click
import numpy as np
import pyogrio.raw
import pytest
import rasterio.warp
import shapely
from affine import Affine
from click.testing import CliRunner

from mtlcc_keras.cli.options import scene_options
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import SceneSelection, open_scenes
from tests.helpers.scene_files import CRS, TRANSFORM, make_season, write_raster, write_stac, write_stacks

SEASON = make_season(12, bands=("B02", "B04"))
BOX = (699_980, 5_399_920, 700_040, 5_399_970)


def test_scenes_excluded_by_metadata_are_not_opened(tmp_path):
    source = write_stac(SEASON, tmp_path)
    for day in ("091", "131"):
        (tmp_path / "assets" / f"{day}-B02.tif").unlink()
    stack = open_scenes(source, SceneSelection(start=SEASON.dates[1], max_cloud=10))
    assert stack.dates == SEASON.dates[1:2]
    assert stack.notes["scenes were dropped as outside the date range"] == 1
    assert stack.notes["scenes were dropped as above the cloud cover limit"] == 1


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"end": dt.date(2020, 1, 1)}, "They run from 2021-04-01 to 2021-05-11"),
        ({"aoi": (-120, 30, -119, 31)}, "outside the area of interest. The first covers 11.7"),
        ({"aoi": (2, 1, 1, 2)}, "is empty"),
        ({"max_cloud": 50}, "`max_cloud` needs"),
        ({"cloud_mask": True}, "`cloud_mask` needs"),
        ({"bands": ("B02", "b2")}, "twice"),
    ],
)
def test_unsatisfiable_selection_reports_the_reason(selection, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_scenes(write_stacks(SEASON, tmp_path), SceneSelection(**selection))


@pytest.mark.parametrize("form", ["meters", "degrees", "polygons", "raster"])
def test_aoi_crops_the_grid(form, tmp_path):
    corner = TRANSFORM @ Affine.translation(2, 3)
    polygon = shapely.geometry.shape(rasterio.warp.transform_geom(CRS, "EPSG:4326", shapely.box(*BOX)))
    options = {"geometry_type": "Polygon", "crs": "EPSG:4326"}
    pyogrio.raw.write(tmp_path / "aoi.gpkg", shapely.to_wkb([polygon]), [], [], **options)
    raster = write_raster(tmp_path / "aoi.tif", np.ones((5, 6), np.uint8), transform=corner)
    aoi = {"meters": BOX, "degrees": polygon.bounds, "polygons": tmp_path / "aoi.gpkg", "raster": raster}[form]

    stack = open_scenes(write_stacks(SEASON, tmp_path / "scenes"), SceneSelection(aoi=aoi))
    assert stack.grid.bounds == BOX
    np.testing.assert_array_equal(stack.read(stack.grid.window), SEASON.expected()[:, 3:8, 2:8])


def test_a_scene_classification_masks_and_measures_clouds(tmp_path):
    images = write_stacks(SEASON, tmp_path / "images")
    classes = np.uint8([4, 5, 11, 3, 8, 10]).repeat(6).reshape(6, 6)
    write_raster(tmp_path / "scl/SCL_20210401.tif", classes, transform=TRANSFORM @ Affine.scale(2))
    expected = SEASON.expected()
    np.testing.assert_array_equal(open_scenes(tmp_path).read(rasterio.windows.Window(0, 0, 12, 12)), expected)

    stack = open_scenes(images, SceneSelection(cloud_mask=True))
    expected[0, 6:] = np.nan
    np.testing.assert_array_equal(stack.read(stack.grid.window), expected)
    assert stack.notes == {"scenes have no scene classification, so their clouds stay in": 2}
    assert open_scenes(images, SceneSelection(max_cloud=33)).dates == SEASON.dates[1:]
    assert open_scenes(images, SceneSelection(max_cloud=34)).dates == SEASON.dates


def test_masked_pixels_are_filled_from_a_scene_of_the_same_date(tmp_path):
    for time, values in (("100000", [[[1, 1, 1]], [[4, 9, 9]]]), ("110000", [[[2, 2, 2]], [[4, 4, 9]]])):
        write_raster(tmp_path / f"20210401T{time}.tif", np.uint16(values))
    stack = open_scenes(tmp_path, SceneSelection(bands=("B04", "SCL"), cloud_mask=True))
    np.testing.assert_array_equal(stack.read(stack.grid.window).ravel(), [1, 2, np.nan])


def test_options_are_parsed_into_a_selection():
    selections = []
    command = click.command("read")(scene_options(lambda selection: selections.append(selection)))
    arguments = "--bands B02,B04 --aoi -1,2,3,4 --start 2021-03-01 --max-cloud 80 --cloud-mask --offset 1000"
    CliRunner().invoke(command, arguments)
    assert selections == [SceneSelection(("B02", "B04"), (-1, 2, 3, 4), dt.date(2021, 3, 1), None, 80, True, 1000)]
    for invalid_arguments, message in (
        ("--aoi absent.gpkg", "neither"),
        ("--end May", "2024-03-01"),
        ("--bands A,", "commas"),
    ):
        result = CliRunner().invoke(command, invalid_arguments)
        assert result.exit_code == 2 and message in result.output


def test_options_do_not_import_numpy_or_rasterio():
    code = "import sys, mtlcc_keras.cli.options; print(sorted({'numpy', 'rasterio'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
