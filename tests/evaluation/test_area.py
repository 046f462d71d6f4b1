import json

import numpy as np
import pandas as pd
import pyogrio.raw
import pytest
import rasterio
import rasterio.warp
import shapely

from mtlcc_keras import InputError, estimate_areas
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.evaluation.area_estimates import compute_stratified_estimates
from mtlcc_keras.prediction.map_files import write_map
from mtlcc_keras.prediction.window_store import MapHeader
from tests.helpers.small_runs import CLASSES

UTM = "EPSG:32632"
HECTARE_PIXELS = rasterio.Affine(100, 0, 500_000, 0, -100, 5_000_000)
SMALL_MAP = np.array([[3, 3, 3, 7], [3, 3, 3, 7], [0, 0, 7, 7]], np.uint8)
SMALL_SAMPLE = [(0, 0, 3), (0, 1, 3), (1, 0, 3), (1, 1, 7), (0, 3, 7), (1, 3, 7)]
"""Row, column and reference label."""


def write_raster(path, values, transform=HECTARE_PIXELS, crs=UTM):
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], 1, crs, transform, values.dtype, 0) as raster:
        raster.write(values, 1)
    return path


def make_sample_table(sample, transform=HECTARE_PIXELS):
    rows, columns, labels = zip(*sample, strict=True)
    xs, ys = rasterio.transform.xy(transform, rows, columns)
    return pd.DataFrame({"x": xs, "y": ys, "label": labels})


def write_csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def get_hectares(areas):
    return {crop.id: crop.hectares.value for crop in areas.classes}


@pytest.fixture
def small_map(tmp_path):
    return write_raster(tmp_path / "map.tif", SMALL_MAP)


def test_estimates_match_olofsson_example(mtlcc, tmp_path):
    """Table 8 and the results of Olofsson and others (2014), Remote Sensing of Environment 148, 42-57."""
    pixels = [200_000, 150_000, 3_200_000, 6_450_000]
    matrix = [[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]]
    landsat = rasterio.Affine(30, 0, 450_000, 0, -30, 5_000_000)
    values = np.repeat(np.uint8([1, 2, 3, 4]), pixels).reshape(4000, 2500)
    sample = [
        (*divmod(end - 1 - 1999 * index, 2500), label)
        for end, row in zip(np.cumsum(pixels), matrix, strict=True)
        for index, label in enumerate(np.repeat([1, 2, 3, 4], row))
    ]
    reference = write_csv(make_sample_table(sample, landsat), tmp_path / "sample.csv")
    mtlcc("evaluate", write_raster(tmp_path / "map.tif", values, landsat), reference, "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/areas.csv")
    np.testing.assert_allclose(table.hectares, [21_158, 11_686, 285_770, 581_386], atol=0.5)
    np.testing.assert_allclose(table.hectares_high - table.hectares, [6_158, 3_756, 15_510, 16_282], atol=1)
    np.testing.assert_allclose(table.users_accuracy, [0.88, 0.73, 0.93, 0.96], atol=0.005)
    np.testing.assert_allclose(table.producers_accuracy, [0.75, 0.85, 0.93, 0.96], atol=0.005)
    stored = json.loads((tmp_path / "out/areas.json").read_text())
    accuracy = stored["overall_accuracy"]
    assert (round(accuracy["value"], 2), round(accuracy["high"] - accuracy["value"], 2)) == (0.95, 0.02)
    assert stored["sample_matrix"] == matrix
    assert "21,158" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_standard_errors_match_sampling_distribution():
    rng, proportions = np.random.default_rng(0), [[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.05, 0.15, 0.8]]
    mapped = np.array([100.0, 300, 600])
    estimates = [
        compute_stratified_estimates(rng.multinomial(100, proportions), mapped, CLASSES).classes[0] for _ in range(400)
    ]
    for name in ("hectares", "users_accuracy", "producers_accuracy"):
        values, errors = zip(
            *((getattr(estimate, name).value, getattr(estimate, name).standard_error) for estimate in estimates),
            strict=True,
        )
        assert np.std(values) == pytest.approx(np.mean(errors), rel=0.12)


def test_empty_and_single_point_strata_widen_intervals():
    result = compute_stratified_estimates(
        np.array([[50, 0, 0], [0, 1, 0], [0, 0, 0]]), np.array([100.0, 10, 5]), CLASSES
    )
    first, _, last = (crop.hectares for crop in result.classes)
    assert (first.value, first.standard_error, result.unsampled_hectares) == (100, 5, 5)
    assert (first.low, first.high) == pytest.approx((100 - 9.8, 100 + 9.8 + 5), abs=0.01)
    assert np.isnan(last.value)
    assert (last.low, last.high) == pytest.approx((0, 9.8 + 5), abs=0.01)


