"""Tile models against a per-pixel random forest on real scenes, through the full pipeline.

    python -m benchmarks.accuracy.real_scenes DATA WORK [--models convgru tile-attention forest forest-raw]
        [--seeds 3] [--set KEY=VALUE]

DATA holds `flanders/` and `slovenia-ndvi/`. Finished runs in WORK are reused.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow_datasets as tfds
from sklearn.metrics import cohen_kappa_score

import mtlcc_keras
import tfds_builders
from benchmarks.accuracy.pixel_forest import FORESTS, predict_with_forest, read_features
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.evaluation.evaluate import score
from mtlcc_keras.imagery.grid import Grid

SETS = {
    "flanders-2018": ("flanders/patch_2018/images", "flanders/patch_2018/labels.tif", None),
    "flanders-2019": ("flanders/patch_2019/images", "flanders/patch_2019/labels.tif", None),
    "slovenia": ("slovenia-ndvi/images", "slovenia-ndvi/labels.gpkg", "LULC_ID"),
}


def read_split_labels(dataset: Path, split: str, grid: Grid) -> np.ndarray:
    """Return the class index + 1 of each pixel of `grid` that is labeled in `split`, and 0 elsewhere."""
    labels = np.zeros((grid.height, grid.width), np.int32)
    for tile in tfds.as_numpy(tfds.builder_from_directory(dataset).as_dataset(split=split)):
        left, top = (round(offset) for offset in ~grid.transform @ (tile["transform"][0], tile["transform"][3]))
        rows, columns = np.nonzero(tile["label"] != UNLABELED)
        labels[top + rows, left + columns] = tile["label"][rows, columns] + 1
    return labels


def score_forest(scenes: Path, dataset: Path, name: str, seed: int) -> float:
    grid = mtlcc_keras.open_scenes(scenes).grid
    train, test = (read_split_labels(dataset, split, grid) for split in ("train", "test"))
    return cohen_kappa_score(test[test > 0], predict_with_forest(read_features(scenes, name), train, seed)[test > 0])


def run_pipeline(scenes: Path, dataset: Path, model: str, seed: int, settings: Mapping[str, str]) -> float:
    directory = dataset.with_name(f"{model}-seed{seed}")
    run = mtlcc_keras.train(dataset, directory / "run", model=model, settings=settings, seed=seed)
    if seed == 0:
        mtlcc_keras.predict(run, scenes, directory / "map.tif", overwrite=True)
        mtlcc_keras.export(run, directory / "serving")
    return score(run, dataset).kappa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=["convgru", "tile-attention", *FORESTS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(pair.split("=") for pair in arguments.set)
    rows = []
    for seed in range(arguments.seeds):
        for name, (scenes, labels, field) in SETS.items():
            dataset = arguments.work / name / "dataset"
            tfds_builders.prepare_scenes(arguments.data / scenes, arguments.data / labels, dataset, label_field=field)
            for model in arguments.models:
                if model in FORESTS:
                    kappa = score_forest(arguments.data / scenes, dataset, model, seed)
                else:
                    kappa = run_pipeline(arguments.data / scenes, dataset, model, seed, settings)
                rows.append({"model": model, "set": name, "kappa": kappa})
                print(f"seed {seed}", rows[-1], flush=True)
    table = pd.DataFrame(rows).groupby(["model", "set"]).kappa.agg(["mean", "min", "max"])
    print(table.round(3).to_string())
    print("mean kappa:", table["mean"].groupby("model").mean().round(3).to_dict())


if __name__ == "__main__":
    main()
