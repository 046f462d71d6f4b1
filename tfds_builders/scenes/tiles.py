"""Generating the labeled tiles of a season."""

import functools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.datasets.examples import Tile
from mtlcc_keras.datasets.metadata import SPLITS, Split
from mtlcc_keras.imagery.grid import make_relative_window
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.imagery.window_reader import read_together
from mtlcc_keras.imagery.windows import list_lattice_windows
from tfds_builders.plan import Job
from tfds_builders.scenes.blocks import DEFAULT_BLOCK_METERS, TILE_SIZES, Blocks, choose_blocks, find_crs_origin
from tfds_builders.scenes.field_splits import NO_SPLIT, FieldSplits, compute_max_field_extent, split_fields
from tfds_builders.scenes.fields import NO_FIELD, find_polygon_fields, find_raster_fields
from tfds_builders.scenes.labels import Labels, PolygonLabels
from tfds_builders.splits import Shares

JOB_WINDOW = 512
"""The maximum side in pixels of the area that one job reads and writes as one shard, unless a tile is larger."""


def plan_tiles(
    scenes: SceneStack, labels: Labels, season: str, shares: Shares, tile_size: int | None, block_size: float | None
) -> tuple[list[Job], Blocks, Counter[str]]:
    """Return one job for each window that contains labels, the spatial blocks, and notes."""
    grid = scenes.grid
    tile_sizes = (tile_size,) if tile_size else TILE_SIZES
    size_multiple = math.lcm(*tile_sizes)
    windows = list_lattice_windows(
        grid.window, size_multiple * max(1, JOB_WINDOW // size_multiple), find_crs_origin(grid)
    )
    if isinstance(labels, PolygonLabels):
        fields = find_polygon_fields(labels, grid, DEFAULT_BLOCK_METERS / grid.pixel_size)
    else:
        fields = find_raster_fields(labels, grid, windows)
    labeled_squares = {
        window: _find_labeled_squares(fields.read(window), window, math.gcd(*tile_sizes)) for window in windows
    }
    blocks, notes = choose_blocks(grid, np.concatenate(list(labeled_squares.values())), tile_size, block_size)
    splits, split_notes = split_fields(fields, blocks, shares, compute_max_field_extent(blocks, grid.pixel_size))
    notes["polygons that contain no pixel center, skipped"] = int((fields.areas == 0).sum())
    jobs: list[Job] = [
        functools.partial(_generate_tiles, scenes, splits, season, window)
        for window in windows
        if len(labeled_squares[window])
    ]
    return jobs, blocks, notes + split_notes


def _find_labeled_squares(field_indices: np.ndarray, window: Window, size: int) -> np.ndarray:
    """Return `(squares, 2)` first columns and rows of the squares of `size` pixels that contain a field."""
    square_count = window.width // size
    rows, columns = np.nonzero((field_indices != NO_FIELD).reshape(square_count, size, square_count, size).any((1, 3)))
    return np.column_stack([columns, rows]) * size + (window.col_off, window.row_off)


def _generate_tiles(
    scenes: SceneStack, splits: FieldSplits, season: str, job_window: Window, notes: Counter[str]
) -> Iterator[tuple[Split, Tile]]:
    """Yield each tile once for every split that has a field in it, with only that split's pixels labeled."""
    blocks, job_field_indices = splits.blocks, splits.fields.read(job_window)
    corners = _find_labeled_squares(job_field_indices, job_window, blocks.tile_size)
    windows = [Window(column, row, blocks.tile_size, blocks.tile_size) for column, row in corners.tolist()]
    dates = encode_dates(scenes.dates)
    for values, window, corner in zip(read_together(scenes, windows), windows, corners, strict=True):
        is_observed = ~np.isnan(values).all(-1)
        field_indices = job_field_indices[make_relative_window(window, job_window).toslices()]
        is_unobserved = (field_indices != NO_FIELD) & ~is_observed.any(0)
        notes["labeled pixels that no scene observes, set to unlabeled"] += int(is_unobserved.sum())
        field_indices = np.where(is_unobserved, NO_FIELD, field_indices)
        pixel_splits = splits.split_tile(field_indices, window)
        is_in_margin = (field_indices != NO_FIELD) & (pixel_splits == NO_SPLIT)
        notes["pixels of cut regions near a block border, set to unlabeled"] += int(is_in_margin.sum())
        if (pixel_splits == NO_SPLIT).all():
            continue
        has_observation = is_observed.any((1, 2))
        notes["dates of individual tiles without an observation, skipped"] += int((~has_observation).sum())
        reflectance = scenes.storage.encode(values[has_observation])
        column, row = (corner - blocks.origin) // blocks.tile_size
        for copy_index, split_index in enumerate(np.unique(pixel_splits[pixel_splits != NO_SPLIT])):
            split, mask = SPLITS[split_index], pixel_splits == split_index
            tile = Tile(
                id=f"{column}_{row}_{split}" if copy_index else f"{column}_{row}",
                season=season,
                group=splits.get_group_name(field_indices[mask], corner),
                dates=dates[has_observation],
                reflectance=(reflectance,),
                label=np.where(mask, splits.fields.class_indices[field_indices], UNLABELED),
                crs=scenes.grid.crs.to_string(),
                transform=scenes.grid.crop_to_window(window).transform.to_gdal(),
            )
            yield split, tile
