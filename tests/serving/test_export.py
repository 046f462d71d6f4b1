import dataclasses
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pystac
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from benchmarks.checks.c_loader import StatusError
from benchmarks.checks.serving_parity import read_bundled_requests
from mtlcc_keras import InputError, export, load_run, train
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.serving import export as export_module
from mtlcc_keras.serving.check import OutputMismatchError, compare_outputs
from mtlcc_keras.serving.graph import find_unsupported_ops
from mtlcc_keras.serving.stac_item import make_stac_item
from mtlcc_keras.serving.synthetic_requests import make_edge_case_request, make_example_request
from tests.helpers.mock_server import load_saved_model
from tests.helpers.small_runs import make_example_batch, write_small_dataset, write_untrained_run


@pytest.fixture(scope="module", params=["tile_export", "parcel_export"])
def loaded_export(request):
    run, version = request.getfixturevalue(request.param)
    return run, version, load_saved_model(version)


def test_cpp_loader_matches_run_for_exported_requests_and_any_date_count(loaded_export):
    run, version, model = loaded_export
    warmup, rest = read_bundled_requests(version)
    np.testing.assert_equal(rest, warmup)
    for request in (warmup, rest, make_edge_case_request(run.info, 1), make_edge_case_request(run.info, 11)):
        response = model(request)
        np.testing.assert_allclose(response["probabilities"], run.probabilities(**request), atol=1e-5)
    assert compare_outputs(run, request, response, 1e-5) < 1e-5


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("reflectance", lambda values: values[..., :1]),
        ("reflectance", lambda values: values[..., [0, 1, 2, 3, 3]]),
        ("reflectance", lambda values: values[0]),
        ("reflectance", lambda values: values[..., None]),
        ("reflectance", lambda values: np.array(values.max())),
        ("reflectance", lambda values: values[:, :0]),
        ("dates", lambda dates: dates[:, :-1]),
        ("dates", lambda dates: dates[:1]),
        ("dates", lambda dates: dates[0]),
        ("season_year", lambda years: years[:, None]),
    ],
)
def test_graph_rejects_invalid_shapes(loaded_export, name, transform):
    run, _, model = loaded_export
    request = make_example_request(run.info, batch_size=2)
    invalid_input = transform(request[name])
    with pytest.raises(StatusError, match=f"Expected reflectance .* with the bands {run.info.bands[0]}, ") as error:
        model(request | {name: invalid_input})
    assert f"[{' '.join(map(str, invalid_input.shape))}]" in str(error.value)


@pytest.mark.parametrize("date", [105, 20193, 250415, 20251504, 20250400, 15042025, 1744675200, -1])
def test_graph_rejects_invalid_dates(loaded_export, date):
    run, _, model = loaded_export
    request = make_example_request(run.info)
    request["dates"][0, 3] = date
    with pytest.raises(StatusError, match=rf"YYYYMMDD.*\[{date}\]"):
        model(request)


def test_custom_architecture_is_exported(tmp_path):
    def build_classifier(inputs):
        series = inputs.fill_gaps(inputs.scale_bands())
        return keras.layers.Dense(inputs.spec.class_count)(keras.layers.Flatten()(series))

    dataset = write_small_dataset(tmp_path / "dataset", "parcels")
    run = train(dataset, tmp_path / "run", model=build_classifier, settings={"epochs": 1})
    version = export(run.folder, tmp_path / "crops")
    request = make_edge_case_request(run.info, 9)
    assert compare_outputs(run, request, load_saved_model(version)(request), 1e-5) < 1e-5
    assert (
        pystac.Item.from_file(version / "assets.extra/stac_item.json").properties["mlm:architecture"]
        == "custom-parcels"
    )


