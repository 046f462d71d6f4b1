"""Square spatial blocks, aligned to the origin of the CRS, and their assignment to splits."""

import dataclasses
import math
from collections import Counter

import numpy as np

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.datasets.metadata import SPLITS, Split
from mtlcc_keras.imagery.grid import Grid
from tfds_builders.splits import Shares, assign_splits, hash_blocks

TILE_SIZES = (24, 16, 8)
DEFAULT_BLOCK_METERS = 3840
_MIN_BLOCKS_IN_EXTENT = 36
_MIN_LABELED_BLOCKS = 12


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid of blocks of `size` pixels, a multiple of `tile_size`. `origin` is the result of `find_crs_origin`."""

    tile_size: int
    size: int
    origin: tuple[int, int]

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the block coordinates of each of `points`. Both are `(points, 2)` columns and rows."""
        return ((points - self.origin) // self.size).astype(np.int64)

    def get_name(self, point: np.ndarray) -> str:
        column, row = self.locate_points(point)
        return f"{self.size}px_{column}_{row}"

    def assign_point_splits(self, points: np.ndarray, shares: Shares) -> list[Split]:
        return [SPLITS[index] for index in assign_splits(hash_blocks(*self.locate_points(points).T), shares, "blocks")]


def find_crs_origin(grid: Grid) -> tuple[int, int]:
    """Return the column and row of the CRS origin, whose location does not depend on the extent of `grid`."""
    column, row = (~grid.transform).c, (~grid.transform).f
    # Grid offsets are multiples of half a pixel, so rounding at a quarter is robust to floating-point error.
    return math.floor(column + 0.25), math.floor(row + 0.25)


def choose_blocks(
    grid: Grid, points: np.ndarray, tile_size: int | None, block_size: float | None
) -> tuple[Blocks, Counter[str]]:
    """Return the largest blocks of which `grid` contains at least `_MIN_BLOCKS_IN_EXTENT`, and notes.

    The blocks are smaller if fewer than `_MIN_LABELED_BLOCKS` would contain a label.

    Args:
        grid: The grid of the scenes.
        points: `(points, 2)` columns and rows of labeled locations.
        tile_size: The tile size in pixels. If None, it is one of `TILE_SIZES` and decreases with the block size.
        block_size: The block size in meters, which overrides the rule and is rounded to a multiple of the tile size.
    """
    origin = find_crs_origin(grid)
    tile_sizes = (tile_size,) if tile_size else TILE_SIZES
    if block_size is not None:
        block_pixels = round(block_size / grid.pixel_size)
        fitting_tile_size = next((size for size in tile_sizes if size <= block_pixels), None)
        if fitting_tile_size is None:
            raise InputError(
                f"`block_size` is in meters and must be at least the tile size of "
                f"{tile_sizes[-1] * grid.pixel_size:.0f} m, got {block_size:g}. Increase it, or decrease `tile_size`."
            )
        return Blocks(fitting_tile_size, fitting_tile_size * round(block_pixels / fitting_tile_size), origin), Counter()

    max_tile_size = tile_sizes[0]
    max_exponent = max(0, round(math.log2(DEFAULT_BLOCK_METERS / grid.pixel_size / max_tile_size)))
    candidates = [Blocks(max_tile_size, max_tile_size * 2**exponent, origin) for exponent in range(max_exponent, 0, -1)]
    candidates += [Blocks(size, size, origin) for size in tile_sizes]
    max_block_area = grid.width * grid.height / _MIN_BLOCKS_IN_EXTENT
    candidates = [blocks for blocks in candidates if blocks.size**2 <= max_block_area] or candidates[-1:]
    for blocks in candidates:
        labeled_block_count = len(np.unique(blocks.locate_points(points), axis=0))
        if labeled_block_count >= _MIN_LABELED_BLOCKS:
            break
    block_meters = blocks.size * grid.pixel_size
    note = f"labeled blocks of {block_meters:,.0f} m determine the split of each field"
    if blocks != candidates[0]:
        note += f" (reduced because labels are sparse: prepare other seasons with `block_size={block_meters:.0f}`)"
    return blocks, Counter({note: labeled_block_count})
