import datetime
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pyogrio
import pytest
import shapely
from rasterio.crs import CRS

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.evaluation.reference_sample import read_reference
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.layer_copy import LayerCopy
from mtlcc_keras.imagery.polygons import read_polygons
from mtlcc_keras.tables.layout import TableLayout
from tests.helpers.field_files import to_map_coordinates, write_polygons
from tests.helpers.scene_files import TRANSFORM, write_raster
from tfds_builders.scenes.labels import open_labels

GRID = Grid(CRS.from_epsg(32632), TRANSFORM, 40, 40)
SQUARES = [shapely.box(2, 2, 6, 6), shapely.box(8, 2, 12, 6)]
NAMES = ["Blé", "Maïs"]


def write_layer(path, wkb=None, geometry_type="Polygon", encoding=None, driver=None, **attributes):
    table = pa.table({**attributes, "geometry": wkb or list(shapely.to_wkb(to_map_coordinates(np.array(SQUARES))))})
    options = {"geometry_type": geometry_type, "encoding": encoding, "driver": driver}
    pyogrio.write_arrow(table, path, geometry_name="geometry", crs="EPSG:32632", **options)
    return path


def write_shapefile(directory, encoding, code_page, **attributes):
    path = write_layer(directory / "a.shp", encoding=encoding, **attributes)
    path.with_suffix(".cpg").unlink()
    if code_page:
        path.with_suffix(".cpg").write_text(code_page)
    return path


def read_class_names(path, encoding=None, field=None):
    return [crop.name for crop in open_labels(path, GRID, None, field, None, encoding).classes]


def read_sample_labels(path, encoding=None, field=None):
    layout = TableLayout(encoding=encoding)
    return read_reference(path, GRID.crs, field, None, None, layout).labels


def copy_layer(path, encoding=None):
    output = path.with_name("copy.gpkg")
    layer_copy = LayerCopy(read_polygons(path, GRID, encoding=encoding).layer)
    layer_copy.write_geopackage(output, {"confidence": pa.array([0.5, 1.0])}, "")
    return pyogrio.read_arrow(output)[1]


def read_copied_labels(path, encoding=None, field=None):
    return copy_layer(path, encoding)[field or "crop"].to_pylist()


READERS = [read_class_names, read_sample_labels, read_copied_labels]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("stored", "code_page", "option"),
    [
        ("UTF-8", None, None),
        ("UTF-8", "UTF-8", None),
        ("CP1252", "1252", None),
        ("CP1252", None, "latin-1"),
        ("CP1252", "UTF-8", "cp1252"),
    ],
)
def test_shapefile_text_is_decoded(read, stored, code_page, option, tmp_path):
    assert read(write_shapefile(tmp_path, stored, code_page, espèce=NAMES), option, "espèce") == NAMES


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("code_page", [None, "UTF-8"])
def test_undecodable_labels_name_the_encoding_option(read, code_page, tmp_path):
    path = write_shapefile(tmp_path, "CP1252", code_page, crop=NAMES)
    with pytest.raises(InputError, match=r"(?s)attribute 'crop'.*Bl\\xe9.*`encoding`"):
        read(path)
    with pytest.raises(InputError, match="`encoding` must be"):
        read(path, "ansi-9")


@pytest.mark.parametrize("read", READERS)
def test_encoding_option_applies_to_geojson(read, tmp_path):
    path = write_layer(tmp_path / "a.geojson", crop=NAMES)
    path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    with pytest.raises(InputError, match="`encoding`"):
        read(path)
    assert read(path, "cp1252") == NAMES


