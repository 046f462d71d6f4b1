"""The probe's outputs agree with the model's computation."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.analysis.context import build_untrained_model
from mtlcc_keras.analysis.probe import Probe
from mtlcc_keras.layers import ConvGRU, ConvLSTM
from mtlcc_keras.models.registry import MODELS
from mtlcc_keras.runs.predictor import run_inference
from tests.helpers.small_runs import make_example_batch, make_run_info

EXPECTED_STAGES = {
    "convgru": ["encoder 1", "head"],
    "convlstm": ["encoder 1", "head"],
    "tile-attention": ["embedding", "attention", "pooled", "head"],
    "transformer": ["embedding", "block 1", "pooled"],
    "lstm": ["lstm 1", "pooled"],
    "tempcnn": ["convolution 1", "convolution 2", "convolution 3", "dense"],
    "msresnet": ["stem", "residual blocks 1", "residual blocks 2", "residual blocks 3", "pooled"],
}
NETWORKS = [(name, "default") for name in MODELS if name != "random-forest"]
NETWORKS += [(name, "paper") for name in ("convgru", "transformer", "lstm")]

pytestmark = pytest.mark.usefixtures("eager_execution")


def build_model(name, recipe="default", **settings):
    keras.utils.set_random_seed(0)
    if recipe == "paper":
        settings = {"sample_dates": 6} | settings
    info = make_run_info(model=name, recipe=recipe, settings=settings)
    return info.recipe.build(info.spec)


def make_inputs(kind, example_count=1):
    """Return inputs with five dates, of which the second is missing and the last is padding."""
    batch = make_example_batch(kind, example_count, dates=5, pixels=(3, 4))
    batch["reflectance"][:, 1], batch["dates"][:, -1] = np.nan, 0
    return {name: array for name, array in batch.items() if name != "label"}


@pytest.mark.parametrize(("name", "recipe"), NETWORKS)
def test_gradients_agree_with_finite_differences(name, recipe):
    model, inputs = build_model(name, recipe), make_inputs(MODELS[name].kind)
    output = Probe(model, MODELS[name].stage_titles)(inputs)
    gradient = output.gradient[0]
    assert not gradient[[1, 4]].any()
    valid_indices = np.flatnonzero(np.broadcast_to(output.valid[0][..., None], gradient.shape))
    entries, step = np.random.default_rng(0).permutation(valid_indices)[:12], 4
    perturbations = step * np.eye(gradient.size, dtype=np.float32)[entries].reshape(-1, *gradient.shape)
    perturbed = {key: np.repeat(array, 2 * len(entries), axis=0) for key, array in inputs.items()}
    perturbed["reflectance"] += np.concatenate([perturbations, -perturbations])
    top_probability = (
        run_inference(model, perturbed)["probabilities"].numpy().max(axis=-1).reshape(2, len(entries), -1).astype(float)
    )
    baseline = output.probabilities[0].max(axis=-1).reshape(-1)
    slopes = np.array([top_probability[0] - baseline, baseline - top_probability[1]]).sum(axis=2) / step
    actual, tolerance = gradient.flat[entries], 0.05 * np.abs(slopes.mean(axis=0)).max()
    assert tolerance > 0
    # If a ReLU or a maximum switches within the step, the gradient matches only one of the one-sided differences.
    errors = np.abs([*slopes, slopes.mean(axis=0)] - actual)
    assert (errors.min(axis=0) < tolerance).all() and (errors[2] < tolerance).mean() > 0.6

    if name in EXPECTED_STAGES:
        assert [stage for stage in output.features if stage in EXPECTED_STAGES[name]] == EXPECTED_STAGES[name]
    assert {values.shape[:-1] for values in output.features.values()} == {output.probabilities.shape[:-1]}
    assert bool(output.attention) == (name in ("transformer", "duplo", "tile-attention"))
    for layer in output.attention.values():
        np.testing.assert_allclose([layer.received.sum(axis=1)[..., 0], layer.uniform.sum(axis=1)], 1, atol=1e-5)
        assert not layer.received[:, [1, 4]].any()


@pytest.mark.parametrize(
    ("name", "recipe", "settings"),
    [
        ("convgru", "paper", {"layers": 2}),
        ("convgru", "default", {"aggregation": "state", "bidirectional": False}),
        ("convlstm", "paper", {}),
    ],
)
def test_final_traced_states_reproduce_logits(name, recipe, settings):
    model, inputs = build_model(name, recipe, **settings), make_inputs("tiles", 2)
    inputs["reflectance"][0, 3, 0, 0] = np.nan
    final_states = []
    for signals in Probe(model, {})(inputs).cells.values():
        states = signals["memory" if name == "convlstm" else "state"]
        final_states += [states[:, date, :, :, direction] for direction, date in enumerate((-1, 0)[: states.shape[-2]])]
    head = keras.Model([model.get_layer("head_conv").input, model.output["observed"]], model.output["logits"])
    logits = head([np.concatenate(final_states, axis=-1), np.ones((2, 3, 4), bool)])
    np.testing.assert_allclose(logits, model(inputs)["logits"], atol=1e-5)


@pytest.mark.parametrize("layer_class", [ConvGRU, ConvLSTM])
def test_traced_gates_satisfy_cell_equations(layer_class):
    images, valid = np.random.default_rng(0).normal(size=(1, 3, 2, 2, 3)).astype("float32"), np.ones((1, 3, 2, 2), bool)
    layer = layer_class(2, norm="none")
    layer(images, valid)
    trace = {name: np.array(values)[..., 0, :] for name, values in layer.trace(images, valid).items()}
    current, previous = ({name: values[:, date] for name, values in trace.items()} for date in (2, 1))
    if layer_class is ConvGRU:
        state = current["update_gate"] * previous["state"] + (1 - current["update_gate"]) * current["candidate"]
        np.testing.assert_allclose(current["state"], state, atol=1e-6)
    else:
        memory = current["forget_gate"] * previous["memory"] + current["input_gate"] * current["candidate"]
        np.testing.assert_allclose(
            [current["memory"], current["output"]], [memory, current["output_gate"] * np.tanh(memory)], 1e-5
        )


def test_final_traced_lstm_outputs_match_layer_output():
    model, inputs = build_model("lstm"), make_inputs("parcels", 2)
    cells = Probe(model, {})(inputs).cells["lstm1"]
    final = keras.Model(model.input, model.get_layer("lstm1").output[0])(inputs)
    final_states = [cells["forward_output"][:, 3, 0], cells["backward_output"][:, 0, 0]]
    np.testing.assert_allclose(np.concatenate(final_states, axis=-1), final, atol=1e-6)
    assert np.isnan(cells["forward_output"][:, [1, 4]]).all()


def test_graph_mode_accepts_any_batch_size_and_date_count():
    model, inputs = build_model("transformer"), make_inputs("parcels", 2)
    stage_titles = MODELS["transformer"].stage_titles
    expected = Probe(model, stage_titles)(inputs)
    tf.config.run_functions_eagerly(False)
    sliced_inputs = {name: array[1:, :4] if array.ndim > 1 else array[1:] for name, array in inputs.items()}
    traced = Probe(model, stage_titles)(sliced_inputs)
    np.testing.assert_allclose(traced.gradient[0], expected.gradient[1, :4], rtol=1e-2, atol=1e-8)
    np.testing.assert_allclose(traced.features["block 1"][0], expected.features["block 1"][1], atol=1e-4)


def test_untrained_model_has_new_deterministic_weights():
    model = build_model("tempcnn")
    model.set_weights([weights + 1 for weights in model.get_weights()])
    trained, first, second = (
        variant.get_layer("conv1").kernel.numpy()
        for variant in (model, build_untrained_model(model), build_untrained_model(model))
    )
    np.testing.assert_array_equal(first, second)
    assert abs(first.mean()) < 0.1 < trained.mean()


def test_attention_matrices_match_each_ensemble_layer():
    model, inputs = build_model("transformer", members=2, layers=2), make_inputs("parcels", 2)
    attention = Probe(model, {})(inputs).attention
    assert list(attention) == [f"member {member}, layer {layer}" for member in (1, 2) for layer in (1, 2)]
    weights = keras.Model(model.input, model.get_layer("member2_block1_attention").output[1])(inputs).numpy()[1]
    layer_attention, valid_indices = attention["member 2, layer 1"], [0, 2, 3]
    np.testing.assert_allclose(
        layer_attention.compute_date_matrices(1)[:, valid_indices], weights[:, valid_indices], atol=1e-6
    )
    np.testing.assert_allclose(layer_attention.received[1].T, weights[:, valid_indices].mean(axis=1), atol=1e-6)


def test_attention_on_repeated_steps_is_summed_per_date():
    model, inputs = build_model("transformer", "paper", sample_dates=5), make_inputs("parcels")
    [layer_attention] = Probe(model, {})(inputs).attention.values()
    weights = keras.Model(model.input, model.get_layer("block1_attention").output[1])(inputs).numpy()[0]
    # Five steps over three valid dates read the first once and the others twice.
    np.testing.assert_allclose(layer_attention.uniform[0], [0.2, 0, 0.4, 0.4, 0], atol=1e-6)
    np.testing.assert_allclose(
        layer_attention.compute_date_matrices(0)[:, 0, 3], weights[:, 0, 3:].sum(axis=-1), atol=1e-6
    )
