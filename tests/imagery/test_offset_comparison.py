"""Detection of a wrong offset on single dates from the pixels of neighboring dates."""

import datetime as dt

import numpy as np
import pytest
import rasterio
from affine import Affine

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import SceneSelection, open_scenes
from tests.helpers.scene_files import TRANSFORM, write_raster

BANDS = ("B05", "B08", "B11")
DATES = [dt.date(2021, 4, 1) + dt.timedelta(10 * index) for index in range(9)]


def make_values():
    """Return `(dates, bands, 40, 40)`: one spatial pattern plus noise."""
    rng = np.random.default_rng(0)
    pattern = np.reshape([1000, 2600, 1200], (3, 1, 1)) + rng.uniform(0, 1200, (3, 40, 40))
    return (pattern + rng.normal(0, 50, (len(DATES), 3, 40, 40))).astype(np.uint16)


def write_scenes(directory, values, tags=None):
    for date, pixels in zip(DATES, values, strict=True):
        write_raster(directory / f"{date}.tif", pixels, BANDS, tags=(tags or {}).get(date))
    return directory


def read_scenes(source, **options):
    stack = open_scenes(source, SceneSelection(**options))
    return stack.read(stack.grid.window).transpose(0, 3, 1, 2)


@pytest.fixture
def values():
    """Values with a dark B05, so that their quantiles rule out the offset."""
    return make_values() - np.uint16([500, 0, 0])[:, None, None]


@pytest.mark.parametrize("indices", [[4], [3, 4], [1, 4, 6]])
def test_offset_on_few_dates_is_refused_until_their_metadata_declares_it(tmp_path, values, indices):
    shifted, dates = values.copy(), [DATES[index] for index in indices]
    shifted[indices] += 1000
    with pytest.raises(InputError, match=f"(?s)on {', '.join(map(str, dates))}\n.*BOA_ADD_OFFSET=-1000"):
        open_scenes(write_scenes(tmp_path, shifted))
    np.testing.assert_array_equal(read_scenes(tmp_path, offset=0), shifted)
    write_scenes(tmp_path, shifted, {date: {"BOA_ADD_OFFSET": -1000} for date in dates})
    np.testing.assert_array_equal(read_scenes(tmp_path), values)


@pytest.mark.parametrize(
    "add_haze",
    [
        lambda values: values + np.uint16([1000, 900, 400])[:, None, None],
        lambda values: (values + values.mean(axis=(2, 3), keepdims=True)) / 2 + 1000,
        lambda values: values[..., ::-1] + 1000,
    ],
    ids=["less in the SWIR", "lower contrast", "another pattern"],
)
def test_haze_is_accepted(tmp_path, values, add_haze):
    values[[3, 5]] = add_haze(values[[3, 5]])
    np.testing.assert_array_equal(read_scenes(write_scenes(tmp_path, values)), values)


def test_scene_with_another_extent_is_compared_where_it_overlaps(tmp_path, values):
    write_scenes(tmp_path, values)
    transform = TRANSFORM @ Affine.translation(5, 3)
    write_raster(tmp_path / f"{DATES[4]}.tif", values[4, :, 3:, 5:] + 1000, BANDS, transform)
    with pytest.raises(InputError, match=f"higher in all bands on {DATES[4]}"):
        open_scenes(tmp_path)


def test_offset_is_not_subtracted_from_a_bright_scene_without_it(tmp_path):
    expected = make_values()
    shifted = expected + 1000
    shifted[4] = expected[4]
    with pytest.raises(InputError, match=f"(?s)lower in all bands on {DATES[4]}\n.*BOA_ADD_OFFSET=0"):
        open_scenes(write_scenes(tmp_path, shifted), SceneSelection(offset=1000))
    write_scenes(tmp_path, shifted, {DATES[4]: {"BOA_ADD_OFFSET": 0}})
    np.testing.assert_array_equal(read_scenes(tmp_path, offset=1000), expected)


@pytest.mark.parametrize("bands", [None, BANDS], ids=["all bands", "B05 B08 B11"])
@pytest.mark.parametrize(
    ("patch", "two_dates", "april"),
    [("patch_2018", ("20180628", "20180723"), "20180401"), ("patch_2019", ("20190411", "20190725"), "20190401")],
)
def test_flanders_is_accepted_only_without_an_offset(real_data, tmp_path, patch, two_dates, april, bands):
    images, selection = real_data / "flanders" / patch / "images", SceneSelection(bands=bands)
    open_scenes(images, selection)
    paths = {path.stem[-8:]: path for path in sorted(images.glob("*.tif"))}
    for date, path in paths.items():
        with rasterio.open(path) as file:
            stored = file.read()
            shifted = np.where(stored, stored + 1000, 0)
            write_raster(tmp_path / f"{date}.tif", shifted, file.descriptions, file.transform, file.crs)
    cases = {
        "two_dates": set(two_dates),
        "all_but_one": paths.keys() - {two_dates[0]},
        "from_april": {date for date in paths if date >= april},
    }
    for name, offset_dates in cases.items():
        (directory := tmp_path / name).mkdir()
        for date, path in paths.items():
            (directory / path.name).symlink_to(tmp_path / f"{date}.tif" if date in offset_dates else path)
        with pytest.raises(InputError, match="to carry the offset of 1000"):
            open_scenes(directory, selection)
