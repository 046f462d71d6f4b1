"""Reading a dataset's records as padded batches of model inputs."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.bands import find_band_indices
from mtlcc_keras.core.classes import UNLABELED, CropClass
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.examples import ExampleFormat, get_reflectance_shapes
from mtlcc_keras.datasets.metadata import DatasetMetadata, Split

Tensors = dict[str, tf.Tensor]
BY_DATE = ("dates", "reflectance")

without_autograph = tf.autograph.experimental.do_not_convert
"""A decorator for what builds a pipeline. AutoGraph would only slow down the start."""

_BATCH_PIXELS = 32_768
_BATCH_PARCELS = 2048
_MAX_PARALLEL_CALLS = 16

MODEL_INPUTS = ("reflectance", "dates", "season_year")
_TFDS_INFO_FILE = "dataset_info.json"


@without_autograph
def batch_records(
    records: tf.data.Dataset, decode: Callable[..., Tensors], tile_size: int | None, size: int | None = None
) -> tf.data.Dataset:
    """Batch the records in their order, by default in a size that suits inference, and pad them with 0.

    `decode` takes several records, and concatenates their dates, with the `date_count` of each. Parcels are decoded
    a batch at a time, as an operation costs more than a parcel's arithmetic. Tiles go one by one, which fits the cache.
    """

    def decode_parcels(*group: tf.Tensor) -> Tensors:
        decoded = decode(*group)
        counts = decoded.pop("date_count")
        return decoded | {
            name: tf.RaggedTensor.from_row_lengths(decoded[name], counts, validate=False).to_tensor()
            for name in BY_DATE
        }

    def decode_tile(*group: tf.Tensor) -> Tensors:
        decoded = decode(*group)
        del decoded["date_count"]
        return {name: value if name in BY_DATE else value[0] for name, value in decoded.items()}

    call_count = min(count_usable_cores(), _MAX_PARALLEL_CALLS)
    if tile_size is None:
        return records.batch(size or _BATCH_PARCELS).map(decode_parcels, call_count)
    return records.batch(1).map(decode_tile, call_count).padded_batch(size or max(1, _BATCH_PIXELS // tile_size**2))


def prefetch_batches(batches: tf.data.Dataset, count: int = 2) -> tf.data.Dataset:
    """End a pipeline, without autotuning: timing every stage of every record takes longer than reading a parcel."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.max_intra_op_parallelism = 1
    return batches.prefetch(count).with_options(options)


