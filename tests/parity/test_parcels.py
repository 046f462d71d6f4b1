"""The recorded outputs of the PyTorch parcel classifiers."""

import datetime as dt
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.core.bands import REFLECTANCE_SCALE
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.runs.optimizer import make_optimizer
from tests.helpers.torch_weights import load_recorded_model


def test_outputs_attention_and_input_gradients_match_original(parcel_case):
    case = dict(np.load(parcel_case))
    model = load_recorded_model(case)
    series = tf.constant(case["input"])
    parcel_count, date_count, _ = series.shape
    dates = np.tile(
        encode_dates(dt.date(2018, 1, 1) + dt.timedelta(day) for day in range(date_count)), (parcel_count, 1)
    )
    with tf.GradientTape() as tape:
        tape.watch(series)
        inputs = {
            "reflectance": series * REFLECTANCE_SCALE,
            "dates": tf.constant(dates),
            "season_year": tf.fill([parcel_count], 2018),
        }
        logits = model(inputs)["logits"]
        max_probabilities = tf.reduce_max(tf.nn.softmax(logits), axis=-1)
    np.testing.assert_allclose(tf.nn.log_softmax(logits), case["logprobabilities"], atol=1e-5, rtol=0)
    assert ("attention" in case) == (model.name == "transformer")
    if "attention" in case:
        attention = keras.Model(model.input, model.get_layer("block1_attention").output[1])(inputs)
        np.testing.assert_allclose(attention, case["attention"], atol=1e-5, rtol=0)
        np.testing.assert_allclose(tape.gradient(max_probabilities, series), case["input_gradient"], atol=1e-5, rtol=0)


def test_warmup_schedule_matches_original(reference_dir):
    if not (path := reference_dir / "parcels/schedule.npz").exists():
        pytest.skip(f"{path} is missing")
    schedules = dict(np.load(path))
    assert schedules
    for name, rates in schedules.items():
        assert len(rates) > 0
        width, warmup = re.findall(r"\d+", name)
        settings = Recipe.named("transformer", "paper", {"width": width, "warmup_steps": warmup}).settings
        np.testing.assert_allclose(
            make_optimizer(settings, len(rates)).schedule(np.arange(len(rates))), rates, rtol=1e-5
        )
