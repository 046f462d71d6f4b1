"""`read_polygons` and `hash_polygons` with a GeoDataFrame."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import shapely
from rasterio.crs import CRS

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import normalize_labels
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.polygons import hash_polygons, read_polygons
from tests.helpers.field_files import write_polygons
from tests.helpers.scene_files import TRANSFORM

geopandas = pytest.importorskip("geopandas")

GRID = Grid(CRS.from_epsg(32632), TRANSFORM, 24, 24)
GEOMETRIES = [
    shapely.box(2, 2, 6, 6),
    shapely.Polygon([(10, 10), (14, 14), (14, 10), (10, 14)]),
    shapely.Point(1, 1),
    None,
    shapely.box(500, 500, 510, 510),
]


@pytest.fixture
def path(tmp_path):
    return write_polygons(tmp_path / "a.gpkg", GEOMETRIES, "EPSG:4326", crop=[3, None, 7, 7, 3], name=list("abcde"))


@pytest.fixture
def frame(path):
    return geopandas.read_file(path, fid_as_index=True)


@pytest.mark.parametrize("only_nearby", [False, True])
def test_frame_and_file_give_the_same_result(path, frame, only_nearby):
    original = frame.copy()
    actual, expected = (read_polygons(source, GRID, only_nearby=only_nearby) for source in (frame, path))
    assert actual.geometries.tolist() == expected.geometries.tolist()
    assert (actual.ids.tolist(), actual.notes) == (expected.ids.tolist(), expected.notes)
    assert actual.layer.field_names == expected.layer.field_names
    for index in range(2):
        labels = [normalize_labels(result.layer.read_attribute(index, result.bounds)) for result in (actual, expected)]
        assert labels[0] == labels[1]
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "category", "string", "object", "int64[pyarrow]"])
def test_label_columns_of_any_dtype_keep_missing_values(frame, dtype):
    frame["crop"] = frame["crop"].astype("Int64").astype(dtype)
    assert normalize_labels(read_polygons(frame, GRID).layer.read_attribute(0)) == [3, None, 7, 7, 3]


@pytest.mark.parametrize("index", [list("vwxyz"), [1, 1, 2, 2, 3]])
def test_ids_are_row_positions_without_a_unique_integer_index(frame, index):
    assert read_polygons(frame.set_axis(index), GRID).ids.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda frame: frame.set_crs(None, allow_override=True), {}, "has no CRS.*set_crs"),
        (lambda frame: frame.iloc[4:], {}, "The GeoDataFrame does not overlap"),
        (lambda frame: frame.iloc[:0], {}, "does not overlap"),
        (lambda frame: frame.iloc[2:3], {}, "contains: Point"),
        (lambda frame: geopandas.GeoDataFrame({"crop": [1]}), {}, "no active geometry column"),
        (lambda frame: frame.rename(columns={"name": "crop"}), {}, "duplicate column names: crop"),
        (lambda frame: frame.geometry, {}, "got GeoSeries"),
        (lambda frame: frame, {"layer": "a"}, "apply only to files"),
    ],
)
def test_invalid_frames_are_rejected(frame, transform, options, message):
    with pytest.raises(InputError, match=message):
        read_polygons(transform(frame), GRID, **options)


def test_invalid_label_columns_are_rejected(frame):
    layer = read_polygons(frame.assign(crop=np.float32(3301010101), name=pd.Timestamp("2020-01-01")), GRID).layer
    with pytest.raises(InputError, match="as float32"):
        layer.check_values(0, layer.read_attribute(0))
    with pytest.raises(InputError, match="has the type DateTime"):
        layer.read_attribute(1)


def test_hash_changes_only_with_the_content(path, frame):
    variants = [
        frame,
        frame.iloc[::-1],
        frame.reset_index(drop=True),
        frame.assign(crop=3),
        frame.assign(name=list("abcdf")),
        frame.rename(columns={"crop": "label"}),
        frame.set_crs(4258, allow_override=True),
        frame.set_geometry(frame.translate(1e-9)),
    ]
    assert len(set(map(hash_polygons, variants))) == len(variants)
    assert hash_polygons(frame) == hash_polygons(geopandas.read_file(path, fid_as_index=True))


def test_files_are_read_without_geopandas(path):
    script = (
        "import sys; sys.modules['geopandas'] = None\n"
        "from rasterio import Affine, CRS\n"
        "from mtlcc_keras.imagery.grid import Grid\n"
        "from mtlcc_keras.imagery.polygons import read_polygons\n"
        f"read_polygons(sys.argv[1], Grid(CRS.from_epsg(32632), Affine(*{TRANSFORM[:6]}), 24, 24))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)
