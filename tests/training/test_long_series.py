"""Memory stays bounded for series with many dates."""

import dataclasses
import datetime as dt

import keras
import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras import train
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.models.date_limits import limit_batch_size
from mtlcc_keras.runs.microbatches import accumulate_microbatches, choose_max_microbatch_size
from mtlcc_keras.runs.predictor import Predictor, run_inference
from tests.helpers.small_runs import (
    build_small_model,
    make_compiled_step,
    make_example_batch,
    make_run_info,
    write_small_dataset,
)


@pytest.fixture(scope="module")
def model():
    info = make_run_info("parcels")
    return info.recipe.build(info.spec)


def test_batches_shrink_only_for_long_series(model):
    assert [limit_batch_size(model, 512, count) for count in (1, 128, 700, 1000)] == [512, 512, 17, 8]
    assert [choose_max_microbatch_size(model, 256, count) for count in (150, 256, 700)] == [None, 16, 4]
    info = make_run_info("parcels", recipe="paper")
    assert limit_batch_size(info.recipe.build(info.spec), 512, 5000) == 512


@pytest.mark.parametrize(("date_count", "expected"), [(128, 2), (256, 8), (700, 64)])
def test_microbatch_count_grows_with_the_square_of_the_dates(model, date_count, expected):
    batch = {"reflectance": tf.zeros((64, date_count, 4))}
    assert accumulate_microbatches(model, batch, lambda _: [tf.constant(1)], [tf.constant(0)], False, None) == [
        expected
    ]


def test_long_series_give_the_whole_batch_result_up_to_the_limit(model):
    predictor, batch = Predictor(model), make_example_batch("parcels", count=3, dates=520)
    expected = model({name: tf.constant(batch[name]) for name in model.input})["logits"]
    np.testing.assert_allclose(predictor(batch)["logits"], expected, atol=1e-5)
    batch = make_example_batch("parcels", count=1, dates=1001)
    with pytest.raises(InputError, match=r"1,001 dates.*at most 1,000"):
        predictor(batch)
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 1000 dates"):
        run_inference(model, {name: tf.constant(batch[name]) for name in model.input}, for_cpu=True)


def test_microbatches_with_mixup_sum_to_the_whole_batch():
    batch, results = make_example_batch("parcels", count=9), []
    for size in (None, 4):
        keras.utils.set_random_seed(0)
        settings = {"mixup": 1e-9, "date_shift": 0}
        model = build_small_model(kind="parcels", settings=settings, origin={"max_microbatch_size": size})
        results.append([make_compiled_step(model, keras.optimizers.SGD(1.0))(batch), *model.get_weights()])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["transformer", "tempcnn"])
def test_training_refuses_too_many_dates(name, tmp_path):
    dates = encode_dates(dt.date(2020, 3, 1) + dt.timedelta(day) for day in range(1001))

    def lengthen_series(split, parcel):
        return dataclasses.replace(parcel, dates=dates, reflectance=(np.resize(parcel.reflectance[0], (1001, 4)),))

    dataset = write_small_dataset(tmp_path / "data", "parcels", sizes=(3, 3, 1), change=lengthen_series)
    with pytest.raises(InputError, match="1,001 dates"):
        train(dataset, tmp_path / "run", model=name)
