"""Every command of `docs/seasons.md`, on three synthetic seasons and with short runs."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from mtlcc_keras import load_run

PAGE = Path(__file__).parents[2] / "docs" / "seasons.md"
FIELD_COUNT = 180
NETWORK_FLAGS = ["--epochs=12", "--batch-size=16", "--set=learning_rate=0.02", "--set=mixup=0"]
NETWORK_FLAGS += ["--model=tempcnn", "--set=width=8", "--set=kernel_size=1"]
FOREST_FLAGS = ["--model=random-forest", "--set=trees=20"]


def write_season(year, crops):
    """Write a table in which each crop has its B08 peak in a different month."""
    rng = np.random.default_rng(year)
    rows = [
        (f"field{field}", f"{year}-{month:02}-15", 900, 2000 + 2500 * (month == 4 + field % len(crops)), crop)
        for field, crop in zip(range(FIELD_COUNT), crops * FIELD_COUNT, strict=False)
        for month in range(3, 9)
    ]
    table = pd.DataFrame(rows, columns=["id", "date", "B04", "B08", "label"])
    table[["B04", "B08"]] += rng.integers(-200, 200, (len(table), 2))
    table.to_csv(f"{year}.csv", index=False)


def test_documented_commands_export_a_retrained_model(mtlcc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for year, new_crops in ((2022, []), (2023, []), (2024, ["hemp"])):
        write_season(year, ["barley", "wheat", "maize", *new_crops])
    for block in re.findall(r"```\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        for command in re.split(r"\n|&&", block.strip()):
            program, *arguments = shlex.split(command)
            assert program == "mtlcc"
            if arguments[0] == "train":
                arguments += NETWORK_FLAGS if "served" in arguments else FOREST_FLAGS
            mtlcc(*arguments)

    assert pd.read_csv("unseen/seasons.csv").all_kappa.min() > 0.9
    june = pd.read_csv("june.csv").merge(pd.read_csv("2024.csv").drop_duplicates("id"), on="id")
    assert (june.label_x == june.label_y)[june.label_y != "hemp"].mean() > 0.9
    tuned = load_run("tuned")
    assert "hemp" in [crop.id for crop in tuned.info.classes] and tuned.history.validation_kappa.iloc[-1] > 0.9
    assert (tmp_path / "models/crops/1/saved_model.pb").is_file()

    for run_name in ("retrained", "tuned"):
        mtlcc("evaluate", run_name, "2024", "--split", "all", "--month-sample", 0, "--out", f"{run_name}-2024")
    served_metrics, *other_metrics = (
        json.loads(Path(f"{name}-2024/metrics.json").read_bytes()) for name in ("in", "retrained", "tuned")
    )
    assert (served_metrics["count"], served_metrics["trained"]) == (FIELD_COUNT, 0)
    for metrics in other_metrics:
        assert metrics["count"] == FIELD_COUNT - metrics["trained"] < FIELD_COUNT / 4
