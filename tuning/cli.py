"""`mtlcc tune`."""

from pathlib import Path
from typing import Any

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.cli.options import parse_key_values, training_options


@click.command()
@click.option("--trials", type=click.IntRange(1), default=24, metavar="N", help="Total trials. Raise it to continue.")
@click.option(
    "--method",
    type=click.Choice(["hyperband", "bayesian", "random"]),
    help="[default: hyperband; for the forest, bayesian]",
)
@click.option(
    "--range",
    "ranges",
    multiple=True,
    callback=parse_key_values,
    metavar="KEY=VALUES",
    help="Search a setting over A,B,C or LOW:HIGH or LOW:HIGH:log.",
)
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Concurrent trials. [default: one per GPU]")
@training_options
@click.option("--hold-out", multiple=True, metavar="SEASON", help="Exclude this season from every trial.")
@options.out("DIR", "The directory for trials.csv, trials.png and best.toml.")
@options.overwrite
def tune(datasets: tuple[Path, ...], out: Path, **kwargs: Any) -> None:
    """Search for the best settings. Repeat the command to resume the search.

    Trials are scored by validation kappa. The first uses the unmodified recipe. A setting that is given by --set,
    --config or its own flag stays fixed; --epochs is the length of a full trial.
    """
    from mtlcc_keras.core.process import Terminated
    from tuning.search import tune

    try:
        print_message(tune(datasets, out, **kwargs))
    except Terminated:
        print_message("Stopped by SIGTERM. Repeat the command to resume.", err=True)
        raise
