"""A run is not scored on its training examples, even if they are prepared again with other options."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio.warp

from mtlcc_keras import InputError, compare, score, train
from mtlcc_keras.datasets.metadata import read_metadata
from tests.helpers.small_runs import SMALL_SETTINGS, write_small_dataset
from tfds_builders import prepare_table

BANDS = ["B02", "B03", "B04", "B05", "B06", "B07", "B08", "B11"]
FOREST_OPTIONS = {"model": "random-forest", "settings": {"trees": 20}}


def make_table(seed=0, year=2020):
    """60 series of noise with random labels. Fold 0 to 2 have 20 each."""
    rng = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product(
        [range(60), pd.date_range(f"{year}-03-01", periods=10, freq="20D")], names=["id", "date"]
    ).to_frame(index=False)
    table[BANDS] = rng.integers(200, 4000, (len(table), len(BANDS)))
    return table.assign(label=rng.integers(1, 4, 60)[table.id], lon=11 + table.id / 100, lat=48, fold=table.id % 3)


def prepare_dataset(table, directory, test_fold, **options):
    path = directory.with_suffix(".csv")
    table.assign(split=np.where(table.fold == test_fold, "test", "train")).to_csv(path, index=False)
    prepare_table(path, directory, **options)
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return train(prepare_dataset(make_table(), directory / "data", 0), directory / "run", **FOREST_OPTIONS)


def drop_locations(table):
    return table.drop(columns=["lon", "lat"])


CHANGES = {
    "ids": lambda table: drop_locations(table).assign(id=1000 - table.id),
    "dates": lambda table: drop_locations(table)[table.date.dt.month != 5].query("date > '2020-04-01'"),
    "scale and band order": lambda table: (drop_locations(table).assign(**table[BANDS] / 1e4)).iloc[:, ::-1],
    "values": lambda table: table.assign(**table[BANDS] + 7, id=table.id + 1, lon=table.lon + 1e-4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_training_series_are_excluded(run, tmp_path, change):
    dataset = prepare_dataset(CHANGES[change](make_table()), tmp_path / "data", 1, season="other")
    metrics = score(run, dataset, split="all")
    assert (metrics.count, metrics.trained) == (20, 40)
    with pytest.raises(InputError, match='leaves nothing to score with `split="test"`'):
        score(run, dataset)


def test_train_and_validation_splits_score_training_examples(run):
    results = {split: score(run, run.folder.with_name("data"), split=split) for split in ("train", "validation", "all")}
    assert results["train"].count + results["validation"].count == results["all"].trained == 40
    assert "too high" in str(results["train"])
    assert results["all"].count == 20


def test_same_fields_in_another_season_are_scored(run, tmp_path):
    dataset = prepare_dataset(make_table(seed=1, year=2021), tmp_path / "data", 1)
    assert score(run, dataset, split="all").count == 60
    assert "20 parcels are at training locations of another season" in str(score(run, dataset))


def test_imputed_values_and_rounded_coordinates_do_not_match(tmp_path):
    def impute(table):
        table.loc[table.date < "2020-06-15", BANDS] = 1500 + 100 * np.arange(len(BANDS))
        return table.assign(lon=table.lon.round(), group=table.id)

    run = train(prepare_dataset(impute(make_table()), tmp_path / "a", 0), tmp_path / "run", **FOREST_OPTIONS)
    assert score(run, prepare_dataset(impute(make_table(seed=1)), tmp_path / "b", 0), split="all").count == 60
    assert score(run, prepare_dataset(impute(make_table()), tmp_path / "c", 1), split="all").count == 20


def test_compare_excludes_training_examples_of_all_runs(run, tmp_path):
    table = make_table()
    table["fold"] = np.where(table.id < 30, table.fold, 1)
    dataset = prepare_dataset(table, tmp_path / "data", 1)
    served = train(dataset, tmp_path / "served", **FOREST_OPTIONS)
    comparison = compare([served, run], dataset)
    assert (comparison.count, comparison.replacement) == (10, None)
    with pytest.raises(InputError, match="leaves nothing to score"):
        compare([served, run], prepare_dataset(make_table(), tmp_path / "other", 2))


def test_training_excludes_test_series_of_other_datasets(tmp_path):
    first = prepare_dataset(drop_locations(make_table()), tmp_path / "a", 0)
    second = prepare_dataset(CHANGES["ids"](make_table()), tmp_path / "b", 1)
    with pytest.warns(UserWarning, match="left out"):
        run = train([first, second], tmp_path / "run", **FOREST_OPTIONS)
    assert [score(run, dataset).count for dataset in (first, second)] == [20, 20]


def test_missing_example_index_falls_back_to_fingerprint_and_is_rebuilt(run, tmp_path):
    directory, own_dataset = shutil.copytree(run.folder, tmp_path / "run"), run.folder.with_name("data")
    (directory / "examples.parquet").unlink()
    other_dataset = prepare_dataset(make_table(), tmp_path / "data", 1)
    assert score(directory, own_dataset, split="all").count == 20
    assert "Repeat its `mtlcc train` command" in str(score(directory, other_dataset))
    assert train(own_dataset, directory, **FOREST_OPTIONS).fingerprint == run.fingerprint
    assert score(directory, other_dataset, split="all").count == 20
    (directory / "examples.parquet").write_bytes(b"")
    with pytest.raises(InputError, match=r"examples\.parquet is damaged"):
        score(directory, other_dataset)


@pytest.fixture(scope="module")
def tile_run(tmp_path_factory):
    """Fine-tuned on another area, so that its predecessor's examples are inherited."""

    def move_north(split, tile):
        return dataclasses.replace(tile, transform=(*tile.transform[:3], tile.transform[3] + 9000, 0, -10))

    directory, settings = tmp_path_factory.mktemp("tiles"), {"epochs": 1}
    dataset = write_small_dataset(directory / "a")
    first = train(
        dataset, directory / "first", model="tile-attention", settings=SMALL_SETTINGS["tile-attention"] | settings
    )
    return train(
        write_small_dataset(directory / "b", change=move_north), directory / "run", init=first, settings=settings
    )


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:32633"])
def test_training_pixels_are_excluded_on_any_grid(tile_run, tmp_path, crs):
    def overlap_train(split, tile):
        """Test tiles start 2 rows above the training tiles, and one column to their right."""
        [x], [y] = rasterio.warp.transform("EPSG:32632", crs, [tile.transform[0] + 10], [5e6 + 20])
        moved = dataclasses.replace(tile, crs=crs, transform=(x, 10, 0, y, 0, -10))
        return moved if split == "test" else tile

    metrics = score(tile_run, write_small_dataset(tmp_path / "data", change=overlap_train))
    # The 4 lower rows of each of 5 tiles overlap, except for the one pixel that a training tile leaves unlabeled.
    assert metrics.trained == pytest.approx(5 * (4 * 6 - 1), abs=0 if crs == "EPSG:32632" else 5)
    assert metrics.count + metrics.trained == 5 * 35


def test_tiles_without_a_crs_are_recognized_by_content(make_stub_run, tmp_path):
    dataset = write_small_dataset(tmp_path / "data", change=lambda split, tile: dataclasses.replace(tile, crs=""))
    fingerprints = [read_metadata(dataset).fingerprint]
    run = make_stub_run("run", lambda batch: batch["reflectance"][:, 0, ..., :3], kind="tiles", datasets=fingerprints)
    assert score(run, dataset, split="all").count == 5 * 35
