"""`mtlcc export` and `mtlcc check-server`."""

from pathlib import Path

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.core.process import start_tensorflow


@click.command()
@click.argument("run", type=options.STORED)
@options.out("DIR", "A TF Serving model directory. The next numbered version is added to it.")
def export(run: Path, out: Path) -> None:
    """Write a run as a SavedModel for TF Serving."""
    start_tensorflow()
    from mtlcc_keras.serving.export import export

    print_message(f"SavedModel: {export(run, out)}")


@click.command("check-server")
@click.argument("run", type=options.STORED)
@click.argument("url")
@click.option("--tolerance", type=click.FloatRange(0, 1), default=1e-3, help="The maximum probability difference.")
@click.option("--wait", type=click.FloatRange(0), default=0, metavar="SECONDS", help="The timeout for retries.")
def check_server(run: Path, url: str, tolerance: float, wait: float) -> None:
    """Check that the outputs of a TF Serving model match the run's.

    \b
    URL is the model's endpoint, optionally followed by /versions/N:
      http://localhost:8501/v1/models/crops
      grpc://localhost:8500/v1/models/crops
    """
    start_tensorflow()
    from mtlcc_keras.serving.check import check_server

    print_message(check_server(run, url, tolerance=tolerance, wait=wait))
