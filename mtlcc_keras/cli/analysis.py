"""`mtlcc info` and `mtlcc explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.cli.options import scene_options
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.paths import is_remote
from mtlcc_keras.core.process import start_tensorflow

if TYPE_CHECKING:
    from mtlcc_keras.imagery.selection import SceneSelection


@click.command()
@click.argument("path")
@click.option("--out", type=options.PATH, metavar="DIR", help="The directory for a dataset's figures, or for --tile.")
@click.option("--tile", "tiles", multiple=True, metavar="ID", help="Write a dataset's tile as GeoTIFFs. Repeatable.")
@click.option("--season", metavar="NAME", help="Write --tile for this season only.")
@options.overwrite
@scene_options
def info(
    path: str,
    out: Path | None,
    tiles: tuple[str, ...],
    season: str | None,
    overwrite: bool,
    selection: "SceneSelection",
) -> None:
    """Summarize a dataset, a run or a directory of scenes."""
    from mtlcc_keras.analysis.describe import describe, is_run, may_be_dataset_or_run

    if tiles and out is None:
        raise InputError("--tile requires --out, the output directory for the GeoTIFFs.")
    if season is not None and not tiles:
        raise InputError("--season requires --tile. Add --tile ID, or omit --season.")
    if out is not None or (is_remote(path) and may_be_dataset_or_run(path)) or is_run(path):
        start_tensorflow()
    if out is None:
        print_message(describe(path, selection))
    elif tiles:
        from mtlcc_keras.analysis.tile_export import export_tiles

        for directory in export_tiles(path, tiles, out, season=season, overwrite=overwrite):
            print_message(f"Tile: {directory}")
    else:
        from mtlcc_keras.analysis.dataset_page import draw_dataset

        page_path = draw_dataset(path, out, overwrite=overwrite)
        print_message(f"{describe(path)}\nPage: {page_path}")


@click.command()
@click.argument("run", type=options.STORED)
@click.argument("dataset", type=options.STORED)
@click.option(
    "--split",
    type=click.Choice(["validation", "train", "test", "all"]),
    default="validation",
    help="The split to sample from.",
)
@click.option("--season", metavar="NAME", help="Use only this season.")
@click.option(
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help="The maximum number of tiles or parcels.  [default: 1000 parcels or 16384 pixels]",
)
@click.option("--example", "examples", multiple=True, metavar="ID", help="A tile or parcel to plot. Repeatable.")
@click.option(
    "--cell", "cells", type=int, multiple=True, metavar="N", help="A recurrent cell to plot, from 0. Repeatable."
)
@click.option("--beside", type=options.STORED, metavar="RUN", help="Also plot this run's attention, such as DuPLO's.")
@click.option(
    "--clouds", metavar="SCENES", help="Scenes with a scene classification (SCL), or a directory of SCL files."
)
@click.option(
    "--cloud-rule", metavar="'BAND>VALUE'", help="The cloud threshold, without --clouds.  [default: B02>2000]"
)
@click.option(
    "--embedding",
    "embeddings",
    type=click.Choice(["pca", "tsne", "umap"]),
    multiple=True,
    help="The embedding method for the features. Repeatable.  [default: all that are installed]",
)
@options.any_level
@options.out("DIR", "The directory for explanation.html, its figures and their data.")
@options.overwrite
def explain(run: Path, dataset: Path, out: Path, embeddings: tuple[str, ...], **arguments: Any) -> None:
    """Plot a run's gradients, attention, features and recurrent cells, and measure its sensitivity to clouds."""
    start_tensorflow(limit_threads=True)
    from mtlcc_keras.analysis.explain import explain
    from mtlcc_keras.analysis.result import PAGE_FILE

    print_message(explain(run, dataset, out, embeddings=embeddings or None, **arguments))
    print_message(f"Page: {out / PAGE_FILE}")
