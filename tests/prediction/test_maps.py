import contextlib
import dataclasses
import datetime as dt
import json
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import shapely
from rio_cogeo import cog_validate

from mtlcc_keras import CropMap
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import SeasonCalendar, encode_dates
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import open_scenes
from mtlcc_keras.imagery.windows import split_window
from mtlcc_keras.prediction import crop_map, maps
from mtlcc_keras.prediction.map_files import write_map
from mtlcc_keras.prediction.predict import predict
from mtlcc_keras.prediction.shards import merge_shards
from mtlcc_keras.prediction.window_store import MapHeader, open_store
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.runs.run import Run
from tests.helpers.field_files import write_polygons
from tests.helpers.scene_files import CRS, LAYOUTS, TRANSFORM, make_season, write_raster, write_safe, write_stacks
from tests.helpers.small_runs import BANDS, CLASSES, write_untrained_run

EXTRAS = ("confidence", "probabilities", "observations")
IDS = np.array([crop.id for crop in CLASSES])


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read().squeeze()


def replace_info(run, **changes):
    """Return a run that shares the loaded model and has `changes` in its info."""
    changed = Run(run.folder, run.info.model_copy(update=changes))
    changed.predictor = run.predictor
    return changed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_untrained_run(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="module")
def parcel_run(tmp_path_factory):
    return write_untrained_run(tmp_path_factory.mktemp("parcels"), kind="parcels")


@pytest.fixture(scope="module")
def season():
    """A corner is never observed, and a stripe is missing on the first date."""

    def add_gaps(values):
        values[:, :6, :6] = 0
        values[0, 20:24] = 0
        return values

    return make_season(60, bands=BANDS).map_values(add_gaps)


@pytest.fixture(scope="module")
def scenes(season, tmp_path_factory):
    return write_stacks(season, tmp_path_factory.mktemp("scenes"))


def get_reflectance(season):
    return np.where(season.expected() == 0, np.nan, season.expected()).astype(np.float32)


def predict_directly(run, season, values):
    """Return the model's probabilities for a batch, bypassing the prediction package."""
    return run.probabilities(values, np.tile(encode_dates(season.dates), (len(values), 1)), np.full(len(values), 2021))


@pytest.fixture(scope="module")
def full_probabilities(run, season):
    return predict_directly(run, season, get_reflectance(season)[None])[0]


@pytest.fixture
def skip_preview(monkeypatch):
    """Skip the preview, which dominates the run time for small maps."""
    monkeypatch.setattr("mtlcc_keras.prediction.map_files.write_preview", lambda _, out, *rest: out.touch())


def to_class_ids(probabilities):
    return np.where(probabilities.any(-1), IDS[probabilities.argmax(-1)], 0)


def test_windowed_map_and_its_extras_equal_the_model_on_the_full_grid(run, scenes, full_probabilities, tmp_path):
    outcome = predict(run, scenes, tmp_path / "map.tif", window=10, extras=EXTRAS)
    assert sorted(tmp_path.iterdir()) == sorted(outcome.files)
    assert len(np.unique(to_class_ids(full_probabilities))) > 2
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif"), to_class_ids(full_probabilities))
    expected = np.where(full_probabilities.any(-1, keepdims=True), full_probabilities, np.nan)
    np.testing.assert_allclose(read_raster(tmp_path / "map.probabilities.tif"), np.moveaxis(expected, -1, 0), atol=1e-5)
    np.testing.assert_allclose(read_raster(tmp_path / "map.confidence.tif"), expected.max(-1), atol=1e-5)
    assert read_raster(tmp_path / "map.observations.tif")[[0, 21, 40], 0].tolist() == [0, 2, 3]
    assert "36 pixels without an observation" in str(outcome)
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == (CRS, TRANSFORM, 0)
        assert [raster.colormap(1)[code][:3] for code in IDS] == assign_class_colors(CLASSES)


def test_every_layout_gives_the_same_map(run, tmp_path, skip_preview):
    season = make_season(12)
    values = season.expected()[..., [list(season.native).index(band) for band in BANDS]]
    expected = to_class_ids(predict_directly(run, season, values[None])[0])
    for name, write in LAYOUTS.items():
        predict(run, write(season, tmp_path / name), tmp_path / f"{name}.tif")
        np.testing.assert_array_equal(read_raster(tmp_path / f"{name}.tif"), expected, name)


