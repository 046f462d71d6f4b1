"""Each field belongs to one split."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine
from rasterio.crs import CRS
from scipy import ndimage
from sklearn.metrics import cohen_kappa_score
from sklearn.neighbors import KNeighborsClassifier

from mtlcc_keras import InputError
from mtlcc_keras.datasets.metadata import SPLITS
from mtlcc_keras.imagery import open_scenes
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.windows import list_lattice_windows
from tests.helpers.field_files import make_checkerboard, write_polygons
from tests.helpers.scene_files import TRANSFORM, make_season, write_raster, write_stacks
from tfds_builders.scenes import field_splits, tiles
from tfds_builders.scenes.builder import ScenesOptions, plan_scenes
from tfds_builders.scenes.fields import find_raster_fields

SCENE_SIZE, FIELD_SIZE = 156, 13
FIELDS_PER_ROW = SCENE_SIZE // FIELD_SIZE
SHAPES = make_checkerboard(SCENE_SIZE, FIELD_SIZE)[0]
FIELD_INDICES = (
    np.arange(FIELDS_PER_ROW**2).reshape(FIELDS_PER_ROW, FIELDS_PER_ROW).repeat(FIELD_SIZE, 0).repeat(FIELD_SIZE, 1)
)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_stacks(make_season(SCENE_SIZE, bands=("B08",)), tmp_path_factory.mktemp("season") / "images")


def sample_labels(seed):
    return np.random.default_rng(seed).integers(1, 7, FIELDS_PER_ROW**2).astype(np.uint16)


def map_splits(scenes, labels, transform=TRANSFORM, size=SCENE_SIZE, **options):
    """Return the split index of each pixel (-1 if unlabeled), and the notes. Fails if a pixel is labeled twice."""
    plan = plan_scenes(open_scenes(scenes), labels, ScenesOptions(**options))
    notes, splits, ids = Counter(plan.notes), np.full((size + 96, size + 96), -1), []
    for job in plan.jobs:
        for split, tile in job(notes):
            left, top = (round(value) + 48 for value in ~transform @ (tile.transform[0], tile.transform[3]))
            window = splits[top : top + len(tile.label), left : left + len(tile.label)]
            assert (window[tile.label >= 0] == -1).all()
            window[tile.label >= 0] = SPLITS.index(split)
            ids.append(tile.id)
    assert len(set(ids)) == len(ids)
    return splits[48:-48, 48:-48], +notes


def count_splits_of_regions(labels, splits):
    regions = [ndimage.label(labels == value, np.ones((3, 3))) for value in np.unique(labels[labels > 0])]
    return [len(np.unique(splits[indices == index + 1])) for indices, count in regions for index in range(count)]


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(-9, 9))
def test_raster_fields_are_the_connected_regions_for_any_window_size(seed, window_size, origin):
    class ArrayLabels:
        def read(self, window):
            return classes[window.toslices()]

    classes = np.random.default_rng(seed).integers(-1, 3, (11, 14)).astype(np.int16)
    grid = Grid(CRS.from_epsg(32632), TRANSFORM, 14, 11)
    fields = find_raster_fields(ArrayLabels(), grid, list_lattice_windows(grid.window, window_size, (origin, -origin)))
    expected = []
    for class_index in range(3):
        regions, count = ndimage.label(classes == class_index, np.ones((3, 3)))
        for rows, columns in (np.nonzero(regions == index + 1) for index in range(count)):
            extent = max(np.ptp(rows), np.ptp(columns)) + 1
            expected.append((class_index, len(rows), extent, columns.mean() + 0.5, rows.mean() + 0.5))
    actual = np.column_stack([fields.class_indices, fields.areas, fields.extents, fields.centroids])
    assert sorted(actual.round(6).tolist()) == sorted(np.round(expected, 6).tolist())


@pytest.mark.parametrize("label_format", ["polygons", "raster"])
def test_memorizing_random_field_labels_scores_near_zero(scenes, tmp_path, monkeypatch, label_format):
    """The features identify each pixel's field, so only a test field with training pixels is predicted correctly."""
    monkeypatch.setattr(tiles, "JOB_WINDOW", 48)
    field_labels = sample_labels(0)
    raster = field_labels[FIELD_INDICES]
    if label_format == "raster":
        splits, _ = map_splits(scenes, write_raster(tmp_path / "a.tif", raster))
        assert set(count_splits_of_regions(raster, splits)) == {1}
    else:
        splits, _ = map_splits(scenes, write_polygons(tmp_path / "a.gpkg", SHAPES, crop=field_labels))
    assert len(np.unique([FIELD_INDICES.ravel(), splits.ravel()], axis=1).T) == FIELDS_PER_ROW**2
    np.testing.assert_allclose(np.bincount(splits.ravel()) / SCENE_SIZE**2, [4 / 6, 1 / 6, 1 / 6], atol=0.08)
    features = np.random.default_rng(1).random((FIELDS_PER_ROW**2, 3))[FIELD_INDICES]
    classifier = KNeighborsClassifier(1).fit(features[splits == 0], raster[splits == 0])
    assert abs(cohen_kappa_score(raster[splits == 2], classifier.predict(features[splits == 2]))) < 0.2


