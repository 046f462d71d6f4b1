"""A synthetic season with fields, crop phenology and clouds, written as GeoTIFFs and a GeoPackage."""

import dataclasses
import datetime as dt
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.features
import shapely
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from mtlcc_keras.core.errors import InputError

BANDS = ("B02", "B03", "B04", "B05", "B08", "B11")
_SOIL_SPECTRUM = np.array([900, 1200, 1500, 1800, 2300, 3100])
_LEAF_SPECTRUM = np.array([300, 650, 350, 1100, 4600, 1700])
_FLOWER_SPECTRUM = np.array([500, 1900, 1800, 2300, 4900, 1800])
_CLOUD_SPECTRUM = np.array([6200, 6100, 6300, 6500, 6900, 5200])
_CRS = "EPSG:32632"
_ORIGIN = (691_200, 5_360_640)
_PIXEL_SIZE = 10


@dataclasses.dataclass(frozen=True)
class Crop:
    """`green_up`, `harvest` and `flowering` are days of the year, and `cover` is the maximum canopy cover."""

    id: int
    name: str
    field_fraction: float
    green_up: float
    harvest: float
    cover: float = 0.95
    flowering: float = -100
    is_mown: bool = False


CROPS = (
    Crop(115, "winter wheat", 0.26, green_up=85, harvest=200),
    Crop(131, "winter barley", 0.14, green_up=70, harvest=172),
    Crop(171, "maize", 0.24, green_up=168, harvest=270),
    Crop(311, "rapeseed", 0.11, green_up=80, harvest=192, flowering=125),
    Crop(451, "meadow", 0.15, green_up=60, harvest=330, cover=0.8, is_mown=True),
    Crop(603, "sugar beet", 0.10, green_up=145, harvest=300),
)


def simulate_season(
    output_directory: Path | str, size: int = 144, date_count: int = 14, year: int = 2024, seed: int = 0
) -> None:
    """Write `scenes/` with one GeoTIFF for each date, and `fields.gpkg` with `crop_id` and `crop_name`.

    Args:
        output_directory: A directory that holds neither.
        size: The width and height in pixels.
        date_count: The number of scenes.
        year: The season's year.
        seed: Fixes the fields, the crops and the clouds.

    Raises:
        InputError: If `scenes` or `fields.gpkg` exists.

    Example:
        ```python
        tfds_builders.simulate_season("2024", size=96)
        ```
    """
    output_directory = Path(output_directory)
    for path in (output_directory / "scenes", output_directory / "fields.gpkg"):
        if path.exists():
            raise InputError(f"{path} exists. Choose another `output_directory`.")
    rng = np.random.default_rng(seed)
    transform = rasterio.transform.from_origin(*_ORIGIN, _PIXEL_SIZE, _PIXEL_SIZE)
    fields = _generate_fields(shapely.box(*rasterio.transform.array_bounds(size, size, transform)), rng)
    crops = [CROPS[index] for index in rng.choice(len(CROPS), len(fields), p=[crop.field_fraction for crop in CROPS])]
    (output_directory / "scenes").mkdir(parents=True)
    pyogrio.raw.write(
        output_directory / "fields.gpkg",
        shapely.to_wkb(fields),
        [np.array([crop.id for crop in crops]), np.array([crop.name for crop in crops], object)],
        ["crop_id", "crop_name"],
        layer="simulated_fields",
        geometry_type="Polygon",
        crs=_CRS,
    )
    # The index `len(fields)` is the background between the fields.
    field_indices = rasterio.features.rasterize(
        zip(fields, range(len(fields)), strict=True), (size, size), fill=len(fields), transform=transform, dtype="int32"
    )
    delays, vigor = rng.normal(0, 5, len(fields)), rng.uniform(0.85, 1, len(fields))
    spatial_gain = 1 + 0.06 * _generate_smooth_noise(size, 5, rng)
    for day in np.linspace(70, 295, date_count).round() + rng.integers(-3, 4, date_count):
        spectra = [_compute_spectrum(crop, day - delay, v) for crop, delay, v in zip(crops, delays, vigor, strict=True)]
        image = np.array([*spectra, (_SOIL_SPECTRUM + _LEAF_SPECTRUM) / 2])[field_indices] * spatial_gain
        image = gaussian_filter(image, 0.5, axes=(0, 1))
        cloud_opacity = expit(5 * (_generate_smooth_noise(size, 10, rng) - rng.uniform(-0.3, 2.8)))
        image = (
            image * (1 - 0.5 * np.roll(cloud_opacity, (6, 4), (0, 1))) * (1 - cloud_opacity)
            + _CLOUD_SPECTRUM * cloud_opacity
        )
        image += rng.normal(0, 60, image.shape)
        path = output_directory / "scenes" / f"simulated_{dt.date(year, 1, 1) + dt.timedelta(day - 1):%Y%m%d}.tif"
        profile = {"width": size, "height": size, "count": len(BANDS), "crs": _CRS, "transform": transform}
        with rasterio.open(path, "w", "GTiff", dtype="uint16", nodata=0, compress="deflate", **profile) as scene:
            scene.write(np.moveaxis(image.clip(1).astype(np.uint16), -1, 0))
            scene.descriptions = BANDS
            scene.update_tags(SIMULATED="yes")


def _generate_fields(area: shapely.Polygon, rng: np.random.Generator) -> list[shapely.Polygon]:
    """Subdivide a rotated rectangle recursively, with a gap of 8 m between adjacent fields."""
    pending, fields = [area.buffer(area.length / 16).bounds], []
    while pending:
        left, bottom, right, top = pending.pop()
        split_fraction = rng.uniform(0.35, 0.65)
        if (right - left) * (top - bottom) < rng.uniform(12_000, 45_000):
            rotated = shapely.affinity.rotate(shapely.box(left + 4, bottom + 4, right - 4, top - 4), 14, area.centroid)
            fields.append(rotated.intersection(area))
        elif right - left > top - bottom:
            pending += [
                (left, bottom, middle := left + split_fraction * (right - left), top),
                (middle, bottom, right, top),
            ]
        else:
            pending += [
                (left, bottom, right, middle := bottom + split_fraction * (top - bottom)),
                (left, middle, right, top),
            ]
    return [field for field in fields if field.area > 500]


def _compute_spectrum(crop: Crop, day: float, vigor: float) -> np.ndarray:
    cover = vigor * crop.cover * expit((day - crop.green_up) / 9) * expit((crop.harvest - day) / 6)
    if crop.is_mown:
        cover *= 0.6 + 0.4 * (day % 45) / 45
    flower_fraction = np.exp(-(((day - crop.flowering) / 13) ** 2))
    return (1 - cover) * _SOIL_SPECTRUM + cover * (
        (1 - flower_fraction) * _LEAF_SPECTRUM + flower_fraction * _FLOWER_SPECTRUM
    )


def _generate_smooth_noise(size: int, sigma: float, rng: np.random.Generator) -> np.ndarray:
    noise = gaussian_filter(rng.normal(size=(size, size)), sigma, mode="wrap")
    return noise[..., None] / noise.std()
