"""From the options of `tune` to what is searched. They are all validated here, before anything is written."""

import typing
import warnings
from collections.abc import Mapping, Sequence

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.training.fine_tuning import make_fine_tuning_recipe
from mtlcc_keras.training.plan import RunPlan
from tuning.ranges import Choices, Range, Value, read_range
from tuning.spaces import Space, has_effect, search_space
from tuning.state import Method, Setup

Ranges = Mapping[str, Range | str | Sequence[Value]]

_MIN_RELIABLE_LABEL_COUNT = 50


def plan_search(plan: RunPlan, method: str | None, pinned: Mapping[str, object], ranges: Ranges) -> Setup:
    """`plan` is that of the recipe's own trial, with the `pinned` settings applied."""
    recipe = plan.recipe
    has_epochs = hasattr(recipe.settings, "epochs")
    method = method or ("hyperband" if has_epochs else "bayesian")
    if method not in typing.get_args(Method):
        raise InputError(f"There is no method {method!r}. Choose from {format_list(typing.get_args(Method))}.")
    if method == "hyperband" and (not has_epochs or "epochs" in ranges):
        reason = "they cannot have a range in `ranges`" if has_epochs else f"{recipe.model} has none"
        raise InputError(f'Hyperband chooses the epochs, and {reason}. Use `method="bayesian"` or random.')
    for name, own in Recipe.named(recipe.model, recipe.name).settings:
        if own is not None and getattr(recipe.settings, name) is None:
            raise InputError(f"A TOML file cannot hold {name}=None. Give it a value, or leave it out.")
    return Setup.model_validate(
        {
            "recipe": recipe,
            "method": method,
            "space": resolve_search_space(plan, pinned, ranges),
            "seed": plan.info.seed,
            "datasets": plan.info.datasets,
            "init": plan.info.init,
            "held_out": plan.info.held_out,
        }
    )


def resolve_search_space(plan: RunPlan, pinned: Mapping[str, object], ranges: Ranges) -> Space:
    recipe = plan.recipe
    if both := pinned.keys() & ranges.keys():
        raise InputError(f"{format_list(sorted(both))} has both a fixed value and a range. Leave one of them out.")
    space = {name: values for name, values in search_space(recipe.model, recipe.name).items() if name not in pinned}
    space |= {name: read_range(recipe, name, given) for name, given in ranges.items()}
    effective = {
        name: space[name] for name in space if has_effect(name, recipe, space) and _is_tunable(name, space, plan)
    }
    if ineffective := ranges.keys() - effective.keys():
        cause = "beside the other settings, or is fixed by `init`" if plan.init else "beside the other settings"
        raise InputError(f"{format_list(sorted(ineffective))} has no effect {cause}. Leave its range out.")
    if not effective:
        raise InputError(f"Nothing of {recipe.model} is left to search. Fix fewer settings, or add `ranges`.")
    return effective


def _is_tunable(name: str, space: Space, plan: RunPlan) -> bool:
    """In fine-tuning, the shape of the weights is given."""
    if plan.init is None:
        return True
    values = space[name]
    try:
        for value in values.values if isinstance(values, Choices) else (values.low, values.high):
            make_fine_tuning_recipe(plan.init, None, plan.recipe.name, {name: value})
    except InputError:
        return False
    return True


def count_validation_labels(plan: RunPlan) -> int:
    """Return the number of validation labels. Raises `InputError` if kappa is undefined on them."""
    labeled = [
        (crop.key, count)
        for metadata in plan.datasets.values()
        for counts in metadata.splits["validation"].exclude_seasons(plan.info.held_out).labels.values()
        for crop, count in zip(metadata.classes, counts, strict=True)
        if count
    ]
    labels = sum(count for _, count in labeled)
    found = f"The validation split of {format_list(plan.datasets)} has"
    advice = "Prepare the data with a larger validation share (`split`)."
    if len({key for key, _ in labeled}) < 2:
        raise InputError(f"{found} labels of one class at most, and kappa needs two. {advice}")
    if labels < _MIN_RELIABLE_LABEL_COUNT:
        warnings.warn(f"{found} only {labels} labels, so luck will decide which trial is best. {advice}", stacklevel=3)
    return labels
