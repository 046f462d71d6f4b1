"""The training and validation examples of all datasets: their records, augmented batches and statistics.

It depends on the seed and the epoch alone: a resumed run sees the same batches, and so do any number of workers.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from mtlcc_keras.core.bands import is_sentinel2
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.radiometry import Reference
from mtlcc_keras.datasets.example_index import describe_batch
from mtlcc_keras.datasets.examples import count_dates
from mtlcc_keras.datasets.joining import OVERLAP_COLUMNS, find_overlaps
from mtlcc_keras.datasets.metadata import Split
from mtlcc_keras.datasets.reader import (
    BY_DATE,
    MODEL_INPUTS,
    DatasetReader,
    Tensors,
    batch_records,
    prefetch_batches,
    without_autograph,
)
from mtlcc_keras.layers import BandRatios
from mtlcc_keras.layers.observations import count_days_since
from mtlcc_keras.models.definition import Statistics
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.radiometry import check_dataset
from mtlcc_keras.training.plan import RunPlan

_MAX_OPEN_FILES = 32
_FILTER_BATCH_SIZE = 64

_SHUFFLE_BYTES = 2**30
_DRAWS_PER_ITERATION = 8
"""One iteration of a graph's loop costs as much as this many draws."""

_SAMPLE_SIZES = {"tiles": 256, "parcels": 8192}
_SAMPLED_PIXELS_PER_SIDE = 8
_MAX_ROWS = 100_000
_MAX_RATIO_BANDS = 13
_FLOOR_FRACTION = 0.02
_IQR_OF_UNIT_NORMAL = 1.349


