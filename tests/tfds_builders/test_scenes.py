import datetime as dt
from collections import Counter

import geopandas
import numpy as np
import pytest
import shapely
import tensorflow_datasets as tfds
from rasterio.crs import CRS

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import SceneSelection
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.stack import open_scenes
from tests.helpers.field_files import make_checkerboard, write_polygons
from tests.helpers.scene_files import TRANSFORM, make_season, write_raster, write_stacks
from tfds_builders.scenes import tiles
from tfds_builders.scenes.blocks import choose_blocks
from tfds_builders.scenes.builder import Scenes, ScenesOptions, plan_scenes, prepare_scenes

SHAPES, LABELS, RASTER = make_checkerboard(48)


def add_nodata(values):
    values[:, :6, :6] = 0
    values[0, 24:] = 0
    return values


SEASON = make_season(48, bands=("B02", "B08")).map_values(add_nodata)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_stacks(SEASON, tmp_path_factory.mktemp("season") / "images")


def generate_examples(scenes, labels, **options):
    """Return the plan's spec, `{id: (split, example)}` and all notes."""
    plan = plan_scenes(open_scenes(scenes), labels, ScenesOptions(**options))
    notes = Counter(plan.notes)
    return plan.spec, {example.id: (split, example) for job in plan.jobs for split, example in job(notes)}, +notes


def mosaic_tiles(spec, examples):
    """Return the labels and values of the tiles, mosaicked on the grid of the scenes."""
    labels, values = np.zeros((96, 96), int), np.zeros((3, 96, 96, 2))
    ids = np.array([*(crop.id for crop in spec.classes), 0])
    for _, tile in examples.values():
        column, row = (round(value) + 24 for value in ~TRANSFORM @ (tile.transform[0], tile.transform[3]))
        slices = np.s_[row : row + spec.tile_size, column : column + spec.tile_size]
        labels[slices] += ids[tile.label]
        values[-len(tile.dates) :, *slices] = tile.reflectance[0]
    assert labels.sum() == labels[24:72, 24:72].sum()
    return labels[24:72, 24:72], values[:, 24:72, 24:72]


@pytest.mark.parametrize(("name", "tile_size"), [("a.tif", None), ("a.gpkg", 10), ("a.shp", None), ("a.geojson", 7)])
def test_tiles_contain_each_label_and_value_once(name, tile_size, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "JOB_WINDOW", 32)
    if name == "a.tif":
        labels = write_raster(tmp_path / name, RASTER)
    else:
        labels = write_polygons(tmp_path / name, SHAPES, "EPSG:4326", crop=LABELS)
    spec, examples, notes = generate_examples(scenes, labels, tile_size=tile_size)
    assert spec.tile_size == (tile_size or 8)
    labels, values = mosaic_tiles(spec, examples)
    np.testing.assert_array_equal(labels, np.where(SEASON.native["B02"].any(0), RASTER, 0))
    np.testing.assert_array_equal(values[:, labels > 0], SEASON.expected()[:, labels > 0])
    assert notes["labeled pixels that no scene observes, set to unlabeled"] == 36
    assert {len(tile.dates) for _, tile in examples.values()} == {2, 3}


@pytest.mark.parametrize(
    ("scene_size", "labeled_extent", "tile_size", "block_size", "expected"),
    [
        (10980, 10980, None, None, (24, 384)),
        (10980, 150, None, None, (24, 48)),
        (400, 400, None, None, (24, 48)),
        (100, 100, None, None, (16, 16)),
        (64, 64, None, None, (8, 8)),
        (64, 64, 24, None, (24, 24)),
        (10980, 10980, 48, 1000, (48, 96)),
    ],
)
def test_blocks_adapt_to_the_area(scene_size, labeled_extent, tile_size, block_size, expected):
    points = np.random.default_rng(0).uniform(0, labeled_extent, (500, 2))
    blocks, _ = choose_blocks(
        Grid(CRS.from_epsg(32632), TRANSFORM, scene_size, scene_size), points, tile_size, block_size
    )
    assert (blocks.tile_size, blocks.size) == expected


