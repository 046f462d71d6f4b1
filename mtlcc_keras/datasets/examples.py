"""The two kinds of example, and their TFRecord serialization."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from mtlcc_keras.datasets.metadata import DatasetSpec


@dataclasses.dataclass(frozen=True)
class _BaseExample:
    """The fields common to tiles and parcels.

    Attributes:
        id: Unique within its season.
        season: The name of one of the dataset's seasons.
        group: The block or group that was assigned to a split as a whole.
        dates: `(dates,)` int32 YYYYMMDD, ascending, without padding.
        reflectance: `(dates, [rows, columns,] bands)` from `Storage.encode`; one array for each band factor.
    """

    id: str
    season: str
    group: str
    dates: np.ndarray
    reflectance: tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class Tile(_BaseExample):
    """`label` is `(rows, columns)` class indices or `UNLABELED`; `transform` is GDAL's; `crs` may be empty."""

    label: np.ndarray
    crs: str
    transform: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Parcel(_BaseExample):
    """`label` is a class index; `lon` and `lat` are NaN if the location is unknown."""

    label: int
    lon: float = float("nan")
    lat: float = float("nan")


Example = Tile | Parcel


def get_reflectance_shapes(spec: DatasetSpec) -> dict[str, tuple[int, ...]]:
    """Return the shape of one time step of each stored reflectance array, by feature name."""
    if spec.tile_size is None:
        return {"reflectance": (len(spec.bands),)}
    return {
        "reflectance" if factor == 1 else f"reflectance_{factor}x": (*[spec.tile_size // factor] * 2, band_count)
        for factor, band_count in Counter(spec.band_factors or [1] * len(spec.bands)).items()
    }


def count_dates(features: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Return the date count of each record, from the byte length of its `dates` feature."""
    return tf.strings.length(features["dates"]) // tf.int32.size


class ExampleFormat:
    """The TFDS features of a dataset, with a faster serializer than TFDS's and a parser that does not log."""

    def __init__(self, spec: DatasetSpec) -> None:
        shapes = get_reflectance_shapes(spec)
        self._reflectance_names = list(shapes)
        self._array_specs: dict[str, tuple[tuple[int | None, ...], Any]] = {"dates": ((None,), np.int32)}
        self._array_specs |= {
            name: ((None, *shape), np.dtype(spec.storage.dtype).type) for name, shape in shapes.items()
        }
        self._text_names = ["id", "season", "group"]
        self._class_count = len(spec.classes)
        if spec.kind == "tiles":
            self._array_specs |= {"label": ((spec.tile_size,) * 2, np.int16), "transform": ((6,), np.float64)}
            self._text_names.append("crs")
        else:
            self._array_specs |= {"lon": ((), np.float64), "lat": ((), np.float64)}

    @property
    def features(self) -> tfds.features.FeaturesDict:
        features = {name: tfds.features.Text() for name in self._text_names}
        if "label" not in self._array_specs:
            features["label"] = tfds.features.ClassLabel(num_classes=self._class_count)
        for name, (shape, dtype) in self._array_specs.items():
            features[name] = tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")
        return tfds.features.FeaturesDict(features)

    @property
    def supervised_keys(self) -> tuple[dict[str, str], str]:
        """The structure of `(inputs, label)` for `as_supervised=True`: the dates and all reflectance arrays."""
        return {name: name for name in ("dates", *self._reflectance_names)}, "label"

    def parse(self, records: tf.Tensor) -> dict[str, tf.Tensor]:
        """Parse a record or a batch. The time steps of a batch are concatenated; `date_count` has the row lengths."""
        dtypes = {"label": tf.int64} | dict.fromkeys([*self._text_names, *self._array_specs], tf.string)
        parsed = tf.io.parse_example(records, {name: tf.io.FixedLenFeature([], dtypes[name]) for name in dtypes})
        parsed["date_count"] = count_dates(parsed)
        for name, (shape, dtype) in self._array_specs.items():
            if None in shape:
                parsed[name], shape = tf.strings.reduce_join(parsed[name]), (-1, *shape[1:])
            elif records.shape.rank:
                shape = (-1, *shape)
            parsed[name] = tf.reshape(tf.io.decode_raw(parsed[name], dtype), shape)
        return parsed

    def serialize(self, example: Example) -> bytes:
        values = vars(example) | dict(zip(self._reflectance_names, example.reflectance, strict=True))
        record = tf.train.Example()
        features = record.features.feature
        for name in self._text_names:
            features[name].bytes_list.value.append(getattr(example, name).encode())
        for name, (shape, dtype) in self._array_specs.items():
            array = np.asarray(values[name]).astype(dtype, casting="same_kind", copy=False)
            if array.shape != ((len(example.dates), *shape[1:]) if None in shape else shape):
                raise ValueError(f"{name} of example {example.id} has shape {array.shape}, expected {shape}")
            features[name].bytes_list.value.append(array.tobytes())
        if "label" not in self._array_specs:
            features["label"].int64_list.value.append(example.label)
        return record.SerializeToString(deterministic=True)
