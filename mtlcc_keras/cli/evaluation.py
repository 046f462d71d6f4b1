"""`mtlcc evaluate` and `mtlcc compare`."""

from pathlib import Path
from typing import Any

import click

from mtlcc_keras.cli import options
from mtlcc_keras.cli.messages import print_message
from mtlcc_keras.core.process import start_tensorflow
from mtlcc_keras.tables.layout import TableLayout

_AREA_OPTION_NAMES = ("label_field", "layer", "crs", "decimal", "encoding")


@click.command()
@click.argument("run_or_map", metavar="RUN|MAP", type=options.STORED)
@click.argument("dataset_or_sample", metavar="DATASET|SAMPLE", type=options.STORED)
@options.split
@options.season
@options.until
@click.option(
    "--month-sample",
    type=click.IntRange(0),
    metavar="N",
    help="Maximum tiles or parcels for the scores by month; 0 disables them.  [default: 2000 parcels or 60000 pixels]",
)
@click.option("--geotiffs", is_flag=True, help="Write prediction, reference labels, loss and confidences of each tile.")
@options.any_level
@click.option("--label-field", metavar="NAME", help="A sample's column of reference labels.")
@click.option("--layer", metavar="NAME", help="A sample's layer, in a file with several.")
@click.option(
    "--crs", metavar="EPSG:N", help="A sample's CRS.  [default: degrees for lon and lat, the map's for x and y]"
)
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV sample's decimal mark where it is ambiguous.")
@click.option(
    "--encoding",
    metavar="NAME",
    help="A sample's text encoding.  [default: as declared, or UTF-8]",
)
@options.out("DIR", "The output directory for report.html and the JSON and CSV files.")
@options.overwrite
def evaluate(run_or_map: Path, dataset_or_sample: Path, out: Path, overwrite: bool, **keywords: Any) -> None:
    """Score a run on a dataset, or estimate crop areas from a map and a reference sample of points."""
    from mtlcc_keras.core.errors import refuse_options

    get_source = click.get_current_context().get_parameter_source
    explicit_names = [name for name in keywords if get_source(name) != click.core.ParameterSource.DEFAULT]
    area_options = {name: keywords.pop(name) for name in _AREA_OPTION_NAMES}
    if run_or_map.is_file() if isinstance(run_or_map, Path) else run_or_map.name.lower().endswith((".tif", ".tiff")):
        from mtlcc_keras.evaluation.areas import estimate_areas

        refuse_options(
            [name for name in explicit_names if name in keywords], f"{run_or_map} is a file and is read as a map"
        )
        layout = TableLayout(decimal=area_options.pop("decimal"), encoding=area_options.pop("encoding"))
        print_message(
            estimate_areas(run_or_map, dataset_or_sample, out, layout=layout, overwrite=overwrite, **area_options)
        )
    else:
        refuse_options([name for name in explicit_names if name in area_options], f"{run_or_map} is not a map")
        start_tensorflow(limit_threads=True)
        from mtlcc_keras.evaluation.evaluate import evaluate

        print_message(evaluate(run_or_map, dataset_or_sample, out, overwrite=overwrite, **keywords))
    print_message(f"Report: {out / 'report.html'}")


@click.command()
@click.argument("served", type=options.STORED)
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True, type=options.STORED)
@click.option("--on", "dataset", required=True, type=options.STORED, metavar="DATASET", help="The dataset to score on.")
@options.split
@options.season
@options.until
@click.option(
    "--metric",
    type=click.Choice(["kappa", "overall_accuracy", "macro_f1", "mean_iou"]),
    default="kappa",
    help="The metric that determines the verdict.",
)
@click.option(
    "--margin", default=0.0, metavar="LOSS", help="Non-inferiority margin: the tolerated decrease of the metric."
)
@click.option("--confidence", default=0.95, metavar="LEVEL", help="The joint confidence level for all candidates.")
@options.any_level
@click.option(
    "--out", type=options.PATH, metavar="DIR", help="The output directory for comparison.json and report.html."
)
@options.overwrite
def compare(served: Path, candidates: tuple[Path, ...], out: Path | None, **keywords: Any) -> None:
    """Test whether a retrained run should replace the served one.

    \b
    Exit status:
      0     replace it with the candidate that the last line names
      3     keep it: no candidate is significantly better
      4     keep it: every candidate is worse
      1, 2  invalid input
    """
    start_tensorflow(limit_threads=True)
    from mtlcc_keras.evaluation.compare import compare

    comparison = compare([served, *candidates], out=out, **keywords)
    print_message(comparison)
    if out:
        print_message(f"Report: {out / 'report.html'}", err=True)
    raise click.exceptions.Exit(comparison.exit_status)
