"""Simulated inputs of realistic size for `data_path`: an archive in the original MTLCC format, and datasets."""

import datetime as dt
import functools
import gzip
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from mtlcc_keras.core.bands import MTLCC_BANDS
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import Season, encode_dates
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.examples import Example, Parcel, Tile
from mtlcc_keras.datasets.metadata import DatasetSpec, Split
from tfds_builders.builder import build_dataset
from tfds_builders.plan import Plan

_SEASON = Season(name="2016", start=dt.date(2016, 1, 1), end=dt.date(2016, 12, 31))
_CLASS_COUNT = 17
_TIME_STEP_COUNT = 46
"""The length that the published records of 2016 are padded to."""
_GRIDS = {"x10": (1, 4), "x20": (2, 6), "x60": (6, 3)}
_DISTINCT_TILE_COUNT = 16
_SHARD_COUNT = 8


def write_archive(directory: Path, tile_count: int, tile_size: int = 24) -> Path:
    """Write one season of tiles with 44 to 46 dates. Every tenth tile is for validation, the others for training.

    A value compresses to about two bytes, as in files from the original writer. Each file is compressed separately,
    so a few distinct tiles are repeated.
    """
    rng = np.random.default_rng(0)
    for name in ("data16", "tileids"):
        (directory / name).mkdir(parents=True)
    files = [
        _make_original_file(rng, tile_size, directory / "record") for _ in range(min(tile_count, _DISTINCT_TILE_COUNT))
    ]
    for tile in range(tile_count):
        (directory / "data16" / f"{tile}.tfrecord.gz").write_bytes(files[tile % len(files)])
    section = {"datadir": "data16", "tiletable": "tiles", "pix10": tile_size, "nobs": _TIME_STEP_COUNT}
    section |= {f"nbands{name[1:]}": band_count for name, (_, band_count) in _GRIDS.items()}
    lines_by_file = {
        "dataset.ini": [f"[{_SEASON.name}]", *(f"{key} = {value}" for key, value in section.items())],
        "classes.txt": ["0|unknown", *(f"{code}|crop {code}" for code in range(1, _CLASS_COUNT + 1))],
        "geotransforms.csv": [
            f"{tile},{600000 + 10 * tile_size * tile},10,0,5350000,0,-10,32632" for tile in range(tile_count)
        ],
        "tileids/train_fold0.tileids": [str(tile) for tile in range(tile_count) if tile % 10],
        "tileids/test_fold0.tileids": [str(tile) for tile in range(0, tile_count, 10)],
    }
    for name, lines in lines_by_file.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines))
    return directory


def write_tiles(directory: Path, tile_count: int, tile_size: int = 24) -> Path:
    """Write a dataset like that of `prepare scenes`: 45 dates, 13 bands on one grid, and 10% missing values."""

    def make_tile(rng: np.random.Generator, name: str) -> Tile:
        values = rng.integers(1, 5000, (45, tile_size, tile_size, len(MTLCC_BANDS)), np.uint16)
        values[rng.random(values.shape[:-1]) < 0.1] = 0
        dates, label = _sample_dates(rng, len(values)), rng.integers(0, _CLASS_COUNT, (tile_size, tile_size))
        return Tile(name, _SEASON.name, name, dates, (values,), label, "", (0, 1, 0, 0, 0, -1))

    return _write_dataset(
        directory, tile_count, make_tile, kind="tiles", tile_size=tile_size, storage=Storage(dtype="uint16")
    )


def write_parcels(directory: Path, parcel_count: int) -> Path:
    """Write a dataset like BavarianCrops: 70 to 144 dates of 13 bands in float32."""

    def make_parcel(rng: np.random.Generator, name: str) -> Parcel:
        values = 5000 * rng.random((rng.integers(70, 145), len(MTLCC_BANDS)), np.float32)
        return Parcel(
            name, _SEASON.name, name, _sample_dates(rng, len(values)), (values,), int(rng.integers(_CLASS_COUNT))
        )

    return _write_dataset(directory, parcel_count, make_parcel, kind="parcels", storage=Storage())


def _write_dataset(
    directory: Path, count: int, make_example: Callable[[np.random.Generator, str], Example], **fields: object
) -> Path:
    """Write `count` training examples, and one validation example per shard."""

    def generate_shard(shard: int, notes: Counter[str]) -> Iterator[tuple[Split, Example]]:
        rng = np.random.default_rng(shard)
        for index in range(shard, count + _SHARD_COUNT, _SHARD_COUNT):
            yield "train" if index < count else "validation", make_example(rng, str(index))

    classes = [CropClass(id=code, name=f"crop {code}") for code in range(1, _CLASS_COUNT + 1)]
    spec_fields = {
        "source": "simulated",
        "simulated": True,
        "bands": MTLCC_BANDS,
        "classes": classes,
        "seasons": [_SEASON],
    }
    jobs = [functools.partial(generate_shard, shard) for shard in range(_SHARD_COUNT)]
    build_dataset(
        lambda: Plan(DatasetSpec.model_validate(spec_fields | fields), jobs, max_threads=1),
        directory,
        None,
        overwrite=True,
    )
    return directory


_SEASON_DATES = encode_dates(_SEASON.start + dt.timedelta(day) for day in range(365))


def _sample_dates(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.sort(rng.choice(_SEASON_DATES, count, replace=False))


def _make_original_file(rng: np.random.Generator, tile_size: int, temporary_path: Path) -> bytes:
    """Return a gzipped TFRecord of a tile with nine fields, a random spectrum per field and date, and pixel noise."""
    date_count = int(rng.integers(_TIME_STEP_COUNT - 2, _TIME_STEP_COUNT + 1))
    thirds = np.arange(tile_size) * 3 // tile_size
    field = 3 * thirds[:, None] + thirds
    arrays = {
        "dates/doy": np.sort(rng.choice(365, _TIME_STEP_COUNT, replace=False)) + 1,
        "dates/year": np.full(_TIME_STEP_COUNT, _SEASON.start.year),
        "labels/data": np.tile(rng.integers(0, _CLASS_COUNT + 1, 9)[field], (_TIME_STEP_COUNT, 1, 1)),
    }
    for name, (factor, band_count) in _GRIDS.items():
        means = rng.uniform(600, 4000, (_TIME_STEP_COUNT, 9, band_count))[:, field[::factor, ::factor]]
        arrays[f"{name}/data"] = (means + rng.normal(0, 60, means.shape)).astype(np.int64)
    example = tf.train.Example()
    for name, values in arrays.items():
        values[date_count:] = -1
        example.features.feature[name].bytes_list.value.append(values.astype("<i8").tobytes())
        example.features.feature[f"{name.partition('/')[0]}/shape"].int64_list.value[:] = values.shape
    with tf.io.TFRecordWriter(str(temporary_path)) as writer:
        writer.write(example.SerializeToString())
    compressed = gzip.compress(temporary_path.read_bytes(), compresslevel=6, mtime=0)
    temporary_path.unlink()
    return compressed
