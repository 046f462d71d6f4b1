import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.reader import MODEL_INPUTS, resize_as_tf1
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.training.data import TrainingData, draw_dates, draw_uniform_rows, make_training_batches
from mtlcc_keras.training.plan import plan_run
from tests.helpers.small_runs import write_small_dataset


def add_example_index(split, tile):
    """Band 0 tells the tile, band 1 the label, and band 2 the pixel's place."""
    values = tile.reflectance[0].copy()
    values[..., 0], values[..., 1], values[..., 2] = (
        int(tile.id.removeprefix(split)),
        tile.label,
        np.arange(36).reshape(6, 6),
    )
    return dataclasses.replace(tile, reflectance=(values,))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("data"), change=add_example_index)


def collect_epochs(dataset, epochs, recipe="default", seed=0, **changes):
    plan = plan_run(dataset, recipe=recipe, seed=seed, settings={"batch_size": 12, "epochs": epochs.stop} | changes)
    return list(make_training_batches(TrainingData(plan), plan.recipe.settings, 1, epochs.start).as_numpy_iterator())


def get_tile_indices(batch):
    return batch["reflectance"][:, 0, 0, 0, 0].astype(int).tolist()


def list_series(batch):
    return [
        (tile, dates[dates > 0].tolist()) for tile, dates in zip(get_tile_indices(batch), batch["dates"], strict=True)
    ]


def test_each_epoch_is_a_new_permutation(dataset):
    batches = collect_epochs(dataset, range(3))
    assert all(sorted(get_tile_indices(batch)) == list(range(12)) for batch in batches)
    assert len({tuple(get_tile_indices(batch)) for batch in batches + collect_epochs(dataset, range(1), seed=1)}) == 4
    np.testing.assert_equal(collect_epochs(dataset, range(2, 3)), batches[2:])


def test_flips_transform_labels_and_end_before_the_last_epochs(dataset):
    corners = set()
    *turned, upright = collect_epochs(dataset, range(7), flips=0.8)
    assert (upright["reflectance"][:, 0, 0, :2, 2] == [0, 1]).all()
    for batch in turned:
        np.testing.assert_array_equal(batch["reflectance"][:, 0, :, :, 1], batch["label"])
        corners |= {tuple(tile[0, 0, :2, 2]) for tile in batch["reflectance"]}
    assert len(corners) == 8


def test_sampled_dates_are_valid_and_sorted(dataset):
    draws = set()
    for batch in collect_epochs(dataset, range(4), "paper", sample_dates=4):
        for tile, dates in zip(get_tile_indices(batch), batch["dates"], strict=True):
            real = dates[dates > 0].tolist()
            assert real == sorted(set(real))
            assert len(real) == min(4, 3 + tile % 4)
            draws.add(tuple(real))
    assert len(draws) > 8


def test_cut_off_truncates_a_fraction_of_the_series(dataset):
    whole = {tile: dates for batch in collect_epochs(dataset, range(1), "paper") for tile, dates in list_series(batch)}
    lengths = []
    for batch in collect_epochs(dataset, range(20), "paper", cut_off=0.5):
        for tile, dates in list_series(batch):
            assert dates == whole[tile][: len(dates)]
            lengths += [len(dates)] * (len(whole[tile]) == 6)
    assert set(lengths) == {1, 2, 3, 4, 5, 6}
    assert 0.4 < np.mean(np.equal(lengths, 6)) < 0.75


def test_workers_partition_each_batch_and_resume_within_an_epoch(dataset):
    plan = plan_run(dataset, settings={"batch_size": 5, "epochs": 2})

    def collect_batches(*args):
        batches = make_training_batches(TrainingData(plan), plan.recipe.settings, 3, *args)
        return [list_series(batch) for batch in batches.as_numpy_iterator()]

    alone = collect_batches()
    assert [len(batch) for batch in alone] == [5, 5, 2] * 2
    for worker in (0, 1):
        assert collect_batches(1, worker, 2) == [batch[worker::2] for batch in alone[1:]]


def test_mixed_batch_preserves_each_datasets_values_and_nans(tmp_path):
    storage, stored = Storage(dtype="uint16", offset=-1000), {}

    def mark_example(split, parcel):
        values = parcel.reflectance[0].copy()
        values[:, 0], values[1, 1] = len(stored), np.nan
        stored[len(stored)] = (parcel, values)
        return dataclasses.replace(parcel, reflectance=(storage.encode(values) if parcel.season == "2021" else values,))

    older = write_small_dataset(tmp_path / "older", "parcels", change=mark_example)
    newer = write_small_dataset(tmp_path / "newer", "parcels", year=2021, change=mark_example, storage=storage)
    batches = collect_epochs([older, newer], range(1), batch_size=24)
    assert np.count_nonzero(np.diff(batches[0]["season_year"])) > 1
    assert len(set(batches[0]["reflectance"][:, 0, 0])) == 24
    for values, dates, year, label in zip(*map(batches[0].get, (*MODEL_INPUTS, "label")), strict=True):
        parcel, expected = stored[values[0, 0]]
        count = np.count_nonzero(dates)
        np.testing.assert_array_equal(values[:count], expected[np.isin(parcel.dates, dates[:count])])
        assert (year, label, values[count:].any()) == (int(parcel.season), parcel.label, False)


def test_date_sampling_is_batch_independent_and_breaks_ties():
    seed, numbers = tf.constant(7, tf.int64), tf.range(9, dtype=tf.int64)
    np.testing.assert_array_equal(
        draw_uniform_rows(seed, numbers, 6)[8, :3], tf.random.stateless_uniform([3], [seed, numbers[8]])
    )
    date_mask = draw_dates(tf.constant([4, 1]), 0.0, 2, tf.constant([[0.5, 0.5, 0.9, 0.5], [0.0, 0.9, 0.9, 0.9]]))
    np.testing.assert_array_equal(date_mask, [[1, 0, 1, 0], [1, 0, 0, 0]])


def test_loss_is_a_mean_over_labels_and_zero_without_any():
    logits = tf.math.log([[0.5, 0.5], [0.2, 0.8], [0.9, 0.1]])
    assert float(MaskedCrossEntropy()(np.array([0, 1, -1]), logits)) == pytest.approx(-np.log(0.5 * 0.8) / 2)
    assert float(MaskedCrossEntropy()(np.array([-1, -1, -1]), logits)) == 0


def test_nan_in_a_coarse_band_does_not_affect_neighbors():
    coarse = np.full((1, 3, 3, 1), 700, np.float32)
    coarse[0, 1, 1] = np.nan
    np.testing.assert_allclose(resize_as_tf1(tf.constant(coarse), 18), coarse.repeat(6, 1).repeat(6, 2), rtol=1e-6)
