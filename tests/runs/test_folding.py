"""Inference on a CPU folds batch norms away, and gives what the layers give."""

import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.layers import BatchNorm
from mtlcc_keras.runs.predictor import Predictor, fold_batch_norms
from tests.helpers.small_runs import make_example_batch, make_run_info


@pytest.mark.parametrize(("name", "left"), [("tempcnn", ["dense_norm"]), ("msresnet", [])])
def test_folded_batch_norms_track_weight_updates(name, left):
    info, batch, rng = make_run_info("parcels", model=name), make_example_batch("parcels"), np.random.default_rng(0)
    model = info.recipe.build(info.spec)
    assert [layer.name for layer in fold_batch_norms(model).layers if isinstance(layer, BatchNorm)] == left
    predictor = Predictor(model)
    before = predictor(batch)["logits"]
    for weight in model.weights:
        if weight.name in ("bias", "gamma", "beta", "moving_mean", "moving_variance"):
            weight.assign_add(rng.uniform(-0.3, 0.3, weight.shape))
    expected = model({key: tf.constant(batch[key]) for key in model.input})["logits"]
    assert np.abs(expected - before).max() > 0.1
    np.testing.assert_allclose(predictor(batch)["logits"], expected, atol=1e-4)
