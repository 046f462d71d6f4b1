"""Using several datasets together: what they must share, and where their splits overlap."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.datasets.example_index import Batch, ExampleIndex, describe_batch
from mtlcc_keras.datasets.metadata import SPLITS, DatasetMetadata, Provenance, Split
from mtlcc_keras.datasets.reader import DatasetReader

_REMEDIES_BY_REQUIRED_FIELD = {
    "kind": "Prepare them all with the same `kind`.",
    "tile_size": "Prepare them all with the same `tile_size`.",
    "level": "Use one processing level, or pass `any_level=True` to mix them.",
    "cloud_mask": "Prepare them all with `cloud_mask=True`, or all without.",
    "pixel_size": "Prepare them all at one resolution.",
}
_FIELDS_FROM_LATEST = ("resampling", "max_cloud", "buffer")

OVERLAP_COLUMNS = ["source", "split", "season", "id", "mask", "is_whole"]


def find_common_bands(datasets: Mapping[Path, DatasetMetadata]) -> tuple[str, ...]:
    """Return the bands that every dataset has, in the order of the first."""
    band_sets = [{canonicalize_band(band) for band in metadata.bands} for metadata in datasets.values()]
    shared = set.intersection(*band_sets)
    if not shared:
        lines = (f"{directory}: {format_list(metadata.bands)}" for directory, metadata in datasets.items())
        raise InputError("\n".join(["The datasets have no band in common.", *lines, "Name their bands alike."]))
    for directory, metadata in datasets.items():
        if unused := [band for band in metadata.bands if canonicalize_band(band) not in shared]:
            warnings.warn(
                f"{format_list(unused)} of {directory} will not be used, as not every dataset has them.", stacklevel=2
            )
    return tuple(band for band in next(iter(datasets.values())).bands if canonicalize_band(band) in shared)


def join_provenance(datasets: Mapping[Path, DatasetMetadata], any_level: bool) -> Provenance:
    """Return how `predict` is to read new data. The datasets come in order of time."""
    joined = {}
    for name in (*_REMEDIES_BY_REQUIRED_FIELD, *_FIELDS_FROM_LATEST):
        stated = {directory: getattr(metadata, name) for directory, metadata in datasets.items()}
        if name in ("level", "pixel_size"):
            stated = {directory: value for directory, value in stated.items() if value is not None}
        joined[name] = latest = next(reversed(stated.values()), None)
        if all(
            math.isclose(value, latest, rel_tol=0.05) if latest and name == "pixel_size" else value == latest
            for value in stated.values()
        ):
            continue
        listed_values = format_list(f"{value} in {directory}" for directory, value in stated.items())
        difference = f"The datasets differ in their {name.replace('_', ' ')}: {listed_values}."
        if name == "level" and any_level:
            joined[name] = None
        elif name in _REMEDIES_BY_REQUIRED_FIELD:
            raise InputError(f"{difference} {_REMEDIES_BY_REQUIRED_FIELD[name]}")
        else:
            warnings.warn(f"{difference} `predict` will read as the latest was read.", stacklevel=2)
    del joined["kind"]
    return Provenance.model_validate(joined | {"simulated": any(metadata.simulated for metadata in datasets.values())})


def find_overlaps(readers: Sequence[DatasetReader]) -> pd.DataFrame:
    """Return the examples that overlap a stricter split of another dataset: test before validation before train.

    Examples overlap if they have the same content or location, in any season. Parcels, and tiles without a CRS, also
    do if their groups have one name, or if their ids are equal and a location is unknown.

    Returns:
        A row of `OVERLAP_COLUMNS` for each: `source` indexes `readers`, `mask` is true for the overlapping labels, and
        `is_whole` tells whether those are all of its labels.
    """
    held_out = {
        (source, split): _describe_split(reader, split)
        for source, reader in enumerate(readers)
        for split in reader.metadata.splits
        if split != "train"
    }
    rows = []
    for source, reader in enumerate(readers):
        for rank, split in enumerate(SPLITS[:2]):
            stricter = [
                part
                for (other, other_split), parts in held_out.items()
                if other != source and SPLITS.index(other_split) > rank
                for part in parts
            ]
            if stricter:
                rows += [(source, split, *row) for row in _match_split(reader, split, stricter)]
    return pd.DataFrame(rows, columns=OVERLAP_COLUMNS)


def _describe_split(reader: DatasetReader, split: Split) -> list[tuple[pa.Table, pd.DataFrame]]:
    return [(describe_batch(batch, reader.bands), _get_names(batch)) for batch in reader.read_arrays(split)]


def _get_names(batch: Batch) -> pd.DataFrame:
    is_located = batch["crs"] != b"" if "crs" in batch else np.isfinite(batch["lon"] + batch["lat"])
    return pd.DataFrame({"id": batch["id"], "group": batch["group"], "is_located": is_located})


def _match_split(
    reader: DatasetReader, split: Split, stricter: Sequence[tuple[pa.Table, pd.DataFrame]]
) -> Iterator[tuple[bytes, bytes, np.ndarray, bool]]:
    index = ExampleIndex.from_tables([table for table, _ in stricter], reader.bands)
    others = pd.concat([names for _, names in stricter])
    groups, ids, unlocated_ids = set(others["group"]), set(others["id"]), set(others["id"][~others["is_located"]])
    is_tiles = reader.metadata.kind == "tiles"
    for batch in reader.read_arrays(split):
        matches = index.match_batch(batch)
        is_labeled = batch["label"] != UNLABELED
        masks = matches.same_content | matches.same_location
        for row, (name, group, is_located) in enumerate(_get_names(batch).itertuples(index=False)):
            # A tile's group and id describe a position, which its location gives more exactly.
            if not (is_tiles and is_located) and (group in groups or name in (unlocated_ids if is_located else ids)):
                masks[row] = True
        masks &= is_labeled
        for row in np.flatnonzero(masks.reshape(len(masks), -1).any(axis=1)).tolist():
            yield batch["season"][row], batch["id"][row], masks[row], bool((masks[row] == is_labeled[row]).all())
