"""`mtlcc info --out` and `--tile`."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import rasterio
import tensorflow_datasets as tfds

from mtlcc_keras import open_scenes
from mtlcc_keras.analysis.describe import may_be_dataset_or_run
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.core.storage import Storage
from tests.helpers.small_runs import BANDS, write_small_dataset
from tfds_builders import prepare_ijgi18


def read_first_tile(dataset, split):
    return next(iter(tfds.as_numpy(tfds.builder_from_directory(dataset).as_dataset(split=split))))


def test_dataset_page_has_figures_and_csv_data(mtlcc, tmp_path):
    def set_known_ndvi(split, tile):
        """Set NDVI to 0.5 for class 0 (0.8 in the test split) and to 0 otherwise. The second date is cloudy."""
        values = np.full_like(tile.reflectance[0], 1000)
        values[:, tile.label == 0, BANDS.index("B08")] = 9000 if split == "test" else 3000
        values[1] = 8000
        return dataclasses.replace(tile, reflectance=(values,))

    classes = [CropClass(id=id_, name=name) for id_, name in enumerate(["=1+1", "<b>x</b>", r"$\x$ 小麦", "unused"], 1)]
    dataset, output_directory = (
        write_small_dataset(tmp_path / "dataset", classes=classes, change=set_known_ndvi),
        tmp_path / "out",
    )
    assert "Splits: train 12" in mtlcc("info", dataset, "--out", output_directory)
    assert {path.stem for path in (output_directory / "figures").iterdir()} == {"classes", "dates", "curves", "splits"}
    page = (output_directory / "dataset.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>x</b>" not in page
    curves = pd.read_csv(output_directory / "curves.csv").groupby("class")["mean"].agg(["min", "max", "size"])
    assert curves.loc["'=1+1"].tolist() == pytest.approx([0.5, 0.5, 5])
    assert curves.loc["<b>x</b>"].tolist() == [0, 0, 5]
    assert pd.read_csv(output_directory / "classes.csv").train.sum() == 12 * 35
    dates = pd.read_csv(output_directory / "dates.csv")
    assert (dates.date[0], dates.examples.tolist()) == ("2020-03-01", [22, 22, 22, 15, 10, 5])
    first_example = pd.read_csv(output_directory / "examples.csv", index_col="id").loc["train0"]
    [lon], [lat] = rasterio.warp.transform("EPSG:32632", "EPSG:4326", [500_030], [4_999_970])
    assert (first_example.split, first_example.dates, first_example.lon, first_example.lat) == (
        "train",
        3,
        pytest.approx(lon),
        pytest.approx(lat),
    )


def test_dataset_page_without_coordinates_or_ndvi(mtlcc, tmp_path):
    dataset, output_directory = (
        write_small_dataset(tmp_path / "dataset", "parcels", bands=("VV", "VH", "A", "B")),
        tmp_path / "out",
    )
    mtlcc("info", dataset, "--out", output_directory)
    page = (output_directory / "dataset.html").read_text(encoding="utf-8")
    assert "Mean VV" in page
    assert "no map" in page
    assert "contains parcels" in mtlcc("info", dataset, "--tile", "train0", "--out", tmp_path / "tile", fails=True)


def test_exported_tile_round_trips_as_scenes(mtlcc, tmp_path):
    storage = Storage(dtype="uint16", offset=-1000)

    def encode_tile(split, tile):
        values = tile.reflectance[0].copy()
        values[0, 0, 0], values[1, 2, 3] = np.nan, -50
        return dataclasses.replace(tile, id=f"../{tile.id}", reflectance=(storage.encode(values),))

    dataset = write_small_dataset(
        tmp_path / "dataset", change=encode_tile, storage=storage, level="L2A", simulated=True
    )
    tile, output_directory = read_first_tile(dataset, "test"), tmp_path / "out"
    mtlcc("info", dataset, "--tile", tile["id"].decode(), "--out", output_directory)
    [directory] = (output_directory / "2020").iterdir()
    scenes = open_scenes(directory / "scenes")
    expected = np.where(tile["reflectance"] > 0, tile["reflectance"] - 1000.0, np.nan)
    np.testing.assert_array_equal(scenes.read(scenes.grid.window), expected)
    assert (scenes.bands, scenes.level, scenes.simulated) == (BANDS, "L2A", True)
    assert encode_dates(scenes.dates).tolist() == tile["dates"].tolist()
    with rasterio.open(directory / "labels.tif") as labels:
        assert labels.transform.to_gdal() == scenes.grid.transform.to_gdal() == tuple(tile["transform"])
        np.testing.assert_array_equal(labels.read(1), np.array([3, 7, 1200, 0])[tile["label"]])
    assert "Expected ids such as ../" in mtlcc("info", dataset, "--tile", "9", "--out", tmp_path / "no", fails=True)
    assert "--out" in mtlcc("info", dataset, "--tile", "9", fails=True)
    assert "is not a dataset" in mtlcc("info", directory / "scenes", "--out", tmp_path / "no", fails=True)


def test_exported_ijgi18_tile_keeps_three_resolutions(mtlcc, reference_dir, tmp_path):
    dataset, output_directory = tmp_path / "dataset", tmp_path / "out"
    prepare_ijgi18(reference_dir / "ijgi18", dataset)
    tile = read_first_tile(dataset, "train")
    name, season = tile["id"].decode(), tile["season"].decode()
    mtlcc("info", dataset, "--tile", name, "--season", season, "--out", output_directory)
    assert [path.name for path in output_directory.iterdir() if path.is_dir()] == [season]
    for resolution, feature_name, band in [
        (10, "reflectance", "B04"),
        (20, "reflectance_2x", "B05"),
        (60, "reflectance_6x", "B01"),
    ]:
        with rasterio.open(output_directory / season / name / f"scenes/{tile['dates'][0]}_{resolution}m.tif") as file:
            assert (file.res, file.descriptions[0]) == ((resolution, resolution), band)
            np.testing.assert_array_equal(np.moveaxis(file.read(), 0, -1), tile[feature_name][0])


def test_stac_urls_are_not_treated_as_datasets_or_runs():
    assert [may_be_dataset_or_run(path) for path in ("gs://b/run", "gs://b/items.json", "https://h/search")] == [
        1,
        0,
        0,
    ]
