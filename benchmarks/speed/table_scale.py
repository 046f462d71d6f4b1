"""Time and peak memory of `mtlcc prepare table` on a simulated Parquet table.

    python -m benchmarks.speed.table_scale 100000 1000000

Rows are ordered by date with shuffled ids, which maximizes the distance between a parcel's rows. A million parcels
need about 15 GB of temporary disk space.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.speed.usage import run_mtlcc
from mtlcc_keras.core.bands import SENTINEL2_BANDS


def write_parcel_table(path: Path, parcel_count: int, date_count: int) -> None:
    rng = np.random.default_rng(0)
    attributes = pa.table(
        {
            "id": [f"parcel-{index:09d}" for index in range(parcel_count)],
            "label": rng.integers(0, 23, parcel_count),
            "lon": rng.uniform(9, 13, parcel_count),
            "lat": rng.uniform(47, 50, parcel_count),
        }
    )

    def make_date_rows(step: int) -> pa.Table:
        table = attributes.take(rng.permutation(parcel_count))
        day = np.datetime64("2018-01-01") + np.timedelta64(step * 365 // date_count, "D")
        table = table.append_column("date", pa.array(np.full(parcel_count, day)))
        for band in SENTINEL2_BANDS:
            table = table.append_column(band, pa.array(100 + 5000 * rng.random(parcel_count, np.float32)))
        return table

    with pa.parquet.ParquetWriter(path, make_date_rows(0).schema, use_dictionary=["label", "date"]) as writer:
        for step in range(date_count):
            writer.write_parcel_table(make_date_rows(step))


@click.command(help=__doc__)
@click.argument("sizes", metavar="PARCELS...", type=int, nargs=-1, required=True)
@click.option("--dates", default=70, show_default=True)
def main(sizes: tuple[int, ...], dates: int) -> None:
    click.echo("  parcels  seconds  peak GB")
    for parcel_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            table = Path(directory, "table.parquet")
            write_parcel_table(table, parcel_count, dates)
            usage = run_mtlcc("prepare", "table", table, "--out", Path(directory, "dataset"))
        click.echo(f"{parcel_count:9d} {usage.seconds:8.1f} {usage.megabytes / 1000:8.2f}")


if __name__ == "__main__":
    main()
