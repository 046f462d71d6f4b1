import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import rasterio.warp
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasterio.windows import Window

from mtlcc_keras.imagery import Grid, open_scenes, rasters
from tests.helpers.scene_files import TRANSFORM, make_season, write_bands, write_raster

UTM32, UTM33 = CRS.from_epsg(32632), CRS.from_epsg(32633)
GRID = Grid(UTM32, TRANSFORM, 48, 48)


def make_plane(grid):
    """Return a linear function of the map coordinates, which bilinear resampling reproduces from any grid."""
    xs, ys = rasterio.transform.xy(grid.transform, *np.indices((grid.height, grid.width)).reshape(2, -1))
    xs, ys = np.array(rasterio.warp.transform(grid.crs, UTM32, xs, ys))
    return np.float32((xs - TRANSFORM.c) + 2 * (TRANSFORM.f - ys)).reshape(grid.height, grid.width)


def make_inner_grid(crs):
    """Return a 20 x 20 grid in the center of `GRID`."""
    (x,), (y,) = rasterio.warp.transform(UTM32, crs, [TRANSFORM.c + 133], [TRANSFORM.f - 124])
    side = 1e-4 if crs.is_geographic else 10
    return Grid(crs, Affine(side, 0, x, 0, -side, y), 20, 20)


@pytest.fixture(scope="module", params=["bilinear", "tf1"])
def mixed_grid_stack(request, tmp_path_factory):
    """A stack of three resolutions with nodata, a shifted scene and one in another zone, and all its values."""
    directory = tmp_path_factory.mktemp("mixed_grids")
    season = make_season(48, 2, ("B02", "B11", "B01")).map_values(lambda values: values * (values > 400))
    write_bands(season, directory)
    for index, crs in enumerate((UTM32, UTM33)):
        other = dataclasses.replace(
            make_season(18, 1, season.native), crs=crs, transform=make_inner_grid(crs).transform
        )
        write_bands(other, directory, f"2021060{index + 1}_{{band}}.tif")
    stack = open_scenes(directory, resampling=request.param)
    return stack, stack.read(Window(-20, -20, 120, 120))


@given(left=st.integers(-20, 55), top=st.integers(-20, 55), width=st.integers(1, 40), height=st.integers(1, 40))
def test_values_are_independent_of_the_window(mixed_grid_stack, left, top, width, height):
    stack, all_values = mixed_grid_stack
    expected = all_values[:, 20 + top : 20 + top + height, 20 + left : 20 + left + width]
    np.testing.assert_array_equal(stack.read(Window(left, top, width, height)), expected)


def test_values_outside_the_grid_are_nan_and_storage_is_lossless(mixed_grid_stack):
    stack, all_values = mixed_grid_stack
    assert stack.grid == GRID
    assert np.isfinite(all_values).sum() == np.isfinite(all_values[:, 20:68, 20:68]).sum() > 0
    assert stack.storage.encode(all_values).dtype == {"bilinear": "uint16", "tf1": "float32"}[stack.resampling]


def test_concurrent_reads_of_date_subsets_match(mixed_grid_stack):
    stack, all_values = mixed_grid_stack
    with ThreadPoolExecutor(4) as executor:
        parts = executor.map(lambda date: stack.with_dates([date]).read(GRID.window), stack.dates * 3)
    np.testing.assert_array_equal(np.concatenate(list(parts)), np.concatenate([all_values[:, 20:68, 20:68]] * 3))


@pytest.mark.parametrize("crs", [UTM32, UTM33, CRS.from_epsg(4326)], ids=str)
def test_warped_scenes_are_georeferenced_correctly(crs, tmp_path):
    for day, grid in enumerate([make_inner_grid(crs), GRID, GRID], start=1):
        write_raster(tmp_path / f"2021040{day}.tif", make_plane(grid), ["HEIGHT"], grid.transform, grid.crs)
    stack = open_scenes(tmp_path)
    warped, aligned, _ = stack.read(GRID.window)[..., 0]

    assert stack.grid == GRID and list(stack.notes.values()) == [1]
    np.testing.assert_allclose(warped[16:28, 17:25], aligned[16:28, 17:25], atol=0.02)
    assert np.isfinite(warped).sum() == pytest.approx(400 * (make_inner_grid(crs).pixel_size / 10) ** 2, rel=0.1)