def test_large_map_of_text_labels_is_a_valid_cog_with_names(tmp_path):
    classes = (CropClass(id="a&b", name="<Mais> $\\frac$"), CropClass(id="稻", name="_稻"))
    header = MapHeader(
        **{"model": "", "scenes": "", "crs": CRS, "transform": TRANSFORM.to_gdal(), "width": 700, "height": 600},
        **{
            "classes": classes,
            "extras": ("confidence",),
            "windows": 9,
            "window_size": (0, 0),
            "title": "",
            "notes": {},
        },
    )
    indices = np.random.default_rng(0).integers(-1, 2, (1, 600, 700))
    parts = (
        (window, indices[:, *window.toslices()])
        for window in split_window(rasterio.windows.Window(0, 0, 700, 600), 290)
    )
    out = tmp_path / "map.tif"
    write_map(header, ((window, {"classes": part, "confidence": part / 2}) for window, part in parts), out, out)
    for path in (out, tmp_path / "map.confidence.tif"):
        assert cog_validate(path, strict=True) == (True, [], [])
    np.testing.assert_array_equal(read_raster(out), indices[0] + 1)
    rasterio.shutil.copy(out, tmp_path / "copy.vrt", driver="VRT")
    gdal_metadata = ElementTree.parse(tmp_path / "copy.vrt")
    assert [name.text for name in gdal_metadata.iter("Category")] == [None, "<Mais> $\\frac$", "_稻"]
    rows = [[cell.text for cell in row][:3] for row in gdal_metadata.iter("Row")]
    assert rows == [["1", "<Mais> $\\frac$", "a&b"], ["2", "_稻", "稻"]]


def test_parcel_model_maps_each_pixel(parcel_run, season, scenes, tmp_path, skip_preview):
    predict(parcel_run, scenes, tmp_path / "map.tif", window=25)
    pixels = np.moveaxis(get_reflectance(season), 0, 2).reshape(-1, 3, 4)
    np.testing.assert_array_equal(
        read_raster(tmp_path / "map.tif").ravel(), to_class_ids(predict_directly(parcel_run, season, pixels))
    )


def test_peephole_model_maps_larger_and_smaller_areas(scenes, tmp_path, skip_preview):
    run = write_untrained_run(tmp_path / "run", model="convlstm", settings={"peephole": True}, tile_size=16)
    predict(run, scenes, tmp_path / "large.tif")
    assert np.count_nonzero(read_raster(tmp_path / "large.tif")) == 60 * 60 - 36
    predict(run, write_stacks(make_season(6, bands=BANDS), tmp_path / "small"), tmp_path / "small.tif")
    assert np.count_nonzero(read_raster(tmp_path / "small.tif")) == 36
    with pytest.raises(InputError, match="16 px"):
        predict(run, scenes, tmp_path / "other.tif", window=32)


_KILLED_AFTER_THREE_WINDOWS = """
import os, signal, sys
from mtlcc_keras.prediction.predict import predict
from mtlcc_keras.prediction.window_store import WindowStore
add = WindowStore.add_window
WindowStore.add_window = lambda self, i, *rest: add(self, i, *rest) if i < 3 else os.kill(os.getpid(), signal.SIGKILL)
predict(*sys.argv[1:], window=10)
"""