def test_parcels_are_means_of_valid_pixels_and_share_their_blocks_split(scenes, tmp_path):
    path = write_polygons(tmp_path / "a.gpkg", SHAPES, crop_id=LABELS, crop_name=[f"c{label}" for label in LABELS])
    spec, examples, notes = generate_examples(scenes, path, kind="parcels", buffer=10)
    assert [crop.name for crop in spec.classes] == ["c3", "c7", "c1200"]
    assert notes["polygons that no scene observes, skipped"] == 1
    assert len(examples) == len(SHAPES) - 1
    for example_id, (_, parcel) in examples.items():
        left, top, right, bottom = map(int, SHAPES[int(example_id) - 1].bounds)
        means = SEASON.expected()[:, top + 1 : bottom - 1, left + 1 : right - 1].mean((1, 2))
        np.testing.assert_allclose(parcel.reflectance[0], means[means.any(1)], rtol=1e-6)
        assert spec.classes[parcel.label].id == LABELS[int(example_id) - 1]
        assert (round(parcel.lon), round(parcel.lat)) == (12, 49)
    block_splits = {(parcel.group, split) for split, parcel in examples.values()}
    assert len(block_splits) == len(dict(block_splits))


def test_invalid_polygons_and_class_file_are_applied_and_counted(scenes, tmp_path):
    shapes = [*SHAPES, SHAPES[9], shapely.box(7, 7, 9, 9), shapely.box(900, 0, 910, 9), SHAPES[20], SHAPES[21]]
    path = write_polygons(tmp_path / "a.gpkg", shapes, label=[*LABELS, LABELS[9], 7, 3, None, 0])
    (tmp_path / "classes.csv").write_text("id,name,ignore\n3,wheat,\n1200,,yes\n")
    spec, examples, notes = generate_examples(scenes, path, classes=tmp_path / "classes.csv")
    assert [crop.name for crop in spec.classes] == ["wheat", "7"]
    expected = np.where(RASTER == 1200, 0, RASTER)
    expected[:6, :6] = expected[7:9, 7:9] = 0
    np.testing.assert_array_equal(mosaic_tiles(spec, examples)[0], expected)
    assert notes["duplicate polygons, skipped"] == notes["polygons outside the scenes, skipped"] == 1
    assert notes["polygons with no label, skipped"] == 1
    assert notes["overlaps of different classes, left unlabeled"] == 1
    assert notes["polygons with an ignored label, skipped"] == LABELS.count(1200)


def test_season_start_of_an_earlier_year_keeps_month_and_day(scenes, tmp_path):
    spec, _, _ = generate_examples(scenes, write_raster(tmp_path / "a.tif", RASTER), season_start=dt.date(2019, 10, 1))
    assert spec.seasons[0].start == dt.date(2020, 10, 1)


