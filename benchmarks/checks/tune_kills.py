"""Kill a search at random moments while it writes, and compare it with an uninterrupted search. Needs Linux.

    python -m benchmarks.checks.tune_kills DATASET WORK [--kills 5] [OPTIONS OF TUNE]

The job gets SIGKILL `--kills` times and SIGTERM once. Before that, a trial's process gets SIGKILL, as it would
from the kernel when memory runs out. With several workers use `--method random`, whose samples ignore their timing.
A status of 0 means that the search had ended before the signal.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pandas as pd

from benchmarks.checks.tune_cluster import MTLCC_COMMAND


def read_outputs(search_directory: Path) -> pd.DataFrame:
    """Return `trials.csv`. Raises if an existing output file cannot be parsed."""
    for name, parse in (("search.json", json.loads), ("best.toml", tomllib.loads)):
        if (search_directory / name).exists():
            parse((search_directory / name).read_text())
    return (
        pd.read_csv(search_directory / "trials.csv")
        if (search_directory / "trials.csv").exists()
        else pd.DataFrame({"status": []})
    )


def count_changes(job: subprocess.Popen[bytes], search_directory: Path, max_changes: float = math.inf) -> int:
    """Count directory changes up to `max_changes` or the job's exit. Unlike time, the count is load-independent."""
    change_count, previous_mtimes = 0, None
    while change_count < max_changes and job.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(OSError):
            mtimes = {path: path.stat().st_mtime_ns for path in search_directory.rglob("*")}
            change_count, previous_mtimes = (
                change_count + (previous_mtimes is not None and mtimes != previous_mtimes),
                mtimes,
            )
    if job.poll():
        sys.exit(f"The job exited with {job.returncode}.")
    return change_count


def interrupt_job(job: subprocess.Popen[bytes], search_directory: Path, signal_number: signal.Signals) -> None:
    children = list_child_pids(job.pid)
    job.send_signal(signal_number)
    status = job.wait()
    deadline = time.monotonic() + 30
    while any(is_alive(child) for child in children):
        if time.monotonic() > deadline:
            sys.exit("A trial's process outlived the job.")
        time.sleep(0.1)
    status_counts = read_outputs(search_directory).status.value_counts().to_dict()
    checkpoint_count = len(list(search_directory.glob("running/*/checkpoint*")))
    print(f"{signal_number.name}: status {status}, trials {status_counts}, {checkpoint_count} checkpoints")


def list_child_pids(pid: int) -> list[int]:
    process = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, text=True)
    return [int(child) for child in process.stdout.split()]


def is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kills", type=int, default=5)
    arguments, options = parser.parse_known_args()
    uninterrupted, killed = arguments.work / "uninterrupted", arguments.work / "killed"
    tune_command = [*MTLCC_COMMAND, "tune", str(arguments.dataset), *options, "--out"]

    change_count = count_changes(
        subprocess.Popen([*tune_command, str(uninterrupted)], stdout=subprocess.DEVNULL), uninterrupted
    )
    signals = [signal.SIGKILL, signal.SIGTERM] + [signal.SIGKILL] * (arguments.kills - 1)
    for attempt, signal_number in enumerate(signals):
        job = subprocess.Popen([*tune_command, str(killed)], stdout=subprocess.DEVNULL)
        if attempt == 0:
            while not list(killed.glob("running/*/history.csv")) and job.poll() is None:
                count_changes(job, killed, 1)
            os.kill(list_child_pids(job.pid)[0], signal.SIGKILL)
            print("SIGKILL to a trial's process")
        count_changes(job, killed, random.uniform(0.1, 1.4) * change_count / len(signals))
        interrupt_job(job, killed, signal_number)
    subprocess.run([*tune_command, str(killed)], check=True)

    pd.testing.assert_frame_equal(
        *(
            read_outputs(search_directory).drop(columns=["worker", "seconds"])
            for search_directory in (uninterrupted, killed)
        )
    )
    contents = [
        ((search_directory / "best.toml").read_text(), sorted(path.name for path in search_directory.rglob("*")))
        for search_directory in (uninterrupted, killed)
    ]
    if contents[0] != contents[1]:
        sys.exit(f"best.toml or the list of files differs: {contents}")
    print("Both searches have the same trials, scores, best.toml and list of files.")


if __name__ == "__main__":
    main()
