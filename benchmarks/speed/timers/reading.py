"""Times one function of `data_path`, with the case's `paths` and `kwargs` as its arguments."""

from pathlib import Path

from benchmarks.speed import data_path
from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, run_timer_main
from benchmarks.speed.usage import get_peak_megabytes


def time_function(case: Request) -> dict[str, Measurement]:
    throughput = getattr(data_path, case["function"])(*map(Path, case["paths"]), **case["kwargs"])
    return {name: Measurement(getattr(throughput, name), get_peak_megabytes()) for name in ("per_second", "per_core")}


if __name__ == "__main__":
    run_timer_main(time_function)
