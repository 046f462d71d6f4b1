import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.ensemble import RandomForestClassifier

from mtlcc_keras.layers import (
    BandRatios,
    BatchNorm,
    BidirectionalLSTM,
    DecisionForest,
    Dropout,
    EvenlySpacedDates,
    InterpolatedDates,
    SequenceGRU,
    SeriesMixup,
    SpectralIndices,
    StepDense,
    ValidBatchNorm,
)
from mtlcc_keras.layers.base import use_cpu_routes
from mtlcc_keras.models.random_forest import fit_random_forest
from tests.helpers.small_runs import make_run_info


def assert_layers_equivalent(layer, keras_layer, **arguments):
    """Assert equal outputs, gradients and updated weights, starting from the same random weights."""
    rng = np.random.default_rng(0)
    series = tf.constant(rng.normal(2, 1, (3, 4, 2)), "float32")
    for candidate in (layer, keras_layer):
        candidate.build(series.shape)
    assert [variable.shape for variable in layer.variables] == [variable.shape for variable in keras_layer.variables]
    weights = [rng.uniform(-1, 1, weight.shape) for weight in keras_layer.weights]

    def compute_results(candidate):
        candidate.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(series)
            outputs = keras.tree.flatten(candidate(series, **arguments))
            losses = [tf.sin(3 * output) for output in outputs]
        return [*outputs, *tape.gradient(losses, [series, *candidate.trainable_weights]), *candidate.get_weights()]

    for actual, expected in zip(compute_results(layer), compute_results(keras_layer), strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(actual), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("masked", "sequences", "purpose"), [(0, 1, None), (1, 0, None), (1, 1, "outputs")])
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_lstm_matches_keras(masked, sequences, purpose):
    options = {"units": 3, "use_bias": bool(masked), "return_sequences": bool(sequences)}
    keras_layer = keras.layers.Bidirectional(keras.layers.LSTM(**options, return_state=True, use_cudnn=False))
    mask = tf.constant([[1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]]) > 0 if masked else None
    with use_cpu_routes(purpose):
        assert_layers_equivalent(BidirectionalLSTM(**options), keras_layer, mask=mask)


def test_gru_matches_keras():
    assert_layers_equivalent(SequenceGRU(3), keras.layers.GRU(3, return_sequences=True, use_cudnn=False))


def test_batch_norm_training_matches_keras():
    assert_layers_equivalent(BatchNorm(momentum=0.9), keras.layers.BatchNormalization(momentum=0.9), training=True)


def copy_from_config(layer):
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("merge_mode", ["sum", "ave", "mul", None])
def test_lstm_merge_mode_matches_keras(merge_mode, return_sequences):
    lstm = keras.layers.LSTM(3, return_sequences=return_sequences, return_state=True, use_cudnn=False)
    layer = BidirectionalLSTM(3, return_sequences=return_sequences, merge_mode=merge_mode)
    assert_layers_equivalent(copy_from_config(layer), keras.layers.Bidirectional(lstm, merge_mode=merge_mode))


@pytest.mark.parametrize("name", ["backward_layer", "weights", "dropout"])
def test_lstm_rejects_unsupported_arguments(name):
    with pytest.raises(ValueError, match=name):
        BidirectionalLSTM(3, **{name: 0.5})


@pytest.mark.parametrize(
    "options",
    [
        {"go_backwards": True},
        {"activation": "relu"},
        {"recurrent_activation": "tanh"},
        {"dropout": 0.5, "seed": 1},
        {"recurrent_dropout": 0.5, "seed": 1},
        {"use_bias": False},
        {"reset_after": False},
        {"return_state": True},
    ],
    ids=str,
)
def test_gru_arguments_match_keras(options):
    keras_layer = keras.layers.GRU(3, return_sequences=True, use_cudnn=False, **options)
    assert_layers_equivalent(copy_from_config(SequenceGRU(3, **options)), keras_layer, training=True)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_gru_mask_and_state_match_keras():
    layer, keras_layer = SequenceGRU(3, stateful=True), keras.layers.GRU(3, return_sequences=True, stateful=True)
    assert_layers_equivalent(layer, keras_layer)
    np.testing.assert_allclose(layer.states[0], keras_layer.states[0], atol=1e-6)
    mask = tf.constant([[1, 0, 1, 0], [0, 1, 1, 1], [1, 1, 1, 1]]) > 0
    assert_layers_equivalent(SequenceGRU(3), keras.layers.GRU(3, return_sequences=True, use_cudnn=False), mask=mask)


@pytest.mark.parametrize("options", [{"rate": 0.5, "noise_shape": (None, 1, 2)}, {"rate": 0.999}], ids=str)
def test_dropout_arguments_match_keras(options):
    layer = copy_from_config(Dropout(**options, seed=1))
    assert_layers_equivalent(layer, keras.layers.Dropout(**options, seed=1), training=True)


@pytest.mark.parametrize("options", [{"activation": "relu"}, {"activation": "glu", "use_bias": False}], ids=str)
def test_step_dense_arguments_match_keras(options):
    assert_layers_equivalent(copy_from_config(StepDense(4, **options)), keras.layers.Dense(4, **options))