class TrainingData:
    """The train and validation splits, without held-out seasons and overlaps with another dataset's later splits.

    A stream of records has pairs: the index of the dataset, and the serialized example.
    """

    def __init__(self, plan: RunPlan) -> None:
        self.info = info = plan.info
        self._init = plan.init
        self._readers = [
            DatasetReader(directory, metadata, info.bands, info.classes, info.calendar)
            for directory, metadata in plan.datasets.items()
        ]
        self._overlaps = pd.DataFrame(columns=OVERLAP_COLUMNS)
        if len(self._readers) > 1:
            self._overlaps = find_overlaps(self._readers)
            self._overlaps = self._overlaps[~self._overlaps.season.isin([name.encode() for name in info.held_out])]
        for split in ("train", "validation"):
            if not self.count_examples(split):
                raise InputError(
                    f"Split {split!r} is empty: all its examples overlap the validation or test split of another "
                    "dataset. Prepare them with the same `split` and `block_size`."
                )
        if len(self._overlaps):
            warnings.warn(
                f"{len(self._overlaps):,} {info.kind} are left out wholly or in part, as they overlap another "
                "dataset's validation or test split. With the same `split` and `block_size`, datasets agree.",
                stacklevel=2,
            )

    def count_examples(self, split: Split) -> int:
        stored = sum(reader.metadata.splits[split].exclude_seasons(self.info.held_out).size for reader in self._readers)
        return stored - int(((self._overlaps.split == split) & self._overlaps.is_whole).sum())

    def count_labels(self, split: Split) -> np.ndarray:
        """Return the label count of each class, including the few labels in overlaps."""
        counts = np.zeros(len(self.info.classes) + 1, np.int64)
        for reader in self._readers:
            for season in reader.metadata.splits[split].exclude_seasons(self.info.held_out).labels.values():
                np.add.at(counts, reader.class_indices, season)
        return counts[:-1]

    def compute_class_weights(self) -> tuple[float, ...] | None:
        """Return what the setting `balance` makes a label of each class count for. The mean over all labels is 1."""
        if not self.info.recipe.settings.balance:
            return None
        counts = self.count_labels("train")
        weights = np.maximum(counts, 1.0) ** -self.info.recipe.settings.balance
        return tuple((weights * counts.sum() / (weights @ counts)).astype(np.float32).tolist())

    def get_max_date_count(self, split: Split) -> int:
        return max(reader.metadata.splits[split].most_dates for reader in self._readers)

    def estimate_example_bytes(self, split: Split) -> int:
        """Return about the most that an example takes, stored or decoded."""
        bands = max(len(reader.metadata.bands) for reader in self._readers)
        return 4 * self.get_max_date_count(split) * bands * (self.info.tile_size or 1) ** 2 + 256

    @without_autograph
    def read_records(self, split: Split, seed: tf.Tensor | int | None = None) -> tf.data.Dataset:
        """Interleave the records of many files. With a seed, the files come in a random order."""
        shards = [(source, file) for source, reader in enumerate(self._readers) for file in reader.list_files(split)]
        sources, files = (tf.constant(column) for column in zip(*shards, strict=True))
        if seed is not None:
            order = tf.argsort(tf.random.stateless_uniform([len(shards)], [tf.cast(seed, tf.int64), -1]))
            sources, files = tf.gather(sources, order), tf.gather(files, order)
        records = tf.data.Dataset.from_tensor_slices((sources, files)).interleave(
            lambda source, file: tf.data.TFRecordDataset(file).map(lambda record: (source, record)),
            cycle_length=min(len(shards), _MAX_OPEN_FILES),
        )
        if self.info.held_out or len(self._overlaps):
            return records.batch(_FILTER_BATCH_SIZE).map(self._filter_records).unbatch()
        return records

    def decode(self, sources: tf.Tensor, records: tf.Tensor, date_mask: tf.Tensor | None = None) -> Tensors:
        """Return the inputs and `label` of several records, with their dates concatenated for `batch_records`.

        `date_mask` is as for `DatasetReader.keep_dates`.
        """
        if len(self._readers) == 1:
            return _decode(self._readers[0], records, date_mask)
        rows = tf.dynamic_partition(tf.range(tf.size(records)), sources, len(self._readers))
        parts = [
            _decode(
                reader,
                tf.gather(records, source_rows),
                None if date_mask is None else tf.gather(date_mask, source_rows),
            )
            for reader, source_rows in zip(self._readers, rows, strict=True)
        ]
        joined = {name: tf.concat([part[name] for part in parts], 0) for name in parts[0]}
        order = tf.math.invert_permutation(tf.concat(rows, 0))
        ends = tf.cumsum(joined["date_count"])
        positions = tf.ragged.range(tf.gather(ends - joined["date_count"], order), tf.gather(ends, order)).values
        decoded = {name: tf.gather(joined[name], positions if name in BY_DATE else order) for name in joined}
        if self.info.kind == "tiles" and len(self._overlaps):
            masks = np.stack([np.zeros_like(self._overlaps["mask"].iloc[0]), *self._overlaps["mask"]])
            is_overlap = tf.gather(masks, self._look_up_overlaps(sources, records))
            decoded["label"] = tf.where(is_overlap, UNLABELED, decoded["label"])
        return decoded

    def describe_examples(self, splits: Sequence[Split]) -> list[pa.Table]:
        """Return the `ExampleIndex` rows of the labels of `splits` that are used."""
        masks = {(row.source, row.season, row.id): row.mask for row in self._overlaps.itertuples()}
        held_out = [name.encode() for name in self.info.held_out]
        tables = []
        for (source, reader), split in itertools.product(enumerate(self._readers), splits):
            if split not in reader.metadata.splits:
                continue
            for batch in reader.read_arrays(split):
                is_unused = np.zeros(batch["label"].shape, bool)
                for row, (season, name) in enumerate(zip(batch["season"], batch["id"], strict=True)):
                    is_unused[row] = season in held_out or masks.get((source, season, name), False)
                labels = np.where(is_unused, UNLABELED, batch["label"])
                tables.append(describe_batch(batch | {"label": labels}, self.info.bands))
        return tables

    def decode_batches(self, records: tf.data.Dataset, batch_size: int | None = None) -> tf.data.Dataset:
        """Batch the records' examples with all their dates."""
        return prefetch_batches(batch_records(records, self.decode, self.info.tile_size, batch_size))

    def check_scales(self, any_level: bool = False) -> None:
        """Refuse a dataset whose values are implausible, or contradict the first dataset or the model that is tuned."""
        reference = self._init.reference if self._init else None
        for reader in self._readers:
            samples = check_dataset(reader, self.info.bands, "train", reference, any_level)
            reference = reference or Reference.from_samples(str(reader.directory), samples)

    @functools.cached_property
    def _overlap_table(self) -> tf.lookup.StaticHashTable:
        keys = [b"%d/%s/%s" % (row.source, row.season, row.id) for row in self._overlaps.itertuples()]
        with tf.init_scope():
            table = tf.lookup.KeyValueTensorInitializer([b"", *keys], tf.range(len(keys) + 1))
            return tf.lookup.StaticHashTable(table, 0)

    def _look_up_overlaps(self, sources: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
        """Return each record's row of `_overlaps`, counted from 1, or 0."""
        text = DatasetReader.parse_features(records, ["season", "id"])
        return self._overlap_table[tf.strings.join([tf.strings.as_string(sources), text["season"], text["id"]], "/")]

    def _filter_records(self, sources: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        seasons = DatasetReader.parse_features(records, ["season"])["season"]
        held_out = tf.reduce_any(tf.equal(seasons[:, None], tf.constant(self.info.held_out, tf.string)), axis=1)
        is_whole = tf.gather([False, *map(bool, self._overlaps.is_whole)], self._look_up_overlaps(sources, records))
        used = ~held_out & ~is_whole
        return sources[used], records[used]


def _decode(reader: DatasetReader, records: tf.Tensor, date_mask: tf.Tensor | None) -> Tensors:
    parsed = reader.parse(records)
    decoded = reader.decode(parsed if date_mask is None else reader.keep_dates(parsed, date_mask))
    return {name: decoded[name] for name in (*MODEL_INPUTS, "label", "date_count")}


@without_autograph
def make_training_batches(
    data: TrainingData,
    settings: NetworkSettings,
    steps_per_epoch: int,
    first_step: int = 0,
    worker_index: int = 0,
    worker_count: int = 1,
    epoch_indices: tf.data.Dataset | None = None,
) -> tf.data.Dataset:
    """Return a worker's part of the shuffled and augmented batches, from `first_step` on.

    They are those of `epoch_indices`, and by default of all of the recipe's epochs.
    """
    batch_size, epoch_count = settings.batch_size, settings.epochs
    assert batch_size and epoch_count
    buffer_size = min(data.count_examples("train"), max(1, _SHUFFLE_BYTES // data.estimate_example_bytes("train")))
    # Labels are often offset from the imagery by a fraction of a pixel. Only upright tiles can teach the direction.
    flipped_epoch_count = math.ceil(getattr(settings, "flips", 0) * epoch_count)
    drops_dates = settings.cut_off or settings.date_dropout or settings.sample_dates

    def make_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        # `shuffle` mixes in this graph's seed, which is otherwise the global one, and fails if that is 0.
        tf.compat.v1.set_random_seed(1)
        epoch_seed = data.info.seed * 1_000_003 + epoch + 1

        def sample_date_mask(indices: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
            counts = count_dates(DatasetReader.parse_features(records, ["dates"]))
            priorities = draw_uniform_rows(epoch_seed, 2 * indices, tf.reduce_max(counts))
            if settings.cut_off:
                counts = truncate_date_counts(
                    counts, settings.cut_off, draw_uniform_rows(-epoch_seed, -1 - indices, 1)[:, 0]
                )
            # One rate for a whole batch, so that dropped dates shorten it and save time.
            seed = [-epoch_seed, indices[0] // batch_size]
            rate = tf.random.stateless_uniform([], seed, 0, 2 * settings.date_dropout)
            return draw_dates(counts, rate, settings.sample_dates, priorities)

        def decode_and_augment(indices: tf.Tensor, pair: tuple[tf.Tensor, tf.Tensor]) -> Tensors:
            group = data.decode(*pair, sample_date_mask(indices, pair[1]) if drops_dates else None)
            if not flipped_epoch_count:
                return group
            return flip_and_rotate(group, epoch < flipped_epoch_count, [epoch_seed, 2 * indices[0] + 1])

        records = (
            data.read_records("train", epoch_seed)
            .shuffle(buffer_size, epoch_seed, reshuffle_each_iteration=False)
            .enumerate()
            .take(steps_per_epoch * batch_size)
            .skip(tf.maximum(first_step - epoch * steps_per_epoch, 0) * batch_size)
        )
        if worker_count > 1:
            records = records.filter(lambda index, _: tf.equal(index % batch_size % worker_count, worker_index))
        local_batch_size = len(range(worker_index, batch_size, worker_count))
        return batch_records(records, decode_and_augment, data.info.tile_size, local_batch_size)

    if epoch_indices is None:
        epoch_indices = tf.data.Dataset.range(first_step // steps_per_epoch, epoch_count)
    return prefetch_batches(epoch_indices.flat_map(make_epoch), 4)


def draw_uniform_rows(seed: tf.Tensor, indices: tf.Tensor, width: tf.Tensor | int) -> tf.Tensor:
    """Return `(indices, width)` in [0, 1). A row depends only on the seed and its index, also at another width."""
    count, shape = tf.size(indices), tf.stack([width])
    indices = tf.reshape(tf.pad(indices, [[0, -count % _DRAWS_PER_ITERATION]]), [-1, _DRAWS_PER_ITERATION])
    rows = tf.map_fn(
        lambda seeds: tf.stack([tf.raw_ops.StatelessRandomUniform(shape=shape, seed=row) for row in tf.unstack(seeds)]),
        tf.stack([tf.fill(tf.shape(indices), seed), indices], axis=-1),
        fn_output_signature=tf.float32,
    )
    return tf.reshape(rows, [-1, width])[:count]


def truncate_date_counts(counts: tf.Tensor, fraction: float, uniform: tf.Tensor) -> tf.Tensor:
    """Return how many dates each series keeps: all, or for a `fraction` of the series any number from one."""
    kept = tf.math.ceil(tf.cast(counts, tf.float32) * uniform / fraction)
    return tf.minimum(tf.maximum(tf.cast(kept, tf.int32), 1), counts)


def draw_dates(counts: tf.Tensor, drop_rate: tf.Tensor, limit: int, priorities: tf.Tensor) -> tf.Tensor:
    """Mask those of each series' first `counts` dates with the highest `priorities`: 1 to `limit`, unless that is 0."""
    kept = tf.cast(tf.math.ceil(tf.cast(counts, tf.float32) * (1 - drop_rate)), tf.int32)
    kept = tf.minimum(kept, limit) if limit else kept
    steps = tf.range(tf.shape(priorities)[1])
    # Of equal priorities, the earlier date ranks higher.
    ranks = tf.cast(priorities, tf.float64) - tf.cast(steps, tf.float64) * 2.0**-50
    ranks = tf.where(steps < counts[:, None], ranks, -1)
    lowest = tf.gather(tf.math.top_k(ranks, tf.reduce_max(kept)).values, kept - 1, batch_dims=1)
    return ranks >= lowest[:, None]


def flip_and_rotate(example: Tensors, is_enabled: tf.Tensor, seed: list[tf.Tensor]) -> Tensors:
    """Apply one of the eight flips and rotations to a group of one tile and its labels, if `is_enabled`."""
    flip_rows, flip_columns, transpose = tf.unstack(is_enabled & (tf.random.stateless_uniform([3], seed) < 0.5))
    axes = tf.boolean_mask([1, 2], [flip_rows, flip_columns])
    order = tf.where(transpose, [0, 2, 1, 3], [0, 1, 2, 3])

    def transform(values: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.transpose(tf.reverse(values, axes), order[: values.shape.rank]), values.shape)

    return example | {name: transform(example[name]) for name in ("reflectance", "label")}


def compute_statistics(data: TrainingData) -> Statistics:
    """Return the statistics of a fixed sample that is spread over the training split's files."""
    info, calendar = data.info, data.info.calendar
    values, days = [], []
    for batch in data.decode_batches(data.read_records("train", seed=0).take(_SAMPLE_SIZES[info.kind])):
        real = batch["dates"].numpy() > 0
        series = batch["reflectance"].numpy()
        if info.tile_size:
            stride = max(1, info.tile_size // _SAMPLED_PIXELS_PER_SIDE)
            series = series[:, :, ::stride, ::stride]
        values.append(series[real].reshape(-1, series.shape[-1]))
        offsets = count_days_since(
            batch["dates"], batch["season_year"][:, None], calendar.start_month, calendar.start_day
        )
        days += [row[keep] for row, keep in zip(np.asarray(offsets), real, strict=True)]

    sample = np.concatenate(values)
    sample = sample[np.random.default_rng(0).permutation(len(sample))[:_MAX_ROWS]]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A band may be missing throughout.
        ratios = _make_band_ratios(info.bands, sample)
        with tf.device("CPU"):
            sample, present = ratios(np.nan_to_num(sample), np.isfinite(sample))
        sample = np.where(present, sample, np.nan)
        low, centre, high = np.nanquantile(sample, [0.25, 0.5, 0.75], axis=0)
        # A band that mostly has one value, such as a cloud probability, has next to no interquartile range.
        scale = np.fmax((high - low) / _IQR_OF_UNIT_NORMAL, np.nanstd(sample, axis=0) / 10)
    gaps = np.concatenate([np.diff(series) for series in days])
    return Statistics(
        centre=np.nan_to_num(centre).tolist(),
        scale=np.where(scale > 0, scale, 1.0).tolist(),
        ratio_bands=ratios.bands,
        ratio_floors=ratios.floors,
        first_day=min(int(series[0]) for series in days),
        last_day=max(int(series[-1]) for series in days),
        revisit_days=max(1.0, float(np.median(gaps))) if gaps.size else 1.0,
    )


def _make_band_ratios(bands: Sequence[str], sample: np.ndarray) -> BandRatios:
    """Pair the Sentinel-2 bands or, where there are none, the bands that are positive throughout."""
    low, median = np.nanquantile(sample, [0.01, 0.5], axis=0)
    indices = [index for index, band in enumerate(bands) if is_sentinel2(band)] or np.flatnonzero(low > 0).tolist()
    indices = [index for index in indices if median[index] > 0][:_MAX_RATIO_BANDS]
    return BandRatios(indices, (_FLOOR_FRACTION * median[indices]).tolist())
