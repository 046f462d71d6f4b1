"""Time training steps on a GPU against plain PyTorch, in bfloat16, and write one table.

\b
    python -m benchmarks.speed.gpu                      # TensorFlow
    KERAS_BACKEND=jax python -m benchmarks.speed.gpu    # needs no TensorFlow

It needs a PyTorch with CUDA. On a machine without a GPU, --quick shows that the rows run.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.speed.cases import BAND_COUNT, CLASS_COUNT
from benchmarks.speed.operations import TRAINING_PASSES, count_forward_flops
from benchmarks.speed.session import BenchmarkSession, cache_outcome
from benchmarks.speed.table import Measurement, Row, Target, measure_row, write_table
from benchmarks.speed.timers.timing import Request

_CONVGRU = {"model": "convgru", "settings": {"filters": 256}, "pixels": 24, "dates": 30, "batch": 32}
_PAPER_SETTINGS = {"width": 128, "heads": 3, "layers": 3}
_TRANSFORMER = {"model": "transformer", "settings": _PAPER_SETTINGS, "pixels": None, "dates": 70, "batch": 256}
_UNTUNED = {"model": "convgru", "settings": {"filters": 96}, "pixels": 38, "dates": 17, "batch": 20}
_CASES: dict[str, tuple[Request, dict[str, Target]]] = {
    "convgru 256": (_CONVGRU, {"eager": Target(), "compiled": Target(ratio=2.5)}),
    "convgru 96 untuned": (_UNTUNED, {"eager": Target(), "compiled": Target()}),
    "transformer": (_TRANSFORMER, {"eager": Target(ratio=2), "compiled": Target()}),
}


def _make_rows(name: str, case: Request, targets: dict[str, Target], session: BenchmarkSession) -> Iterator[Row]:
    case = case | {"bands": BAND_COUNT, "classes": CLASS_COUNT, "gpu": not session.quick}
    if session.quick:
        case |= {"pixels": case["pixels"] and 4, "dates": 2, "batch": 2}
    run_cached_timer = cache_outcome(lambda timer: session.run_timer(timer, case))

    def measure_keras() -> Measurement:
        rate = run_cached_timer("gpu_keras")["training"]
        return dataclasses.replace(rate, flops=rate.value * TRAINING_PASSES * count_forward_flops(case))

    def measure_torch(variant: str) -> Measurement:
        return run_cached_timer("gpu_torch")[variant]

    unit = "tiles/s" if case["pixels"] else "parcels/s"
    for variant, target in targets.items():
        if session.is_selected(name):
            yield Row(
                name, unit, measure_keras, target, f"PyTorch, {variant}", functools.partial(measure_torch, variant)
            )


@click.command(help=__doc__)
@click.option("--only", default="", metavar="PATTERN", help="Search this regex in the rows' names.")
@click.option("--quick", is_flag=True, help="Tiny inputs on any device. The results are not meaningful.")
@click.option("--out", default="build/bench/gpu", type=click.Path(path_type=Path), help="For speed.md and speed.csv.")
def main(only: str, quick: bool, out: Path) -> None:
    session = BenchmarkSession(out, only, 0 if quick else 1.0, quick)
    peak_flops = session.run_timer("gpu_torch", {"side": 64 if quick else 8192, "gpu": not quick})["flops"].value
    results = [
        measure_row(row, peak_flops) for name, case in _CASES.items() for row in _make_rows(name, *case, session)
    ]
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    write_table(results, f"Keras on {backend}, with a bfloat16 matmul peak of {peak_flops / 1e12:.0f} TFLOP/s.", out)
    click.echo((out / "speed.md").read_text("utf-8"))
    if errors := {result.error for result in results if result.error}:
        raise click.ClickException("\n".join(errors))


if __name__ == "__main__":
    main()
