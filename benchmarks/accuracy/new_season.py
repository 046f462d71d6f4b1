"""Mato Grosso's 2015 season, from the seasons before it: unseen, after fine-tuning, and with shifted dates.

    python -m benchmarks.accuracy.new_season TABLES WORK [--seeds 3]

Finished runs in WORK are reused.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import mtlcc_keras
import tfds_builders
from benchmarks.accuracy.real_tables import BANDS
from mtlcc_keras.evaluation.evaluate import score

SEASON = 2015
NEW_CLASS = "Soy_Sunflower"
LABELED_FRACTION = 0.1


def prepare_dataset(table: pd.DataFrame, is_test: pd.Series, directory: Path) -> Path:
    """Prepare a dataset with the `is_test` rows as its test split, and 10% of the others for validation."""
    if not (directory / "dataset").exists():
        directory.mkdir(parents=True, exist_ok=True)
        table.assign(split=np.where(is_test, "test", "train")).to_csv(directory / "table.csv", index=False)
        tfds_builders.prepare_table(directory / "table.csv", directory / "dataset", bands=BANDS["matogrosso"])
    return directory / "dataset"


def count_changes_after_year_shift(run: mtlcc_keras.Run, table: pd.DataFrame, directory: Path) -> int:
    """Count the rows of `predict`'s output whose label or confidence changes when all dates shift by 8 years."""
    outputs = []
    for years in (0, 8):
        table.assign(date=table.date + pd.DateOffset(years=years)).to_csv(directory / "shifted.csv", index=False)
        mtlcc_keras.predict(run, directory / "shifted.csv", directory / "labels.csv", overwrite=True)
        outputs.append(pd.read_csv(directory / "labels.csv")[["id", "label", "confidence"]])
    return int((outputs[0] != outputs[1]).any(axis=1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.tables / "matogrosso.csv", parse_dates=["date"]).query("label != @NEW_CLASS")
    is_new = table.groupby("id").date.transform("min").dt.year == SEASON
    new_table, earlier_dataset = table[is_new], prepare_dataset(table, is_new, arguments.work / "earlier")
    rows = []
    for seed in range(arguments.seeds):
        directory = arguments.work / f"seed{seed}"
        pretrained = mtlcc_keras.train(earlier_dataset, directory / "old", seed=seed)
        forest_run = mtlcc_keras.train(earlier_dataset, directory / "forest", model="random-forest", seed=seed)
        labeled_ids = new_table.id.drop_duplicates().sample(frac=LABELED_FRACTION, random_state=seed)
        few_label_dataset = prepare_dataset(new_table, ~new_table.id.isin(labeled_ids), directory / "few")
        fine_tuned = mtlcc_keras.train(few_label_dataset, directory / "tuned", init=pretrained, seed=seed)
        from_scratch = mtlcc_keras.train(few_label_dataset, directory / "fresh", seed=seed)
        unseen_scores = score(pretrained, earlier_dataset)
        rows.append(
            {
                "series of 2015": unseen_scores.count,
                "transformer": unseen_scores.kappa,
                "forest": score(forest_run, earlier_dataset).kappa,
                "calibration error": unseen_scores.calibration_error,
                "on 90 %: old": score(pretrained, few_label_dataset).kappa,
                "on 90 %: fine-tuned": score(fine_tuned, few_label_dataset).kappa,
                "on 90 %: from scratch": score(from_scratch, few_label_dataset).kappa,
                "changed by eight years": count_changes_after_year_shift(pretrained, new_table, directory),
            }
        )
        print(f"seed {seed}", rows[-1], flush=True)
    results = pd.DataFrame(rows).T
    print(results.assign(mean=results.mean(axis=1)).round(3).to_string())


if __name__ == "__main__":
    main()
