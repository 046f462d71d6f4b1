"""All models by name, and a model's name with its settings."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

import keras
import pydantic

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.records import Kind, Record
from mtlcc_keras.models.custom import CUSTOM_PARCELS, CUSTOM_TILES, build_custom_model
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec, RecipeName
from mtlcc_keras.models.duplo import DUPLO
from mtlcc_keras.models.inputs import BuildFunction
from mtlcc_keras.models.lstm import LSTM
from mtlcc_keras.models.msresnet import MSRESNET
from mtlcc_keras.models.mtlcc import CONVGRU, CONVLSTM
from mtlcc_keras.models.random_forest import RANDOM_FOREST
from mtlcc_keras.models.settings import Settings
from mtlcc_keras.models.tempcnn import TEMPCNN
from mtlcc_keras.models.tile_attention import TILE_ATTENTION
from mtlcc_keras.models.transformer import TRANSFORMER

MODELS: dict[str, ModelDefinition] = {
    "convgru": CONVGRU,
    "convlstm": CONVLSTM,
    "tile-attention": TILE_ATTENTION,
    "transformer": TRANSFORMER,
    "lstm": LSTM,
    "tempcnn": TEMPCNN,
    "msresnet": MSRESNET,
    "duplo": DUPLO,
    "random-forest": RANDOM_FOREST,
}
DEFAULT_MODELS: dict[Kind, str] = {"tiles": "convgru", "parcels": "transformer"}


CUSTOM_MODELS: dict[Kind, str] = {"tiles": "custom-tiles", "parcels": "custom-parcels"}
"""The names under which runs store a user's own architecture."""
_DEFINITIONS = MODELS | {CUSTOM_MODELS[definition.kind]: definition for definition in (CUSTOM_TILES, CUSTOM_PARCELS)}


class Recipe(Record):
    """A model's name with all its settings.

    Attributes:
        model: The model's name.
        name: The named recipe that the settings started from: `default` or `paper`.
        settings: All settings.

    Example:
        ```python
        recipe = mtlcc_keras.Recipe.named("convgru", "paper", {"filters": 64})
        print(recipe.settings.learning_rate)
        ```
    """

    model: str
    name: RecipeName
    settings: pydantic.SerializeAsAny[Settings]

    @pydantic.field_validator("settings", mode="before")
    @classmethod
    def _parse_settings(cls, settings: Any, validated: pydantic.ValidationInfo) -> Settings:
        return type(_DEFINITIONS[validated.data["model"]].recipes["default"]).model_validate(settings)

    @classmethod
    def named(cls, model: str, name: str = "default", changes: Mapping[str, object] | None = None) -> Self:
        """Return a model's `default` or `paper` recipe, with some settings changed. Values may be text, as typed."""
        if model not in _DEFINITIONS:
            raise InputError(f"There is no model {model!r}. Choose from {format_list(MODELS)}.")
        recipes = _DEFINITIONS[model].recipes
        for recipe_name, settings in recipes.items():
            if recipe_name == name:
                return cls(model=model, name=recipe_name, settings=settings).changed(changes or {})
        raise InputError(f"{model} has no recipe {name!r}. Choose from {format_list(recipes)}.")

    def changed(self, changes: Mapping[str, object]) -> Self:
        """Return a copy with other settings. Raises `InputError` for an unknown name or an invalid value."""
        fields = type(self.settings).model_fields
        for key in changes.keys() - fields.keys():
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key, fields, n=1))
            raise InputError(f"{self.model} has no setting {key!r}.{hint}\nIts settings: {', '.join(sorted(fields))}.")
        try:
            settings = self.settings.model_validate({**dict(self.settings), **changes})
        except pydantic.ValidationError as error:
            problems = (
                f"{problem['loc'][0]}={problem['input']}: {problem['msg']}" if problem["loc"] else problem["msg"]
                for problem in error.errors()
            )
            raise InputError(f"Bad setting for {self.model}. {'; '.join(problems)}.") from None
        return self.model_copy(update={"settings": settings})

    @property
    def definition(self) -> ModelDefinition:
        return _DEFINITIONS[self.model]

    @property
    def is_custom(self) -> bool:
        return self.model not in MODELS

    def build(
        self, spec: ModelSpec, precision: str = "float32", build_function: BuildFunction | None = None
    ) -> keras.Model:
        """Return a new functional model, whose weights are float32 at any `precision`.

        A custom model needs its `build_function`.
        """
        previous_policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(precision)
        try:
            if build_function:
                return build_custom_model(spec, self.settings, build_function)
            return self.definition.build(spec, self.settings)
        finally:
            keras.config.set_dtype_policy(previous_policy)