class DatasetReader:
    """Reads a dataset's examples in a model's terms: its band order, class indices and season calendar.

    A decoded example has the model's inputs, `label`, and the stored `id`, `season`, `group` and location.
    """

    def __init__(
        self,
        directory: Path,
        metadata: DatasetMetadata,
        bands: Sequence[str],
        classes: Sequence[CropClass],
        calendar: SeasonCalendar,
    ) -> None:
        self.directory = directory
        self.metadata = metadata
        self.bands = tuple(bands)
        self.classes = tuple(classes)
        self._format = ExampleFormat(metadata)
        self._reflectance_keys = list(get_reflectance_shapes(metadata))
        self._band_indices = find_band_indices(bands, metadata.bands, directory)
        index = {crop.key: position for position, crop in enumerate(classes)}
        self.class_indices = [index.get(crop.key, UNLABELED) for crop in metadata.classes]
        self.season_years = {
            season.name: calendar.find_season_year(season.start, season.end) for season in metadata.seasons
        }

    def list_files(self, split: Split | Literal["all"]) -> list[str]:
        if split == "all":
            return [file for name in self.metadata.splits for file in self.list_files(name)]
        if split not in self.metadata.splits:
            raise InputError(
                f"{self.directory} has no {split} split. Pass `split` with one of {format_list(self.metadata.splits)}."
            )
        return list_shards(self.directory, split)

    def parse(self, records: tf.Tensor) -> Tensors:
        """Return a record's features as stored, or a batch's with its dates concatenated."""
        return self._format.parse(records)

    @staticmethod
    def parse_features(records: tf.Tensor, names: Sequence[str]) -> Tensors:
        """Return the bytes of some text or array features of a record or a batch, without parsing the others."""
        return tf.io.parse_example(records, dict.fromkeys(names, tf.io.FixedLenFeature([], tf.string)))

    def keep_dates(self, parsed: Tensors, date_mask: tf.Tensor) -> Tensors:
        """Select dates of a parsed batch. `date_mask` is `(records, dates)`, and false beyond a record's last date."""
        counts, (records, steps) = parsed["date_count"], tf.unstack(tf.where(date_mask), axis=1)
        positions = tf.gather(tf.cumsum(tf.cast(counts, tf.int64), exclusive=True), records) + steps
        kept = {name: tf.gather(parsed[name], positions) for name in ("dates", *self._reflectance_keys)}
        return parsed | kept | {"date_count": tf.reduce_sum(tf.cast(date_mask, tf.int32), axis=1)}

    def decode(self, parsed: Tensors) -> Tensors:
        """Turn stored values into float32 reflectance on the finest grid, with NaN for what is missing."""
        parts = [self._decode_reflectance(parsed[name]) for name in self._reflectance_keys]
        reflectance = tf.concat([parts[0], *(resize_as_tf1(part, parts[0].shape[1]) for part in parts[1:])], axis=-1)
        if self._band_indices != list(range(len(self.metadata.bands))):
            reflectance = tf.gather(reflectance, self._band_indices, axis=-1)
        season = tf.argmax(tf.equal(tf.expand_dims(parsed["season"], -1), list(self.season_years)), axis=-1)
        return {name: value for name, value in parsed.items() if name not in self._reflectance_keys} | {
            "reflectance": reflectance,
            "season_year": tf.gather(list(self.season_years.values()), season),
            "label": tf.gather([UNLABELED, *self.class_indices], tf.cast(parsed["label"], tf.int32) + 1),
        }

    @without_autograph
    def read_batches(self, split: Split | Literal["all"], season: str | None = None) -> tf.data.Dataset:
        """Batch every example of a split with all its dates, in stored order. Shorter series end in dates of 0."""
        records = tf.data.TFRecordDataset(self.list_files(split))
        if season is not None:
            records = records.filter(lambda record: tf.equal(self.parse_features(record, ["season"])["season"], season))
        return prefetch_batches(
            batch_records(records, lambda group: self.decode(self.parse(group)), self.metadata.tile_size)
        )

    def read_arrays(self, split: Split | Literal["all"], season: str | None = None) -> Iterator[dict[str, np.ndarray]]:
        """Yield the batches of `read_batches` as NumPy arrays."""
        with report_damaged_records(self.directory):
            yield from self.read_batches(split, season).as_numpy_iterator()

    def _decode_reflectance(self, stored: tf.Tensor) -> tf.Tensor:
        if stored.dtype == tf.float32:
            return stored
        values = tf.cast(stored, tf.float32)
        # 0 / 0 is NaN, and several times faster than `tf.where`.
        return values / tf.minimum(values, 1.0) + self.metadata.storage.offset


def list_shards(directory: Path, split: Split) -> list[str]:
    """Return the record files of a split.

    Raises:
        InputError: If their count or total size differs from what was written. TFRecord's checksums do not detect a
            file that is empty or that ends between two records.
    """
    paths = sorted(str(path) for path in directory.glob(f"*-{split}.tfrecord-*-of-?????"))
    try:
        [stored] = (s for s in json.loads((directory / _TFDS_INFO_FILE).read_bytes())["splits"] if s["name"] == split)
        expected = len(stored["shardLengths"]), int(stored["numBytes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{directory / _TFDS_INFO_FILE} is missing or damaged. Copy or prepare it again.") from error
    actual = len(paths), sum(tf.io.gfile.stat(path).length for path in paths)
    if actual != expected:
        raise InputError(
            f"The {split} split of {directory} has a missing, truncated or damaged record file.\n"
            + "Expected: {} file(s) with {:,} bytes\nFound: {} with {:,} bytes\n".format(*expected, *actual)
            + "Copy or prepare it again."
        )
    return paths


@contextlib.contextmanager
def report_damaged_records(directory: Path | str) -> Iterator[None]:
    """Name the dataset when a record in it turns out to be damaged."""
    try:
        yield
    except tf.errors.DataLossError as error:
        raise InputError(f"{directory} has a truncated or damaged record file. Copy or prepare it again.") from error


def resize_as_tf1(images: tf.Tensor, size: int) -> tf.Tensor:
    """Resize `(dates, rows, columns, bands)` bilinearly, as TensorFlow 1 did. NaN does not affect its neighbors."""

    def resize_bilinear(values: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.ResizeBilinear(images=values, size=[size, size], half_pixel_centers=False)

    def resize_around_gaps() -> tf.Tensor:
        weights = 1 - tf.cast(missing, tf.float32)
        inside = tf.raw_ops.ResizeNearestNeighbor(images=weights, size=[size, size], half_pixel_centers=True) > 0
        return tf.where(inside, resize_bilinear(tf.where(missing, 0.0, images)) / resize_bilinear(weights), np.nan)

    missing = tf.math.is_nan(images)
    return tf.cond(tf.reduce_any(missing), resize_around_gaps, lambda: resize_bilinear(images))
