import functools

import keras
import numpy as np
import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.datasets.reader import MODEL_INPUTS
from mtlcc_keras.models.random_forest import fit_random_forest
from mtlcc_keras.models.registry import MODELS, Recipe
from mtlcc_keras.runs.info import ModelOrigin
from mtlcc_keras.runs.model import make_trainable
from mtlcc_keras.runs.optimizer import make_optimizer
from mtlcc_keras.training.data import TrainingData, make_training_batches
from mtlcc_keras.training.plan import plan_run
from tests.helpers.small_runs import (
    SMALL_SETTINGS,
    make_compiled_step,
    make_example_batch,
    make_run_info,
    write_small_dataset,
)
from tuning import Between, Choices, search_space
from tuning.ranges import get_setting_value, read_range
from tuning.spaces import has_effect

EVERY_SPACE = pytest.mark.parametrize(("model", "recipe"), [(m, r) for m in MODELS for r in MODELS[m].recipes])
# The original's grid lacks its own 500 trees, and no log scale holds DuPLO's l2 of 0.
OUT_OF_RANGE = {("random-forest", "paper", "trees"), ("duplo", "paper", "l2")}
OPTIMIZER_SETTINGS = {"learning_rate", "warmup_steps", "weight_decay", "l2"}


def get_bounds(values):
    return (values.values[0], values.values[-1]) if isinstance(values, Choices) else (values.low, values.high)


@EVERY_SPACE
def test_space_is_valid_and_contains_the_recipe(model, recipe):
    resolved, space = Recipe.named(model, recipe), search_space(model, recipe)
    assert space.keys() & {"width", "filters", "trees"}
    for name, values in space.items():
        assert read_range(resolved, name, values) == values
        assert values.encode(get_setting_value(resolved, name)) is not None or (model, recipe, name) in OUT_OF_RANGE, (
            name
        )


def test_paper_ranges_match_the_original_search():
    for model in ("lstm", "tempcnn", "msresnet"):
        space = search_space(model, "paper")
        assert (str(space["learning_rate"]), str(space["l2"])) == ("1e-08:0.1:log", "1e-12:0.1:log")
    space = search_space("transformer", "paper")
    assert "learning_rate" not in space and space["warmup_steps"].values == (10, 100, 1000)


@functools.cache
def compute_trained_weights(recipe):
    """The real optimizer and step on a model of one layer."""
    settings, batch = recipe.settings, make_example_batch("parcels")
    inputs = {
        name: keras.Input(batch[name].shape[1:], dtype=batch[name].dtype.name, name=name) for name in MODEL_INPUTS
    }
    mean = keras.ops.mean(inputs["reflectance"], axis=1) / 3000
    logits = keras.layers.Dense(3, kernel_initializer=keras.initializers.Constant(1e-6))(mean)
    model = keras.Model(
        inputs, {"logits": logits, "observed": (inputs["season_year"] > 0) & (inputs["dates"][:, 0] > 0)}
    )
    model = make_trainable(model, ModelOrigin(info=make_run_info("parcels", model="tempcnn")))
    step = make_compiled_step(model, make_optimizer(settings, 10)).python_function
    for _ in range(2):
        step(batch)
    return model.get_weights()[0].tobytes()


@functools.cache
def serialize_layers(recipe):
    keras.utils.clear_session(free_memory=False)
    with keras.StatelessScope(initialize_variables=False):
        return recipe.build(make_run_info(recipe.definition.kind).spec).to_json()


@functools.cache
def build_feature_model():
    return Recipe.named("random-forest").build(make_run_info("parcels").spec)


@functools.cache
def fit_trees(recipe):
    features = build_feature_model()
    rng = np.random.default_rng(0)
    examples = rng.random((200, features.output["features"].shape[1]), np.float32)
    forest = fit_random_forest(features, examples, rng.integers(0, 3, 200), 3, recipe.settings, seed=0)
    return [weight.tobytes() for weight in forest.get_weights()]


@EVERY_SPACE
def test_every_searched_setting_has_an_effect(model, recipe):
    small = Recipe.named(model, recipe, SMALL_SETTINGS[model] | ({"layers": 2} if model == "lstm" else {}))
    for name, values in search_space(model, recipe).items():
        if name == "date_dropout":
            continue  # It is no part of any model, and has the test below.
        effect = (
            fit_trees
            if model == "random-forest"
            else compute_trained_weights
            if name in OPTIMIZER_SETTINGS
            else serialize_layers
        )
        low, high = get_bounds(values)
        other = small.changed({name: high if get_setting_value(small, name) == low or name == "l2" else low})
        assert effect(other) != effect(small), name


def test_date_dropout_has_an_effect(tmp_path):
    dataset = write_small_dataset(tmp_path / "dataset", "parcels")
    dates = []
    for rate in get_bounds(search_space("lstm")["date_dropout"]):
        plan = plan_run(dataset, model="lstm", settings={"date_dropout": rate, "epochs": 3})
        batches = make_training_batches(TrainingData(plan), plan.recipe.settings, steps_per_epoch=1)
        dates.append(sum(np.count_nonzero(batch["dates"]) for batch in batches))
    assert dates[0] > dates[1]


def test_dropout_of_a_single_lstm_layer_has_no_effect():
    single = Recipe.named("lstm", changes={"width": 4, "layers": 1})
    assert serialize_layers(single) == serialize_layers(single.changed({"dropout": 0.5}))
    assert not has_effect("dropout", single) and has_effect("dropout", single, searched=["layers"])


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("filters", "[16, 32,32]", Choices(values=(16, 32))),
        ("kernel_size", [3, "3x5"], Choices(values=(3, "3x5"))),
        ("bidirectional", "yes,no", Choices(values=(True, False))),
        ("flips", "0:1", Between(low=0.0, high=1.0)),
        ("layers", "1:3", Between(low=1, high=3)),
        ("learning_rate", "1e-4 : 1e-2 : log", Between(low=1e-4, high=1e-2, log=True)),
    ],
)
def test_user_range_takes_the_type_of_its_setting(name, given, expected):
    assert str(read_range(Recipe.named("convgru"), name, given)) == str(expected)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("filters", "64", "changes|settings|--set"),
        ("filters", "64:16", "not a range"),
        ("filters", "16:64:8", "not a range"),
        ("dropout", "0:0.5:log", "LOW above 0"),
        ("norm", "tile:pixel", "not a range"),
        ("dropout", "0:2", "dropout=2"),
        ("filter", "16,32", "Did you mean filters"),
    ],
)
def test_invalid_range_is_refused(name, given, message):
    with pytest.raises(InputError, match=message):
        read_range(Recipe.named("convgru"), name, given)
