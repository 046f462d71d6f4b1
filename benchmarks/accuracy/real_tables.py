"""The parcel models on real tables: kappa over the pooled out-of-fold predictions.

    python -m benchmarks.accuracy.real_tables TABLES WORK [--models transformer random-forest]
        [--seeds 3] [--set KEY=VALUE]

TABLES contains the four CSV files, each with a `fold` column. Finished runs in WORK are reused.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

import mtlcc_keras
import tfds_builders

BANDS = {"bavaria": None, "france": None, "rondonia": None, "matogrosso": ["BLUE", "EVI", "MIR", "NDVI", "NIR", "RED"]}
MAIN_MODELS = ("transformer", "random-forest")
OTHER_MODELS = ("lstm", "tempcnn", "msresnet", "duplo")


def prepare_folds(tables: Path, name: str, work_directory: Path) -> list[Path]:
    """Prepare one dataset per fold, with that fold as the test split and validation data from the other folds."""
    table = pd.read_csv(tables / f"{name}.csv")
    datasets = []
    for fold in sorted(table.fold.unique()):
        directory = work_directory / name / f"fold{fold}"
        if not (directory / "dataset").exists():
            directory.mkdir(parents=True, exist_ok=True)
            table.assign(split=np.where(table.fold == fold, "test", "train")).to_csv(
                directory / "table.csv", index=False
            )
            tfds_builders.prepare_table(directory / "table.csv", directory / "dataset", bands=BANDS[name])
        datasets.append(directory / "dataset")
    return datasets


def compute_pooled_kappa(datasets: list[Path], model: str, seed: int, settings: Mapping[str, str]) -> float:
    confusion = np.array(0)
    for dataset in datasets:
        directory = dataset.with_name(f"{model}-seed{seed}")
        if not (directory / "evaluation").exists():
            run = mtlcc_keras.train(dataset, directory / "run", model=model, seed=seed, settings=settings)
            mtlcc_keras.evaluate(run, dataset, directory / "evaluation")
        confusion = confusion + pd.read_csv(directory / "evaluation/confusion_matrix.csv", index_col=0).to_numpy()
    return compute_kappa(confusion)


def compute_kappa(confusion: np.ndarray) -> float:
    reference, prediction = np.indices(confusion.shape).reshape(2, -1)
    return cohen_kappa_score(reference, prediction, sample_weight=confusion.ravel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=MAIN_MODELS + OTHER_MODELS)
    parser.add_argument("--seeds", type=int, default=3, help="for the Transformer and the forest; the others get one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(pair.split("=") for pair in arguments.set)
    rows = []
    for name in BANDS:
        datasets = prepare_folds(arguments.tables, name, arguments.work)
        for model in arguments.models:
            if model == "duplo" and name != "bavaria":
                continue
            for seed in range(arguments.seeds if model in MAIN_MODELS else 1):
                rows.append(
                    {"table": name, "model": model, "kappa": compute_pooled_kappa(datasets, model, seed, settings)}
                )
                print(f"seed {seed}", rows[-1], flush=True)
    table = pd.DataFrame(rows).pivot_table("kappa", "table", "model", sort=False)
    if set(MAIN_MODELS) <= set(table):
        table["error reduction"] = 1 - (1 - table["transformer"]) / (1 - table["random-forest"])
    table.loc["mean"] = table.mean(skipna=False)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
