"""The random forest baseline: a Keras model computes its features, and scikit-learn fits its trees."""

from typing import Literal

import keras
import numpy as np
from keras import ops
from pydantic import NonNegativeInt, PositiveInt

from mtlcc_keras.layers import DecisionForest, EvenlySpacedDates, SpectralIndices
from mtlcc_keras.models.blocks import PAPER_DATES
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import Settings


class ForestSettings(Settings):
    """For `max_depth` and `class_cap`, 0 is no limit."""

    trees: PositiveInt = 500
    max_depth: NonNegativeInt = 0
    min_samples_leaf: PositiveInt = 1
    max_features: Literal["sqrt", "log2"] = "sqrt"
    class_cap: NonNegativeInt = 0


def build_features(spec: ModelSpec, settings: ForestSettings) -> keras.Model:
    """Return the forest without its trees, whose output is `features` in place of `logits`."""
    inputs = build_inputs(spec, settings)
    indices = SpectralIndices(spec.bands, name="indices")
    if settings.encoding == "paper":
        steps = EvenlySpacedDates(PAPER_DATES, name="steps")(indices(inputs.values), inputs.valid)
    else:
        medians = np.array(spec.get_statistics().centre[: len(spec.bands)], np.float32)
        steps = inputs.fill_gaps(indices(ops.where(inputs.present, inputs.values, medians)))
    return inputs.build_model("features", features=keras.layers.Flatten()(steps))


def fit_random_forest(
    feature_model: keras.Model,
    features: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    settings: ForestSettings,
    seed: int,
) -> keras.Model:
    """Fit the trees to the features of the training parcels, and return the whole model."""
    from sklearn.ensemble import RandomForestClassifier  # Takes a second to import, and only this needs it.

    if settings.class_cap:
        order = np.random.default_rng(seed).permutation(len(labels))
        kept = np.concatenate([order[labels[order] == label][: settings.class_cap] for label in np.unique(labels)])
        features, labels = features[kept], labels[kept]
    weights = np.bincount(labels)[labels] ** -settings.balance if settings.balance else None
    forest = RandomForestClassifier(
        settings.trees,
        max_depth=settings.max_depth or None,
        min_samples_leaf=settings.min_samples_leaf,
        max_features=settings.max_features,
        random_state=seed,
        n_jobs=-1,
    ).fit(features, labels, weights)
    trees = DecisionForest.from_trees(
        [tree.tree_ for tree in forest.estimators_], forest.classes_, class_count, "forest"
    )
    outputs = {"logits": trees(feature_model.output["features"]), "observed": feature_model.output["observed"]}
    return keras.Model(feature_model.input, outputs, name="random_forest")


RANDOM_FOREST = ModelDefinition(
    "parcels",
    build_features,
    {"default": ForestSettings(), "paper": ForestSettings(encoding="paper", class_cap=500)},
    search_ranges={
        "default": {
            "trees": "200,500,1000",
            "max_depth": "4,8,16,0",
            "min_samples_leaf": "1,2,4,8",
            "max_features": "log2,sqrt",
        },
        # Those of `src/random_forest.py` in MarcCoru/crop-type-mapping.
        "paper": {
            "trees": ",".join(map(str, range(200, 2001, 200))),
            "max_depth": ",".join(map(str, [*range(10, 111, 10), 0])),
            "min_samples_leaf": "1,2,3",
            "max_features": "log2,sqrt",
        },
    },
    stage_titles={"indices": "input"},
    # A tree's vote jumps when rounding crosses one of its thresholds.
    min_agreement_fraction=0.9,
)
