"""The demo pipeline and the SavedModel that it exports."""

import json
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_serving.apis import prediction_log_pb2

CLIENT_SCRIPT = """
import pathlib, sys
sys.modules["mtlcc_keras"] = sys.modules["tfds_builders"] = None
import numpy as np, rasterio, tensorflow as tf
demo = pathlib.Path(sys.argv[1])
scenes = sorted(demo.glob("scenes/*.tif"))
outputs = tf.saved_model.load(str(demo / "serving/1")).signatures["serving_default"](
    reflectance=np.stack([rasterio.open(scene).read().transpose(1, 2, 0) for scene in scenes])[None].astype("float32"),
    dates=np.array([[int(scene.stem[-8:]) for scene in scenes]], "int32"),
    season_year=np.array([2024], "int32"),
)
np.save(demo / "served.npy", outputs["class_id"][0])
"""


@pytest.fixture(scope="module")
def demo_directory(mtlcc, tmp_path_factory):
    """The output of the demo with half of its epochs. `.ci/run` runs all epochs."""
    directory = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfds_builders.demo.pipeline._EPOCHS", 20)
        mtlcc("demo", "--out", directory)
    return directory


def test_demo_is_accurate_and_marked_as_simulated(mtlcc, demo_directory):
    metrics = json.loads((demo_directory / "evaluation/metrics.json").read_text())
    assert metrics["overall_accuracy"] > max(0.85, metrics["largest_class_share"] + 0.4)
    assert (demo_directory / "map.png").read_bytes().startswith(b"\x89PNG")
    assert "simulated" in (demo_directory / "evaluation/report.html").read_text()
    for name in ("scenes", "dataset", "run"):
        assert "simulated" in mtlcc("info", demo_directory / name).lower()


def test_demo_writes_an_explanation(demo_directory):
    result = json.loads((demo_directory / "explanation/explanation.json").read_text())
    assert result["simulated"]
    assert "simulated" in (demo_directory / "explanation/explanation.html").read_text()
    [gradient] = result["clouds"]["shares"]
    assert gradient["ratio"] < 1
    assert gradient["ratio"] != gradient["untrained"]
    assert abs(result["clouds"]["cells"][0]["correlation"]) > 0.5
    cell = result["clouds"]["cells"][0]["cell"]
    assert (
        (demo_directory / f"explanation/figures/example1_encoder1_cell{cell}.png").read_bytes().startswith(b"\x89PNG")
    )


def test_saved_model_reproduces_the_map_without_this_package(demo_directory):
    subprocess.run([sys.executable, "-c", CLIENT_SCRIPT, demo_directory], check=True)
    with rasterio.open(demo_directory / "map.tif") as crop_map:
        np.testing.assert_array_equal(np.load(demo_directory / "served.npy"), crop_map.read(1))


def test_plain_tfds_opens_the_dataset_without_the_network(demo_directory):
    assert tfds.core.utils.gcs_utils._is_gcs_disabled
    builder = tfds.builder_from_directory(demo_directory / "dataset")
    assert set(builder.info.splits) == {"train", "validation", "test"}
    assert builder.info.metadata["classes"][0] == {"id": 115, "name": "winter wheat"}
    tile = next(iter(builder.as_dataset(split="test")))
    assert (tile["reflectance"].shape, tile["reflectance"].dtype) == ((14, 24, 24, 6), tf.uint16)


def test_warmup_request_runs_and_xla_is_not_required(demo_directory):
    directory = demo_directory / "serving/1"
    [record] = tf.data.TFRecordDataset(directory / "assets.extra/tf_serving_warmup_requests").as_numpy_iterator()
    request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
    serve = tf.saved_model.load(str(directory)).signatures[request.model_spec.signature_name]
    inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
    assert (serve(**inputs)["class_id"].numpy() > 0).all()
    assert b"_XlaMustCompile" not in (directory / "saved_model.pb").read_bytes()
    with pytest.raises((TypeError, tf.errors.InvalidArgumentError)):
        serve(**inputs | {"reflectance": inputs["reflectance"][..., :1]})


def test_cli_import_loads_no_heavy_library():
    script = "import sys, mtlcc_keras.cli.main; print({'numpy', 'tensorflow', 'keras', 'rasterio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
