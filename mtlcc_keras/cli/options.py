"""Arguments and options that several commands share."""

import dataclasses
import datetime as dt
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mtlcc_keras.core.paths import as_path, is_remote
from mtlcc_keras.core.process import limit_intra_op_threads, start_tensorflow
from mtlcc_keras.imagery.selection import Bounds, SceneSelection
from mtlcc_keras.tables.layout import TableLayout

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

layer = click.option("--layer", metavar="NAME", help="The polygons' layer, in a file with several.")
buffer = click.option(
    "--buffer", type=float, metavar="METRES", help="Shrink each parcel by this, to leave out its mixed edge."
)

_TABLE_FORMAT_OPTIONS = (
    click.option("--date-format", metavar="FORMAT", help="A table's dates where they are ambiguous, as in %d/%m/%Y."),
    click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark where it is ambiguous."),
    click.option("--nodata", type=float, metavar="N", help="A table's number for a missing value."),
    click.option("--encoding", metavar="NAME", help="The text encoding of a CSV table or of polygons' attributes."),
)

_SEED = click.IntRange(0, 10**9)


class _PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return as_path(value) if is_remote(value) else super().convert(value, param, ctx)


PATH = _PathOrUrl(path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
STORED = _PathOrUrl(exists=True, path_type=Path)
"""A dataset or a run, which may be in a bucket."""

overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
any_level = click.option(
    "--any-level", is_flag=True, help="Accept L2A data for a model trained on L1C, or the reverse."
)


def out(metavar: str, text: str) -> Decorator:
    return click.option("--out", required=True, type=PATH, metavar=metavar, help=text)


def _parse_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(names):
        raise ValueError(f"expected names between commas, as in B02,B03,B04, but found {text!r}")
    return names


def _parse_area(text: str) -> Path | Bounds:
    if Path(text).exists():
        return Path(text)
    try:
        west, south, east, north = map(float, text.split(","))
    except ValueError:
        raise ValueError(f"{text!r} is neither an existing file nor four numbers WEST,SOUTH,EAST,NORTH") from None
    return west, south, east, north


def parse_date_option(text: str) -> dt.date:
    try:
        return dt.date.fromisoformat(text)
    except ValueError:
        raise ValueError(f"expected a date such as 2024-03-01, but found {text!r}") from None


RADIOMETRY_OPTIONS = (
    click.option(
        "--scale", type=float, metavar="N", help="The value of a reflectance of 1, if unstated.  [default: 1 or 10000]"
    ),
    click.option("--offset", type=int, metavar="1000|0", help="What was added to reflectance x 10000, if unstated."),
    click.option("--offset-from", type=parse_date_option, metavar="DATE", help="The first date that carries --offset."),
)
"""These describe scenes and tables alike."""

_SCENE_OPTIONS = (
    click.option(
        "--bands",
        type=_parse_names,
        metavar="A,B",
        help="The bands to use; for unnamed bands, their names in file order.",
    ),
    click.option("--aoi", type=_parse_area, metavar="FILE|W,S,E,N", help="Read only the bounding box of this area."),
    click.option("--start", type=parse_date_option, metavar="DATE", help="Drop scenes before this day."),
    click.option("--end", type=parse_date_option, metavar="DATE", help="Drop scenes after this day."),
    click.option("--max-cloud", type=click.FloatRange(0, 100), metavar="PERCENT", help="Drop cloudier scenes."),
    click.option(
        "--cloud-mask/--no-cloud-mask", default=None, help="Drop clouds and shadows by the scene classification (SCL)."
    ),
    *RADIOMETRY_OPTIONS,
)


def scene_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them to the command as one argument, `selection: SceneSelection`."""

    @functools.wraps(command)
    def call_with_selection(*arguments: Any, **options: Any) -> Any:
        fields = {field.name: options.pop(field.name) for field in dataclasses.fields(SceneSelection)}
        return command(*arguments, selection=SceneSelection(**fields), **options)

    return _combine_options(*_SCENE_OPTIONS)(call_with_selection)


split = click.option(
    "--split",
    type=click.Choice(["test", "validation", "train", "all"]),
    default="test",
    help="The split to score; all of them for a season that was not trained on.",
)
season = click.option("--season", metavar="NAME", help="Score this season alone.")
until = click.option(
    "--until",
    type=parse_date_option,
    metavar="DATE",
    help="Use only dates up to this day, which moves with each season.",
)


def column_options(*roles: str) -> Decorator:
    """Add more `--ROLE-column` options, for a command that has `table_options`."""
    return _combine_options(
        *(
            click.option(f"--{role}-column", metavar="NAME", help=f"A table's {role} column.  [default: {role}]")
            for role in roles
        )
    )


def radiometry_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--scale` and the offset options to a command that has `table_options` and no `scene_options`."""
    return _combine_options(*RADIOMETRY_OPTIONS)(command)


def table_options(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def call_with_layout(*positional: Any, **arguments: Any) -> Any:
        names = [field.name for field in dataclasses.fields(TableLayout) if field.name in arguments]
        layout = TableLayout(**{name: arguments.pop(name) for name in names})
        return command(*positional, layout=layout, **arguments)

    return _combine_options(column_options("id", "date", "season"), *_TABLE_FORMAT_OPTIONS)(call_with_layout)


def _combine_options(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def parse_key_values(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"expected KEY=VALUE, such as filters=64, and got {text!r}")
        pairs[key.strip().lower().replace("-", "_")] = value.strip()
    return pairs


_TRAINING_OPTIONS = (
    click.argument("datasets", metavar="DATASET...", nargs=-1, required=True, type=STORED),
    click.option(
        "--model",
        metavar="NAME",
        help="For tiles: convgru (default), convlstm, tile-attention. "
        "For parcels: transformer (default), lstm, tempcnn, msresnet, duplo, random-forest.",
    ),
    click.option("--recipe", type=click.Choice(["default", "paper"]), help="The settings to start from."),
    click.option(
        "--epochs", type=click.IntRange(1), metavar="N", help="[default: from the recipe and the dataset's size]"
    ),
    click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Over all devices. [default: likewise]"),
    click.option("--seed", type=_SEED, metavar="N", help="[default: 0]"),
    click.option("--balance", is_flag=True, help="Weight every class equally, whatever its label count."),
    click.option(
        "--set", "changes", multiple=True, callback=parse_key_values, metavar="KEY=VALUE", help="Change a setting."
    ),
    click.option(
        "--config",
        type=EXISTING,
        metavar="FILE",
        help="A TOML file of model, recipe, seed and settings. Flags win.",
    ),
    click.option("--init", type=STORED, metavar="RUN", help="Fine-tune this run. The datasets give the classes."),
    click.option("--any-level", is_flag=True, help="Mix L1C and L2A datasets."),
    click.option(
        "--require-gpu", is_flag=True, envvar="MTLCC_REQUIRE_GPU", show_envvar=True, help="Fail without a GPU."
    ),
)


def training_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options. The command gets TensorFlow started, and `model`, `recipe`, `seed` and `settings` resolved."""

    @functools.wraps(command)
    def call_with_recipe(
        changes: dict[str, str], config: Path | None, balance: bool, require_gpu: bool, **arguments: Any
    ) -> Any:
        start_tensorflow()
        from mtlcc_keras.runs import device
        from mtlcc_keras.training.config import read_config
        from mtlcc_keras.training.plan import uses_thread_pool

        flags = {name: arguments.pop(name) for name in ("model", "recipe", "epochs", "batch_size", "seed")}
        settings: dict[str, Any] = (
            (read_config(config) if config else {}) | changes | ({"balance": 1} if balance else {})
        )
        settings |= {name: value for name, value in flags.items() if value is not None}
        model, recipe = settings.pop("model", None), settings.pop("recipe", "default")
        seed = _SEED(settings.pop("seed", 0))
        if not uses_thread_pool(arguments["datasets"], model, recipe, arguments["init"]):
            limit_intra_op_threads()
        if require_gpu:
            device.require_gpu()
        return command(model=model, recipe=recipe, seed=seed, settings=settings, **arguments)

    return _combine_options(*_TRAINING_OPTIONS)(call_with_recipe)