def test_adjacent_tiles_merge_without_a_seam(tmp_path):
    season = make_season(12, 1, ("B02", "B11"))
    for half in (0, 1):
        tile = season.map_values(lambda values, half=half: np.split(values, 2, axis=2)[half])
        write_bands(
            dataclasses.replace(tile, transform=TRANSFORM @ Affine.translation(6 * half, 0)), tmp_path / str(half)
        )
    stack = open_scenes(tmp_path)
    np.testing.assert_array_equal(stack.read(stack.grid.window), season.expected().round())


@pytest.mark.parametrize(
    ("resampling", "expected"),
    [
        ("bilinear", [100, 125, 176, 201, np.nan, np.nan, 400, 500, 700, 800]),
        ("tf1", [100, 150.5, 201, 201, np.nan, np.nan, 400, 600, 800, 800]),
    ],
)
def test_resampling_matches_known_values(resampling, expected, tmp_path):
    write_raster(tmp_path / "20210401_B02.tif", np.ones((2, 10), np.uint16))
    coarse = TRANSFORM @ Affine.scale(2)
    write_raster(tmp_path / "20210401_B11.tif", np.uint16([[100, 201, 0, 400, 800]]), transform=coarse)
    stack = open_scenes(tmp_path, resampling=resampling)
    np.testing.assert_array_equal(stack.read(stack.grid.window)[0, ..., 1], [expected] * 2)


def test_scenes_are_resampled_to_the_requested_pixel_size(tmp_path):
    write_raster(tmp_path / "20210401.tif", make_plane(GRID), ["HEIGHT"])
    assert open_scenes(tmp_path, pixel_size=9.8).grid == GRID
    stack = open_scenes(tmp_path, pixel_size=20)
    assert stack.grid == Grid(UTM32, TRANSFORM @ Affine.scale(2), 24, 24)
    assert stack.notes == {"scenes were resampled from 10 m to 20 m": 1}
    np.testing.assert_allclose(stack.read(stack.grid.window)[0, ..., 0], make_plane(stack.grid))


def test_pixel_sizes_are_geodesic_meters():
    degrees = Grid(CRS.from_epsg(4326), Affine(1e-4, 0, 10, 0, -1e-4, 60), 2, 2)
    mercator = Grid(CRS.from_epsg(3857), Affine(10, 0, 0, 0, -10, 8_399_738), 2, 2)
    assert GRID.pixel_size == 10
    assert degrees.pixel_sides == pytest.approx((5.57, 11.13), rel=0.005)
    assert mercator.pixel_size == pytest.approx(5, rel=0.005)
    assert GRID.crop_to_window(Window(-1, 2, 3, 4)).bounds == (699_950, 5_399_940, 699_980, 5_399_980)


@pytest.mark.parametrize("limit", [1024, 8])
def test_files_stay_open_up_to_half_of_the_limit(limit, tmp_path, monkeypatch):
    season = make_season(12, bands=("B02", "B03", "B04"))
    write_bands(season, tmp_path)
    opened, real_open = [], rasterio.open
    monkeypatch.setattr(rasterio, "open", lambda href: opened.append(real_open(href)) or opened[-1])
    monkeypatch.setattr(rasters.resource, "getrlimit", lambda _: (limit, limit))
    stack = open_scenes(tmp_path)
    for _ in range(2):
        np.testing.assert_array_equal(stack.read(stack.grid.window), season.expected())
    assert sum(not file.closed for file in opened) == min(9, limit // 2)
    assert (len(opened) == 9) == (limit == 1024)


def test_aligned_scene_takes_precedence_over_a_warped_scene(tmp_path):
    for name, grid, offset in (
        ("20210401T10", make_inner_grid(UTM33), 9),
        ("20210401T11", GRID, 0),
        ("20210402T10", GRID, 0),
    ):
        write_raster(tmp_path / f"{name}0000.tif", make_plane(grid) + offset, ["HEIGHT"], grid.transform, grid.crs)
    np.testing.assert_array_equal(open_scenes(tmp_path).read(GRID.window)[0, ..., 0], make_plane(GRID))
