"""The values that a search may give one setting."""

from collections.abc import Sequence

import keras_tuner

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.records import Record
from mtlcc_keras.models.registry import Recipe

Value = bool | int | float | str


class Choices(Record):
    """One of some values. Bayesian search assumes that neighbors in the list are similar.

    Example:
        ```python
        tuning.tune("dataset", "search", ranges={"width": tuning.Choices(values=(16, 32, 64))})
        ```
    """

    values: tuple[Value, ...]

    def declare(self, name: str, space: keras_tuner.HyperParameters) -> None:
        space.Choice(name, list(range(len(self.values))))

    def sample(self, name: str, space: keras_tuner.HyperParameters) -> Value:
        """Declare a hyperparameter with the setting's own values, and return its current one."""
        is_uniform = len(set(map(type, self.values))) == 1
        return space.Choice(name, list(self.values if is_uniform else map(str, self.values)))

    def decode(self, sampled: float) -> Value:
        return self.values[int(sampled)]

    def encode(self, value: Value | None) -> float | None:
        """Return the value as KerasTuner stores it, or None if it is out of range."""
        return self.values.index(value) if value in self.values else None

    def __str__(self) -> str:
        return ",".join(map(str, self.values))


class Between(Record):
    """A number from `low` to `high` inclusive, and an integer if both are. With `log`, each decade is equally likely.

    Example:
        ```python
        tuning.tune("dataset", "search", ranges={"learning_rate": tuning.Between(low=1e-4, high=1e-2, log=True)})
        ```
    """

    low: int | float
    high: int | float
    log: bool = False

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def declare(self, name: str, space: keras_tuner.HyperParameters) -> None:
        self.sample(name, space)

    def sample(self, name: str, space: keras_tuner.HyperParameters) -> Value:
        """Declare a hyperparameter, and return its current value."""
        declare = space.Int if self.whole else space.Float
        return declare(name, self.low, self.high, sampling="log" if self.log else "linear")

    def decode(self, sampled: float) -> Value:
        """Round to three significant digits, which survive being typed or saved in a spreadsheet."""
        return min(max(int(sampled) if self.whole else float(f"{sampled:.3g}"), self.low), self.high)

    def encode(self, value: Value | None) -> float | None:
        """Return the value as KerasTuner stores it, or None if it is out of range."""
        return value if isinstance(value, int | float) and self.low <= value <= self.high else None

    def __str__(self) -> str:
        return f"{self.low}:{self.high}{':log' if self.log else ''}"


Range = Choices | Between


def get_setting_value(recipe: Recipe, name: str) -> Value | None:
    """Return a setting as a plain value that `--set` takes. A kernel is `3` or `3x5`."""
    value = getattr(recipe.settings, name)
    if isinstance(value, tuple):
        return value[0] if len(set(value)) == 1 else "x".join(map(str, value))
    return value


def read_range(recipe: Recipe, name: str, specification: Range | str | Sequence[Value]) -> Range:
    """Check a user's range against the model: a `Range`, a list, or the text `A,B,C`, `LOW:HIGH` or `LOW:HIGH:log`."""

    def parse_value(part: Value) -> Value:
        value = get_setting_value(recipe.changed({name: part}), name)
        if value is None:
            raise InputError(f"The range {name}={specification} holds {part}, which is no value. Leave it out.")
        return value

    text = (
        ",".join(map(str, specification))
        if isinstance(specification, Sequence) and not isinstance(specification, str)
        else str(specification)
    )
    if ":" not in text:
        values = tuple(dict.fromkeys(parse_value(part.strip()) for part in text.strip("[] ").split(",")))
        if len(values) > 1:
            return Choices(values=values)
    else:
        first, second, *scale = (part.strip() for part in text.split(":"))
        low, high = parse_value(first), parse_value(second)
        is_numeric = not isinstance(low, str | bool) and not isinstance(high, str | bool)
        if is_numeric and scale in ([], ["log"]) and float(low) < float(high) and (not scale or float(low) > 0):
            return Between.model_validate({"low": low, "high": high, "log": bool(scale)})
    raise InputError(
        f"{name}={text} is not a range. Expected several values (32,64,128), LOW:HIGH (0:0.5), "
        "or LOW:HIGH:log with LOW above 0 (1e-4:1e-2:log). To fix a setting at one value, use `settings`."
    )
