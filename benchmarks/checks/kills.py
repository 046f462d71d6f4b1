"""Kill `train` and `prepare` at random moments. A rerun must give the result of an uninterrupted job.

    python -m benchmarks.checks.kills TABLE.csv [--kills 20]

The delay of a kill starts at the job's first write to disk, so that few kills occur during TensorFlow's import.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import mtlcc_keras
from mtlcc_keras.datasets.metadata import read_metadata

TRAINING_FLAGS = ["--model=tempcnn", "--set=width=8", "--epochs=40", "--checkpoint-seconds=0"]
RANDOM = random.Random(0)


def run_and_signal(
    arguments: Sequence[object], has_started: Callable[[], bool], delay_seconds: float, signal_number: signal.Signals
) -> int:
    """Run a command, signal it `delay_seconds` after `has_started` unless it has exited, and return its status."""
    command = [sys.executable, "-m", "mtlcc_keras", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not has_started():
            time.sleep(0.002)
        try:
            return process.wait(delay_seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal_number)
            return process.wait()


def run_to_completion(arguments: Sequence[object]) -> None:
    status = run_and_signal(arguments, lambda: False, 0, signal.SIGKILL)
    assert status == 0, f"{arguments} ended with {status}"


def make_modification_check(directory: Path, pattern: str) -> Callable[[], bool]:
    now = time.time()

    def is_modified() -> bool:
        try:
            return any(path.stat().st_mtime > now for path in directory.glob(pattern))
        except FileNotFoundError:
            return True

    return is_modified


def list_file_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir())


def kill_prepare(table: Path, work_directory: Path, kill_count: int) -> Path:
    run_to_completion(["prepare", "table", table, "--out", work_directory / "uninterrupted"])
    command = ["prepare", "table", table, "--out", work_directory / "killed"]
    statuses = Counter(
        run_and_signal(
            command, make_modification_check(work_directory, "**/new/*/job*"), RANDOM.uniform(0, 0.01), signal.SIGKILL
        )
        for _ in range(kill_count)
    )
    assert statuses == {-signal.SIGKILL: kill_count}, f"Some kills came too late ({statuses}). Give a larger table."
    run_to_completion(command)
    assert read_metadata(work_directory / "killed") == read_metadata(work_directory / "uninterrupted")
    assert list_file_names(work_directory / "killed") == list_file_names(
        work_directory / "uninterrupted"
    ) and list_file_names(work_directory) == ["killed", "uninterrupted"]
    print("prepare: exit statuses", dict(statuses), "and then the same dataset")
    return work_directory / "killed"


def kill_train(dataset: Path, work_directory: Path, kill_count: int) -> None:
    run_to_completion(["train", dataset, *TRAINING_FLAGS, "--out", work_directory / "uninterrupted"])
    uninterrupted = mtlcc_keras.load_run(work_directory / "uninterrupted")
    command = ["train", dataset, *TRAINING_FLAGS, "--out", work_directory / "killed"]
    statuses: Counter[int] = Counter()
    for kill_index in range(kill_count):
        # Every fifth kill occurs during start-up, the others during training, where each step writes a checkpoint.
        pattern, max_delay = (
            ("checkpoint.npz", 1.5 * uninterrupted.history.seconds.sum() / kill_count) if kill_index % 5 else ("*", 2)
        )
        signal_number = signal.SIGTERM if kill_index % 4 == 3 else signal.SIGKILL
        has_started = make_modification_check(work_directory, f"killed/{pattern}" if kill_index else "*")
        statuses[run_and_signal(command, has_started, RANDOM.uniform(0, max_delay), signal_number)] += 1
    assert statuses.keys() <= {-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM}, statuses
    run_to_completion(command)
    killed = mtlcc_keras.load_run(work_directory / "killed")
    pairs = zip(killed.model.get_weights(), uninterrupted.model.get_weights(), strict=True)
    difference = max(np.abs(actual - expected).max() for actual, expected in pairs)
    assert difference < 1e-6 and list_file_names(killed.folder) == list_file_names(uninterrupted.folder)
    assert killed.history.drop(columns="seconds").equals(uninterrupted.history.drop(columns="seconds"))
    print("train: exit statuses", dict(statuses), f"and then the same history, and weights within {difference:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--kills", type=int, default=20, help="kills of train; prepare gets a fifth as many")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as dataset_directory, tempfile.TemporaryDirectory() as run_directory:
        dataset = kill_prepare(arguments.table, Path(dataset_directory), arguments.kills // 5)
        kill_train(dataset, Path(run_directory), arguments.kills)


if __name__ == "__main__":
    main()
