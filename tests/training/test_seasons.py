"""Several datasets, held-out seasons, class balance and calibration."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import rasterio.warp
from scipy.special import softmax

from mtlcc_keras import InputError, train
from mtlcc_keras.core.classes import CropClass, join_classes
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.training.data import TrainingData
from mtlcc_keras.training.plan import plan_run
from mtlcc_keras.training.validation import add_calibration, fit_logit_scale
from tests.helpers.small_runs import (
    BANDS,
    CLASSES,
    SMALL_SETTINGS,
    make_example_batch,
    make_run_info,
    write_small_dataset,
)

WHEAT, MAIZE, MEADOW = CLASSES
BEET = CropClass(id=9, name="beet")


def read_examples(data, split):
    batches = list(data.decode_batches(data.read_records(split)).as_numpy_iterator())
    return [{name: batch[name][row] for name in batch} for batch in batches for row in range(len(batch["label"]))]


def write_parcels(directory, year, **arguments):
    return write_small_dataset(directory / str(year), "parcels", year=year, **arguments)


def test_datasets_join_by_class_id_and_band_name_whatever_their_order_and_storage(tmp_path):
    def reorder_bands(split, parcel):
        values = np.c_[parcel.reflectance[0][:, ::-1], np.ones(len(parcel.dates))].astype(np.uint16)
        return dataclasses.replace(parcel, reflectance=(values,), label=3 - parcel.label)

    first = write_parcels(tmp_path, 2020)
    fields = {"bands": (*BANDS[::-1], "B11"), "storage": Storage(dtype="uint16"), "change": reorder_bands}
    second = write_parcels(tmp_path, 2021, classes=(BEET, MEADOW, MAIZE, WHEAT), **fields)
    with pytest.warns(UserWarning, match="B11"):
        plan = plan_run([second, first, second])
        assert plan.info == plan_run([first, second]).info
    assert (plan.info.classes, plan.info.bands) == ((*CLASSES, BEET), BANDS)
    data = TrainingData(plan)
    found = read_examples(data, "train")
    assert sorted(example["season_year"] for example in found) == [2020] * 12 + [2021] * 12
    assert all(example["reflectance"][0].argmax() == example["label"] for example in found)
    assert data.count_labels("train").tolist() == [8, 8, 8, 0]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"classes": (WHEAT, MAIZE, CropClass(id=1200, name="rye"))}, "1200 is 'meadow' in .*2020 and 'rye' in .*2021"),
        ({"classes": (WHEAT, MAIZE, CropClass(id=5, name="Meadow"))}, "'Meadow' is class 1200 in .* and 5 in"),
        ({"level": "L1C"}, "`any_level=True`"),
        ({"cloud_mask": True}, "`cloud_mask=True`"),
        ({"pixel_size": 30}, "pixel size"),
        ({"bands": tuple("abcd")}, "no band in common"),
        ({"change": lambda _, p: dataclasses.replace(p, reflectance=(p.reflectance[0] / 1e4,))}, "another scale"),
    ],
)
def test_datasets_that_conflict_are_refused(tmp_path, second, message):
    common = {"level": "L2A", "pixel_size": 10}
    with pytest.raises(InputError, match=message):
        train(
            [write_parcels(tmp_path, 2020, **common), write_parcels(tmp_path, 2021, **common | second)],
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_unnamed_class_takes_its_name_from_another_dataset():
    bare = CropClass(id=3, name="3")
    assert join_classes({"a": [bare], "b": [MAIZE, WHEAT], "c": [bare]}) == (WHEAT, MAIZE)
    assert [crop.id for crop in join_classes({"a": [WHEAT], "b": [CropClass(id="x", name="x")]})] == ["3", "x"]


def write_tile_row(directory, year, first, crs="EPSG:32632"):
    """12 train, 5 validation and 5 test tiles side by side, from the position `first`."""

    def set_location(split, tile):
        position = first + int(tile.id.removeprefix(split)) + {"train": 0, "validation": 12, "test": 17}[split]
        [x], [y] = rasterio.warp.transform("EPSG:32632", crs, [500000 + 60 * position], [5e6])
        values = np.full_like(tile.reflectance[0], position)
        place = {"crs": crs, "transform": (x, 10, 0, y, 0, -10), "group": f"{year}/{position}"}
        return dataclasses.replace(tile, reflectance=(values,), **place)

    return write_small_dataset(directory / str(year), year=year, change=set_location)


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:25832"])
def test_tiles_overlapping_another_datasets_test_split_are_excluded(tmp_path, crs):
    plan = plan_run([write_tile_row(tmp_path, 2020, 0), write_tile_row(tmp_path, 2021, 3, crs)])
    with pytest.warns(UserWarning, match="6 tiles are left out"):
        data = TrainingData(plan)
    positions = {
        split: [e["reflectance"].max() for e in read_examples(data, split)] for split in ("train", "validation")
    }
    assert sorted(positions["train"]) == sorted([*range(12), *range(3, 12)])
    assert sorted(positions["validation"]) == sorted([*range(12, 17), 15, 16])
    assert (data.count_examples("train"), data.count_examples("validation")) == (21, 7)


def test_only_the_overlapping_pixels_of_a_tile_are_left_out(tmp_path):
    def label_left_half(split, tile):
        if (split, tile.id) != ("test", "test0"):
            return dataclasses.replace(tile, transform=(tile.transform[0], 10, 0, 4e6, 0, -10))
        label = np.where(np.arange(6) < 3, 1, -1)[None].repeat(6, 0)
        return dataclasses.replace(tile, label=label, transform=(500000, 10, 0, 5e6, 0, -10))

    datasets = [
        write_small_dataset(tmp_path / "a"),
        write_small_dataset(tmp_path / "b", year=2021, change=label_left_half),
    ]
    with pytest.warns(UserWarning, match="1 tiles are left out"):
        data = TrainingData(plan_run(datasets))
    masks = [example["label"] >= 0 for example in read_examples(data, "train")]
    [partial] = [mask for mask in masks if mask.sum() != 35]
    assert len(masks) == data.count_examples("train") == 24
    assert partial.tolist() == [[False] * 3 + [True] * 3] * 6


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize(
    ("fields", "left"),
    [
        ({"id": "test0", "lon": np.nan}, 23),
        ({"id": "test0"}, 24),
        ({"group": "test0"}, 23),
        ({"lon": 11.0001, "lat": 48.0001}, 23),
        ({"lon": 11.001, "lat": 48}, 24),
    ],
)
def test_parcels_overlap_by_location_or_group_else_by_id(tmp_path, fields, left):
    def locate_earlier(split, parcel):
        return dataclasses.replace(parcel, **{"lon": 11, "lat": 48} if parcel.id == "test0" else {"lon": 1, "lat": 2})

    def locate_later(split, parcel):
        return dataclasses.replace(parcel, **{"lon": 3, "lat": 4} | (fields if parcel.id == "train0" else {}))

    plan = plan_run(
        [write_parcels(tmp_path, 2020, change=locate_earlier), write_parcels(tmp_path, 2021, change=locate_later)]
    )
    assert TrainingData(plan).count_examples("train") == left


def test_each_season_is_held_out_in_turn(mtlcc, tmp_path):
    def swap_splits(split, parcel):
        return dataclasses.replace(parcel, label=[1, 0, 3][parcel.label])

    usual = [write_parcels(tmp_path, year, sizes=(12, 6, 6)) for year in (2019, 2020)]
    odd = write_parcels(tmp_path, 2021, sizes=(3, 3, 3), classes=(*CLASSES, BEET), change=swap_splits)
    command = ["train", *usual, odd, "--model=random-forest", "--set=trees=30", "--out", tmp_path / "runs"]
    assert "unseen season" in mtlcc(*command, "--hold-out", "each")
    table = pd.read_csv(tmp_path / "runs/seasons.csv", index_col="season")
    assert table.index.tolist() == [2019, 2020, 2021]
    assert (table["count"].tolist(), table.all_count.tolist()) == ([6, 6, 3], [24, 24, 9])
    assert table.all_in_unknown_classes.tolist() == [0, 0, 3]
    assert table.all_overall_accuracy[2021] == 0 and table.all_overall_accuracy[2019] > 0.6
    assert pd.read_csv(tmp_path / "runs/without-2021/history.csv").examples.tolist() == [24]
    saved = (tmp_path / "runs/without-2019/model.keras").stat().st_mtime_ns
    mtlcc(*command, "--hold-out", "each", "--overwrite")
    assert (tmp_path / "runs/without-2019/model.keras").stat().st_mtime_ns == saved
    assert "have 2019, 2020, 2021" in mtlcc(*command, "--hold-out", "2022", fails=True)
    assert "two or more" in mtlcc("train", odd, "--hold-out", "each", "--out", tmp_path / "one", fails=True)


def make_imbalanced(split, parcel):
    """Wheat is rare, and looks like a third of the maize."""
    number = int(parcel.id.removeprefix(split))
    values = np.full((3, 4), 2000 if number % 10 < 4 else 4000, np.float32)
    return dataclasses.replace(parcel, dates=parcel.dates[:3], reflectance=(values,), label=int(number % 10 > 0))


@pytest.mark.parametrize("model", ["lstm", "random-forest"])
def test_balance_decides_an_ambiguous_series_for_the_rare_class(mtlcc, tmp_path, model):
    dataset = write_small_dataset(tmp_path / "data", "parcels", sizes=(40, 10, 0), change=make_imbalanced)
    settings = SMALL_SETTINGS[model] | ({"epochs": 25, "batch_size": 20, "keep": "last"} if model == "lstm" else {})
    run = train(dataset, tmp_path / "run", model=model, settings=settings | {"balance": 1})
    dates = np.array([[20200301, 20200331, 20200430]])
    assert run.probabilities(np.full((1, 3, 4), 2000.0), dates, np.array([2020])).argmax() == 0


def test_class_weights_have_mean_one(tmp_path):
    dataset = write_small_dataset(tmp_path, "parcels", sizes=(40, 10, 0), change=make_imbalanced)
    weights = TrainingData(plan_run(dataset, settings={"balance": 1})).compute_class_weights()
    assert weights[:2] == pytest.approx([5, 5 / 9])
    loss = MaskedCrossEntropy(class_weights=weights)(np.array([0, 1]), np.log(np.float32([[0.5, 0.4, 0.1]] * 2)))
    assert float(loss) == pytest.approx(-(5 * np.log(0.5) + 5 / 9 * np.log(0.4)) / 2)


@pytest.mark.parametrize("factor", [0.4, 2.5])
def test_calibration_recovers_the_true_logit_scale(factor):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 5))
    labels = (softmax(logits * factor, axis=1).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    assert fit_logit_scale(logits, labels) == pytest.approx(factor, rel=0.05)


def test_calibration_is_bounded_on_a_small_error_free_split():
    logits = 2.0 * np.eye(4)[np.arange(8) % 4]
    assert softmax(logits[0] * fit_logit_scale(logits, np.arange(8) % 4)).max() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("examples", "power"), [(10, 0.25), (10**9, 1)])
def test_calibration_factor_shrinks_with_the_validation_size(examples, power):
    info, logits, labels = make_run_info("parcels"), np.eye(3)[np.arange(90) % 3], np.arange(90) % 3
    model = info.recipe.build(info.spec)
    batch = {name: make_example_batch("parcels")[name] for name in model.input}
    expected = model(batch)["logits"] * fit_logit_scale(logits, labels) ** power
    np.testing.assert_allclose(add_calibration(model, logits, labels, examples)(batch)["logits"], expected, rtol=1e-5)