def test_killed_job_resumes_and_gives_the_uninterrupted_map(run, scenes, full_probabilities, tmp_path, skip_preview):
    out = tmp_path / "map.tif"
    killed = subprocess.run([sys.executable, "-c", _KILLED_AFTER_THREE_WINDOWS, run.folder, scenes, out], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    outcome = predict(run, scenes, out, window=10)
    assert outcome.notes["windows reused from an interrupted job"] == 3
    np.testing.assert_array_equal(read_raster(out), to_class_ids(full_probabilities))
    assert sorted(tmp_path.iterdir()) == sorted(outcome.files)


@pytest.mark.parametrize("change", ["scene", "run", "window"])
def test_windows_of_another_job_are_never_reused(run, season, change, tmp_path, monkeypatch, skip_preview):
    scenes, out = write_stacks(season, tmp_path / "scenes"), tmp_path / "map.tif"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(maps, "write_map", lambda *_: 1 / 0)
        predict(run, scenes, out, window=20)
    if change == "scene":
        write_stacks(season.add_offset(1), scenes)
    if change == "run":
        monkeypatch.setattr(Run, "fingerprint", "retrained")
    outcome = predict(run, scenes, out, window=10 if change == "window" else 20)
    assert outcome.notes["windows of an interrupted job with other inputs or options, discarded"] == 9
    assert "reused" not in str(outcome)


def test_shards_from_other_machines_merge_into_the_unsharded_map(
    run, scenes, full_probabilities, tmp_path, mtlcc, skip_preview
):
    out = tmp_path / "map.tif"
    for number in (1, 2, 3, 4):
        predict(run, scenes, out, window=20, extras=["confidence"], shard=(number, 5))
    assert "missing: 5/5" in mtlcc("merge", "--out", out, fails=True)
    predict(run, scenes, out, window=10, extras=["confidence"], shard=(5, 5))
    assert "different jobs" in mtlcc("merge", "--out", out, fails=True)
    copy = shutil.copytree(scenes, tmp_path / "elsewhere")
    mtlcc("predict", run.folder, copy, "--out", out, "--window", 20, "--confidence", "--shard", "5/5", "--overwrite")
    mtlcc("merge", "--out", out)
    np.testing.assert_array_equal(read_raster(out), to_class_ids(full_probabilities))
    np.testing.assert_allclose(
        np.nan_to_num(read_raster(tmp_path / "map.confidence.tif")), full_probabilities.max(-1), atol=1e-5
    )
    with pytest.raises(InputError, match=r"map\.tif cannot be used"):
        merge_shards(tmp_path / "other.tif", [out])


def test_existing_files_require_overwrite_and_stale_extras_are_deleted(run, scenes, tmp_path, skip_preview):
    (tmp_path / "map.png").write_text("mine")
    with pytest.raises(InputError, match=r"map\.png already exists"):
        predict(run, scenes, tmp_path / "map.tif")
    predict(run, scenes, tmp_path / "map.tif", extras=["confidence"], overwrite=True)
    with pytest.raises(InputError, match=r"map\.tif already exists"):
        predict(run, scenes, tmp_path / "map.tif")
    predict(run, scenes, tmp_path / "map.tif", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map.png", "map.tif", "map.tif.aux.xml"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["S2_20210401.tif", "S2_20210511.tif", "labels.tif", "area.tif"])
def test_overwrite_never_replaces_a_raster_that_mtlcc_did_not_write(run, season, name, tmp_path):
    write_stacks(season, tmp_path)
    for other in ("labels.tif", "area.confidence.tif"):
        write_raster(tmp_path / other, np.ones((60, 60), np.uint8))
    expected, selection = read_files(tmp_path), SceneSelection(end=season.dates[1])
    with pytest.raises(InputError, match="not a map that mtlcc wrote"):
        predict(run, tmp_path, tmp_path / name, selection=selection, extras=["confidence"], overwrite=True)
    assert read_files(tmp_path) == expected


def test_overwrite_never_replaces_or_deletes_a_map_that_is_the_aoi(run, scenes, tmp_path, skip_preview):
    predict(run, scenes, tmp_path / "map.tif", extras=["confidence"])
    expected = read_files(tmp_path)
    for name in ("map.tif", "map.confidence.tif"):
        with pytest.raises(InputError, match="would replace the input"):
            predict(run, scenes, tmp_path / "map.tif", selection=SceneSelection(aoi=tmp_path / name), overwrite=True)
    assert read_files(tmp_path) == expected


def test_resumed_job_replaces_only_its_own_sidecar_files(run, scenes, tmp_path, monkeypatch):
    out = tmp_path / "map.tif"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mtlcc_keras.core.outputs._move_path", lambda *_: 1 / 0)
        predict(run, scenes, out, extras=["confidence"])
    for path in (tmp_path / "map.png", tmp_path / "map.tif.aux.xml"):
        original = path.read_bytes()
        path.write_text("<notes/>")
        with pytest.raises(InputError, match=f"{path.name} already exists"):
            predict(run, scenes, out, extras=["confidence"])
        assert path.read_text() == "<notes/>"
        path.write_bytes(original)
    assert predict(run, scenes, out, extras=["confidence"]).notes["windows reused from an interrupted job"] == 1


def test_dated_map_among_the_scenes_is_not_a_scene(run, season, full_probabilities, tmp_path, skip_preview):
    out = write_stacks(season, tmp_path) / "map_20210601.tif"
    first = predict(run, tmp_path, out, extras=EXTRAS)
    assert predict(run, tmp_path, out, extras=EXTRAS, overwrite=True) == first
    np.testing.assert_array_equal(read_raster(out), to_class_ids(full_probabilities))


def write_two_sites(season, directory, distance):
    """Write `season` twice, the second time `distance` pixels further east and south."""
    moved = dataclasses.replace(season, transform=TRANSFORM @ TRANSFORM.translation(distance, distance))
    write_stacks(season, directory / "first")
    return write_stacks(moved, directory / "second").parent


def test_windows_without_a_scene_are_skipped(run, season, full_probabilities, tmp_path, skip_preview):
    out = tmp_path / "map.tif"
    shard = predict(run, write_two_sites(season, tmp_path / "scenes", 1500), out, shard=(1, 1)).files[0]
    with open_store(shard, "ro") as store:
        assert 2 <= len(store.read_indices()) <= 8
    outcome = merge_shards(out)
    assert outcome.notes["pixels without an observation, set to nodata"] == 1560**2 - 2 * (60**2 - 36)
    # The pixels on a site's border have other neighbors than in a map of that site alone.
    for offset in (0, 1500):
        np.testing.assert_array_equal(
            read_raster(out)[offset:, offset:][1:59, 1:59], to_class_ids(full_probabilities)[1:59, 1:59]
        )
    assert cog_validate(out, strict=True) == (True, [], [])


def test_extent_above_the_limit_is_refused(run, season, tmp_path):
    with pytest.raises(InputError, match=r"(?s)100,060 x 100,060 px.*`aoi`"):
        predict(run, write_two_sites(season, tmp_path / "scenes", 100_000), tmp_path / "map.tif")


@contextlib.contextmanager
def limit_file_size(byte_count):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.5, 0.9, 0.999])
def test_full_disk_is_reported_and_leaves_the_earlier_map(run, scenes, fraction, tmp_path, mtlcc, skip_preview):
    out = tmp_path / "map.tif"
    predict(run, scenes, out, extras=["probabilities"], shard=(1, 1))
    merge_shards(out)
    expected = read_files(tmp_path)
    with limit_file_size(int(fraction * (tmp_path / "map.probabilities.tif").stat().st_size)):
        output = mtlcc("merge", "--out", out, "--overwrite", fails=True)
    assert f"{out} cannot be written" in output and "disk is full" in output
    assert read_files(tmp_path) == expected


