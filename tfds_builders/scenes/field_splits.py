"""Assigning each field to one split."""

import dataclasses
from collections import Counter

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.datasets.metadata import SPLITS
from tfds_builders.scenes.blocks import DEFAULT_BLOCK_METERS, Blocks
from tfds_builders.scenes.fields import NO_FIELD, Fields
from tfds_builders.splits import Shares, find_split_indices, hash_blocks

NO_SPLIT = -1
_BY_BLOCK = -2
_TRAIN = SPLITS.index("train")
_MAX_FIELD_BLOCKS = 3
_MARGIN_FRACTION = 1 / 8
_COMMON_CLASS_FRACTION = 0.1


def compute_max_field_extent(blocks: Blocks, pixel_size: float) -> float:
    """Return the extent in pixels above which a region is continuous land cover rather than a field."""
    return max(DEFAULT_BLOCK_METERS / pixel_size, _MAX_FIELD_BLOCKS * blocks.size)


@dataclasses.dataclass(frozen=True)
class FieldSplits:
    """The split of each field. `split_indices` is `_BY_BLOCK` for regions that are cut along block borders."""

    fields: Fields
    blocks: Blocks
    shares: Shares
    split_indices: np.ndarray

    def find_block_split(self, corner: np.ndarray) -> int:
        """Return the split index of the block that contains the pixel at `corner` (column, row)."""
        return int(find_split_indices(hash_blocks(*self.blocks.locate_points(corner)), self.shares))

    def split_tile(self, field_indices: np.ndarray, window: Window) -> np.ndarray:
        """Return the split index of each pixel of a tile, or `NO_SPLIT`."""
        splits = np.where(field_indices == NO_FIELD, NO_SPLIT, self.split_indices[field_indices])
        if (is_cut := splits == _BY_BLOCK).any():
            corner, size = np.array([window.col_off, window.row_off]), self.blocks.size
            block_split = self.find_block_split(corner)
            # Pixels near a block border resemble the training pixels of the same region on its other side.
            columns, rows = ((corner - self.blocks.origin) % size)[:, None] + np.arange(window.width) + 0.5
            distances = np.minimum(np.minimum(columns, size - columns), np.minimum(rows, size - rows)[:, None])
            is_in_margin = (distances < _MARGIN_FRACTION * size) & (block_split != _TRAIN)
            splits[is_cut] = np.where(is_in_margin, NO_SPLIT, block_split)[is_cut]
        return splits

    def get_group_name(self, field_indices: np.ndarray, corner: np.ndarray) -> str:
        """Return the name of the block that the most frequent of a tile's `field_indices` is assigned to."""
        indices, counts = np.unique(field_indices, return_counts=True)
        index = indices[counts.argmax()]
        return self.blocks.get_name(corner if self.split_indices[index] == _BY_BLOCK else self.fields.centroids[index])


def split_fields(fields: Fields, blocks: Blocks, shares: Shares, max_extent: float) -> tuple[FieldSplits, Counter[str]]:
    """Assign each field to the split of the block that contains its centroid, and count the exceptions.

    That rule does not depend on labels, so it is stable across seasons. The exceptions keep the dataset usable.

    Raises:
        InputError: If too few fields remain to fill every split.
    """
    hash_values = hash_blocks(*blocks.locate_points(fields.centroids).T)
    splits = np.where(fields.areas > 0, find_split_indices(hash_values, shares), NO_SPLIT)
    is_cut = fields.extents > max_extent
    splits[is_cut] = _BY_BLOCK

    is_large = fields.areas > fields.areas.sum() * max(shares[1:]) / sum(shares)
    is_dominant = is_large & (splits > _TRAIN)
    splits[is_dominant] = _TRAIN

    untrained_classes = np.setdiff1d(
        fields.class_indices[splits > _TRAIN], fields.class_indices[is_cut | (splits == _TRAIN)]
    )
    for class_index in untrained_classes:
        members = np.flatnonzero((fields.class_indices == class_index) & (splits > _TRAIN))
        splits[members[hash_values[members].argmin()]] = _TRAIN

    previous_splits = splits.copy()
    if not is_cut.any():
        class_areas = np.bincount(fields.class_indices, fields.areas)
        for class_index in np.flatnonzero(class_areas >= _COMMON_CLASS_FRACTION * class_areas.sum()):
            _grow_small_splits(splits, fields, hash_values, shares, ~is_large & (fields.class_indices == class_index))
        _grow_small_splits(splits, fields, hash_values, shares, ~is_large)
        _fill_empty_splits(splits, fields, hash_values, shares, is_large)
    notes = {
        "regions too wide for a field were cut along block borders": int(is_cut.sum()),
        "fields larger than a whole validation or test split were moved to train": int(is_dominant.sum()),
        "fields were moved to train, as their class had no field there": len(untrained_classes),
        "fields were moved to a split that had under half of its share": int((splits != previous_splits).sum()),
    }
    return FieldSplits(fields, blocks, shares, splits), Counter(notes)


def _grow_small_splits(
    splits: np.ndarray, fields: Fields, hash_values: np.ndarray, shares: Shares, is_member: np.ndarray
) -> None:
    """Move members from train, in block order and in place, to each held-out split with under half of its share.

    A split receives at most twice its share of the members' area, and a class keeps a third of its own in train.
    """
    class_indices, areas = fields.class_indices, fields.areas
    surplus_areas = np.bincount(class_indices, areas * ((splits == _TRAIN) - 1 / 3))
    for split in (SPLITS.index("test"), SPLITS.index("validation")):
        area = areas[is_member & (splits == split)].sum()
        target_area = areas[is_member].sum() * shares[split] / sum(shares)
        candidates = np.flatnonzero(is_member & (splits == _TRAIN))
        for index in candidates[np.argsort(-hash_values[candidates], kind="stable")]:
            if area >= target_area / 2:
                break
            if areas[index] <= min(2 * target_area - area, surplus_areas[class_indices[index]]):
                splits[index] = split
                area += areas[index]
                surplus_areas[class_indices[index]] -= areas[index]


def _fill_empty_splits(
    splits: np.ndarray, fields: Fields, hash_values: np.ndarray, shares: Shares, is_large: np.ndarray
) -> None:
    """Move one field into each empty split, in place.

    The source split must have another field. Large fields and the last train field of a class have low priority.
    """
    required_splits = np.flatnonzero(shares)
    for split in np.setdiff1d(required_splits, splits)[::-1]:
        candidates = np.flatnonzero(
            np.isin(splits, [other for other in required_splits if (splits == other).sum() > 1])
        )
        if not len(candidates):
            raise InputError(
                f"The splits {format_list(SPLITS[index] for index in required_splits)} need at least "
                f"{len(required_splits)} labeled fields, and there are {np.count_nonzero(fields.areas)}. A field is a "
                "polygon, or a connected region of one class in a raster. Provide more fields, or split multipolygons "
                "into their parts."
            )
        train_counts = np.bincount(fields.class_indices[splits == _TRAIN], minlength=fields.class_indices.max() + 1)
        is_last = (splits == _TRAIN) & (train_counts[fields.class_indices] == 1)
        splits[candidates[np.lexsort([key[candidates] for key in (-hash_values, is_large, is_last)])[0]]] = split
