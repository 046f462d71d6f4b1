"""Assigning blocks and groups to splits, and files to jobs.

An assignment depends only on the coordinates of a block or the name of a group, never on labels or on other units. A
location therefore has the same split in every season. If that leaves a split empty, the units are assigned by rank.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.datasets.metadata import SPLITS

Shares = tuple[float, float, float]
"""Relative sizes of train, validation and test."""

DEFAULT_SHARES: Shares = (4, 1, 1)
VALIDATION_FROM_TRAIN: Shares = (9, 1, 0)

_PLASTIC_NUMBER = 1.324717957244746

_MAX_JOB_COUNT = 256
_Item = TypeVar("_Item")


def parse_shares(text: str) -> Shares:
    """Parse `4:1:1`, or `4:1` for no test split. A validation share of 0 becomes a tenth of the train share."""
    try:
        train, validation, test = (float(part) for part in (text if text.count(":") == 2 else f"{text}:0").split(":"))
    except ValueError:
        train = validation = test = -1
    if not (train > 0 and validation >= 0 and test >= 0 and np.isfinite(train + validation + test)):
        raise InputError(f"`split` must be the shares of train:validation:test, such as 4:1:1, got {text!r}.")
    if validation == 0:
        train, validation = (train * share / sum(VALIDATION_FROM_TRAIN) for share in VALIDATION_FROM_TRAIN[:2])
    return train, validation, test


def hash_blocks(columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a hash value in [0, 1) for each block, from its integer coordinates on a georeferenced grid.

    This is Roberts's R2 low-discrepancy sequence, so even a few adjacent blocks approximate the shares.
    """
    return (np.asarray(columns) / _PLASTIC_NUMBER + np.asarray(rows) / _PLASTIC_NUMBER**2) % 1


def hash_names(names: Iterable[str]) -> np.ndarray:
    """Return a hash value in [0, 1) for each group name or id."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return (np.frombuffer(digests, "<u8") >> 11) / 2**53


def find_split_indices(hash_values: np.ndarray, shares: Shares) -> np.ndarray:
    """Return the index in `SPLITS` for each of `hash_values`, independently of the others."""
    return np.searchsorted(np.cumsum(shares)[:-1] / sum(shares), hash_values, side="right")


def assign_splits(hash_values: np.ndarray, shares: Shares, unit: str) -> np.ndarray:
    """Return the index in `SPLITS` for each of `hash_values`, such that no split with a positive share is empty.

    Equal values get the same split. `unit` is the plural noun for the error message, such as "blocks".
    """
    thresholds = np.cumsum(shares) / sum(shares)
    required_splits = np.flatnonzero(shares)
    splits = find_split_indices(hash_values, shares)
    if np.isin(required_splits, splits).all():
        return splits
    unique_values, ranks = np.unique(hash_values, return_inverse=True)
    if len(unique_values) < len(required_splits):
        raise InputError(
            f"The splits {', '.join(SPLITS[index] for index in required_splits)} need at least {len(required_splits)} "
            f"labeled {unit}, and there are {len(unique_values)}. Provide more labels, or use smaller {unit}."
        )
    surplus_count = len(unique_values) - len(required_splits)
    unit_counts = np.diff(np.round(thresholds * surplus_count), prepend=0).astype(int) + (np.array(shares) > 0)
    return np.repeat(np.arange(len(SPLITS)), unit_counts)[ranks]


def partition_items(items: Sequence[_Item], get_name: Callable[[_Item], str], items_per_job: int) -> list[list[_Item]]:
    """Partition `items` evenly, in the order of their names' hashes, so that each shard mixes locations and seasons."""
    # The prefix keeps this order independent of splits that hash the same names.
    shuffled = [items[index] for index in hash_names(f"order/{get_name(item)}" for item in items).argsort()]
    job_count = min(math.ceil(len(items) / items_per_job), _MAX_JOB_COUNT)
    return [shuffled[job_index::job_count] for job_index in range(job_count)]