def test_full_temporary_directory_is_reported(run, scenes, tmp_path):
    with pytest.raises(InputError, match="Set TMPDIR"), limit_file_size(50_000):
        predict(run, scenes, tmp_path / "map.tif")


def test_other_level_needs_the_override(run, tmp_path, skip_preview):
    scenes = write_safe(make_season(6, bands=BANDS), tmp_path / "scenes", "L2A")
    run = replace_info(run, level="L1C")
    with pytest.raises(InputError, match=r"any[-_]level"):
        predict(run, scenes, tmp_path / "map.tif")
    assert predict(run, scenes, tmp_path / "map.tif", any_level=True).files[0].exists()


def test_dates_outside_the_season_are_reported(run, scenes, tmp_path, skip_preview):
    run = replace_info(run, calendar=SeasonCalendar(start_month=5, start_day=10, days=90))
    assert "1 dates outside the model's season" in str(predict(run, scenes, tmp_path / "map.tif", season_year=2021))


def test_values_on_another_scale_are_refused_without_output(run, scenes, tmp_path):
    run = replace_info(run, statistics=run.info.statistics.model_copy(update={"centre": [0.2] * 4, "scale": [0.1] * 4}))
    with pytest.raises(InputError, match="another scale"):
        predict(run, scenes, tmp_path / "map.tif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "map.gpkg"], "must end in .tif"),
        (["--out", "map.tif", "--shard", "0/2"], "K from 1 to N"),
        (["--out", "map.tif", "--shard", "half"], "expected K/N"),
        (["--out", "map.tif", "--window", "0"], "at least 1"),
        (["--out", "map.tif", "--buffer", "5"], "no effect: --buffer"),
        (["--out", "map.tif", "--nodata", "0"], "no effect: --nodata"),
    ],
)
def test_bad_options_are_refused(run, scenes, arguments, message, tmp_path, monkeypatch, mtlcc):
    monkeypatch.chdir(tmp_path)
    assert message in mtlcc("predict", run.folder, scenes, *arguments, fails=True)


