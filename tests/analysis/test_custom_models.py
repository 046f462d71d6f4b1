"""`explain` on architectures whose only known layer name is `observations`."""

import keras
import numpy as np
import pytest

import mtlcc_keras
from mtlcc_keras import layers
from mtlcc_keras.analysis.context import build_untrained_model
from mtlcc_keras.analysis.probe import Probe
from mtlcc_keras.models.inputs import build_inputs
from tests.helpers.small_runs import make_example_batch, make_run_info, write_small_dataset

pytestmark = pytest.mark.usefixtures("eager_execution")


def build_custom_model(encode, kind="parcels"):
    """`encode(scaled, inputs)` returns the features for the classifier."""
    info = make_run_info(kind, model="convgru" if kind == "tiles" else "tempcnn")
    inputs = build_inputs(info.spec, info.recipe.settings, (4, 6) if kind == "tiles" else ())
    scaled = keras.layers.Rescaling(1e-3, name="input_scaling")(inputs.values)
    logits = keras.layers.Dense(3)(encode(scaled, inputs))
    return inputs.build_model("custom", logits=logits)


def encode_with_masked_lstm(scaled, inputs):
    return keras.layers.LSTM(4, name="lstm")(scaled, mask=inputs.valid)


def encode_with_self_attention(scaled, inputs):
    attended, _ = layers.SelfAttention(2, name="attention")(scaled, inputs.valid)
    return keras.layers.Bidirectional(keras.layers.GRU(4), name="recurrent")(attended, mask=inputs.valid)


def encode_with_two_resamplers(scaled, inputs):
    branches = []
    for name, step_count in (("short", 3), ("long", 7)):
        steps = layers.InterpolatedDates(0, 365, step_count)(series=scaled, days=inputs.days, valid=inputs.valid)
        branches.append(layers.SoftAttention(name=name)(steps)[0])
    return keras.layers.Concatenate()(branches)


def encode_with_strides(scaled, inputs):
    steps = keras.layers.Conv1D(4, 3, strides=2, padding="same")(scaled)
    return layers.SoftAttention()(keras.layers.GRU(4, return_sequences=True)(steps))[0]


def encode_with_pooled_steps(scaled, inputs):
    steps = layers.EvenlySpacedDates(10)(scaled, inputs.valid)
    return keras.layers.GRU(4)(keras.layers.MaxPooling1D(2)(steps))


def encode_with_initial_state(scaled, inputs):
    return keras.layers.GRU(4)(scaled, initial_state=keras.ops.mean(scaled, axis=1))


def encode_with_nested_model(scaled, inputs):
    attended = keras.layers.MultiHeadAttention(2, 2)(scaled, scaled)
    return keras.Sequential([keras.layers.Dense(4), keras.layers.GRU(4)])(attended)


def encode_with_keras_conv_lstm(scaled, inputs):
    return keras.layers.Bidirectional(keras.layers.ConvLSTM2D(2, 1))(scaled)


@pytest.mark.parametrize(
    ("encode", "kind", "expected_attention", "expected_cells"),
    [
        (encode_with_masked_lstm, "parcels", set(), {"lstm"}),
        (encode_with_self_attention, "parcels", {"attention"}, {"recurrent"}),
        (encode_with_two_resamplers, "parcels", {"short", "long"}, set()),
        (encode_with_strides, "parcels", set(), set()),
        (encode_with_pooled_steps, "parcels", set(), set()),
        (encode_with_initial_state, "parcels", set(), set()),
        (encode_with_nested_model, "parcels", set(), set()),
        (encode_with_keras_conv_lstm, "tiles", set(), set()),
    ],
)
def test_probe_omits_layers_that_cannot_be_mapped_to_dates(encode, kind, expected_attention, expected_cells):
    batch = make_example_batch(kind)
    output = Probe(build_custom_model(encode, kind), {"input_scaling": "input"})(batch)
    assert (set(output.attention), set(output.cells)) == (expected_attention, expected_cells)
    assert list(output.features) == ["input", "logits"]
    assert output.gradient.shape == batch["reflectance"].shape
    assert output.gradient.any()
    for attention in output.attention.values():
        np.testing.assert_allclose(attention.received.sum(axis=1), 1, atol=1e-5)


def test_probe_has_no_gradient_for_non_differentiable_model():
    model = build_custom_model(lambda scaled, inputs: keras.ops.stop_gradient(keras.ops.mean(scaled, axis=1)))
    assert Probe(model, {})(make_example_batch("parcels")).gradient is None


def test_untrained_model_keeps_adapted_normalization():
    normalization = keras.layers.Normalization(name="normalization")
    model = build_custom_model(lambda scaled, inputs: normalization(keras.ops.mean(scaled, axis=1)))
    values = np.random.default_rng(0).normal(5, 2, (20, 4)).astype(np.float32)
    normalization.adapt(values)
    np.testing.assert_allclose(build_untrained_model(model).get_layer("normalization")(values), normalization(values))


def test_explain_writes_only_applicable_figures(tmp_path):
    def build_logits(inputs):
        features = encode_with_self_attention(inputs.scale_bands(), inputs)
        return keras.layers.Dense(inputs.spec.class_count)(features)

    dataset = write_small_dataset(tmp_path / "dataset", "parcels")
    run_directory = tmp_path / "run"
    mtlcc_keras.save_run(mtlcc_keras.build_model(build_logits, dataset), dataset, run_directory)
    options = {"examples": "test0", "cloud_rule": "B02>2500", "embeddings": "pca"}
    result = mtlcc_keras.explain(run_directory, dataset, tmp_path / "explanation", **options)
    example_figures = ("example1", "example1_attention", "example1_matrices_attention")
    assert result.figures == (*example_figures, "season", "clouds", "features_pca")
    assert {cell.layer for cell in result.clouds.cells} == {"recurrent"}
    assert set(np.load(tmp_path / "explanation/arrays/features.npz")) == {"label", "input", "logits"}
