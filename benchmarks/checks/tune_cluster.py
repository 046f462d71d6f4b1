"""A search with a chief and two workers on loopback, and then `train --config best.toml`.

    python -m benchmarks.checks.tune_cluster DATASET WORK [OPTIONS OF TUNE]

Fails unless both workers trained and the new run has the best trial's validation scores.
"""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd

MTLCC_COMMAND = (sys.executable, "-m", "mtlcc_keras")


def run_search(dataset: Path, search_directory: Path, options: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        chief_variables = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(probe.getsockname()[1])}
    processes = [
        subprocess.Popen(
            [*MTLCC_COMMAND, "tune", str(dataset), *options, "--out", str(search_directory)],
            env={**os.environ, **chief_variables, "KERASTUNER_TUNER_ID": name},
            stdout=None if name == "chief" else subprocess.DEVNULL,
        )
        for name in ("chief", "tuner0", "tuner1")
    ]
    if any(statuses := [process.wait() for process in processes]):
        sys.exit(f"The chief and the workers exited with {statuses}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    arguments, options = parser.parse_known_args()
    search_directory, run_directory = arguments.work / "search", arguments.work / "run"
    run_search(arguments.dataset, search_directory, options)
    subprocess.run(
        [
            *MTLCC_COMMAND,
            "train",
            arguments.dataset,
            "--config",
            search_directory / "best.toml",
            "--out",
            run_directory,
        ],
        check=True,
    )

    trials, metric_names = pd.read_csv(search_directory / "trials.csv"), ["validation_kappa", "validation_loss"]
    expected = trials.set_index("rank").loc[1, metric_names].astype(float)
    actual = pd.read_csv(run_directory / "history.csv").query("best").iloc[-1][metric_names].astype(float)
    print(trials.groupby(["worker", "status"]).size().to_string())
    print(pd.DataFrame({"best trial": expected, "train --config": actual}).to_string(float_format="{:.9f}".format))
    if trials.worker.nunique() < 2 or (expected - actual).abs().max() > 1e-6:
        sys.exit("A worker ran no trial, or the run differs from the best trial.")


if __name__ == "__main__":
    main()
