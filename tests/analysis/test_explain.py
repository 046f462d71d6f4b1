"""End-to-end tests of `mtlcc explain`."""

import dataclasses
import importlib.util
import json

import numpy as np
import pandas as pd
import pytest

import mtlcc_keras
from mtlcc_keras.analysis.embeddings import embed_features, resolve_methods, select_points
from mtlcc_keras.core.classes import CropClass
from tests.helpers.small_runs import write_small_dataset, write_untrained_run

CLASS_NAMES = ("<b>x</b>", "=1+1", r"$\x$ 小麦 Rübe")
CLASSES = tuple(CropClass(id=id_, name=name) for id_, name in zip((3, 7, 1200), CLASS_NAMES, strict=True))
RULE_OPTION = ("--cloud-rule", "B02>6000")


def add_cloud_on_second_date(split, example):
    values = example.reflectance[0].copy()
    values[1] = 8000
    return dataclasses.replace(example, reflectance=(values,))


@pytest.fixture(scope="module")
def parcel_run_and_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parcels")
    dataset = write_small_dataset(
        directory / "dataset", "parcels", (12, 8, 2), CLASSES, change=add_cloud_on_second_date
    )
    return write_untrained_run(directory / "run", kind="parcels", classes=CLASSES), dataset


def test_explain_transformer_with_duplo_comparison(mtlcc, eager_execution, parcel_run_and_dataset, tmp_path):
    (run, dataset), output_directory = parcel_run_and_dataset, tmp_path / "out"
    duplo = write_untrained_run(tmp_path / "duplo", model="duplo", classes=CLASSES)
    options = ("--example", "train2", "--beside", duplo.folder, "--embedding", "pca", *RULE_OPTION)
    assert "transformer on 8 parcels" in mtlcc("explain", run.folder, dataset, *options, "--out", output_directory)
    result = json.loads((output_directory / "explanation.json").read_text())
    assert result["shown"] == [["train2", "2020"]]
    assert {"example1", "example1_attention", "example1_matrices_layer_1", "season", "features_pca"} < set(
        result["figures"]
    )
    assert sorted(path.stem for path in (output_directory / "figures").iterdir()) == sorted(result["figures"])
    # The eight series have 3 to 6 dates, of which one is cloudy.
    assert result["clouds"]["cloudy_share"] == pytest.approx(8 / 36)
    assert [share["even"] for share in result["clouds"]["shares"]] == pytest.approx([57 / 240] * 4)

    arrays = np.load(output_directory / "arrays/example1.npz")
    assert arrays["cloudy"].tolist() == [0, 1, 0, 0, 0]
    assert (arrays["gradient"].shape, arrays["matrices_layer_1"].shape) == ((5, 4), (2, 5, 5))
    assert arrays["beside1_received_attention"].sum() == pytest.approx(1)
    predicted = run.probabilities(arrays["reflectance"][None], arrays["dates"][None], np.array([2020]))
    np.testing.assert_allclose(arrays["probabilities"], predicted[0], atol=1e-6)

    page = (output_directory / "explanation.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert CLASS_NAMES[0] not in page
    assert CLASS_NAMES[2] in page
    features = pd.read_csv(output_directory / "features.csv")
    assert set(features["class"]) == {CLASS_NAMES[0], "'=1+1", CLASS_NAMES[2]}
    assert features.id.str.startswith("validation").all()
    assert "already exists" in mtlcc("explain", run.folder, dataset, "--out", output_directory, fails=True)


def test_explain_plots_requested_cells_of_requested_tile(mtlcc, eager_execution, tmp_path):
    dataset, output_directory = (
        write_small_dataset(tmp_path / "dataset", change=add_cloud_on_second_date),
        tmp_path / "out",
    )
    run = write_untrained_run(tmp_path / "run", model="convlstm")
    assert "--cell must be from 0 to 3" in mtlcc(
        "explain", run.folder, dataset, "--cell", 4, "--out", output_directory, fails=True
    )
    options = {"examples": "test1", "cells": [2], "cloud_rule": RULE_OPTION[1], "embeddings": [], "sample": 3}
    result = mtlcc_keras.explain(run, dataset, output_directory, **options)
    assert (result.examples, result.shown) == (3, (("test1", "2020"),))
    assert [name for name in result.figures if "cell" in name] == ["example1_encoder1_cell2"]
    cell = np.load(output_directory / "arrays/example1_encoder1_cell2.npz")
    assert cell["forget_gate"].shape == cell["memory"].shape == (4, 6, 6, 2)
    cells = pd.read_csv(output_directory / "cloud_cells.csv")
    assert len(cells) == 4 * 6
    assert result.clouds.cells[0].correlation == pytest.approx(max(cells.correlation, key=abs))


def test_explain_forest_omits_gradient_and_attention(parcel_run_and_dataset, eager_execution, tmp_path):
    dataset = parcel_run_and_dataset[1]
    run = mtlcc_keras.train(dataset, tmp_path / "run", model="random-forest", settings={"trees": 5})
    result = mtlcc_keras.explain(
        run, dataset, tmp_path / "out", examples="test0", cloud_rule=RULE_OPTION[1], embeddings="pca"
    )
    assert result.figures == ("example1", "features_pca")
    assert (result.clouds.shares, result.clouds.cells, len(result.clouds.changes)) == ((), (), 4)
    assert "features_of_the_trees" in np.load(tmp_path / "out/arrays/features.npz")
    cloudless_result = mtlcc_keras.explain(run, dataset, tmp_path / "clear", sample=1, cloud_rule="B02>9000")
    assert cloudless_result.clouds is None
    assert "requires both cloudy and clear" in str(cloudless_result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--example", "nobody"), "has no parcel nobody"),
        (("--season", "1999"), "has no season '1999'"),
        (("--cloud-rule", "CLP>0.4"), "--cloud-rule requires the band CLP"),
        (("--clouds", "scenes", *RULE_OPTION), "mutually exclusive"),
        (("--clouds", "scenes"), "--clouds requires coordinates"),
        (("--cell", "0"), "--cell requires a ConvGRU"),
    ],
)
def test_invalid_options_fail_without_output(mtlcc, parcel_run_and_dataset, tmp_path, options, message):
    run, dataset = parcel_run_and_dataset
    assert message in mtlcc("explain", run.folder, dataset, *options, "--out", tmp_path / "out", fails=True)
    assert not list(tmp_path.iterdir())


def test_umap_is_optional(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert resolve_methods(None) == ["pca", "tsne"]
    with pytest.raises(mtlcc_keras.InputError, match=r"mtlcc-keras\[umap\]"):
        resolve_methods(["umap"])


@pytest.mark.parametrize("method", ["pca", "tsne"])
def test_embeddings_preserve_neighbors_and_accept_constant_features(method):
    labels = np.arange(30) % 3
    points = embed_features(10 * np.eye(6)[labels] + np.random.default_rng(0).normal(size=(30, 6)), method)
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort(axis=1)[:, 1]
    assert (labels[nearest] == labels).all()
    assert not embed_features(np.ones((6, 3)), method).any()


def test_point_selection_retains_rare_classes():
    labels = np.r_[np.zeros(5000, int), np.ones(7, int), np.full(50, -1)]
    assert np.bincount(labels[select_points(labels, labels >= 0)]).tolist() == [793, 7]
