"""Recognizing examples by content and location, whatever their ids, season names and splits are."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import rasterio.warp
import shapely

from mtlcc_keras.core.bands import is_sentinel2
from mtlcc_keras.core.classes import UNLABELED

Batch = Mapping[str, np.ndarray]

SCHEMA = pa.schema(
    {
        "season_year": pa.int32(),
        "hashes": pa.list_(pa.uint64()),
        "lon": pa.float64(),
        "lat": pa.float64(),
        "crs": pa.string(),
        "transform": pa.list_(pa.float64()),
        "label_mask": pa.list_(pa.bool_()),
    }
)
"""One row for each example. `hashes` starts with that of the whole example. Columns of the other kind are null."""

_SKETCH_SIZE = 8
"""How many of its lowest observation hashes identify a series. Any one of them suffices, so dates may be dropped."""
_MIN_HASHED_VALUES = 8
"""Consecutive observations are hashed together until they have this many values, which makes a collision unlikely."""
_MAX_SHARING_EXAMPLES = 2
"""An observation or coordinate that more examples share is an imputed or rounded value, and identifies none."""
_TEMPLATE_FRACTION = 0.02
_SAME_LOCATION_DEGREES = 0.0003
"""About 30 m: the centroid of a field moves a little when it is redrawn."""


@dataclasses.dataclass(frozen=True)
class Matches:
    """Boolean arrays with the shape of a batch's `label`.

    Attributes:
        same_content: An indexed example has the same values on the same dates.
        same_location: An indexed example of any season labels the same location.
        same_location_and_season: An indexed example of the same season does.
    """

    same_content: np.ndarray
    same_location: np.ndarray
    same_location_and_season: np.ndarray


def describe_batch(batch: Batch, bands: Sequence[str]) -> pa.Table:
    """Return a row of `SCHEMA` for each example with a label in a batch from `DatasetReader` with these `bands`."""
    is_labeled = (batch["label"] != UNLABELED).reshape(len(batch["label"]), -1)
    columns: dict[str, object]
    if "transform" in batch:
        columns = {
            "hashes": [[value] if value else [] for value in _hash_tiles(batch).tolist()],
            "crs": [crs.decode() for crs in batch["crs"]],
            "transform": list(batch["transform"]),
            "label_mask": list(is_labeled),
        }
    else:
        series_hashes, observation_hashes = _hash_series(batch, bands)
        _, inverse, counts = np.unique(observation_hashes, return_inverse=True, return_counts=True)
        observation_hashes[counts[inverse] > _MAX_SHARING_EXAMPLES] = 0
        # Subtracting 1 wraps the padding value 0 around, so that it sorts last.
        lowest = np.sort(observation_hashes - np.uint64(1), axis=1)[:, :_SKETCH_SIZE] + np.uint64(1)
        hashes = np.column_stack([series_hashes, lowest])
        offsets = np.r_[0, np.count_nonzero(hashes, axis=1).cumsum()]
        columns = {
            "hashes": pa.ListArray.from_arrays(offsets, hashes[hashes != 0]),
            "lon": batch["lon"],
            "lat": batch["lat"],
        }
    nulls = {field.name: pa.nulls(len(batch["label"]), field.type) for field in SCHEMA}
    return pa.table(nulls | columns | {"season_year": batch["season_year"]}, SCHEMA).filter(is_labeled.any(1))


@dataclasses.dataclass(frozen=True)
class ExampleIndex:
    """A searchable set of examples. `table` has the rows of `describe_batch` for the same `bands`."""

    table: pa.Table
    bands: Sequence[str]

    @classmethod
    def from_tables(cls, tables: Sequence[pa.Table], bands: Sequence[str]) -> Self:
        return cls(pa.concat_tables([SCHEMA.empty_table(), *tables]).combine_chunks(), bands)

    def match_batch(self, batch: Batch) -> Matches:
        """Look up each parcel, or each pixel of each tile, of a batch from `DatasetReader.batches`."""
        shape = batch["label"].shape
        matches = Matches(*(np.zeros(shape, bool) for _ in range(3)))
        if "transform" in batch:
            matches.same_content[:] = self._contains_hashes(_hash_tiles(batch))[:, None, None]
            self._match_pixels(batch, matches)
        else:
            matches.same_content[:] = self._contains_hashes(np.column_stack(_hash_series(batch, self.bands))).any(1)
            rows, indexed_rows = self._locations.query(_make_parcel_boxes(batch["lon"], batch["lat"]))
            matches.same_location[rows] = True
            matches.same_location_and_season[rows[batch["season_year"][rows] == self._years[indexed_rows]]] = True
        return matches

    def _contains_hashes(self, hashes: np.ndarray) -> np.ndarray:
        return self._hashes.get_indexer(hashes.ravel()).reshape(hashes.shape) >= 0

    def _match_pixels(self, batch: Batch, matches: Matches) -> None:
        size = batch["label"].shape[1]
        crs_names = np.array([crs.decode() for crs in batch["crs"]], object)
        footprints = _make_tile_footprints(crs_names, batch["transform"], np.full(len(crs_names), size))
        centers = np.vstack([np.ones(size**2), np.indices((size, size))[::-1].reshape(2, -1) + 0.5])
        for row, indexed_row in self._locations.query(footprints, "intersects").T.tolist():
            [indexed] = self.table.slice(indexed_row, 1).to_pylist()
            points = batch["transform"][row].reshape(2, 3) @ centers
            if indexed["crs"] != crs_names[row]:
                points = np.array(rasterio.warp.transform(crs_names[row], indexed["crs"], *points))
            affine, mask = np.reshape(indexed["transform"], (2, 3)), np.array(indexed["label_mask"])
            pixels = np.floor(np.linalg.solve(affine[:, 1:], points - affine[:, :1]) + 1e-6).astype(int)
            side = round(mask.size**0.5)
            is_inside = ((pixels >= 0) & (pixels < side)).all(axis=0)
            is_known = (is_inside & mask[(pixels[1] * side + pixels[0]) * is_inside]).reshape(size, size)
            matches.same_location[row] |= is_known
            matches.same_location_and_season[row] |= is_known & (indexed["season_year"] == batch["season_year"][row])

    @functools.cached_property
    def _years(self) -> np.ndarray:
        return self.table["season_year"].to_numpy()

    @functools.cached_property
    def _hashes(self) -> pd.Index:
        """The hashes that identify an example. A series that makes up much of the index is a noise-free template."""
        lists = self.table["hashes"].combine_chunks()
        hashes, lengths = lists.flatten().to_numpy(), lists.value_lengths().to_numpy()
        lengths = lengths[lengths > 0]
        _, first_rows, copies = np.unique(hashes[lengths.cumsum() - lengths], return_index=True, return_counts=True)
        is_kept = np.zeros(len(lengths), bool)
        is_kept[first_rows[copies <= max(_MAX_SHARING_EXAMPLES, _TEMPLATE_FRACTION * len(lengths))]] = True
        distinct, counts = np.unique(hashes[is_kept.repeat(lengths)], return_counts=True)
        return pd.Index(distinct[counts <= _MAX_SHARING_EXAMPLES])

    @functools.cached_property
    def _locations(self) -> shapely.STRtree:
        table = self.table
        if table["transform"].null_count < len(table):
            masks = table["label_mask"].combine_chunks()
            transforms = table["transform"].combine_chunks().flatten().to_numpy()
            sizes = np.sqrt(masks.value_lengths().to_numpy())
            return shapely.STRtree(_make_tile_footprints(table["crs"].to_numpy(), transforms, sizes))
        points = table.select(["lon", "lat", "season_year"]).to_pandas()
        sharing_counts = points.groupby(list(points), dropna=False).transform("size")
        lon = points["lon"].where(sharing_counts <= _MAX_SHARING_EXAMPLES)
        return shapely.STRtree(_make_parcel_boxes(lon.to_numpy(), points["lat"].to_numpy()))


def _make_parcel_boxes(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return boxes that intersect where two parcels have the same location; None where a coordinate is NaN."""
    radius = _SAME_LOCATION_DEGREES / 2
    return shapely.box(lon - radius, lat - radius, lon + radius, lat + radius)


