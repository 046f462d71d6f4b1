"""Selecting examples from a dataset's records."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.metadata import DatasetMetadata, Split
from mtlcc_keras.datasets.reader import MODEL_INPUTS, DatasetReader, Tensors
from mtlcc_keras.evaluation.evaluator import RowSampler


def open_dataset_reader(
    directory: Path, metadata: DatasetMetadata, bands: Sequence[str] | None = None
) -> DatasetReader:
    """Return a reader with the dataset's own classes and calendar, for use without a run."""
    calendar = SeasonCalendar.from_seasons(metadata.seasons)
    return DatasetReader(directory, metadata, bands or metadata.bands, metadata.classes, calendar)


def read_parsed_examples(reader: DatasetReader, split: Split | Literal["all"], season: str | None) -> tf.data.Dataset:
    """Return the parsed but undecoded records of `split`, for `season` or for all seasons."""
    if season is not None and season not in reader.season_years:
        raise InputError(
            f"{reader.directory} has no season {season!r}. Choose from {format_list(reader.season_years)}."
        )
    parsed = tf.data.TFRecordDataset(reader.list_files(split)).map(reader.parse)
    return parsed if season is None else parsed.filter(lambda example: tf.equal(example["season"], season))


def find_examples(reader: DatasetReader, example_ids: Sequence[str | int] | str, season: str | None) -> list[Tensors]:
    """Return the records with `example_ids` from any split, in the order of the ids and then by season."""
    ids = [example_ids] if isinstance(example_ids, str) else [str(example_id) for example_id in example_ids]
    if not ids:
        return []
    parsed = read_parsed_examples(reader, "all", season)
    records = list(parsed.filter(lambda example: tf.reduce_any(tf.equal(example["id"], ids))))
    records.sort(key=lambda example: (ids.index(example["id"].numpy().decode()), example["season"].numpy()))
    if missing_ids := sorted(set(ids) - {example["id"].numpy().decode() for example in records}):
        known_ids = format_list(example["id"].numpy().decode() for example in parsed.take(5))
        raise InputError(
            f"{reader.directory} has no {reader.metadata.kind[:-1]} {format_list(missing_ids)}"
            f"{'' if season is None else f' in season {season}'}.\nExpected ids such as {known_ids}.\n"
            "`mtlcc info DATASET --out DIR` lists them all in examples.csv."
        )
    return records


@dataclasses.dataclass(frozen=True)
class Sample:
    """Examples in the model's input format, padded with date 0. `[pixels]` denotes the row and column axes of tiles.

    Attributes:
        cloudy: `(examples, dates, [pixels])`: 1 where cloudy, 0 where clear, NaN where unknown.
        crs: The CRS of each example's `georeference`, or an empty string if it has none.
        georeference: The GDAL transform of each tile, or the longitude and latitude of each parcel.
    """

    id: np.ndarray
    season: np.ndarray
    reflectance: np.ndarray
    dates: np.ndarray
    season_year: np.ndarray
    label: np.ndarray
    cloudy: np.ndarray
    crs: np.ndarray
    georeference: np.ndarray

    @classmethod
    def from_records(cls, reader: DatasetReader, records: Sequence[Tensors]) -> Self:
        """Decode parsed records. `cloudy` is NaN everywhere."""
        decoded = [{name: np.array(value) for name, value in reader.decode(record).items()} for record in records]
        max_date_count = max(len(example["dates"]) for example in decoded)

        def stack_field(name: str) -> np.ndarray:
            return np.stack([example[name] for example in decoded])

        def decode_field(name: str) -> np.ndarray:
            return np.array([example[name].item().decode() for example in decoded])

        def pad_field(name: str, fill_value: float) -> np.ndarray:
            first_array = decoded[0][name]
            array = np.full((len(decoded), max_date_count, *first_array.shape[1:]), fill_value, first_array.dtype)
            for row, example in zip(array, decoded, strict=True):
                row[: len(example[name])] = example[name]
            return array

        if "crs" in decoded[0]:
            crs, georeference = decode_field("crs"), stack_field("transform")
        else:
            georeference = np.column_stack([stack_field("lon"), stack_field("lat")])
            crs = np.where(np.isfinite(georeference).all(axis=1), "EPSG:4326", "")
        values = pad_field("reflectance", np.nan)
        cloudy = np.full(values.shape[:-1], np.nan, np.float32)
        series = (values, pad_field("dates", 0), stack_field("season_year"))
        return cls(decode_field("id"), decode_field("season"), *series, stack_field("label"), cloudy, crs, georeference)

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, indices: slice | list[int]) -> Self:
        return type(self)(**{name: array[indices] for name, array in vars(self).items()})

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in MODEL_INPUTS}


def sample_records(parsed: tf.data.Dataset, record_count: int, max_count: int) -> list[Tensors]:
    """Return a deterministic random sample of at most `max_count` of the `record_count` records in `parsed`."""
    indices = RowSampler(record_count, max_count).rows(record_count)
    is_selected = tf.constant(np.isin(np.arange(record_count), indices))
    selected = parsed.take(indices[-1] + 1).enumerate().filter(lambda index, _: is_selected[index])
    return [record for _, record in selected]
