"""The timing loops and the JSON protocol of the timers."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.speed.table import Measurement
from benchmarks.speed.usage import get_peak_megabytes

Request = dict[str, Any]


def measure_durations(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Time `calls` interleaved, each for about `seconds` and at least twice, after one warm-up call."""
    for call in calls:
        call()
    all_durations: list[list[float]] = [[] for _ in calls]
    while len(all_durations[0]) < 2 or sum(map(sum, all_durations)) < seconds * len(calls):
        for call, call_durations in zip(calls, all_durations, strict=True):
            start_time = time.perf_counter()
            call()
            call_durations.append(time.perf_counter() - start_time)
    return all_durations


def measure_rates(calls: Sequence[Callable[[], object]], example_count: int, seconds: float) -> list[float]:
    """Return each function's median examples per second. Interleaving exposes them to the same noise."""
    return [example_count / statistics.median(call_durations) for call_durations in measure_durations(calls, seconds)]


def measure_rate(call: Callable[[], object], example_count: int, seconds: float) -> Measurement:
    """Return the median examples per second of `call`, with this process's peak memory so far."""
    return Measurement(measure_rates([call], example_count, seconds)[0], get_peak_megabytes())


def run_timer_main(timer: Callable[[Request], dict[str, Measurement]]) -> None:
    print(json.dumps(timer(json.loads(sys.argv[1])), default=vars))


def measure_async_rate(
    step: Callable[[], Any], wait: Callable[[Any], object], example_count: int, seconds: float
) -> Measurement:
    """`measure_rate` for an asynchronous device, which `wait` synchronizes after each group of steps."""
    queued_step_count = 10 if seconds else 1
    return Measurement(
        measure_rate(
            lambda: wait([step() for _ in range(queued_step_count)][-1]), queued_step_count * example_count, seconds
        ).value
    )
