"""Assigning a table's series to splits. In order of precedence: by `split` column, group, spatial block or id."""

from collections import Counter
from typing import Literal

import numpy as np
import pandas as pd

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.datasets.metadata import SPLITS, SplitRule
from mtlcc_keras.tables.frames import TableSource
from tfds_builders.splits import VALIDATION_FROM_TRAIN, Shares, assign_splits, hash_blocks, hash_names

_SPLIT_INDICES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("validation", "valid", "val", "dev"), 1),
    **dict.fromkeys(("test", "testing", "eval"), 2),
}
_METERS_PER_DEGREE = 111_320
_BLOCK_SIZES_METERS = (5000, 1000, 200)
_MAX_BLOCK_SHARE = 0.05


def split_series(
    series: pd.DataFrame, source: TableSource, shares: Shares, block_size: float | None, notes: Counter[str]
) -> tuple[pd.DataFrame, SplitRule | None]:
    """Return `series` (one row for each id and season) with `group` as text and `split` as an index in `SPLITS`.

    An id has the same split in all seasons, determined by its earliest group or coordinates. The second result is the
    split rule, or None if the table defines the splits.
    """
    id_attributes = series.sort_values(["first", "season"]).groupby("id")[["group", "lon", "lat"]].first()
    units = _assign_units(id_attributes, block_size, notes).loc[series["id"]].set_axis(series.index)
    unit: Literal["blocks", "groups", "ids"]
    unit = (
        "groups" if id_attributes["group"].notna().any() else "blocks" if id_attributes["lon"].notna().any() else "ids"
    )
    if series["split"].isna().all():
        size = units["block_size"].max()
        rule = SplitRule(shares=shares, unit=unit, block_size=size if unit == "blocks" and pd.notna(size) else None)
        split_indices = assign_splits(units["hash"].to_numpy(), shares, unit)
        return series.assign(group=units["name"], split=split_indices), rule

    splits = _parse_split_column(series, source)
    if not (splits == SPLITS.index("validation")).any():
        is_train = splits == SPLITS.index("train")
        splits[is_train] = assign_splits(units["hash"].to_numpy()[is_train], VALIDATION_FROM_TRAIN, f"{unit} in train")
    series = series.assign(split=splits)
    divided_group_count = int((series.groupby("group")["split"].nunique() > 1).sum())
    notes["groups lie in more than one split, as the split column says"] += divided_group_count
    return series.assign(group=units["name"]), None


def _parse_split_column(series: pd.DataFrame, source: TableSource) -> np.ndarray:
    splits = series["split"].str.casefold().map(_SPLIT_INDICES)
    if splits.isna().any():
        row = series[splits.isna()].iloc[0]
        actual = "an empty cell" if pd.isna(row["split"]) else repr(row["split"])
        raise InputError(
            f"{source.format_location(row['row_number'])}: expected train, validation or test as the split of id "
            f"{row['id']}, got {actual}. Correct it, or remove the column to assign splits automatically."
        )
    has_several_splits = splits.groupby(series["id"]).nunique() > 1
    if has_several_splits.any():
        raise InputError(
            f"{source} puts id {has_several_splits.idxmax()} in different splits in different seasons, so a model "
            "would be evaluated on a parcel that it was trained on.\nKeep each id in one split. "
            "To test on another season, prepare that as a separate dataset."
        )
    return splits.to_numpy(int, copy=True)


def _assign_units(id_attributes: pd.DataFrame, block_size: float | None, notes: Counter[str]) -> pd.DataFrame:
    """Return the `name`, `hash` and `block_size` of each id's unit of assignment: its group, its block or the id."""
    normalized_ids = id_attributes.index.to_series().str.replace(r"\.0+$", "", regex=True)
    names = id_attributes["group"].fillna(normalized_ids).astype(object)
    units = pd.DataFrame({"name": names, "hash": hash_names(names), "block_size": np.nan})
    uses_coordinates = id_attributes["group"].isna() & id_attributes["lon"].notna() & id_attributes["lat"].notna()
    if uses_coordinates.any():
        size, columns, rows = _assign_blocks(
            id_attributes["lon"][uses_coordinates].to_numpy(),
            id_attributes["lat"][uses_coordinates].to_numpy(),
            block_size,
        )
        units.loc[uses_coordinates, "name"] = [
            f"{size:g}m/{column}/{row}" for column, row in zip(columns, rows, strict=True)
        ]
        units["block_size"] = size
        units.loc[uses_coordinates, "hash"] = hash_blocks(columns, rows)
        notes[f"blocks of {size:g} m keep nearby parcels together"] += units["name"][uses_coordinates].nunique()
    if id_attributes["group"].notna().any():
        notes["ids without a group were split by coordinates or id"] += int(id_attributes["group"].isna().sum())
    elif uses_coordinates.any():
        notes["ids without coordinates were split by id"] += int((~uses_coordinates).sum())
    return units


def _assign_blocks(lon: np.ndarray, lat: np.ndarray, block_size: float | None) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the block size in meters, and the block column and row of each point.

    The size defaults to the largest at which no block contains more than `_MAX_BLOCK_SHARE` of the points.
    """
    if block_size is not None and not block_size > 0:
        raise InputError(f"`block_size` must be a positive length in meters, got {block_size}.")
    for size in [block_size] if block_size else _BLOCK_SIZES_METERS:
        degrees = size / _METERS_PER_DEGREE
        rows = np.floor(lat / degrees).astype(int)
        columns = np.floor(lon * np.cos(np.radians((rows + 0.5) * degrees)) / degrees).astype(int)
        max_ids_per_block = pd.DataFrame({"row": rows, "column": columns}).value_counts().max()
        if max_ids_per_block <= max(_MAX_BLOCK_SHARE * len(lon), 1):
            break
    return size, columns, rows