def test_table_is_dispatched_to_predict_table(parcel_run, tmp_path):
    (tmp_path / "in.csv").write_text("id,date,B02,B03,B04,B08\na,2021-05-01,900,1000,1100,3000\n")
    predict(parcel_run, tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("id,label,confidence\na,")


FIELDS = [
    shapely.box(10, 15, 50, 45),
    shapely.box(30.1, 30.1, 30.3, 30.3),
    shapely.MultiPolygon([shapely.box(4, 4, 8, 6), shapely.box(58, 58, 70, 70)]),
    shapely.box(1, 1, 4, 4),
    shapely.box(100, 100, 110, 110),
    None,
]


def compute_field_means(values):
    """Average `(rows, columns, ...)` over each of the first three `FIELDS`."""
    parts = np.concatenate([values[4:6, 6:8], values[58:, 58:]])
    return np.stack([np.nanmean(pixels, (0, 1)) for pixels in (values[15:45, 10:50], values[30:31, 30:31], parts)])


@pytest.mark.parametrize(("kind", "name"), [("tiles", "in.gpkg"), ("parcels", "in.shp"), ("parcels", "in.geojson")])
def test_polygons_keep_their_attributes_and_get_labels(
    kind, name, run, parcel_run, season, scenes, full_probabilities, tmp_path
):
    attributes = {"Label": list("abcdef"), "farm": [1, None, 3, 4, 5, 6]} | ({} if "gpkg" in name else {"fid": [7] * 6})
    path = write_polygons(tmp_path / name, FIELDS, "EPSG:4326", **attributes)
    outcome = predict(run if kind == "tiles" else parcel_run, scenes, tmp_path / "out.gpkg", parcels=path, window=10)
    means = compute_field_means(np.moveaxis(get_reflectance(season), 0, 2))
    expected = (
        compute_field_means(full_probabilities) if kind == "tiles" else predict_directly(parcel_run, season, means)
    )
    meta, table = pyogrio.read_arrow(tmp_path / "out.gpkg")
    assert table["label"].to_pylist() == [*IDS[expected.argmax(-1)], None, None, None]
    assert table["confidence"].to_pylist() == pytest.approx([*expected.max(-1), None, None, None], abs=1e-5)
    assert table["Label_input"].to_pylist() == attributes["Label"]
    assert table["farm"].to_pylist() == attributes["farm"]
    assert meta["crs"] == "EPSG:4326"
    assert table["geom"].to_pylist() == pyogrio.raw.read(path)[2].tolist()
    assert "1 polygons without an observation" in str(outcome)
    assert "1 polygons outside the scenes" in str(outcome)


def test_until_gives_the_map_and_polygons_of_the_earlier_dates(mtlcc, run, season, scenes, tmp_path, skip_preview):
    dates = encode_dates(season.dates[:2])[None]
    early_probabilities = run.probabilities(get_reflectance(season)[None, :2], dates, np.array([2021]))[0]
    outcome = predict(run, scenes, tmp_path / "map.tif", until=season.dates[1], extras=["confidence"])
    np.testing.assert_allclose(
        np.nan_to_num(read_raster(tmp_path / "map.confidence.tif")), early_probabilities.max(-1), atol=1e-5
    )
    assert "1 scenes were dropped as later than `until`" in str(outcome)
    fields = write_polygons(tmp_path / "in.gpkg", FIELDS[:3])
    predict(run, scenes, tmp_path / "out.gpkg", parcels=fields, until=str(season.dates[1]))
    confidence = pyogrio.read_arrow(tmp_path / "out.gpkg")[1]["confidence"].to_pylist()
    assert confidence == pytest.approx(compute_field_means(early_probabilities).max(-1), abs=1e-5)
    options = "--until", "2024-06-01", "--out", tmp_path / "late.tif"
    assert "lies in no season" in mtlcc("predict", run.folder, scenes, *options, fails=True)


def test_cutoff_messages_name_until_on_the_command_line(mtlcc, run, season, scenes, tmp_path, skip_preview):
    arguments = "predict", run.folder, scenes, "--out", tmp_path / "map.tif", "--until"
    assert "are after --until 2020-01-01" in mtlcc(*arguments, "2020-01-01", fails=True)
    assert "--until and --end" in mtlcc(*arguments, season.dates[1], "--end", season.dates[1], fails=True)
    assert "1 scenes were dropped as later than --until" in mtlcc(*arguments, season.dates[1])


@pytest.mark.parametrize("ids", [IDS.tolist(), [f"crop {number}" for number in IDS]])
def test_map_in_memory_equals_the_files(run, season, ids, tmp_path, monkeypatch, skip_preview):
    run = replace_info(run, classes=tuple(CropClass(id=class_id, name=str(class_id)) for class_id in ids))
    scenes = write_two_sites(season, tmp_path / "scenes", 200)
    monkeypatch.chdir(tmp_path)
    result = predict(run, scenes, extras=EXTRAS)
    assert isinstance(result, CropMap) and list(tmp_path.iterdir()) == [scenes]
    outcome = predict(run, scenes, "map.tif", extras=EXTRAS)
    for name, path in {"class_ids": "map.tif", **{extra: f"map.{extra}.tif" for extra in EXTRAS}}.items():
        np.testing.assert_array_equal(getattr(result, name), read_raster(path), strict=True)
    assert (result.crs, result.transform, result.classes) == (CRS, TRANSFORM, run.info.classes)
    assert [np.count_nonzero(result.class_ids == code) for code in result.codes] == result.counts == outcome.counts
    assert list(result.notes.values()) == list(outcome.notes.values())
    assert "pixels without an observation" in str(result) and "Wrote" not in str(result)


def test_map_in_memory_is_refused_before_inference_if_too_large(run, scenes, monkeypatch):
    monkeypatch.setattr(crop_map, "get_memory_limit", lambda: 60 * 60 * 4)
    assert predict(run, scenes).confidence is None
    monkeypatch.setattr(maps.ScenePredictor, "plan_windows", lambda *_: pytest.fail("Windows were planned."))
    with pytest.raises(InputError, match=r"(?s)60 x 60 px.*Pass `out`.*fewer `extras`"):
        predict(run, scenes, extras=["confidence"])


def test_shard_requires_out(run):
    with pytest.raises(InputError, match="`shard` requires `out`"):
        predict(run, "missing", shard=(1, 2))


def test_open_stack_keeps_its_selection_and_dates_and_gets_the_bands_of_the_run(run, season, scenes):
    aoi = rasterio.windows.bounds(rasterio.windows.Window(10, 10, 30, 20), TRANSFORM)
    stack = open_scenes(scenes, SceneSelection(aoi=aoi, bands=BANDS[:1], end=dt.date(2030, 1, 1)))
    expected = predict(run, scenes, selection=SceneSelection(aoi=aoi, end=season.dates[1]), extras=["probabilities"])
    for source, options in ((stack.with_dates(season.dates[:2]), {}), (stack, {"until": season.dates[1]})):
        actual = predict(run, source, extras=["probabilities"], **options)
        assert (actual.grid, actual.title) == (stack.grid, expected.title)
        np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    assert (stack.dates, stack.bands) == (tuple(season.dates), tuple(BANDS[:1]))


def test_output_never_replaces_the_aoi_of_an_open_stack(run, scenes, tmp_path, skip_preview):
    out = predict(run, open_scenes(scenes), tmp_path / "map.tif").files[0]
    with pytest.raises(InputError, match="would replace the input"):
        predict(run, open_scenes(scenes, SceneSelection(aoi=out)), out, overwrite=True)


@pytest.mark.parametrize("kind", ["tiles", "parcels"])
def test_geodataframe_result_keeps_rows_index_and_crs(kind, run, parcel_run, scenes, tmp_path):
    geopandas = pytest.importorskip("geopandas")
    run = run if kind == "tiles" else parcel_run
    path = write_polygons(tmp_path / "in.gpkg", FIELDS, "EPSG:4326", Label=list("abcdef"))
    predict(run, scenes, tmp_path / "out.gpkg", parcels=path)
    expected = pyogrio.read_arrow(tmp_path / "out.gpkg")[1]
    frame = geopandas.read_file(path).rename_geometry("outline").set_axis(list("zzyxwv"))
    frame[0] = [{"nested": 1}, 2, None, "a", 5, 6]
    original = frame.copy()
    result, file_result = (predict(run, open_scenes(scenes), parcels=parcels) for parcels in (frame, path))
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(result.iloc[:, :3], original.rename(columns={"Label": "Label_input"}))
    assert not frame.attrs and result.attrs["notes"]["polygons outside the scenes, skipped"] == 1
    assert list(file_result) == ["Label_input", "geometry", "label", "label_name", "confidence"]
    for actual in (result, file_result):
        assert (actual.crs, actual.geometry.tolist()) == (frame.crs, frame.geometry.tolist())
        for name in ("label", "label_name", "confidence"):
            assert [None if pd.isna(value) else value for value in actual[name]] == expected[name].to_pylist()


def test_geodataframe_is_written_with_its_index_and_attributes(parcel_run, scenes, tmp_path):
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.read_file(write_polygons(tmp_path / "in.gpkg", FIELDS[:3], "EPSG:4326"))
    frame = frame.assign(crop=pd.Categorical(["a", None, "b"]), sown=pd.Timestamp("2021-03-01"), remark=None, fid="x")
    frame.index = pd.Index(list("pqr"), name="key")
    predict(parcel_run, scenes, tmp_path / "out.gpkg", parcels=frame)
    table = pyogrio.read_arrow(tmp_path / "out.gpkg")[1]
    assert (table["key"].to_pylist(), table["crop"].to_pylist()) == (list("pqr"), ["a", None, "b"])
    assert table["label"].to_pylist() == predict(parcel_run, scenes, parcels=frame)["label"].tolist()
    with pytest.raises(InputError, match="attribute 'mixed', cannot be written"):
        predict(parcel_run, scenes, tmp_path / "other.gpkg", parcels=frame.assign(mixed=[1, "a", {}]))


def test_polygons_without_out_require_geopandas(parcel_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "geopandas", None)
    with pytest.raises(InputError, match="pip install geopandas"):
        predict(parcel_run, scenes, parcels=tmp_path / "in.gpkg")


def test_dataframe_gives_a_dataframe(parcel_run):
    table = pd.DataFrame({"id": ["a"], "date": "2021-05-01", "B02": 900, "B03": 1000, "B04": 1100, "B08": 3000})
    assert predict(parcel_run, table)["id"].tolist() == ["a"]
    with pytest.raises(InputError, match=r"^The DataFrame is a table"):
        predict(parcel_run, table, window=10)


@pytest.mark.parametrize("simulated", [False, True])
def test_simulated_is_a_field_and_a_raster_tag(run, scenes, simulated, tmp_path, skip_preview):
    run = replace_info(run, simulated=simulated)
    for result in (predict(run, scenes, tmp_path / "map.tif"), predict(run, scenes)):
        assert result.title.startswith("Crop map")
        assert result.simulated == str(result).startswith("Simulated") == simulated
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert raster.tags().get("SIMULATED") == ("yes" if simulated else None)


def convert_to_legacy_store(path):
    """Rewrite the job of a simulated map in the format of release 0.2.0."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        job = json.loads(connection.execute("SELECT json FROM job").fetchone()[0])
        job["stamp"] = job.pop("input_hash")
        del job["header"]["simulated"]
        job["header"]["title"] = job["header"]["title"].replace("Crop map", "Simulated crop map")
        connection.execute("UPDATE job SET json = ?", [json.dumps(job, separators=(",", ":"))])


def test_legacy_shards_merge_and_legacy_checkpoints_are_discarded(run, scenes, tmp_path, skip_preview):
    run, out = replace_info(run, simulated=True), tmp_path / "map.tif"
    shards = [predict(run, scenes, out, window=20, shard=(number, 2)).files[0] for number in (1, 2)]
    for shard in shards:
        convert_to_legacy_store(shard)
    merged = merge_shards(out)
    shards[0].rename(tmp_path / ".other.tif.windows")
    expected = predict(run, scenes, tmp_path / "other.tif", window=20)
    assert expected.notes["windows of an interrupted job with other inputs or options, discarded"] == 4
    assert (merged.title, merged.simulated) == (expected.title, True)
    np.testing.assert_array_equal(read_raster(out), read_raster(tmp_path / "other.tif"))
