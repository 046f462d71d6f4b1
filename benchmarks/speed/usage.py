"""The wall time and peak memory of a process."""

import dataclasses
import json
import resource
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path


class ProcessError(Exception):
    """A measured process exited with an unexpected status. The message has the tail of its stderr."""


@dataclasses.dataclass(frozen=True)
class ResourceUsage:
    """`megabytes` is the peak resident size of the process, or of its largest child."""

    seconds: float
    megabytes: float
    last_line: str


def run_command(*command: object, expected_statuses: Collection[int] = (0,)) -> ResourceUsage:
    """Run `command` through this file as a small launcher, because a child inherits its parent's peak memory."""
    launcher = [sys.executable, "-I", "-S", __file__]
    process = subprocess.run([*launcher, *map(str, command)], capture_output=True, text=True)
    status, usage = json.loads(process.stdout) if process.returncode == 0 else (None, [])
    if status not in expected_statuses:
        raise ProcessError(f"exit status {status}: {process.stderr.strip()[-1500:]}")
    return ResourceUsage(*usage)


def run_mtlcc(*arguments: object, expected_statuses: Collection[int] = (0,)) -> ResourceUsage:
    """Measure one `mtlcc` command, including its start-up."""
    return run_command(Path(sys.executable).with_name("mtlcc"), *arguments, expected_statuses=expected_statuses)


def get_peak_megabytes(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _launch_command(command: list[str]) -> None:
    start_time = time.perf_counter()
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    seconds, last_line = time.perf_counter() - start_time, process.stdout.strip().rpartition("\n")[2]
    print(json.dumps([process.returncode, [seconds, get_peak_megabytes(resource.RUSAGE_CHILDREN), last_line]]))


if __name__ == "__main__":
    _launch_command(sys.argv[1:])