def test_season_start_drops_earlier_scenes(scenes, tmp_path):
    labels = write_raster(tmp_path / "a.tif", RASTER)
    spec, examples, notes = generate_examples(scenes, labels, season="wet", season_start=dt.date(2021, 4, 10))
    assert (spec.seasons[0].name, spec.seasons[0].start) == ("wet", dt.date(2021, 4, 10))
    assert {tuple(tile.dates) for _, tile in examples.values()} == {(20210421, 20210511)}
    assert notes["dates before the season's start, skipped"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.gpkg"], "Select one with --label-field"),
        (["a.gpkg", "--label-field", "crop"], "has no attribute 'crop'"),
        (["a.gpkg", "--label-field", "farm"], "at least two classes"),
        (["a.tif", "--as", "parcels"], "needs polygons"),
        (["a.tif", "--label-field", "crop"], "is a raster"),
        (["a.tif", "--buffer", "10"], "--as parcels"),
        (["a.tif", "--block-size", "20"], "in meters"),
        (["a.gpkg", "--label-field", "use", "--as", "parcels", "--block-size", "90000"], "labeled blocks"),
        (["a.txt"], "neither a raster nor"),
    ],
)
def test_invalid_input_is_rejected_without_output(arguments, message, scenes, tmp_path, mtlcc, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_polygons(tmp_path / "a.gpkg", SHAPES, use=LABELS, farm=[1] * len(SHAPES))
    write_raster(tmp_path / "a.tif", RASTER)
    (tmp_path / "a.txt").write_text("wheat")
    assert message in mtlcc("prepare", "scenes", scenes, "--out", "out", "--labels", *arguments, fails=True)
    assert len(list(tmp_path.iterdir())) == 3


def test_dataset_is_reused_until_a_label_sidecar_changes(scenes, tmp_path):
    labels = write_polygons(tmp_path / "a.shp", SHAPES, crop=LABELS)
    first = prepare_scenes(scenes, labels, tmp_path / "out")
    assert prepare_scenes(scenes, labels, tmp_path / "out") == first
    labels.with_suffix(".dbf").write_bytes(labels.with_suffix(".dbf").read_bytes().replace(b"1200", b"1300"))
    with pytest.raises(InputError, match="other files or options"):
        prepare_scenes(scenes, labels, tmp_path / "out")


@pytest.mark.parametrize("kind", ["tiles", "parcels"])
def test_scene_stack_and_geodataframe_give_the_same_dataset_as_files(kind, scenes, tmp_path):
    path = write_polygons(tmp_path / "a.gpkg", SHAPES, crop_id=LABELS, crop_name=[f"c{label}" for label in LABELS])
    selection = SceneSelection(start=dt.date(2021, 4, 10), offset=0)
    expected = prepare_scenes(scenes, path, tmp_path / "files", selection=selection, kind=kind)
    frame = geopandas.read_file(path, fid_as_index=True)
    actual = prepare_scenes(open_scenes(scenes, selection), frame, tmp_path / "objects", kind=kind)
    assert actual.model_dump(exclude={"input_stamp"}) == expected.model_dump(exclude={"input_stamp"})
    assert (actual.scale_stated, actual.offset_stated) == (False, True)


def test_dataset_is_reused_until_the_stack_or_geodataframe_changes(scenes, tmp_path):
    frame = geopandas.read_file(write_polygons(tmp_path / "a.gpkg", SHAPES, crop=LABELS))
    stack = open_scenes(scenes)
    original = prepare_scenes(stack, frame, tmp_path / "out")
    assert prepare_scenes(scenes, frame.copy(), tmp_path / "out") == original
    for changed_inputs in [
        (stack, frame.assign(crop=LABELS[::-1])),
        (stack, frame.set_geometry(frame.translate(10))),
        (stack.with_dates(stack.dates[1:]), frame),
        (open_scenes(scenes, bands=["B08", "B02"]), frame),
        (open_scenes(scenes, resampling="tf1"), frame),
    ]:
        with pytest.raises(InputError, match="other files or options"):
            prepare_scenes(*changed_inputs, tmp_path / "out")
        assert prepare_scenes(*changed_inputs, tmp_path / "changed", overwrite=True).fingerprint != original.fingerprint
    with pytest.raises(InputError, match="path or a GeoDataFrame, got DataFrame"):
        prepare_scenes(stack, frame.drop(columns="geometry"), tmp_path / "out")


def test_tfds_builds_from_a_manual_directory(scenes, tmp_path):
    write_raster(scenes.parent / "labels.tif", RASTER)
    builder = Scenes(data_dir=tmp_path)
    config = tfds.download.DownloadConfig(manual_dir=scenes.parent, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    labeled_count = sum((tile["label"].numpy() >= 0).sum() for tile in builder.as_dataset(split="all"))
    assert labeled_count == 48 * 48 - 36


def test_corrupt_dataset_is_rebuilt_from_unchanged_inputs(scenes, tmp_path):
    labels = write_raster(tmp_path / "a.tif", RASTER)
    prepare_scenes(scenes, labels, tmp_path / "out")
    shard = next((tmp_path / "out").glob("*-test.*"))
    content = shard.read_bytes()
    shard.write_bytes(b"")
    prepare_scenes(scenes, labels, tmp_path / "out")
    assert shard.read_bytes() == content


def test_real_polygons_match_their_published_label_raster(real_data):
    def merge_labels(tiles):
        merged = {}
        for _, tile in tiles.values():
            merged[tile.transform] = np.maximum(tile.label, merged.get(tile.transform, -1))
        return merged

    directory = real_data / "slovenia-ndvi"
    spec, from_polygons, _ = generate_examples(directory / "images", directory / "labels.gpkg", label_field="lulc_id")
    expected = merge_labels(generate_examples(directory / "images", directory / "labels.tif")[1])
    assert {crop.id: crop.name for crop in spec.classes}[2] == "forest"
    assert np.mean([label == expected[transform] for transform, label in merge_labels(from_polygons).items()]) > 0.999
