"""`mtlcc predict` and `mtlcc merge`."""

import datetime as dt
import re
from pathlib import Path
from typing import Any

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.cli.options import buffer, layer, scene_options, table_options
from mtlcc_keras.core.process import start_tensorflow


def _parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise ValueError(f"expected K/N, such as 1/4, got {text!r}")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("source", metavar="SCENES|TABLE")
@options.out("FILE", "A .tif for a map, a .gpkg for polygons, a .csv for a table.")
@click.option(
    "--parcels", type=options.EXISTING, metavar="FILE", help="Label these polygons instead of predicting a map."
)
@layer
@buffer
@click.option("--confidence", is_flag=True, help="Also map the probability of the chosen class.")
@click.option("--probabilities", is_flag=True, help="Also map the probability of every class.")
@click.option("--observations", is_flag=True, help="Also map the number of valid dates of each pixel.")
@click.option(
    "--window", type=int, metavar="PX", help="The maximum side length predicted at once. Reduce it to save memory."
)
@click.option(
    "--shard", type=_parse_shard, metavar="K/N", help="Predict the Kth of N shards of the map, for `mtlcc merge`."
)
@options.until
@click.option(
    "--season-year",
    type=click.IntRange(1900, 9000),
    metavar="YEAR",
    help="The year in which the season starts, if the scenes cover several.",
)
@click.option(
    "--season-start",
    type=click.DateTime(["%Y-%m-%d", "%Y%m%d"]),
    metavar="DATE",
    help="The season's first date, if its month and day differ from the model's.",
)
@options.any_level
@scene_options
@table_options
@options.overwrite
def predict(season_start: dt.datetime | None, **arguments: Any) -> None:
    """Map scenes, label polygons from scenes, or label a table.

    If a map job is interrupted, the same command resumes from its finished windows.
    """
    start_tensorflow(limit_threads=True)
    from mtlcc_keras.prediction.predict import predict as run_prediction

    extras: Any = [name for name in ("confidence", "probabilities", "observations") if arguments.pop(name)]
    start_date = season_start.date() if season_start else None
    print_message(run_prediction(extras=extras, season_start=start_date, **arguments))


@click.command()
@click.argument("shards", nargs=-1, type=options.EXISTING)
@options.out("FILE", "The map to write, a .tif.")
@options.overwrite
def merge(shards: tuple[Path, ...], out: Path, overwrite: bool) -> None:
    """Merge the shards that `predict --shard` wrote into one map.

    Without SHARDS, it uses those that were predicted with the same --out.
    """
    from mtlcc_keras.prediction.shards import merge_shards

    print_message(merge_shards(out, shards, overwrite=overwrite))
