import pytest

from mtlcc_keras import InputError, Recipe
from mtlcc_keras.models.registry import MODELS


def test_paper_recipe_has_the_published_settings():
    settings = dict(Recipe.named("convgru", "paper").settings)
    published = {"filters": 256, "sample_dates": 30, "epochs": 60, "batch_size": 32, "norm": "tile"}
    assert settings.items() >= (published | {"learning_rate": 0.01, "beta_2": 0.999, "epsilon": 0.9}).items()


@pytest.mark.parametrize(("typed", "kernel"), [("5", (5, 5)), ("(3, 5)", (3, 5)), ("1x3", (1, 3)), (7, (7, 7))])
def test_settings_are_parsed_from_text(typed, kernel):
    settings = Recipe.named("convgru", changes={"kernel_size": typed, "bidirectional": "False", "l2": "1e-4"}).settings
    assert (settings.kernel_size, settings.bidirectional, settings.l2) == (kernel, False, 1e-4)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("resnet", {}, "Choose from convgru"),
        ("convgru", {"filter": 8}, "Did you mean filters"),
        ("convgru", {"peephole": True}, "no setting 'peephole'"),
        ("convgru", {"kernel_size": 4}, "odd"),
        ("convgru", {"filters": "many"}, "filters=many"),
        ("convgru", {"learning_rate": "inf"}, "finite"),
        ("transformer", {"heads": 9, "width": 8}, "9 heads"),
    ],
)
def test_invalid_setting_error_names_it(model, changes, message):
    with pytest.raises(InputError, match=message):
        Recipe.named(model, changes=changes)


@pytest.mark.parametrize("model", MODELS)
def test_recipes_round_trip_through_json_and_are_in_the_help(mtlcc, model):
    recipe = Recipe.named(model, [*MODELS[model].recipes][-1])
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    assert model in mtlcc("train", "--help").replace("-\n", "-").replace(" ", "")
