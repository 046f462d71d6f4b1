import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine
from rasterio.crs import CRS

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.footprints import compute_footprints, compute_polygon_means, find_pixels_inside
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.label_raster import LabelRaster
from mtlcc_keras.imagery.overlaps import make_disjoint
from mtlcc_keras.imagery.polygons import read_polygons
from mtlcc_keras.imagery.windows import split_window
from tests.helpers.field_files import to_map_coordinates, write_polygons
from tests.helpers.scene_files import TRANSFORM, write_raster

GRID = Grid(CRS.from_epsg(32632), TRANSFORM, 24, 24)
SQUARE = shapely.box(2, 2, 6, 6)
corners = st.integers(0, 12)
boxes = st.builds(lambda x, y, w, h: shapely.box(x, y, x + w + 1, y + h + 1), corners, corners, corners, corners)


def test_invalid_features_are_repaired_or_counted(tmp_path):
    self_intersecting = shapely.Polygon([(0, 0), (4, 4), (4, 0), (0, 4)])
    collection = shapely.GeometryCollection([SQUARE, shapely.LineString([(8, 8), (9, 9)])])
    shapes = [self_intersecting, collection, shapely.Point(1, 1), None, shapely.box(50, 50, 60, 60)]
    polygons = read_polygons(write_polygons(tmp_path / "a.gpkg", shapes, "EPSG:4326"), GRID)
    np.testing.assert_allclose(shapely.area(polygons.geometries), [800, 1600, np.nan, np.nan, np.nan], rtol=1e-4)
    assert polygons.notes == {
        "features that are not polygons, skipped": 2,
        "polygons outside the scenes, skipped": 1,
        "invalid polygons, repaired": 1,
        "multi-part polygons, each treated as one field": 1,
    }


def test_a_geojson_entry_that_gdal_skips_is_counted(tmp_path):
    path = write_polygons(tmp_path / "a.geojson", [SQUARE] * 3, "EPSG:4326")
    assert not read_polygons(path, GRID).notes
    path.write_text(path.read_text().replace('"Feature"', '"Featur"', 1))
    assert read_polygons(path, GRID).notes == {'GeoJSON entries without the type "Feature", not read': 1}


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("only_nearby", [False, True])
@pytest.mark.parametrize(
    ("shapes", "crs", "message"),
    [
        ([SQUARE], None, "has no CRS"),
        ([shapely.box(500, 500, 510, 510)], "EPSG:4326", "does not overlap the scenes"),
        ([], "EPSG:4326", "does not overlap the scenes"),
        ([shapely.Point(1, 1)], "EPSG:4326", "contains: Point"),
    ],
)
def test_unusable_polygons_are_refused(shapes, crs, message, only_nearby, tmp_path):
    with pytest.raises(InputError, match=message):
        read_polygons(write_polygons(tmp_path / "a.gpkg", shapes, crs), GRID, only_nearby=only_nearby)


def test_metres_declared_as_degrees_are_refused(tmp_path):
    (tmp_path / "a.geojson").write_text(shapely.to_geojson(to_map_coordinates(SQUARE)))
    with pytest.raises(InputError, match="its CRS matches"):
        read_polygons(tmp_path / "a.geojson", GRID)


def test_one_of_several_layers_must_be_chosen(tmp_path):
    write_polygons(tmp_path / "a.gpkg", [SQUARE], layer="old")
    write_polygons(tmp_path / "a.gpkg", [SQUARE, SQUARE], layer="new")
    with pytest.raises(InputError, match="`layer`: old, new"):
        read_polygons(tmp_path / "a.gpkg", GRID)
    assert len(read_polygons(tmp_path / "a.gpkg", GRID, "new").geometries) == 2


@given(st.lists(st.tuples(boxes, st.integers(0, 2)), min_size=1, max_size=6))
def test_pixels_are_labeled_once_exactly_where_all_polygons_agree(fields):
    def count_coverage(shapes):
        counts = np.zeros((3, 24, 24), int)
        for shape, (_, label) in zip(shapes, fields, strict=True):
            if shape is not None:
                counts[label][find_pixels_inside(shape, GRID.window)] += 1
        return counts

    shapes, classes = map(np.array, zip(*fields, strict=True))
    is_covered = count_coverage(shapes) > 0
    np.testing.assert_array_equal(
        count_coverage(make_disjoint(shapes, classes, 0.01)[0]), is_covered & (is_covered.sum(0) == 1)
    )