def test_min_agreement_fraction_limits_mismatched_predictions(parcel_export, monkeypatch):
    run, version = parcel_export
    request = make_edge_case_request(run.info, 4)
    response = {name: output.copy() for name, output in load_saved_model(version)(request).items()}
    response["probabilities"][0, response["probabilities"][0].argmin()] = 0  # One of 20 predictions.
    with pytest.raises(OutputMismatchError, match="probabilities differ"):
        compare_outputs(run, request, response, 1e-5)
    definition = dataclasses.replace(run.info.recipe.definition, min_agreement_fraction=0.9)
    monkeypatch.setattr(type(run.info.recipe), "definition", definition)
    assert compare_outputs(run, request, response, 1e-5) > 1e-5


def test_model_config_escapes_directory_name(parcel_export):
    _, version = parcel_export
    text = (version / "assets.extra/models.config").read_text(encoding="utf-8")
    [model] = text_format.Parse(text, model_server_config_pb2.ModelServerConfig()).model_config_list.config
    assert (model.name, model.base_path, model.model_platform) == ('2025 "Süd"', str(version.parent), "tensorflow")


def test_stac_item_describes_signature(loaded_export):
    run, version, model = loaded_export
    item = pystac.Item.from_file(version / "assets.extra/stac_item.json")
    assert all(as_path(asset.get_absolute_href()).exists() for asset in item.assets.values())
    request = make_example_request(run.info)
    arrays = request | model(request)
    descriptions = {part["name"]: part["input"] for part in item.properties["mlm:input"]}
    descriptions |= {part["name"]: part["result"] for part in item.properties["mlm:output"]}
    assert descriptions.keys() == arrays.keys()
    for name, array in arrays.items():
        assert descriptions[name]["data_type"] == ("other" if array.dtype.kind == "U" else array.dtype.name)
        assert all(size in (-1, actual) for size, actual in zip(descriptions[name]["shape"], array.shape, strict=True))
    assert item.properties["mlm:input"][0]["bands"] == list(run.info.bands)
    for stac_object in (item.properties, item.assets["model"].to_dict()):
        assert [band["name"] for band in stac_object["bands"]] == list(run.info.bands)


def test_stac_item_contains_units_season_and_classes(parcel_export, tile_export):
    parcels, tiles = (
        json.loads((version / "assets.extra/stac_item.json").read_bytes())["properties"]
        for _, version in (parcel_export, tile_export)
    )
    assert parcels["mlm:name"] == "mtlcc-2025-S-d"
    assert [band.get("unit") for band in parcels["bands"]] == [*["reflectance x 10000"] * 3, None]
    assert "L2A" in parcels["bands"][0]["description"]
    assert parcels["mlm:output"][2]["classification:classes"][0] == {"value": 0, "name": "Rübe", "description": "RÜBE"}
    assert "--cloud-mask" in tiles["mlm:input"][0]["description"]
    assert "366 days from 1 January" in tiles["mlm:input"][1]["description"]
    assert [crop["value"] for crop in tiles["mlm:output"][0]["classification:classes"]] == [3, 7, 1200]


def test_version_has_default_group_and_other_permissions(tile_export, tmp_path):
    _, version = tile_export
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference/file").touch()
    for path in (version, *version.rglob("*")):
        reference = tmp_path / ("reference" if path.is_dir() else "reference/file")
        assert stat.S_IMODE(reference.stat().st_mode) & 0o055 == stat.S_IMODE(path.stat().st_mode) & 0o055, path


def predict_class_ids(version):
    """Predict three parcels, the first of which has no valid observation."""
    batch = {name: value for name, value in make_example_batch("parcels").items() if name != "label"}
    batch["reflectance"][0] = np.nan
    return load_saved_model(version)(batch)["class_id"].tolist()


def test_version_increments_and_unobserved_parcel_gets_nodata_id(tmp_path, parcel_export):
    ids = (0, 5, 2**40)
    run = write_untrained_run(tmp_path / "run", kind="parcels", classes=[CropClass(id=id_, name="x") for id_ in ids])
    shutil.copytree(parcel_export[1], tmp_path / "serving/9")
    assert export(run, tmp_path / "serving") == tmp_path / "serving/10"
    first, *others = predict_class_ids(tmp_path / "serving/10")
    assert first == -1 and set(others) <= set(ids)
    run, version = parcel_export
    first, *others = predict_class_ids(version)
    assert first == "" and set(others) <= {crop.id for crop in run.info.classes}


