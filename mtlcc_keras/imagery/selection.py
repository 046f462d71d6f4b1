"""The scene selection options. The command line imports this module, so it must not import NumPy or rasterio."""

import dataclasses
import datetime as dt
from pathlib import Path

from mtlcc_keras.core.errors import InputError

Bounds = tuple[float, float, float, float]
"""West, south, east, north."""


@dataclasses.dataclass(frozen=True)
class SceneSelection:
    """Which scenes, bands and area to read, and how.

    Attributes:
        bands: The names, in file order, of bands that the files do not name; otherwise the bands to use.
        aoi: A vector or raster file, or bounds in degrees or in the scenes' CRS. The grid is cropped to its bounds.
        start: The first day to use.
        end: The last day to use.
        max_cloud: Scenes with more cloud, in percent, are dropped.
        cloud_mask: Whether clouds and their shadows are missing where a scene classification exists.
            For this and `max_cloud`, None means the run's training setting, or disabled without a run.
        offset: The offset in the values of scenes that do not declare one: 1000 or 0. Its sign is ignored.
        offset_from: The first date that carries `offset`. By default it is inferred from the values.
        scale: The value of a reflectance of 1 in scenes that do not declare a scale.
    """

    bands: tuple[str, ...] | None = None
    aoi: str | Path | Bounds | None = None
    start: dt.date | None = None
    end: dt.date | None = None
    max_cloud: float | None = None
    cloud_mask: bool | None = None
    offset: int | None = None
    offset_from: dt.date | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if self.start and self.end and self.start > self.end:
            raise InputError(f"The date range is empty: its start {self.start} is after its end {self.end}.")

    @property
    def cloud_limit(self) -> float | None:
        return None if self.max_cloud == 100 else self.max_cloud

    @property
    def uses_clouds(self) -> bool:
        return bool(self.cloud_mask) or self.cloud_limit is not None