@pytest.mark.parametrize("enclosing_class", [0, 1])
def test_overlay_work_is_linear_for_a_complex_polygon_around_many_fields(enclosing_class, monkeypatch):
    fields = np.array([shapely.box(x, y, x + 0.5, y + 0.5) for x, y in np.ndindex(20, 20)])
    enclosing = shapely.Point(10, 10).buffer(20, quad_segs=2000)
    vertex_counts = []

    def count_vertices(operation):
        def run_operation(first, second, **options):
            vertex_counts.append(np.sum(shapely.get_num_coordinates(first) + shapely.get_num_coordinates(second)))
            return operation(first, second, **options)

        return run_operation

    for name in ("intersection", "difference"):
        monkeypatch.setattr(shapely, name, count_vertices(getattr(shapely, name)))
    result, notes = make_disjoint(np.array([enclosing, *fields]), np.array([enclosing_class] + [0] * 400), 0.01)
    assert sum(vertex_counts) < 400 * 8000 / 4
    assert result[0].area == pytest.approx(enclosing.area - 100)
    assert shapely.get_num_interior_rings(result[0]) == 400
    assert result[1:].tolist() == ([None] * 400 if enclosing_class else fields.tolist())
    assert set(notes.values()) == {400}


def test_complex_polygons_lose_exactly_their_overlap():
    first, second = shapely.buffer(shapely.points([[0, 0], [7, 3]]), 10, quad_segs=500)
    result, notes = make_disjoint(np.array([first, None, second]), np.array([0, 0, 1]), 0.01)
    differences = shapely.symmetric_difference(result[[0, 2]], [first - second, second - first])
    np.testing.assert_allclose(shapely.area(differences), 0, atol=1e-9)
    assert notes == {"overlaps of different classes, left unlabeled": 1}


@given(st.integers(0, 1000), st.integers(3, 24))
def test_means_across_windows_equal_those_of_gdal_rasterization(seed, size):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((2, 24, 24, 3)) < 0.2, np.nan, rng.random((2, 24, 24, 3)))
    circles = shapely.buffer(shapely.points(rng.uniform(2, 22, (3, 2))), rng.uniform(3, 9, 3))
    windows = split_window(GRID.window, size)
    shapes, _ = compute_footprints(to_map_coordinates(circles), GRID)
    means = dict(compute_polygon_means(shapes, windows, (values[:, *window.toslices()] for window in windows)))
    for index, circle in enumerate(circles):
        inside = rasterio.features.geometry_mask([to_map_coordinates(circle)], (24, 24), TRANSFORM, invert=True)
        np.testing.assert_allclose(means[index], np.nanmean(values[:, inside], axis=1), rtol=1e-5)


def test_buffer_shrinks_and_small_polygons_keep_a_pixel():
    shapes, notes = compute_footprints(
        to_map_coordinates([SQUARE, shapely.box(8, 8, 10, 9), shapely.box(9.1, 3.6, 9.3, 3.9)]), GRID, 10
    )
    np.testing.assert_allclose(shapely.bounds(shapes), [[3, 3, 5, 5], [8, 8, 10, 9], [9, 3, 10, 4]], atol=1e-6)
    assert sorted(notes.values()) == [1, 2]


def test_pixel_centres_on_a_shared_border_belong_to_one_polygon():
    halves = shapely.box(0, 0, 2.5, 1), shapely.box(2.5, 0, 5, 1)
    assert [find_pixels_inside(half, GRID.window)[1].tolist() for half in halves] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 255), ("int32", -1), ("float32", np.nan)])
def test_coarse_label_raster_keeps_values_and_nodata(dtype, nodata, tmp_path):
    values = np.array([[0, 7], [nodata, 1]], dtype)
    path = write_raster(tmp_path / "a.tif", values, transform=TRANSFORM @ Affine.scale(6), nodata=nodata)
    expected = np.zeros((24, 24))
    expected[:6, 6:12], expected[6:12, 6:12] = 7, 1
    np.testing.assert_array_equal(LabelRaster(path, GRID).read(GRID.window), expected)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.ones((4, 4), np.uint8), {"crs": None}, "has no CRS"),
        (np.ones((4, 4), np.uint8), {"crs": "EPSG:32633"}, "does not overlap"),
        (np.ones((3, 4, 4), np.uint8), {}, "has 3"),
        (np.full((4, 4), 1.5), {}, "contains 1.5"),
    ],
)
def test_unusable_label_rasters_are_refused(values, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        LabelRaster(write_raster(tmp_path / "a.tif", values, **options), GRID).read(GRID.window)
