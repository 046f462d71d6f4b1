"""The baseline for scenes: a 500-tree random forest on each pixel's series."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

import mtlcc_keras

FORESTS = ("forest", "forest-raw")
_INDEX_BANDS = (("B08", "B04"), ("B08", "B11"), ("B03", "B08"), ("B08", "B05"), ("B11", "B12"))
_MAX_CLOUD_PROBABILITY = 0.4


def read_features(source: Path, name: str) -> np.ndarray:
    """Return the features `(rows, columns, features)` of one of `FORESTS`.

    `forest-raw` gets the values as they are. `forest` gets them without clouds (by SCL, or by the cloud probability
    CLP), interpolated linearly in time, and with five normalized differences where the bands allow.
    """
    scenes = mtlcc_keras.open_scenes(source)
    if name == "forest" and "CLP" not in scenes.bands:
        scenes = mtlcc_keras.open_scenes(source, mtlcc_keras.SceneSelection(cloud_mask=True))
    values = scenes.read(scenes.grid.window)
    if name == "forest":
        bands = dict(zip(scenes.bands, np.moveaxis(values, -1, 0), strict=True))
        is_cloudy = bands.pop("CLP", np.zeros(values.shape[:3])) > _MAX_CLOUD_PROBABILITY
        indices = [(bands[a] - bands[b]) / (bands[a] + bands[b]) for a, b in _INDEX_BANDS if {a, b} <= bands.keys()]
        values = np.where(is_cloudy[..., None], np.nan, np.stack([*bands.values(), *indices], axis=-1))
        series = pd.DataFrame(values.reshape(len(values), -1), pd.to_datetime(list(scenes.dates)))
        values = series.interpolate("time", limit_direction="both").to_numpy().reshape(values.shape)
    return np.nan_to_num(np.moveaxis(values, 0, 2)).reshape(*values.shape[1:3], -1)


def predict_with_forest(features: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return the map of a forest that is fitted to the pixels whose `labels` are above 0."""
    forest = RandomForestClassifier(500, random_state=seed, n_jobs=-1).fit(features[labels > 0], labels[labels > 0])
    return forest.predict(features.reshape(labels.size, -1)).reshape(labels.shape)
