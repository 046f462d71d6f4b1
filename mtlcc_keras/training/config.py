"""The TOML file of `train --config` and `tune --config`."""

import re
import tomllib
import warnings
from pathlib import Path
from typing import Any

from mtlcc_keras.core.errors import InputError

_EXAMPLE_NAMES = {"model": "convgru", "recipe": "default"}


def read_config(path: Path) -> dict[str, Any]:
    """Read `model`, `recipe`, `seed` and any settings, which may also stand under `[settings]`.

    Keys are read as `--set` reads them: `Batch-Size` is `batch_size`.
    """
    table = _parse_toml(path)
    config: dict[str, Any] = {}
    for key, value in table.items():
        nested = key.lower() == "settings" and isinstance(value, dict)
        for raw_name, entry in value.items() if nested else [(key, value)]:
            name = raw_name.strip().lower().replace("-", "_")
            entry = _validate_value(name, entry, path)
            if config.setdefault(name, entry) != entry:
                raise InputError(f"{path} gives {name} twice, as {config[name]!r} and {entry!r}. Remove one.")
    if not config:
        warnings.warn(f"{path} holds no settings, so it changes nothing.", stacklevel=2)
    return config


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8: {error}. Save it again as UTF-8.") from error
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        # `ascii` shows invisible differences, such as a no-break space or curly quotes.
        content = ascii(text.split("\n")[int(line[1]) - 1 if line else -1][:100])
        raise InputError(
            f"{path} is not TOML: {error}.\nFound: {content}\n"
            'Lines look like `filters = 64`, `model = "convgru"` or `bidirectional = false`.'
        ) from error


def _validate_value(name: str, value: Any, path: Path) -> Any:
    """Refuse what would otherwise be silently dropped or rounded. The model checks its own settings."""
    if isinstance(value, dict):
        raise InputError(f"{path} has a table [{name}], and only [settings] is read. Remove or rename that heading.")
    if name in _EXAMPLE_NAMES:
        if not isinstance(value, str) or not value.strip():
            raise InputError(
                f'{path} has {name} = {value!r}. Expected a name, as in {name} = "{_EXAMPLE_NAMES[name]}".'
            )
        return value.strip().lower()
    if name == "seed" and not str(value).removesuffix(".0").strip().isdecimal():
        raise InputError(f"{path} has seed = {value!r}. Expected a whole number from 0, as in seed = 1.")
    return value
