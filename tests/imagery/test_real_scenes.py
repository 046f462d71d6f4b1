import json
import shutil
from pathlib import PurePath
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio

from mtlcc_keras.core.bands import SENTINEL2_BANDS
from mtlcc_keras.imagery import SceneSelection, open_scenes
from tests.helpers.scene_files import write_raster

L2A_BANDS = tuple(band for band in SENTINEL2_BANDS if band != "B10")
ZIPPED_BLUE = "GRANULE/L1C_T56JMM_A015757_20180629T000241/IMG_DATA/T56JMM_20180629T000241_B02.jp2"
STORED = np.full((2, 2), 1500, np.uint16)


def find_product_file(directory, pattern):
    (path,) = (directory / "sentinel2-products").glob(pattern)
    return path


def read_properties(source):
    """Return the date, level, bands, and the offset that was added to `STORED`."""
    stack = open_scenes(source)
    (offset,) = np.unique(stack.read(stack.grid.window)) - 1500
    return str(*stack.dates), stack.level, stack.bands, offset


@pytest.mark.parametrize(
    ("product", "date", "level", "offset"),
    [
        ("S2A_MSIL1C_20210908", "2021-09-08", "L1C", 0),
        ("S2B_MSIL2A_20210122", "2021-01-22", "L2A", 0),
        ("S2B_MSIL2A_20220413", "2022-04-13", "L2A", -1000),
        ("S2A_MSIL2A_20230821", "2023-08-21", "L2A", -1000),
        ("S2B_MSIL1C_20230601", "2023-06-01", "L1C", -1000),
    ],
)
def test_real_product_xml(real_data, tmp_path, product, date, level, offset):
    xml = find_product_file(real_data, f"safe/{product}*/MTD_MSI*.xml")
    shutil.copy(xml, tmp_path)
    image = write_raster(tmp_path / ".image.jp2", STORED)
    for image_element in ElementTree.parse(xml).iter("IMAGE_FILE"):
        (tmp_path / image_element.text).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, tmp_path / f"{image_element.text}.jp2")
    assert read_properties(tmp_path) == (date, level, SENTINEL2_BANDS if level == "L1C" else L2A_BANDS, offset)


@pytest.mark.parametrize(
    ("name", "excluded_suffix", "date", "offset"),
    [
        ("cdse_*", None, "2020-03-01", -1000),
        ("planetarycomputer_*", None, "2019-06-29", 0),
        ("earthsearch_*20210629*", None, "2021-06-29", 0),
        ("earthsearch_*20220122*", None, "2022-01-22", 0),
        ("earthsearch_*20220130*", None, "2022-01-30", 0),
        ("earthsearch_*20221207*", None, "2022-12-07", 0),
        ("earthsearch_*20221207*", ".tif", "2022-12-07", -1000),
    ],
)
def test_real_stac_items_with_local_assets(real_data, tmp_path, name, excluded_suffix, date, offset):
    item = json.loads(find_product_file(real_data, f"stac/{name}.json").read_text())
    for suffix in (".tif", ".jp2"):
        write_raster(tmp_path / f"image{suffix}", STORED)
    for asset in item["assets"].values():
        asset["href"] = f"image{PurePath(asset['href']).suffix}"
    item["assets"] = {key: asset for key, asset in item["assets"].items() if asset["href"] != f"image{excluded_suffix}"}
    (tmp_path / "item.json").write_text(json.dumps(item | {"links": []}))
    assert read_properties(tmp_path / "item.json") == (date, "L2A", L2A_BANDS, offset)


@pytest.mark.parametrize(
    ("pattern", "date", "blue"),
    [
        ("safe/*.zip", "2018-06-29", "{0.stem}.SAFE/" + ZIPPED_BLUE),
        ("aws-l1c-tile/*", "2020-10-11", "B02.jp2"),
    ],
)
def test_real_products(real_data, pattern, date, blue):
    source = find_product_file(real_data, pattern)
    stack = open_scenes(source)
    with rasterio.open(f"{'/vsizip/' * source.is_file()}{source}/{blue.format(source)}") as file:
        stored = file.read(1)
    assert (str(*stack.dates), stack.level, stack.bands) == (date, "L1C", SENTINEL2_BANDS)
    np.testing.assert_array_equal(stack.read(stack.grid.window)[0, ..., 1], np.where(stored, stored, np.nan))


def test_flanders_with_its_scene_classification(real_data):
    patch = real_data / "flanders" / "patch_2018"
    stack = open_scenes(patch / "images", SceneSelection(cloud_mask=True))
    classes = []
    for path in sorted((patch / "scl").iterdir()):
        with rasterio.open(path) as file:
            classes.append(file.read(1, out_shape=(64, 64)))
    assert (len(stack.dates), len(stack.bands), stack.level, stack.notes) == (118, 10, "L2A", {})
    np.testing.assert_array_equal(np.isnan(stack.read(stack.grid.window))[..., 0], np.isin(classes, (1, 3, 8, 9, 10)))


def test_slovenia_keeps_its_grid_and_its_floats(real_data):
    images = real_data / "slovenia-ndvi" / "images"
    stack = open_scenes(images, pixel_size=10)
    with rasterio.open(images / "S2_20150711.tif") as file:
        assert (len(stack.dates), stack.bands, stack.grid.transform) == (67, ("NDVI", "CLP"), file.transform)
        np.testing.assert_array_equal(stack.read(stack.grid.window)[0], file.read().transpose(1, 2, 0))
