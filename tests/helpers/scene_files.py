"""A small synthetic season, and a writer for each layout that the reader supports.

    season = make_season()
    source = LAYOUTS["safe"](season, tmp_path / "scenes")

Every layout reads to `season.expected()`.
"""

import dataclasses
import datetime as dt
import json
import shutil

import numpy as np
import rasterio
import scipy.ndimage
from affine import Affine

from mtlcc_keras.core.bands import SENTINEL2_BANDS

CRS = "EPSG:32632"
TRANSFORM = Affine(10, 0, 699_960, 0, -10, 5_400_000)
MTLCC_BANDS = {
    10: ("B04", "B03", "B02", "B08"),
    20: ("B05", "B06", "B07", "B8A", "B11", "B12"),
    60: ("B01", "B09", "B10"),
}
RESOLUTIONS = {band: meters for meters, bands in MTLCC_BANDS.items() for band in bands}


@dataclasses.dataclass(frozen=True)
class SceneSeason:
    """`native[band]` is uint16 `(dates, rows, columns)` at the band's own resolution; `transform` is that of 10 m."""

    dates: tuple[dt.date, ...]
    native: dict[str, np.ndarray]
    transform: Affine = TRANSFORM
    crs: str = CRS

    def expected(self):
        """`(dates, rows, columns, bands)` at 10 m, by SciPy's bilinear zoom. The reader rounds these."""
        zoomed = [
            scipy.ndimage.zoom(values, (1, *[RESOLUTIONS[band] // 10] * 2), float, 1, "nearest", grid_mode=True)
            for band, values in self.native.items()
        ]
        return np.stack(zoomed, axis=-1)

    def get_transform(self, band):
        return self.transform @ Affine.scale(RESOLUTIONS[band] // 10)

    def add_offset(self, offset):
        """Return the season with `offset` added to every valid value."""
        return self.map_values(lambda values: np.where(values, values + offset, 0).astype(np.uint16))

    def map_values(self, function):
        return dataclasses.replace(self, native={band: function(values.copy()) for band, values in self.native.items()})


def make_season(size=24, dates=3, bands=SENTINEL2_BANDS, seed=0):
    """Random reflectances on dates 20 days apart. `size` is in 10 m pixels, a multiple of 6."""
    rng = np.random.default_rng(seed)
    sides = {band: size * 10 // RESOLUTIONS[band] for band in bands}
    native = {band: rng.integers(100, 5000, (dates, side, side), np.uint16) for band, side in sides.items()}
    return SceneSeason(tuple(dt.date(2021, 4, 1) + dt.timedelta(20 * day) for day in range(dates)), native)


def write_raster(path, values, names=None, transform=TRANSFORM, crs=CRS, scaling=None, tags=None, **profile):
    """Write `([bands,] rows, columns)` as GeoTIFF or lossless JP2. `scaling` is GDAL's scale and offset."""
    values = values.reshape(-1, *values.shape[-2:])
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jp2":
        profile |= {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    count, height, width = values.shape
    profile |= {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.open(path, "w", crs=crs, transform=transform, **profile) as file:
        if names:
            file.descriptions = names
        if scaling:
            file.scales, file.offsets = ([number] * count for number in scaling)
        file.update_tags(**(tags or {}))
        file.write(values)
    return path


def write_bands(season, directory, pattern="S2_{date:%Y%m%d}_{band}.tif", **options):
    """One file for each band and date. The pattern takes `date`, `band` and `meters`."""
    for index, date in enumerate(season.dates):
        for band, values in season.native.items():
            path = directory / pattern.format(date=date, band=band, meters=RESOLUTIONS[band])
            write_raster(path, values[index], None, season.get_transform(band), season.crs, **options)
    return directory


def write_stacks(season, directory, pattern="S2_{date:%Y%m%d}.tif", named=True, **options):
    """One file for each date, with all bands at 10 m."""
    for date, values in zip(season.dates, season.expected(), strict=True):
        stack = values.round().astype(np.uint16).transpose(2, 0, 1)
        names = tuple(season.native) if named else None
        write_raster(directory / pattern.format(date=date), stack, names, season.transform, season.crs, **options)
    return directory


def write_mtlcc(season, directory, pattern="{date:%Y%m%d}_{meters}m.tif"):
    """An unnamed file for each resolution and date, as in the munich480 tiles. It needs all 13 bands."""
    for index, date in enumerate(season.dates):
        for meters, bands in MTLCC_BANDS.items():
            values = np.stack([season.native[band][index] for band in bands])
            path = directory / pattern.format(date=date, meters=meters)
            write_raster(path, values, None, season.get_transform(bands[0]), season.crs)
    return directory


def write_safe(season, directory, level="L1C", baseline="05.00", zipped=False, cloud=10):
    """SAFE products. From baseline 04.00 on, their values carry the offset."""
    has_offset = baseline >= "04.00"
    stored = season.add_offset(1000 * has_offset)
    tag = "RADIO_ADD_OFFSET" if level == "L1C" else "BOA_ADD_OFFSET"
    offsets = "".join(f'<{tag} band_id="{number}">-1000</{tag}>' for number in range(13)) * has_offset
    for index, date in enumerate(season.dates):
        start = f"{date:%Y%m%d}T101031"
        product = (
            directory / f"S2A_MSI{level}_{start}_N{baseline.replace('.', '')}_R022_T32UPU_{date:%Y%m%d}T150000.SAFE"
        )
        file = "T32UPU_" + start + "_{band}"
        file = f"{file}.jp2" if level == "L1C" else "R{meters}m/" + file + "_{meters}m.jp2"
        day = dataclasses.replace(stored.map_values(lambda values, index=index: values[[index]]), dates=(date,))
        write_bands(day, product / "GRANULE" / f"{level}_T32UPU_A000001_{start}" / "IMG_DATA", file)
        (product / f"MTD_MSI{level}.xml").write_text(
            f"<Product><PRODUCT_START_TIME>{date}T10:10:31.024Z</PRODUCT_START_TIME>"
            f"<PRODUCT_URI>{product.name}</PRODUCT_URI><PROCESSING_BASELINE>{baseline}</PROCESSING_BASELINE>"
            f"{offsets}<Cloud_Coverage_Assessment>{cloud}</Cloud_Coverage_Assessment></Product>"
        )
        if zipped:
            shutil.make_archive(str(product.with_suffix("")), "zip", directory, product.name)
            shutil.rmtree(product)
    return directory


def write_stac(season, directory, base="assets", as_catalog=False, **options):
    """Band files that carry the offset, and STAC that declares it. Returns the JSON's path."""
    write_bands(season.add_offset(1000), directory / "assets", "{date:%j}-{band}.tif", **options)
    encoding = [{"scale": 0.0001, "offset": -0.1, "nodata": 0}]
    items = [
        {
            "type": "Feature",
            "stac_version": "1.0.0",
            "id": f"scene-{index}",
            "geometry": None,
            "properties": {"datetime": f"{date}T10:10:31Z", "eo:cloud_cover": 10 * index},
            "assets": {b: {"href": f"{base}/{date:%j}-{b}.tif", "raster:bands": encoding} for b in season.native},
        }
        for index, date in enumerate(season.dates)
    ]
    document = {"type": "FeatureCollection", "features": items}
    if as_catalog:
        for item in items:
            (directory / f"{item['id']}.json").write_text(json.dumps(item))
        links = [{"rel": "item", "href": f"./{item['id']}.json"} for item in items]
        document = {"type": "Catalog", "stac_version": "1.0.0", "id": "season", "description": "", "links": links}
    path = directory / ("catalog.json" if as_catalog else "items.json")
    path.write_text(json.dumps(document))
    return path


def _write_halves(season, directory):
    """Two products of each acquisition, each empty where the other has data."""
    for name, half in (("120000", 0), ("130000", 1)):

        def clear_half(values, half=half):
            np.split(values, 2, axis=1)[half][:] = 0
            return values

        write_bands(season.map_values(clear_half), directory / name, "{date:%Y%m%d}_{band}.tif")
    return directory


def _write_reprocessed(season, directory):
    write_safe(season.add_offset(77), directory, baseline="03.00")
    return write_safe(season, directory, baseline="05.00")


LAYOUTS = {
    "stacks": write_stacks,
    "bands": write_bands,
    "band-directories": lambda season, directory: write_bands(season, directory, "{band}/{date}.tif"),
    "date-directories": lambda season, directory: write_bands(season, directory, "{date:%Y/%m/%d}/0/{band}.jp2"),
    "mtlcc": write_mtlcc,
    "mtlcc-directories": lambda season, directory: write_mtlcc(season, directory, "{meters}m/{date:%Y%m%d}.tif"),
    "safe": lambda season, directory: write_safe(season, directory, baseline="03.01"),
    "safe-l2a": lambda season, directory: write_safe(season, directory, "L2A"),
    "safe-zips": lambda season, directory: write_safe(season, directory, zipped=True),
    "stac": write_stac,
    "stac-catalogue": lambda season, directory: write_stac(season, directory, as_catalog=True).parent,
    "offset-in-tags": lambda season, directory: write_stacks(
        season.add_offset(1000), directory, scaling=(0.0001, -0.1)
    ),
    "offset-stated-twice": lambda season, directory: write_stac(season, directory, scaling=(0.0001, -0.1)),
    "halves": _write_halves,
    "reprocessed": _write_reprocessed,
}
"""`LAYOUTS[name](season, directory)` writes the season and returns the source to open."""
