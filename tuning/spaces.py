"""The search space of each model, from the ranges in its registry entry."""

from collections.abc import Collection, Mapping

from mtlcc_keras.models.registry import Recipe
from tuning.ranges import Range, Value, read_range

Space = dict[str, Range]


def search_space(model: str, recipe: str = "default") -> Space:
    """Return the settings that `tune` searches, with their ranges.

    Args:
        model: A model's name.
        recipe: `"default"`, whose ranges lie around its own values, or `"paper"`, whose ranges are the papers'.

    Returns:
        A `Choices` or `Between` for each setting.

    Raises:
        InputError: If there is no such model or recipe.

    Example:
        ```python
        print(tuning.search_space("transformer")["width"])
        ```
    """
    base = Recipe.named(model, recipe)
    ranges = base.definition.search_ranges.get(base.name, {})
    return {name: read_range(base, name, text) for name, text in ranges.items()}


def has_effect(name: str, recipe: Recipe, searched: Collection[str] = ()) -> bool:
    """Return whether a setting has an effect beside the recipe's others, of which the `searched` may have any value."""
    return recipe.definition.is_searchable(name, recipe.settings, set(searched))


def select_effective_values(values: Mapping[str, Value], recipe: Recipe) -> dict[str, Value]:
    """Return those `values` that have an effect when all are applied to `recipe`."""
    changed = recipe.changed(values)
    return {name: value for name, value in values.items() if has_effect(name, changed)}