def _make_tile_footprints(crs_names: np.ndarray, transforms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return polygons in degrees, slightly inside each tile so that neighbors are disjoint; None without a CRS."""
    unit_corners = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
    pixels = 0.01 + unit_corners * (sizes[:, None, None] - 0.02)
    affines = transforms.reshape(-1, 2, 3)
    corners = affines[..., :1] + affines[..., 1:] @ pixels
    footprints = np.full(len(sizes), None)
    for crs in set(crs_names) - {""}:
        rows = crs_names == crs
        degrees = rasterio.warp.transform(crs, "EPSG:4326", corners[rows, 0].ravel(), corners[rows, 1].ravel())
        footprints[rows] = shapely.polygons(np.transpose(degrees).reshape(-1, 4, 2))
    return footprints


def _hash_tiles(batch: Batch) -> np.ndarray:
    """Return a hash of each tile without a CRS, and 0 for the others, which their location identifies exactly."""
    hashes = np.zeros(len(batch["crs"]), np.uint64)
    for row in np.flatnonzero(batch["crs"] == b""):
        is_date = batch["dates"][row] > 0
        parts = (batch["dates"][row][is_date], np.nan_to_num(batch["reflectance"][row][is_date, ::2, ::2]))
        digest = hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=8).digest()
        hashes[row] = int.from_bytes(digest, "little")
    return hashes


def _hash_series(batch: Batch, bands: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return `(parcels,)` hashes of whole series and `(parcels, dates)` hashes of observations, with 0 for none.

    The season is hashed too: consecutive seasons of over a year share observations, but not labels.
    """
    is_present = np.isfinite(batch["reflectance"]) & (batch["dates"] > 0)[..., None]
    rows, steps = np.nonzero(is_present.any(-1))
    is_present, values = is_present[rows, steps], batch["reflectance"][rows, steps].astype(np.float64)
    # Rounding absorbs the float32 error of rescaling from 0 to 1; the small bias breaks ties the same way.
    values = np.where(is_present, values * [1 if is_sentinel2(band) else 1e4 for band in bands], -1)
    quantized = np.round(values.clip(-1e18, 1e18) + 0.01).astype(np.int64).view(np.uint64)
    hashes = (batch["season_year"][rows].astype(np.int64) * 10**8 + batch["dates"][rows, steps]).view(np.uint64)
    for column in quantized.T:
        hashes = pd.util.hash_array(hashes) + column
    hash_sums = np.concatenate([np.zeros(1, np.uint64), pd.util.hash_array(hashes).cumsum()])
    value_counts = np.r_[0, is_present.sum(-1).cumsum()]

    bounds = np.searchsorted(rows, np.arange(len(batch["dates"]) + 1))
    ends = np.searchsorted(value_counts, value_counts[:-1] + _MIN_HASHED_VALUES)
    starts = np.flatnonzero(ends <= bounds[rows + 1])
    observation_hashes = np.zeros(batch["dates"].shape, np.uint64)
    observation_hashes[rows[starts], steps[starts]] = pd.util.hash_array(hash_sums[ends[starts]] - hash_sums[starts])
    return np.diff(hash_sums[bounds]), observation_hashes
