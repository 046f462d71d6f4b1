"""Statistics that require reading a dataset's records: dates, coordinates and the mean NDVI of each class."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from rasterio.crs import CRS

from mtlcc_keras.analysis.clouds import CloudRule
from mtlcc_keras.analysis.examples import open_dataset_reader
from mtlcc_keras.analysis.figure_writer import compute_season_days
from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.metadata import DatasetMetadata
from mtlcc_keras.datasets.reader import report_damaged_records
from mtlcc_keras.imagery.grid import WGS84, reproject_points
from mtlcc_keras.layers import SpectralIndices

Arrays = dict[str, np.ndarray]
_UNIT_SQUARE_CORNERS = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])


@dataclasses.dataclass(frozen=True)
class DatasetStatistics:
    """The statistics from one pass over a dataset.

    Attributes:
        examples: The columns `id`, `season`, `split`, `group`, `dates`, `lon` and `lat`.
        outlines: `(examples, points, 2)` in degrees: a tile's corners or a parcel's coordinates. NaN where unknown.
        dates: The columns `season`, `date`, its `day` of the season, and the number of `examples` with that date.
        curves: By class index and day of the season, the `sum` and `count` of the `quantity`. Excludes the test split.
        quantity: NDVI, or the first band if NDVI cannot be computed.
        cloud_rule: The rule by which observations were excluded from `curves`, if any.
    """

    examples: pd.DataFrame
    outlines: np.ndarray
    dates: pd.DataFrame
    curves: pd.DataFrame
    quantity: str
    cloud_rule: CloudRule | None
    calendar: SeasonCalendar


class _CurveQuantity:
    """Computes `DatasetStatistics.quantity` from reflectance. Missing and cloudy observations are NaN."""

    def __init__(self, bands: tuple[str, ...]) -> None:
        names = [canonicalize_band(band) for band in bands]
        self.rule = CloudRule() if CloudRule().is_applicable(bands) else None
        ndvi_band_indices = SpectralIndices(bands).arguments.get("NDVI")
        self.bands = (
            [names[index] for index in ndvi_band_indices]
            if ndvi_band_indices
            else ["NDVI" if "NDVI" in names else bands[0]]
        )
        self.name = "NDVI" if ndvi_band_indices else self.bands[0]
        self._spectral_indices = SpectralIndices(self.bands)
        self.required_bands = [*self.bands, self.rule.band] if self.rule else self.bands

    def __call__(self, reflectance: np.ndarray) -> np.ndarray:
        values = np.asarray(self._spectral_indices(reflectance[..., : len(self.bands)]))[..., -1]
        if len(self.bands) > 1:
            values = values.clip(-1, 1)  # Dark surface reflectance can be negative.
        return np.where(self.rule.classify_values(reflectance[..., -1]) == 1, np.nan, values) if self.rule else values


def compute_dataset_statistics(directory: Path, metadata: DatasetMetadata) -> DatasetStatistics:
    quantity = _CurveQuantity(metadata.bands)
    reader = open_dataset_reader(directory, metadata, quantity.required_bands)
    calendar = SeasonCalendar.from_seasons(metadata.seasons)
    examples, outlines, dates = [], [], Counter[tuple[str, int, int]]()
    curves = _aggregate_curves(np.zeros((0, 0)), np.zeros((0, 0), int), np.zeros(0, int))
    with (
        report_damaged_records(directory),
        track_progress("Reading", sum(split.size for split in metadata.splits.values())) as advance,
    ):
        for split in metadata.splits:
            for batch in reader.read_batches(split).as_numpy_iterator():
                table = pd.DataFrame({name: map(bytes.decode, batch[name]) for name in ("id", "season", "group")})
                is_real_date, days = (
                    batch["dates"] > 0,
                    compute_season_days(batch["dates"], batch["season_year"], calendar),
                )
                examples.append(table.assign(split=split, dates=is_real_date.sum(axis=1)))
                outlines.append(_compute_outlines(batch, metadata.tile_size))
                seasons = table.season.to_numpy()[np.nonzero(is_real_date)[0]]
                dates.update(
                    zip(seasons, batch["dates"][is_real_date].tolist(), days[is_real_date].tolist(), strict=True)
                )
                if split != "test":
                    values = quantity(batch["reflectance"]).copy()
                    values[~is_real_date] = np.nan
                    curves = curves.add(_aggregate_curves(values, days, batch["label"]), fill_value=0)
                advance(len(table))
    all_outlines = np.concatenate(outlines)
    lon, lat = all_outlines.mean(axis=1).T
    return DatasetStatistics(
        pd.concat(examples, ignore_index=True)[["id", "season", "split", "group", "dates"]].assign(lon=lon, lat=lat),
        all_outlines,
        pd.DataFrame(
            [(*key, count) for key, count in sorted(dates.items())], columns=["season", "date", "day", "examples"]
        ),
        curves,
        quantity.name,
        quantity.rule,
        calendar,
    )


def _aggregate_curves(values: np.ndarray, days: np.ndarray, label: np.ndarray) -> pd.DataFrame:
    example, date, *pixel = indices = np.nonzero(np.isfinite(values) & (label != UNLABELED)[:, None])
    table = pd.DataFrame({"label": label[example, *pixel], "day": days[example, date], "value": values[indices]})
    return table.astype({"value": float}).groupby(["label", "day"]).value.agg(["sum", "count"])


def _compute_outlines(batch: Arrays, tile_size: int | None) -> np.ndarray:
    if tile_size is None:
        return np.column_stack([batch["lon"], batch["lat"]])[:, None]
    # A GDAL transform has one row each for x and y: origin, column step, row step.
    corners = batch["transform"].reshape(-1, 2, 3) @ np.vstack([np.ones(4), _UNIT_SQUARE_CORNERS * tile_size])
    outlines = np.full((len(corners), 4, 2), np.nan)
    for crs in set(batch["crs"]) - {b""}:
        rows = batch["crs"] == crs
        degrees = reproject_points(CRS.from_string(crs.decode()), WGS84, corners[rows, 0], corners[rows, 1])
        outlines[rows] = np.stack(degrees, axis=-1)
    return outlines
