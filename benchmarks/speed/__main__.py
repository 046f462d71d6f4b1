"""Time every workload and its baselines on the CPU, and write one table. Run it on an otherwise idle machine.

\b
    python -m benchmarks.speed --only 'convgru 64, training'

The originals are not part of this project. PROGRAM gets one case as JSON in its only argument, and its last line of
output is JSON with rates. For `model`, `settings`, `pixels`, `dates`, `bands`, `classes`, `batch` and `seconds`, it
gives `training` and `inference` in examples per second. For `archive`, a directory of MTLCC tiles, it gives
`per_core`: the tiles that the original's reader delivers per second of CPU time.
"""

import re
import tempfile
import time
from pathlib import Path

import click

from benchmarks.speed.session import BenchmarkSession
from benchmarks.speed.table import MARKDOWN_HEADER, Result, format_markdown_row, measure_row, write_table
from mtlcc_keras.core.process import count_usable_cores, start_tensorflow


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", default="", type=re.compile, metavar="PATTERN", help="Search this regex in 'row, baseline'.")
@click.option("--list", "list_rows", is_flag=True, help="List the rows without measuring them.")
@click.option(
    "--originals",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path),
    metavar="PROGRAM",
    help="A program that times the original implementations.",
)
@click.option("--seconds", default=BenchmarkSession.seconds, help="How long to repeat an inference or baseline call.")
@click.option("--quick", is_flag=True, help="Tiny inputs, to check that the rows run. The results are not meaningful.")
@click.option("--out", default="build/bench", type=click.Path(path_type=Path), help="For speed.md and speed.csv.")
def main(
    only: re.Pattern[str], list_rows: bool, originals: Path | None, seconds: float, quick: bool, out: Path
) -> None:
    start_time = time.perf_counter()
    start_tensorflow()
    from benchmarks.speed.command_rows import make_command_rows
    from benchmarks.speed.data_rows import make_data_rows
    from benchmarks.speed.model_rows import make_model_rows

    with tempfile.TemporaryDirectory() as work_directory:
        session = BenchmarkSession(Path(work_directory), only.pattern, 0 if quick else seconds, quick, originals)
        rows = [*make_model_rows(session), *make_data_rows(session), *make_command_rows(session)]
        if not (rows := [row for row in rows if session.is_selected(row.name, row.baseline)]):
            raise click.UsageError(f"No row matches {only.pattern!r}. --list lists them.")
        if list_rows:
            click.echo("\n".join(f"{row.name}, {row.baseline}".rstrip(", ") for row in rows))
            return
        peak_flops = session.run_timer("matrix", {"side": 512 if quick else 3072})["flops"].value
        caption = f"{count_usable_cores()} cores with a float32 matmul peak of {peak_flops / 1e9:.0f} GFLOP/s."
        caption += " The inputs were tiny, so the results are not meaningful." if quick else ""
        click.echo(f"{caption}\n\n{MARKDOWN_HEADER}")
        results: list[Result] = []
        for row in rows:
            results.append(result := measure_row(row, peak_flops))
            click.echo(format_markdown_row(result.format_cells()))
            if result.error:
                click.echo(result.error, err=True)
            write_table(results, f"{caption} The run took {(time.perf_counter() - start_time) / 60:.0f} min.", out)
    click.echo(f"\nTable: {out / 'speed.md'}")
    if failure_count := sum(bool(result.error) for result in results):
        raise click.ClickException(f"{failure_count} of {len(results)} rows failed.")


if __name__ == "__main__":
    main()
