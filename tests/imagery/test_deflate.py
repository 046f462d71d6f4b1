import numpy as np
import pytest
import rasterio
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.rasters import RasterPool
from tests.helpers.scene_files import write_raster

VALUES = np.random.default_rng(0).normal(1000, 30, (2, 100, 100)).astype(np.uint16)


@pytest.mark.parametrize(
    "profile",
    [
        {"blockysize": 64},
        {"blockysize": 64, "interleave": "band", "predictor": 2},
        {"tiled": True, "blockxsize": 64, "blockysize": 64},
    ],
)
def test_zeroed_bytes_in_a_block_are_detected_when_it_is_read(profile, tmp_path):
    path = write_raster(tmp_path / "scene.tif", VALUES, compress="deflate", **profile)
    with rasterio.open(path) as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_0_1", "TIFF", 2))
    with path.open("r+b") as file:
        file.seek(offset + 1000)
        file.write(bytes(512))
    pool = RasterPool()
    np.testing.assert_array_equal(pool.read(str(path), [1, 2], Window(0, 0, 100, 64)), VALUES[:, :64])
    with pytest.raises(InputError, match=r"Cannot read .*scene\.tif"):
        pool.read(str(path), [2], Window(0, 60, 10, 10))


@pytest.mark.parametrize("profile", [{"sparse_ok": True, "blockysize": 100}, {"blockysize": 2100}])
def test_sparse_and_single_strip_files_are_accepted(profile, tmp_path):
    values = np.zeros((1, 2100, 8), np.uint8)
    values[0, -1] = 7
    path = write_raster(tmp_path / "scene.tif", values, compress="deflate", **profile)
    np.testing.assert_array_equal(RasterPool().read(str(path), [1], Window(0, 0, 8, 2100)), values)