def test_excluded_points_are_counted(small_map, tmp_path):
    frame = make_sample_table([*SMALL_SAMPLE, (2, 0, 3), (-1, 0, 3), (0, 4, 3), (0, 2, None), (0, 0, 3)])
    frame["x"], frame["y"] = rasterio.warp.transform(UTM, "EPSG:4326", frame.x, frame.y)
    frame.loc[10, "y"] = 450
    frame.columns = ["Longitude", "Latitude", "Reference"]
    areas = estimate_areas(small_map, write_csv(frame.assign(**{"class": 3}), tmp_path / "s.csv", sep=";", decimal=","))
    assert (get_hectares(areas), areas.mapped_hectares) == ({3: 4.5, 7: 5.5}, 10)
    assert all(text in str(areas) for text in ("3 points are outside", "1 points are on nodata", "1 points lack"))


def test_vector_sample_matches_coded_map_by_id_or_name(tmp_path):
    classes = (CropClass(id=0, name="=Wheat"), CropClass(id=1, name="<b>x</b>"))
    header = MapHeader(
        **dict.fromkeys(["model", "scenes", "title"], "Simulated"),
        crs=UTM,
        transform=HECTARE_PIXELS.to_gdal(),
        width=4,
        height=3,
        classes=classes,
        extras=(),
        windows=1,
        window_size=(3, 4),
        notes={},
    )
    indices = np.select([SMALL_MAP == 3, SMALL_MAP == 7], [0, 1], -1)[None]
    path = tmp_path / "map.tif"
    write_map(header, [(rasterio.windows.Window(0, 0, 4, 3), {"classes": indices})], path, path)
    frame = make_sample_table(SMALL_SAMPLE)
    geometries = shapely.points(*rasterio.warp.transform(UTM, "EPSG:3857", frame.x, frame.y))
    labels = np.array(["0", "=wheat", "hop", "1", "<b>x</b>", "1.0"], object)
    sample = tmp_path / "sample.gpkg"
    pyogrio.raw.write(sample, shapely.to_wkb(geometries), [labels], ["crop"], geometry_type="Point", crs="EPSG:3857")
    areas = estimate_areas(path, sample, tmp_path / "out")
    assert (get_hectares(areas), areas.unknown_classes, areas.simulated) == ({0: 3, 1: 5.5, "hop": 1.5}, ("hop",), True)
    assert "<b>x" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "out/areas.csv").name[0] == "'=Wheat"
    (tmp_path / "map.tif.aux.xml").unlink()
    with pytest.raises(InputError, match=r"are codes, and map\.tif\.aux\.xml"):
        estimate_areas(path, sample)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_areas_are_ellipsoidal_in_non_equal_area_crs(tmp_path, crs):
    def transform_bounds(target):
        return rasterio.warp.transform_bounds("EPSG:4326", target, 10, 40, 12, 60)

    west, south, east, north = transform_bounds(crs)
    transform = rasterio.Affine((east - west) / 4, 0, west, 0, (south - north) / 400, north)
    crop_map = write_raster(tmp_path / "map.tif", np.ones((400, 4), np.uint8), transform, crs)
    areas = estimate_areas(crop_map, write_csv(make_sample_table([(0, 0, 1)], transform), tmp_path / "sample.csv"))
    assert areas.mapped_hectares == pytest.approx(shapely.box(*transform_bounds("EPSG:6933")).area / 1e4, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.rename(columns={"x": "y", "y": "x"}), "not swapped"),
        (lambda frame: frame.rename(columns={"x": "lon", "y": "lat"}), "`crs`"),
        (lambda frame: frame.drop(columns="x"), "lon and lat, or x and y"),
        (lambda frame: frame.assign(crop=1), "`label_field`"),
        (lambda frame: frame.assign(label="rye"), "no class in common"),
        (lambda frame: frame[:0], "no point with both"),
        (lambda frame: make_sample_table([(2, 0, 3)]), "on nodata pixels"),
    ],
)
def test_invalid_sample_is_rejected(small_map, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        estimate_areas(
            small_map, write_csv(change(make_sample_table(SMALL_SAMPLE)), tmp_path / "sample.csv"), tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_invalid_map_and_run_options_are_rejected(mtlcc, small_map, tmp_path):
    arguments = write_csv(make_sample_table(SMALL_SAMPLE), tmp_path / "sample.csv"), "--out", tmp_path / "out"
    assert "integer classes" in mtlcc(
        "evaluate", write_raster(tmp_path / "c.tif", SMALL_MAP / 8), *arguments, fails=True
    )
    assert "no effect: --until" in mtlcc("evaluate", small_map, *arguments, "--until", "2020-01-01", fails=True)
    small_map.write_bytes(small_map.read_bytes()[:-6])
    assert "cannot be read as a map" in mtlcc("evaluate", small_map, *arguments, fails=True)
