"""The default tile model against a per-pixel random forest, by cross-validation over the fields of real scenes.

    python -m benchmarks.accuracy.field_folds DATA WORK

The default test split of these small areas has only a few fields. Here every field is scored once, by a model that was
trained without its labels. Each fold has a seed of its own. The forests also learn from the network's
validation fields. Finished runs in WORK are reused.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from sklearn.metrics import accuracy_score, cohen_kappa_score

import mtlcc_keras
import tfds_builders
from benchmarks.accuracy.pixel_forest import FORESTS, predict_with_forest, read_features
from benchmarks.accuracy.real_scenes import SETS
from mtlcc_keras.imagery.stack import SceneStack
from tfds_builders.scenes.fields import NO_FIELD, find_polygon_fields, find_raster_fields
from tfds_builders.scenes.labels import PolygonLabels, open_labels

FOLD_COUNT = 3


def assign_folds(scenes: SceneStack, path: Path, attribute: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's class id (0 if unlabeled) and fold. A class's fields go to the folds in turn, by size."""
    grid = scenes.grid
    labels = open_labels(path, grid, None, attribute, None)
    if isinstance(labels, PolygonLabels):
        fields = find_polygon_fields(labels, grid, np.inf)
    else:
        fields = find_raster_fields(labels, grid, [grid.window])
    folds = np.argsort(np.lexsort([-fields.areas, fields.class_indices])) % FOLD_COUNT
    class_ids = np.array([crop.id for crop in labels.classes])[fields.class_indices]
    indices = fields.read(grid.window)
    return np.where(indices == NO_FIELD, 0, class_ids[indices]), folds[indices]


def predict_with_network(source: Path, scenes: SceneStack, labels: np.ndarray, seed: int, work: Path) -> np.ndarray:
    """Return the map of a default run that was trained on the label raster `labels`."""
    label_path, grid = work / "labels.tif", scenes.grid
    if not label_path.exists():
        work.mkdir(parents=True, exist_ok=True)
        with rasterio.open(
            label_path, "w", "GTiff", grid.width, grid.height, 1, grid.crs, grid.transform, "int32"
        ) as f:
            f.write(labels, 1)
    tfds_builders.prepare_scenes(source, label_path, work / "dataset", split="5:1")
    run = mtlcc_keras.train(work / "dataset", work / "run", seed=seed)
    mtlcc_keras.predict(run, source, work / "map.tif", overwrite=True)
    with rasterio.open(work / "map.tif") as raster:
        return raster.read(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    rows = []
    for name, (images, label_file, attribute) in SETS.items():
        source = arguments.data / images
        scenes = mtlcc_keras.open_scenes(source)
        labels, folds = assign_folds(scenes, arguments.data / label_file, attribute)
        maps = {model: np.zeros_like(labels) for model in ("network", *FORESTS)}
        features = {forest: read_features(source, forest) for forest in FORESTS}
        for fold in range(FOLD_COUNT):
            is_held_out = folds == fold
            train_labels, work = np.where(is_held_out, 0, labels), arguments.work / name / f"fold{fold}"
            maps["network"][is_held_out] = predict_with_network(source, scenes, train_labels, fold, work)[is_held_out]
            for forest in FORESTS:
                maps[forest][is_held_out] = predict_with_forest(features[forest], train_labels, fold)[is_held_out]
        for model, predicted in maps.items():
            pair = labels[labels > 0], predicted[labels > 0]
            scores = {"kappa": cohen_kappa_score(*pair), "accuracy": accuracy_score(*pair)}
            rows.append({"set": name, "model": model, "pixels": len(pair[0]), **scores})
            print(rows[-1], flush=True)
    print(pd.DataFrame(rows).pivot(index="set", columns="model").round(3).to_string())


if __name__ == "__main__":
    main()
