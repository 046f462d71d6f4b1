"""The metadata of a scene, which is available without reading pixels."""

import dataclasses
import datetime as dt

from mtlcc_keras.core.records import Level

CLASSIFICATION = "SCL"
AUXILIARY = frozenset(
    {CLASSIFICATION, "AOT", "WVP", "TCI", "PVI", "TCI_R", "TCI_G", "TCI_B", "QA10", "QA20", "QA60", "DATAMASK"}
    | {"MSK_CLDPRB", "MSK_SNWPRB", "MSK_CLASSI_OPAQUE", "MSK_CLASSI_CIRRUS", "MSK_CLASSI_SNOW_ICE"}
)
"""Layers that come with Sentinel-2 products, and are not model inputs."""
BASELINE_OFFSET = -1000


@dataclasses.dataclass(frozen=True)
class Encoding:
    """`value = stored * scale + offset`, as declared in metadata. None means undeclared."""

    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None


@dataclasses.dataclass(frozen=True)
class Asset:
    """One raster file.

    Attributes:
        href: The path or URL that rasterio opens.
        names: Its bands, if its file name or metadata declares them.
        encodings: One for each name, if external metadata declares them.
        resolution: In meters, or 0 if unknown. Of two files with one band, the finer is read.
    """

    href: str = dataclasses.field(repr=False)  # A signed URL contains a secret.
    names: tuple[str, ...] = ()
    encodings: tuple[Encoding, ...] = ()
    resolution: float = 0


@dataclasses.dataclass(frozen=True)
class Scene:
    """One processing of one acquisition of one tile.

    Attributes:
        name: Its name in messages.
        time: Of the acquisition, in UTC; midnight if only the day is known.
        tile: Its MGRS tile, or empty.
        baseline: Its processing baseline, 400 for 04.00, or 0.
        processed: When it was processed, as YYYYMMDDHHMMSS, or 0.
        cloud: Its cloud cover in percent.
        footprint: Its bounds in degrees, where they are known without opening a file.
        metadata: The files other than rasters that describe it.
        platform: Its satellite and product id, from STAC metadata.
    """

    name: str = dataclasses.field(repr=False)
    time: dt.datetime
    assets: tuple[Asset, ...] = ()
    level: Level | None = None
    tile: str = ""
    baseline: int = 0
    processed: int = 0
    cloud: float | None = None
    footprint: tuple[float, float, float, float] | None = None
    metadata: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    platform: str = ""

    @property
    def date(self) -> dt.date:
        return self.time.date()


def get_baseline_offset(baseline: int) -> int | None:
    """Return the offset of ESA's original files of `baseline`, or None if `baseline` is unknown (0)."""
    return (BASELINE_OFFSET if baseline >= 400 else 0) if baseline else None
