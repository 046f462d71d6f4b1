"""One tile file of the original MTLCC dataset."""

import dataclasses
import struct
from gzip import BadGzipFile

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from isal import igzip, igzip_lib

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import encode_dates

_BAND_GROUPS = {"x10": (1, 4), "x20": (2, 6), "x60": (6, 3)}
"""The downsampling factor and band count of each array."""
BAND_FACTORS = tuple(factor for factor, band_count in _BAND_GROUPS.values() for _ in range(band_count))

_RECORD_HEADER = struct.Struct("<QI")
_RECORD_FOOTER_BYTES = 4
_CORRUPTION_ERRORS = (igzip_lib.IsalError, EOFError, BadGzipFile, struct.error, DecodeError, ValueError, IndexError)


@dataclasses.dataclass(frozen=True)
class TileRecord:
    """A tile without its padding.

    Attributes:
        dates: `(dates,)` YYYYMMDD, ascending.
        reflectance: One uint16 `(dates, rows, columns, bands)` array for each resolution, in which 0 is missing.
        label: `(rows, columns)` ids of `classes.txt`.
        overflow_count: The number of values that exceeded uint16 and were set to missing.
    """

    dates: np.ndarray
    reflectance: tuple[np.ndarray, ...]
    label: np.ndarray
    overflow_count: int

    def compute_observed_mask(self) -> np.ndarray:
        """Return the `(rows, columns)` mask of the pixels that have a value in any band on any date."""
        is_observed = np.zeros(self.label.shape, bool)
        for values, (factor, _) in zip(self.reflectance, _BAND_GROUPS.values(), strict=True):
            is_observed |= values.max(axis=0, initial=0).any(axis=-1).repeat(factor, 0).repeat(factor, 1)
        return is_observed


def _decompress(compressed: bytes) -> bytes:
    """Decompress with ISA-L, which is faster than zlib, into a buffer of the size in the gzip trailer."""
    decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    content = decompressor.decompress(compressed, int.from_bytes(compressed[-4:], "little") + 1)
    if decompressor.eof and not decompressor.unused_data:
        return content
    return igzip.decompress(compressed)  # Several gzip members, or a corrupt one.


def parse_record(compressed: bytes, source: object) -> TileRecord:
    """Parse a `.tfrecord.gz` file. The gzip checksum covers the record, so the TFRecord checksum is skipped."""
    try:
        record = memoryview(_decompress(compressed))
        length, _ = _RECORD_HEADER.unpack_from(record)
        if len(record) != _RECORD_HEADER.size + length + _RECORD_FOOTER_BYTES:
            raise ValueError("it does not contain exactly one record")
        return _decode_example(tf.train.Example.FromString(record[_RECORD_HEADER.size : -_RECORD_FOOTER_BYTES]))
    except _CORRUPTION_ERRORS as error:  # type: ignore[misc]
        raise InputError(
            f"{source} is not a valid MTLCC tile: {error}\nDownload it again, or delete it to skip the tile."
        ) from error


def _decode_example(example: tf.train.Example) -> TileRecord:
    features = example.features.feature

    def decode_array(group: str, name: str = "data") -> np.ndarray:
        if f"{group}/{name}" not in features:
            raise ValueError(f"it has no feature {group}/{name}")
        values = np.frombuffer(features[f"{group}/{name}"].bytes_list.value[0], "<i8")
        return values.reshape(features[f"{group}/shape"].int64_list.value)

    day_of_year, year, label = decode_array("dates", "doy"), decode_array("dates", "year"), decode_array("labels")[0]
    step_indices = np.flatnonzero(day_of_year > 0)
    if (day_of_year > 366).any() or ((year[step_indices] < 1970) | (year[step_indices] > 2200)).any():
        raise ValueError(
            f"its dates are out of range: days {day_of_year[step_indices]} of the years {year[step_indices]}"
        )
    days = (year[step_indices] - 1970).astype("M8[Y]").astype("M8[D]") + (day_of_year[step_indices] - 1).astype("m8[D]")
    order = np.argsort(days, kind="stable")
    step_indices = step_indices[order]

    reflectance, overflow_count = [], 0
    for name, (factor, band_count) in _BAND_GROUPS.items():
        values = decode_array(name)
        expected_shape = (len(day_of_year), len(label) / factor, len(label) / factor, band_count)
        if values.shape != expected_shape or label.shape != (len(label),) * 2:
            raise ValueError(f"{name} has shape {values.shape}, which does not match labels of shape {label.shape}")
        uint16_values = values.astype(np.uint16)[step_indices]
        if (np.bitwise_or.reduce(values.reshape(len(values), -1), axis=1)[step_indices] >> 16).any():
            uint16_values[uint16_values != values[step_indices]] = 0
            overflow_count += int(np.count_nonzero(values[step_indices] > np.iinfo(np.uint16).max))
        reflectance.append(uint16_values)
    return TileRecord(encode_dates(days[order].tolist()), tuple(reflectance), label, overflow_count)