@pytest.mark.parametrize("code_page", [None, "UTF-8"])
def test_name_attribute_is_validated_only_if_it_names_the_classes(code_page, tmp_path):
    path = write_shapefile(tmp_path, "CP1252", code_page, crop_id=[1, 2], name=["Noël"] * 2, année=["é", "è"])
    assert read_class_names(path) == ["1", "2"]
    path = write_shapefile(tmp_path, "CP1252", code_page, crop_id=[1, 2], name=NAMES)
    with pytest.raises(InputError, match="`encoding`"):
        read_class_names(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("read", READERS)
def test_invalid_dates_and_nested_attributes_are_tolerated(read, tmp_path):
    path = write_layer(tmp_path / "a.geojson", crop=NAMES)
    content = json.loads(path.read_text("utf-8"))
    for feature in content["features"]:
        feature["properties"] |= {"sown": "2019-02-31", "name": [1, 2], "tags": ["a"], "owner": {"id": 1}}
    path.write_text(json.dumps(content))
    assert read(path) == NAMES


def test_label_attribute_of_another_type_is_refused(tmp_path):
    path = write_layer(tmp_path / "a.gpkg", sown=[datetime.date(2019, 4, 1)] * 2, kind=NAMES)
    with pytest.raises(InputError, match=r"kind \(such as Blé\)"):
        read_class_names(path)
    with pytest.raises(InputError, match="has the type Date"):
        read_class_names(path, field="sown")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("suffix", "driver"), [(".gdb", "OpenFileGDB"), (".gpkg", "GPKG")])
def test_curved_polygons_are_linearized(suffix, driver, tmp_path):
    def encode_circle(column):
        points = shapely.get_coordinates(
            to_map_coordinates(shapely.LineString([(column, 9), (column + 4, 9), (column, 9)]))
        )
        multi_surface_header = struct.pack("<BIIBIIBII", 1, 12, 1, 1, 10, 1, 1, 8, len(points))
        return multi_surface_header + points.astype("<f8").tobytes()

    circles = [encode_circle(2), encode_circle(10)]
    path = write_layer(tmp_path / f"a{suffix}", circles, "MultiPolygon", driver=driver, crop=NAMES)
    assert read_class_names(path) == read_sample_labels(path) == NAMES
    table = copy_layer(path)
    np.testing.assert_allclose(shapely.area(shapely.from_wkb(table.columns[-1])), np.pi * 20**2, rtol=0.01)
    assert table["crop"].to_pylist() == NAMES


@pytest.mark.parametrize("read", READERS[:2])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (pa.array([3301010101.0, 7], pa.float32()), "as float32"),
        (pa.array([2.0**53 + 2, 7]), "as float64"),
        (["3.30101E+09", "7"], "rounded code"),
        (["#REF!", "7"], "spreadsheet error value '#REF!'"),
    ],
)
def test_corrupt_label_attributes_are_refused(read, labels, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_polygons(tmp_path / "a.gpkg", SQUARES, crop=labels))


@pytest.mark.parametrize("read", READERS[:2])
@pytest.mark.parametrize(("code", "dtype"), [(2**24 - 1, pa.float32()), (3301010101, pa.float64())])
def test_exact_float_attributes_keep_their_codes(read, code, dtype, tmp_path):
    assert read(write_polygons(tmp_path / "a.gpkg", SQUARES, crop=pa.array([7, code], dtype))) == ["7", str(code)]


def test_float32_sample_column_with_rounded_codes_is_refused(tmp_path):
    table = pa.table({"x": [1.0], "y": [1.0], "label": pa.array([3301010101.0], pa.float32())})
    pa.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="as float32"):
        read_sample_labels(tmp_path / "a.parquet")


def test_label_raster_dtype_must_represent_its_codes(tmp_path):
    codes = np.array([[3301010101, 3301010102]])
    for dtype in ("uint32", "float64"):
        assert read_class_names(write_raster(tmp_path / "a.tif", codes.astype(dtype))) == ["3301010101", "3301010102"]
    with pytest.raises(InputError, match="as float32"):
        read_class_names(write_raster(tmp_path / "a.tif", codes.astype("float32")))


def test_class_limit_does_not_count_unlabeled_pixels(tmp_path):
    codes = np.arange(1600, dtype=np.uint16).reshape(40, 40)
    assert len(read_class_names(write_raster(tmp_path / "a.tif", codes % 1001))) == 1000
    with pytest.raises(InputError, match="at most 1,000"):
        read_class_names(write_raster(tmp_path / "a.tif", codes % 1002))
