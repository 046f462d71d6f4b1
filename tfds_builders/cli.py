"""`mtlcc prepare` and `mtlcc demo`. They import heavy libraries only when they run."""

import datetime as dt
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.cli.options import (
    EXISTING,
    PATH,
    buffer,
    column_options,
    layer,
    out,
    overwrite,
    radiometry_options,
    scene_options,
    table_options,
)
from mtlcc_keras.core.process import start_tensorflow

dataset_out_option = out("DATASET", "The output directory.")
split_option = click.option("--split", default="4:1:1", metavar="A:B:C", help="Shares of train, validation and test.")
classes_option = click.option(
    "--classes", type=EXISTING, metavar="FILE", help="A CSV that names, merges or ignores labels."
)
season_option = click.option(
    "--season", metavar="NAME", help="The season's name.  [default: the year in which it starts]"
)
season_start_option = click.option(
    "--season-start",
    type=click.DateTime(["%Y-%m-%d", "%Y%m%d"]),
    metavar="DATE",
    help="The season's first day, as YYYY-MM-DD.  [default: the start of the first date's month]",
)

source_argument = click.argument("source", metavar="[SRC]", type=PATH, required=False)
download_option = click.option(
    "--download", is_flag=True, help="Download the zip file into SRC, or into ~/.cache/mtlcc. Run again to resume."
)
url_option = click.option("--url", metavar="URL", help="A mirror for --download.  [default: Zenodo]")


def beam_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--beam` and `--beam-option`, and pass them to `command` as `beam`: Beam's pipeline options, or None."""

    @click.option("--beam", is_flag=True, help="Run on Apache Beam, which needs the `beam` extra.")
    @click.option(
        "--beam-option",
        multiple=True,
        metavar="KEY=VALUE",
        help="A pipeline option, such as runner=FlinkRunner; may be repeated. Implies --beam.",
    )
    @functools.wraps(command)
    def call_with_beam_options(beam: bool, beam_option: tuple[str, ...], **arguments: Any) -> None:
        options = None
        if beam or beam_option:
            start_tensorflow()
            from tfds_builders.beam_runner import PipelineOptions, make_pipeline

            options = PipelineOptions([f"--{option.lstrip('-')}" for option in beam_option])
            make_pipeline(options)  # Validates the options before the source is read.
        command(beam=options, **arguments)

    return call_with_beam_options


@click.command()
@click.argument("source", metavar="SCENES")
@click.option("--labels", required=True, type=EXISTING, metavar="FILE", help="A label raster or polygons, in any CRS.")
@click.option("--label-field", metavar="NAME", help="The polygons' attribute that contains the labels.")
@layer
@click.option(
    "--encoding",
    metavar="NAME",
    help="The text encoding of the polygons' attributes.  [default: as declared, or UTF-8]",
)
@classes_option
@click.option(
    "--as",
    "kind",
    type=click.Choice(["tiles", "parcels"]),
    default="tiles",
    help="Tiles with a label for each pixel, or each polygon's mean series.",
)
@click.option("--tile-size", type=int, metavar="PX", help="The tile size.  [default: 24, less for a small area]")
@buffer
@split_option
@click.option(
    "--block-size",
    type=click.FloatRange(0, 1e7, min_open=True),
    metavar="METERS",
    help="The side length of the spatial blocks.  [default: 3840, less for a small area]",
)
@season_option
@season_start_option
@scene_options
@dataset_out_option
@overwrite
@beam_options
def scenes(season_start: dt.datetime | None, **arguments: Any) -> None:
    """Prepare a season of scenes with its labels."""
    start_tensorflow()
    from mtlcc_keras.datasets.summary import summarize_dataset
    from tfds_builders.scenes.builder import prepare_scenes

    print_message(
        summarize_dataset(prepare_scenes(season_start=season_start.date() if season_start else None, **arguments))
    )


@click.command()
@click.argument("table", metavar="FILE", type=EXISTING)
@dataset_out_option
@click.option("--bands", metavar="A,B", help="The band columns.  [default: all with a Sentinel-2 name]")
@classes_option
@split_option
@click.option(
    "--block-size",
    type=float,
    metavar="METERS",
    help="The side length of the spatial blocks.  [default: 5000, 1000 or 200]",
)
@season_option
@season_start_option
@column_options("label", "split", "group", "lon", "lat")
@radiometry_options
@table_options
@overwrite
@beam_options
def table(bands: str | None, **arguments: Any) -> None:
    """Parcel series from a long CSV or Parquet table.

    FILE has one row for each id and date, with the columns id, date, the bands and label. It may also have season,
    split, group, lon and lat.
    """
    start_tensorflow()
    from mtlcc_keras.datasets.summary import summarize_dataset
    from tfds_builders.table import prepare_table

    band_names = [name for name in bands.split(",") if name.strip()] if bands else None
    print_message(summarize_dataset(prepare_table(bands=band_names, **arguments)))


@click.command()
@source_argument
@click.option(
    "--fold", type=click.IntRange(min=0), default=0, help="The index of the published train and validation lists."
)
@click.option("--tile-size", type=int, metavar="PX", help="24 or 48, if SRC contains both.  [default: the smaller]")
@download_option
@url_option
@dataset_out_option
@overwrite
@beam_options
def ijgi18(**arguments: Any) -> None:
    """The MTLCC tiles of all seasons (about 40 GB).

    SRC is data_IJGI18.zip, or a directory that contains dataset.ini at any depth.
    """
    start_tensorflow()
    from mtlcc_keras.datasets.summary import summarize_dataset
    from tfds_builders.ijgi18 import prepare_ijgi18

    print_message(summarize_dataset(prepare_ijgi18(**arguments)))


@click.command()
@source_argument
@click.option(
    "--region", "regions", multiple=True, metavar="NAME", help="holl, nowa or krum; may be repeated.  [default: all]"
)
@click.option("--scheme", type=click.Choice(["blocks", "random"]), default="blocks", help="The published split.")
@click.option("--class-count", type=click.Choice([12, 23]), help="The published class mapping.  [default: 23]")
@click.option("--classmapping", type=EXISTING, metavar="FILE", help="A custom CSV of id, nutzcode and classname.")
@download_option
@url_option
@dataset_out_option
@overwrite
@beam_options
def bavarian_crops(regions: tuple[str, ...], **arguments: Any) -> None:
    """The BavarianCrops parcels.

    SRC is BavarianCrops.zip, or a directory that contains csv and ids at any depth.
    """
    start_tensorflow()
    from mtlcc_keras.datasets.summary import summarize_dataset
    from tfds_builders.bavarian_crops import prepare_bavarian_crops

    region_names = ",".join(regions).replace(",", " ").split()
    print_message(summarize_dataset(prepare_bavarian_crops(regions=region_names, **arguments)))


@click.group(commands=[scenes, table, ijgi18, bavarian_crops])
def prepare() -> None:
    """Convert scenes, a table or a published archive to a dataset."""


@click.command()
@click.option("--out", type=PATH, default="demo", metavar="DIR", help="The output directory.")
def demo(out: Path) -> None:
    """Run the full pipeline on a small simulated season."""
    start_tensorflow(limit_threads=True)
    from tfds_builders.demo.pipeline import run_demo

    run_demo(out, print_message)