@pytest.mark.parametrize(
    "options",
    [{"axis": 1}, {"axis": 1, "synchronized": True}, {"center": False}, {"scale": False}, {"epsilon": 0.5}],
    ids=str,
)
def test_batch_norm_arguments_match_keras(options):
    keras_layer = keras.layers.BatchNormalization(**options)
    assert_layers_equivalent(copy_from_config(BatchNorm(**options)), keras_layer, training=True)
    series = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32")
    valid = np.arange(12).reshape(3, 4) % 5 > 0
    expected = keras.layers.BatchNormalization(**options)(series, mask=valid, training=True)
    np.testing.assert_allclose(ValidBatchNorm(**options)(series, valid, training=True), expected, atol=1e-4)


def test_mixup_skips_an_unobserved_partner():
    series, days = np.array([[0, 0], [5, 7], [1, 1]], "f")[..., None], np.array([[0, 0], [0, 10], [0, 10]], "f")
    mixed, fraction = SeriesMixup(0.5)(series, days, series[..., 0] > 0, training=True)
    np.testing.assert_array_equal(mixed[1], series[1])
    assert fraction[1] == 0 < fraction[2]


def test_interpolation_matches_numpy():
    rng = np.random.default_rng(0)
    series, days = rng.normal(size=(6, 9, 1)).astype("f"), np.sort(rng.choice(100, (6, 9), False)).astype("f")
    valid = rng.random((6, 9)) < 0.6
    valid[0] = np.arange(9) == 4
    filled = InterpolatedDates(0, 99, 34)(series, days, valid)
    for row in range(6):
        expected = np.interp(np.linspace(0, 99, 34), days[row, valid[row]], series[row, valid[row], 0])
        np.testing.assert_allclose(filled[row, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "expected_indices"), [(3, [1, 4, 6]), (5, [1, 2, 4, 5, 6]), (8, [1, 2, 2, 4, 4, 5, 5, 6])]
)
def test_evenly_spaced_dates_span_valid_dates(steps, expected_indices):
    series, valid = np.arange(8, dtype="f").reshape(1, 8, 1), np.isin(np.arange(8), [1, 2, 4, 5, 6])[None]
    assert np.ravel(EvenlySpacedDates(steps)(series, valid)).tolist() == expected_indices


def test_mixup_blends_series_by_the_returned_fraction():
    series = np.array([[0, 0, 0], [1, 3, 9]], "f")[..., None]
    days, valid = np.array([[0, 5, 10], [0, 10, 0]], "f"), np.array([[1, 1, 1], [1, 1, 0]], bool)
    mixed, fraction = SeriesMixup(0.5)(series, days, valid, training=True)
    np.testing.assert_allclose(mixed[0, :, 0], fraction[0] * [1, 2, 3], rtol=1e-5)


def test_ratios_are_present_where_both_bands_are():
    values, present = BandRatios([0, 1, 2], [1, 1, 1])(np.array([[2, 0, -5]], "f"), np.array([[1, 0, 1]], bool))
    assert values.numpy().tolist() == [[2, 0, -5, 0.5, 0.5, 0]]
    assert present.numpy().tolist() == [[True, False, True, False, True, False]]


def test_spectral_indices_match_known_values():
    bands = {"B02": 500, "B03": 800, "B04": 1000, "B05": 2000, "B06": 3000, "B07": 3500, "B08": 4000, "B11": 1000}
    values = SpectralIndices(list(bands))(np.array([list(bands.values())], "f"))
    np.testing.assert_allclose(values[0, 8:], [0.6, 0.75 / 1.625, 0.375, (1.25**2 / 2) ** 0.5, 0.6], rtol=1e-5)
    assert SpectralIndices(["B04", "B08", "NIR"])(np.zeros((1, 3), "f")).numpy().tolist() == [[0, 0, 0, 0]]


def test_decision_forest_matches_scikit_learn():
    rng = np.random.default_rng(0)
    # Adjacent float32 values give thresholds that float32 cannot represent.
    features = np.float32(1000) + rng.integers(0, 6, (300, 5)).astype("f") * np.spacing(np.float32(1000))
    labels = rng.choice([0, 2, 3], 300)
    forest = RandomForestClassifier(20, min_samples_leaf=2, random_state=0).fit(features[:200], labels[:200])
    layer = DecisionForest.from_trees([tree.tree_ for tree in forest.estimators_], forest.classes_, 4, "forest")
    np.testing.assert_allclose(np.exp(layer(features)), np.insert(forest.predict_proba(features), 1, 0, 1), atol=1e-5)


def test_paper_forest_limits_examples_per_class():
    info = make_run_info("parcels", model="random-forest", recipe="paper", settings={"trees": 50})
    feature_model = info.recipe.build(info.spec)
    features = np.zeros((4500, feature_model.output["features"].shape[1]), "f")
    model = fit_random_forest(feature_model, features, np.repeat([0, 1], [4000, 500]), 2, info.recipe.settings, seed=0)
    np.testing.assert_allclose(np.exp(model.get_layer("forest")(features[:1])), 0.5, atol=0.02)


def test_tempcnn_applies_dropout_setting():
    info = make_run_info("parcels", model="tempcnn", recipe="paper", settings={"dropout": 0.125})
    layers = info.recipe.build(info.spec).layers
    assert [layer.rate for layer in layers if isinstance(layer, keras.layers.Dropout)] == [0.125] * 4
