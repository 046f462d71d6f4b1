import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio

from mtlcc_keras import InputError, evaluate
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.evaluation.evaluate import score
from tests.helpers.small_runs import BANDS, CLASSES, write_small_dataset, write_untrained_run


@pytest.fixture(scope="module")
def tile_run(tmp_path_factory):
    return write_untrained_run(tmp_path_factory.mktemp("run"), level="L1C")


@pytest.fixture(scope="module")
def parcel_run(tmp_path_factory):
    return write_untrained_run(tmp_path_factory.mktemp("run"), kind="parcels")


def test_geotiffs_match_metrics(mtlcc, tile_run, tmp_path):
    out = tmp_path / "out"
    mtlcc("evaluate", tile_run.folder, write_small_dataset(tmp_path / "data"), "--geotiffs", "--out", out)
    metrics = json.loads((out / "metrics.json").read_text())
    rasters = {}
    for name in ("prediction", "ground_truth", "loss", "confidences"):
        for tile_index in range(5):
            with rasterio.open(out / name / "2020" / f"test{tile_index}.tif") as raster:
                assert (raster.crs, raster.bounds.left, raster.res) == (
                    "EPSG:32632",
                    500000 + 60 * tile_index,
                    (10, 10),
                )
                rasters.setdefault(name, []).append(raster.read())
    prediction, labels, loss, confidences = (np.concatenate(parts, axis=1) for parts in rasters.values())
    assert metrics["count"] == 5 * 35 == (labels > 0).sum()
    assert metrics["overall_accuracy"] == pytest.approx((prediction == labels)[labels > 0].mean())
    assert metrics["loss"] == pytest.approx(np.nanmean(loss), rel=1e-5)
    np.testing.assert_array_equal(np.array([3, 7, 1200])[confidences.argmax(axis=0)], prediction[0])


def test_last_partial_batch_is_scored(parcel_run, tmp_path):
    assert (
        evaluate(parcel_run, write_small_dataset(tmp_path / "data", "parcels", (1, 1, 2051)), tmp_path / "out").count
        == 2051
    )


def test_bands_are_matched_by_name_and_classes_by_id(parcel_run, tmp_path):
    def reverse_bands_and_labels(split, parcel):
        return dataclasses.replace(parcel, reflectance=(parcel.reflectance[0][:, ::-1],), label=2 - parcel.label)

    original = write_small_dataset(tmp_path / "plain", "parcels")
    reordered = write_small_dataset(
        tmp_path / "other", "parcels", classes=CLASSES[::-1], bands=BANDS[::-1], change=reverse_bands_and_labels
    )
    assert str(evaluate(parcel_run, reordered, tmp_path / "a")) == str(evaluate(parcel_run, original, tmp_path / "b"))
    assert (tmp_path / "a/metrics.json").read_text() == (tmp_path / "b/metrics.json").read_text()


def test_unknown_classes_count_as_errors_and_names_are_escaped(parcel_run, tmp_path):
    classes = (CLASSES[0], CropClass(id=8, name="<b>x</b>"), CropClass(id=9, name="=1+1"))
    metrics = evaluate(parcel_run, write_small_dataset(tmp_path / "data", "parcels", classes=classes), tmp_path / "out")
    assert metrics.unknown_classes == (8, 9)
    assert [(crop.count, crop.recall) for crop in metrics.classes[3:]] == [(2, 0), (1, 0)]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert "'=1+1" in pd.read_csv(tmp_path / "out/confusion_matrix.csv").columns


def scale_to_unit_range(split, tile):
    return dataclasses.replace(tile, reflectance=(tile.reflectance[0] / 10_000,))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ({"kind": "parcels"}, {}, "takes tiles"),
        ({"bands": ("B02", "B03", "B04", "B11")}, {}, "lacks the band.* B08"),
        ({"level": "L2A"}, {}, "trained on L1C"),
        ({"classes": [CropClass(id=crop.id, name="hop") for crop in CLASSES]}, {}, "Class 3 is 'wheat'"),
        ({"classes": [CropClass(id=crop.name, name=crop.name) for crop in CLASSES]}, {}, "no class id in common"),
        ({"change": scale_to_unit_range}, {}, "another scale"),
        ({"sizes": (2, 2, 0)}, {}, "no test split"),
        ({}, {"season": "1999"}, "Choose from 2020"),
    ],
)
def test_incompatible_dataset_is_rejected(tile_run, tmp_path, dataset, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(tile_run, write_small_dataset(tmp_path / "data", **dataset), tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_differences_from_the_training_data_are_reported(tmp_path):
    spring = SeasonCalendar(start_month=3, start_day=1, days=90)
    run = write_untrained_run(tmp_path / "run", kind="parcels", calendar=spring, pixel_size=10)
    dataset = write_small_dataset(tmp_path / "data", "parcels", pixel_size=30, cloud_mask=True)
    summary = str(evaluate(run, dataset, tmp_path / "out"))
    assert all(text in summary for text in ("--cloud-mask", "30 m pixels", "well beyond"))


def test_corrupt_model_error_names_file(parcel_run, tmp_path):
    path = shutil.copytree(parcel_run.folder, tmp_path / "run") / "model.keras"
    content = path.read_bytes()
    path.write_bytes(content[:-9000] + b"damage" + content[-8994:])
    with pytest.raises(InputError, match=r"model\.keras is damaged"):
        evaluate(path.parent, write_small_dataset(tmp_path / "data", "parcels"), tmp_path / "out")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-50],
        lambda content: b"",
        lambda content: content[: int.from_bytes(content[:8], "little") + 16],
        lambda content: content[:-50] + bytes(50),
    ],
    ids=["within a record", "empty", "after a record", "zeroed"],
)
def test_truncated_dataset_is_rejected(parcel_run, tmp_path, corrupt):
    [shard] = write_small_dataset(tmp_path / "data", "parcels").glob("*-test.*")
    shard.write_bytes(corrupt(shard.read_bytes()))
    with pytest.raises(InputError, match="truncated"):
        evaluate(parcel_run, shard.parent, tmp_path / "out")


def test_until_matches_truncated_dataset(parcel_run, tmp_path):
    def truncate_dates(split, parcel):
        return dataclasses.replace(parcel, dates=parcel.dates[:3], reflectance=(parcel.reflectance[0][:3],))

    full_dataset = write_small_dataset(tmp_path / "whole", "parcels")
    expected = score(parcel_run, write_small_dataset(tmp_path / "short", "parcels", change=truncate_dates))
    assert score(parcel_run, full_dataset, until="2020-04-30").loss == pytest.approx(expected.loss, rel=1e-6)
    assert score(parcel_run, full_dataset, until="2020-04-29").loss != pytest.approx(expected.loss, rel=1e-6)
    with pytest.raises(InputError, match=r"up to 2020-02-10\. Use a later"):
        score(parcel_run, full_dataset, until="2020-02-10")