def test_concurrent_exports_get_distinct_versions(tmp_path, monkeypatch):
    barrier, thread_state = threading.Barrier(3, timeout=60), threading.local()
    get_next_version = export_module._get_next_version

    def get_next_version_concurrently(out):
        version = get_next_version(out)
        if not hasattr(thread_state, "waited"):
            thread_state.waited = barrier.wait()
        return version

    monkeypatch.setattr(export_module, "_get_next_version", get_next_version_concurrently)
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "saved_model.pb").write_text(name)
    with ThreadPoolExecutor(3) as pool:
        versions = list(pool.map(lambda name: export_module.add_version(tmp_path / name, tmp_path / "out"), "abc"))
    assert [(version / "saved_model.pb").read_text() for version in versions] == list("abc")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == list("123")


def test_only_stale_staging_directories_are_deleted(tile_export, tmp_path):
    for name in (".partial-mtlcc-killed", ".partial-mtlcc-running", ".partial-download"):
        (tmp_path / name).mkdir()
    for name in (".partial-mtlcc-killed", ".partial-download"):
        os.utime(tmp_path / name, (0, 0))
    export_module.add_version(tile_export[1], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-download", ".partial-mtlcc-running", "1"]


def test_directory_with_unrelated_numbered_entries_is_rejected(tile_export, tmp_path):
    for year in ("2023", "2024"):
        (tmp_path / year).mkdir()
    with pytest.raises(InputError, match=r"2023, 2024 contain no saved_model\.pb"):
        export(tile_export[0], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2023", "2024"]


def test_version_directory_is_rejected_as_output(mtlcc, tile_export):
    run, version = tile_export
    assert f"such as {version.parent}" in mtlcc("export", run.folder, "--out", version, fails=True)


def test_mismatched_saved_model_is_not_exported(parcel_export, run_with_other_weights, tmp_path, monkeypatch):
    def save_other_graph(run, directory):
        shutil.copytree(parcel_export[1], directory, ignore=shutil.ignore_patterns("assets.extra"))

    monkeypatch.setattr("mtlcc_keras.serving.export.save_graph", save_other_graph)
    with pytest.raises(InputError, match="probabilities differ"):
        export(run_with_other_weights, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def add_on_gpu(x):
    with tf.device("/GPU:0"):
        return x + 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (tf.function(lambda x: x + 1), []),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), ["the operation PyFunc"]),
        (tf.function(lambda x: x + 1, jit_compile=True), ["XLA"]),
        (add_on_gpu, ["the device /device:GPU:0"]),
    ],
)
def test_find_unsupported_ops_detects_python_xla_and_gpu(tmp_path, function, expected):
    module = tf.Module()
    module.serve = tf.function(lambda x: function(x), [tf.TensorSpec([None])], autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    assert find_unsupported_ops(tmp_path) == expected


def test_export_to_bucket(mtlcc, parcel_export):
    run, version = parcel_export
    out = as_path("ram://served/crops")
    assert export_module.add_version(version, out) == out / "1"
    assert "ram://served/crops/2" in mtlcc("export", run.folder, "--out", out)
    assert b'base_path: "ram://served/crops"' in (out / "2/assets.extra/models.config").read_bytes()
    weights = "variables/variables.data-00000-of-00001"
    assert (out / "1" / weights).read_bytes() == (version / weights).read_bytes()
    assert (out / "2/saved_model.pb").is_file()


def test_fingerprint_changes_with_in_memory_weights(parcel_export):
    run = load_run(parcel_export[0].folder)
    stored_id = make_stac_item(run, "crops", {})["id"]
    assert stored_id.endswith(load_run(run.folder).fingerprint[:12])
    weights = run.model.get_weights()
    run.model.set_weights([2 * array for array in weights])
    assert make_stac_item(run, "crops", {})["id"] != stored_id
    run.model.set_weights(weights)
    assert make_stac_item(run, "crops", {})["id"] == stored_id