def test_other_crops_and_a_shifted_extent_keep_the_split(scenes, tmp_path):
    season = dataclasses.replace(
        make_season(SCENE_SIZE + 12, bands=("B08",)), transform=TRANSFORM @ Affine.translation(-5, -3)
    )
    later_scenes = write_stacks(season, tmp_path / "later")
    first_splits, _ = map_splits(scenes, write_polygons(tmp_path / "a.gpkg", SHAPES, crop=sample_labels(0) % 2 + 1))
    second_splits, _ = map_splits(
        later_scenes, write_polygons(tmp_path / "b.gpkg", SHAPES, crop=sample_labels(1) % 3 + 1)
    )
    np.testing.assert_array_equal(first_splits, second_splits)


def test_only_field_of_a_class_is_in_train(scenes, tmp_path):
    labels = sample_labels(0) % 2 + 1
    original_splits, _ = map_splits(scenes, write_polygons(tmp_path / "a.gpkg", SHAPES, crop=labels))
    index = FIELD_INDICES[original_splits == SPLITS.index("test")][0]
    labels[index] = 9
    changed_splits, _ = map_splits(scenes, write_polygons(tmp_path / "b.gpkg", SHAPES, crop=labels))
    np.testing.assert_array_equal(changed_splits, np.where(index == FIELD_INDICES, 0, original_splits))


def write_forest(path):
    """One region of class 1 surrounds 36 small fields."""
    is_clearing = (np.indices((SCENE_SIZE, SCENE_SIZE)) // FIELD_SIZE % 2 == 1).all(axis=0)
    raster = np.where(is_clearing, 2 + sample_labels(0)[FIELD_INDICES] % 2, 1).astype(np.uint16)
    return write_raster(path, raster), raster


def test_dominant_region_is_assigned_entirely_to_train(scenes, tmp_path):
    path, raster = write_forest(tmp_path / "a.tif")
    splits, _ = map_splits(scenes, path)
    assert set(splits[raster == 1]) == {0}
    assert set(splits[raster == 2]) == set(splits[raster == 3]) == {0, 1, 2}


def test_region_above_the_maximum_extent_is_split_by_block_with_a_margin(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(field_splits, "DEFAULT_BLOCK_METERS", 1000)
    path, raster = write_forest(tmp_path / "a.tif")
    splits, notes = map_splits(scenes, path)
    assert notes["regions too wide for a field were cut along block borders"] == 1
    assert set(count_splits_of_regions(np.where(raster > 1, raster, 0), splits)) == {1}
    distances = ndimage.distance_transform_edt((raster != 1) | (splits != 0))
    assert distances[(raster == 1) & (splits > 0)].min() == 4  # The margin is an eighth of a block of 24 px.
    assert set(splits[raster == 1]) == {-1, 0, 1, 2}


def test_multipolygon_parts_share_a_split_unless_the_layer_is_dissolved(scenes, tmp_path, monkeypatch):
    shapes = [shapely.box(*shape.buffer(-1).bounds) for shape in SHAPES]
    pairs = [shapely.MultiPolygon([shapes[index], shapes[index + 72]]) for index in range(72)]
    splits, _ = map_splits(scenes, write_polygons(tmp_path / "a.gpkg", pairs, crop=sample_labels(0)[:72]))
    np.testing.assert_array_equal(splits[: SCENE_SIZE // 2], splits[SCENE_SIZE // 2 :])

    dissolved = [shapely.MultiPolygon(shapes[start::2]) for start in (0, 1)]
    path = write_polygons(tmp_path / "b.gpkg", dissolved, crop=[1, 2])
    with pytest.raises(InputError, match="at least 3 labeled fields, and there are 2"):
        map_splits(scenes, path)
    monkeypatch.setattr(tiles, "DEFAULT_BLOCK_METERS", 1000)
    expected, _ = map_splits(scenes, write_polygons(tmp_path / "c.gpkg", shapes, crop=[1, 2] * 72))
    np.testing.assert_array_equal(map_splits(scenes, path)[0], expected)


@pytest.mark.parametrize("name", ["flanders/patch_2018", "flanders/patch_2019", "slovenia-ndvi"])
def test_real_fields_have_one_split_and_every_class_is_in_train(real_data, name):
    with rasterio.open(real_data / name / "labels.tif") as raster:
        labels, transform = raster.read(1), raster.transform
    splits, _ = map_splits(real_data / name / "images", real_data / name / "labels.tif", transform, max(labels.shape))
    splits = splits[: labels.shape[0], : labels.shape[1]]
    assert set(count_splits_of_regions(labels, splits)) == {1}
    assert set(labels[splits == 0]) == set(labels[labels > 0])
    assert (np.bincount(splits[splits >= 0]) > 50).tolist() == [True] * 3
