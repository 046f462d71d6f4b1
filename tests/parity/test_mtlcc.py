"""The original MTLCC's recorded outputs, through `import`, `prepare ijgi18` and `evaluate`."""

import configparser
import json
import shutil

import keras
import numpy as np
import pytest
import rasterio
import tensorflow as tf

from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.datasets.reader import MODEL_INPUTS, DatasetReader
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.runs.predictor import Predictor
from mtlcc_keras.runs.run import load_run
from mtlcc_keras.runs.tf1_import import map_original_weights, read_original


@pytest.fixture(scope="module")
def dataset(mtlcc, reference_dir, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ijgi18") / "dataset"
    mtlcc("prepare", "ijgi18", reference_dir / "ijgi18", "--out", output_directory)
    return output_directory


@pytest.fixture(scope="module")
def run(mtlcc, checkpoint, reference_dir, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("imported") / "run"
    mtlcc("import", checkpoint, "--classes", reference_dir / "ijgi18/classes.txt", "--out", output_directory)
    return load_run(output_directory)


@pytest.fixture(scope="module")
def expected(checkpoint):
    return dict(np.load(checkpoint / "expected.npz"))


@pytest.fixture(scope="module")
def batch(run, dataset, expected):
    """The recorded tiles, in the recorded order."""
    reader = DatasetReader(dataset, read_metadata(dataset), run.info.bands, run.info.classes, run.info.calendar)
    tiles = next(iter(reader.read_batches("test", str(expected["year"])).unbatch().padded_batch(1000)))
    ids = [int(tile_id) for tile_id in tiles["id"].numpy()]
    indices = [ids.index(tile_id) for tile_id in expected["tile_ids"]]
    return {name: tf.gather(value, indices) for name, value in tiles.items()}


def select_inputs(batch):
    return {name: batch[name] for name in MODEL_INPUTS}


def compute_original_channels(source_directory, year, tile_id):
    """Compute the original's network input `(dates, rows, columns, 15)` from a raw record, without the package.

    Only one checkpoint has recorded inputs. `tests/reference/README.md` specifies this computation.
    """
    config = configparser.ConfigParser()
    config.read(source_directory / "dataset.ini")
    path = source_directory / config[str(year)]["datadir"] / f"{tile_id}.tfrecord.gz"
    [record] = tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator()
    features = tf.train.Example.FromString(record).features.feature

    def decode_array(data_key, shape_key):
        values = np.frombuffer(features[data_key].bytes_list.value[0], "<i8")
        return values.reshape(features[shape_key].int64_list.value).astype(np.float32)

    band_groups = [decode_array(f"{name}/data", f"{name}/shape") * 1e-4 for name in ("x10", "x20", "x60")]
    shape = band_groups[0].shape[:-1]
    dates = [decode_array("dates/doy", "dates/shape") / 365, decode_array("dates/year", "dates/shape") - 2016]
    return np.concatenate(
        [tf.compat.v1.image.resize_bilinear(bands, shape[1:]) for bands in band_groups]
        + [np.broadcast_to(values[:, None, None, None], (*shape, 1)) for values in dates],
        axis=-1,
    )


def assert_sequences_close(actual, expected, lengths):
    """Compare at least one pair of padded sequences, each up to its positive length."""
    assert len(actual) == len(expected) == len(lengths) > 0
    for actual_sequence, expected_sequence, length in zip(actual, expected, lengths, strict=True):
        assert length > 0
        np.testing.assert_allclose(actual_sequence[:length], expected_sequence[:length], atol=1e-6)


def compute_layer_output(run, layer_name, batch):
    return keras.Model(run.model.input, run.model.get_layer(layer_name).output)(select_inputs(batch))


def test_inputs_match_original(run, batch, expected, reference_dir):
    lengths = expected["sequence_lengths"]
    np.testing.assert_array_equal(batch["label"] + 1, expected["labels"])
    np.testing.assert_array_equal((batch["dates"].numpy() > 0).sum(axis=1), lengths)
    expected_channels = [
        compute_original_channels(reference_dir / "ijgi18", expected["year"], tile_id)
        for tile_id in expected["tile_ids"]
    ]
    channels = compute_layer_output(run, "channels", batch)
    assert_sequences_close(channels, expected_channels, lengths)
    if "x" in expected:  # The recorded inputs of the first tiles also validate `compute_original_channels`.
        tile_count = len(expected["x"])
        for actual in (channels, expected_channels):
            assert_sequences_close(actual[:tile_count], expected["x"], lengths[:tile_count])


def test_states_and_logits_match_original(run, batch, expected):
    np.testing.assert_allclose(compute_layer_output(run, "states", batch), expected["final_states"], atol=2e-5)
    np.testing.assert_allclose(run.predictor(batch)["logits"], expected["logits"], atol=1e-4, rtol=0)


def test_winograd_logits_match_original(run, batch, expected, monkeypatch):
    """The recorded models have too few filters for `should_use_winograd`, so it is patched."""
    monkeypatch.setattr(
        "mtlcc_keras.layers.reflect_conv.should_use_winograd", lambda kernel: kernel.shape[:2] == (3, 3)
    )
    np.testing.assert_allclose(Predictor(run.model)(batch)["logits"], expected["logits"], atol=1e-4, rtol=0)


def test_evaluate_matches_recorded_scores(mtlcc, run, dataset, expected, tmp_path):
    mtlcc("evaluate", run.folder, dataset, "--season", expected["year"], "--geotiffs", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert metrics["overall_accuracy"] == pytest.approx(expected["overall_accuracy"], abs=1e-6)
    assert metrics["count"] == (expected["labels"] > 0).sum()
    assert len(expected["tile_ids"]) > 0
    for tile_id, scores in zip(expected["tile_ids"], expected["scores"], strict=True):
        with rasterio.open(tmp_path / f"confidences/{expected['year']}/{tile_id}.tif") as raster:
            np.testing.assert_allclose(np.moveaxis(raster.read(), 0, -1), scores, atol=5e-5)


def test_gradients_match_original(run, batch, expected):
    recorded = {name.removeprefix("grad/"): value for name, value in expected.items() if name.startswith("grad/")}
    if not recorded:
        pytest.skip("no gradients were recorded for this model")
    model = load_run(run.folder).model  # A copy, because training updates the batch norm statistics.
    weights = map_original_weights(model, run.info.recipe.settings)
    with tf.GradientTape() as tape:
        logits = model(select_inputs(batch), training=True)["logits"]
        loss = MaskedCrossEntropy()(batch["label"], logits)
    np.testing.assert_allclose(logits, expected["train_logits"], atol=2e-4)
    assert float(loss) == pytest.approx(expected["train_loss"], abs=1e-5)
    gradients = tape.gradient(loss, {name: weight.value for name, weight in weights.items() if weight.trainable})
    assert gradients.keys() == recorded.keys()
    for name, expected_gradient in recorded.items():
        actual_gradient = np.reshape(gradients[name], expected_gradient.shape)
        np.testing.assert_allclose(
            actual_gradient, expected_gradient, atol=1e-3 * np.abs(expected_gradient).max(), err_msg=name
        )


def test_settings_are_inferred_without_params_file(checkpoint, tmp_path):
    declared = read_original(checkpoint)
    for path in checkpoint.glob("model.ckpt*"):
        shutil.copy(path, tmp_path)
    assert read_original(tmp_path).assumed["activation"] == "leaky_relu"
    node = "class/LeakyRelu/Maximum" if declared.settings["activation"] == "leaky_relu" else "class/Relu"
    graph = tf.compat.v1.MetaGraphDef(graph_def={"node": [{"name": node}]})
    (tmp_path / "graph.meta").write_bytes(graph.SerializeToString())
    inferred = read_original(tmp_path)
    assert inferred.model == declared.model
    assert inferred.settings
    assert inferred.settings.items() <= declared.settings.items()
