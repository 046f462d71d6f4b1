"""`mtlcc train` and `mtlcc import`."""

from pathlib import Path
from typing import Any

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.cli.options import training_options
from mtlcc_keras.core.process import start_tensorflow

_EACH = "each"


@click.command()
@training_options
@click.option(
    "--hold-out",
    multiple=True,
    metavar="SEASON",
    help=f"Leave this season out, and score it. With `{_EACH}`, do so for each in turn and write one table.",
)
@click.option(
    "--checkpoint-seconds", type=click.FloatRange(0), default=300, metavar="N", help="Save this often within an epoch."
)
@options.out("RUN", "The run's directory.")
@options.overwrite
def train(datasets: tuple[Path, ...], out: Path, hold_out: tuple[str, ...], **kwargs: Any) -> None:
    """Train a model on one or more datasets, on all GPUs. The same command again resumes it."""
    if _EACH in hold_out and len(hold_out) > 1:
        raise click.UsageError(f"--hold-out takes either `{_EACH}` or the names of seasons.")
    from mtlcc_keras.core.process import Terminated
    from mtlcc_keras.training import unseen_seasons
    from mtlcc_keras.training.train import train

    try:
        if _EACH in hold_out:
            rows = unseen_seasons.hold_out_each(datasets, out, **kwargs).to_dict("records")
        else:
            run = train(datasets, out, hold_out=hold_out, **kwargs)
            print_message(run)
            rows = [unseen_seasons.score_unseen(run, datasets, season) for season in run.info.held_out]
    except Terminated:
        print_message(f"Stopped by SIGTERM, with a checkpoint in {out}. The same command resumes.", err=True)
        raise
    if rows:
        print_message(unseen_seasons.summarize_seasons(rows))


@click.command("import")
@click.argument("folder", type=options.EXISTING, metavar="MODELDIR")
@click.option("--classes", required=True, type=options.EXISTING, metavar="FILE", help="The model's classes.txt.")
@click.option("--activation", type=click.Choice(["leaky_relu", "relu"]), help="If MODELDIR does not state it.")
@click.option(
    "--tile-size", type=click.IntRange(1), metavar="N", help="Of the training tiles, if MODELDIR does not state it."
)
@options.out("RUN", "The run's directory.")
@options.overwrite
def import_model(**kwargs: Any) -> None:
    """Make a run from a TensorFlow 1 model of the original."""
    start_tensorflow()
    from mtlcc_keras.runs.tf1_import import import_model

    print_message(import_model(**kwargs))
