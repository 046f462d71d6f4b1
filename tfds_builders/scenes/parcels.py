"""Generating the time series of mean band values of labeled polygons."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import shapely

from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.datasets.examples import Parcel
from mtlcc_keras.datasets.metadata import Split
from mtlcc_keras.imagery.footprints import compute_footprints, read_mean_series
from mtlcc_keras.imagery.grid import WGS84, Grid, apply_transform, reproject_points
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.imagery.window_reader import choose_cell_shape
from tfds_builders.plan import Job
from tfds_builders.scenes.blocks import Blocks
from tfds_builders.scenes.labels import PolygonLabels
from tfds_builders.splits import Shares


@dataclasses.dataclass(frozen=True)
class _Parcels:
    """One entry for each parcel, with `shapes` and `centroids` in pixel coordinates."""

    shapes: np.ndarray
    centroids: np.ndarray
    ids: np.ndarray
    class_indices: np.ndarray
    splits: list[Split]


def compute_centroids(geometries: np.ndarray, grid: Grid) -> np.ndarray:
    """Return `(polygons, 2)` columns and rows. The polygons are not clipped, so the extent of `grid` has no effect."""
    x, y = shapely.get_coordinates(shapely.centroid(geometries)).T
    return np.column_stack(apply_transform(~grid.transform, x, y))


def plan_parcel_jobs(
    scenes: SceneStack, labels: PolygonLabels, season: str, blocks: Blocks, shares: Shares, buffer: float
) -> tuple[list[Job], Counter[str]]:
    """Return one job for each read cell that contains a centroid, and notes."""
    shapes, notes = compute_footprints(labels.geometries, scenes.grid, buffer)
    centroids = compute_centroids(labels.geometries, scenes.grid)
    parcels = _Parcels(
        shapes, centroids, labels.ids, labels.class_indices, blocks.assign_point_splits(centroids, shares)
    )
    indices_by_cell = defaultdict(list)
    for parcel_index, (column, row) in enumerate((centroids // choose_cell_shape(scenes)[::-1]).tolist()):
        indices_by_cell[row, column].append(parcel_index)
    return [
        functools.partial(_generate_parcels, scenes, parcels, season, blocks, indices_by_cell[cell])
        for cell in sorted(indices_by_cell)
    ], notes


def _generate_parcels(
    scenes: SceneStack, parcels: _Parcels, season: str, blocks: Blocks, parcel_indices: list[int], notes: Counter[str]
) -> Iterator[tuple[Split, Parcel]]:
    dates = encode_dates(scenes.dates)
    lon, lat = reproject_points(
        scenes.grid.crs, WGS84, *apply_transform(scenes.grid.transform, *parcels.centroids[parcel_indices].T)
    )
    for member_index, values in read_mean_series(scenes, parcels.shapes[parcel_indices], threads=1):
        is_observed = ~np.isnan(values).all(-1)
        if not is_observed.any():
            notes["polygons that no scene observes, skipped"] += 1
            continue
        notes["dates of individual parcels without an observation, skipped"] += int((~is_observed).sum())
        parcel_index = parcel_indices[member_index]
        parcel = Parcel(
            id=str(parcels.ids[parcel_index]),
            season=season,
            group=blocks.get_name(parcels.centroids[parcel_index]),
            dates=dates[is_observed],
            reflectance=(values[is_observed],),
            label=int(parcels.class_indices[parcel_index]),
            lon=lon[member_index],
            lat=lat[member_index],
        )
        yield parcels.splits[parcel_index], parcel
