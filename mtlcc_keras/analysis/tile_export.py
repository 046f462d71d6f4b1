"""Exporting a dataset's tiles as GeoTIFFs."""

import urllib.parse
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from affine import Affine

from mtlcc_keras.analysis.examples import find_examples, open_dataset_reader
from mtlcc_keras.core.bands import is_sentinel2
from mtlcc_keras.core.classes import assign_map_codes
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.datasets.examples import get_reflectance_shapes
from mtlcc_keras.datasets.metadata import DatasetMetadata, read_metadata
from mtlcc_keras.datasets.reader import report_damaged_records
from mtlcc_keras.reporting.colors import assign_class_colors
from mtlcc_keras.reporting.tables import write_csv

_CODES_FILE = "label_codes.csv"


def export_tiles(
    dataset: Path | str,
    tiles: Sequence[str | int] | str,
    out: Path | str,
    *,
    season: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write tiles as scenes that `predict` and `prepare scenes` read, and return their directories.

    Each `out/SEASON/ID/` contains `labels.tif`, and in `scenes/` a GeoTIFF for each date and stored resolution.

    Args:
        dataset: A directory from `prepare`.
        tiles: The tile ids, from any split.
        out: The output directory.
        season: The only season to write. By default all that have the tile.
        overwrite: Whether to replace existing tiles in `out`.

    Returns:
        The directory of each tile and season.

    Raises:
        InputError: If the dataset holds parcels or lacks a tile, or `out` exists.

    Example:
        ```python
        directories = mtlcc_keras.export_tiles("dataset", ["12", "13"], "tiles")
        ```
    """
    dataset, out = as_path(dataset), as_path(out)
    metadata = read_metadata(dataset)
    if metadata.kind != "tiles":
        raise InputError(f"`tiles` requires a tile dataset, but {dataset} contains parcels.")
    directories = []
    with (
        stage_output(out, overwrite, _CODES_FILE, inputs=[dataset]) as staging_directory,
        report_damaged_records(dataset),
    ):
        for record in find_examples(open_dataset_reader(dataset, metadata), tiles, season):
            tile = {name: tensor.numpy() for name, tensor in record.items()}
            name = "/".join(urllib.parse.quote(tile[key], safe=" ").replace(".", "%2E") for key in ("season", "id"))
            (staging_directory / name / "scenes").mkdir(parents=True)
            _write_tile(tile, metadata, staging_directory / name)
            directories.append(out / name)
        codes = pd.DataFrame([dict(crop) for crop in metadata.classes])
        write_csv(codes.assign(code=assign_map_codes(metadata.classes)), staging_directory / _CODES_FILE)
    return directories


def _write_tile(tile: Mapping[str, np.ndarray], metadata: DatasetMetadata, directory: Path) -> None:
    def create_raster(path: Path, image: np.ndarray) -> rasterio.io.DatasetWriter:
        size, _, band_count = image.shape
        transform = Affine.from_gdal(*tile["transform"]) @ Affine.scale(len(tile["label"]) / size)
        georeference = {"crs": bytes(tile["crs"]).decode() or None, "transform": transform}
        nodata = 0 if image.dtype == np.uint16 else np.nan
        raster = rasterio.open(
            path,
            "w",
            "GTiff",
            size,
            size,
            band_count,
            dtype=image.dtype,
            nodata=nodata,
            compress="deflate",
            **georeference,
        )
        raster.write(np.moveaxis(image, -1, 0))
        return raster

    codes = assign_map_codes(metadata.classes)
    with create_raster(directory / "labels.tif", np.array([*codes, 0], np.uint16)[tile["label"][..., None]]) as raster:
        raster.write_colormap(1, dict(zip(codes, assign_class_colors(metadata.classes), strict=True)))

    # Without an explicit offset of 0, readers could not tell a bright tile from one with the Sentinel-2 offset.
    tags = {"RADIO_ADD_OFFSET": "0"} if any(map(is_sentinel2, metadata.bands)) else {}
    tags |= {"PROCESSING_LEVEL": metadata.level} if metadata.level else {}
    tags |= {"SIMULATED": "yes"} if metadata.simulated else {}
    shapes, band_offset = get_reflectance_shapes(metadata), 0
    for name, (size, _, band_count) in shapes.items():
        series = tile[name]
        if offset := metadata.storage.offset:
            series = np.where(series > 0, series.astype(np.float32) + offset, np.nan)
        resolution = (metadata.pixel_size or 1) * len(tile["label"]) / size
        date_counts = Counter[int]()
        for date, image in zip(tile["dates"].tolist(), series, strict=True):
            date_counts[date] += 1
            stem = (
                str(date)
                + f"_{date_counts[date]}" * (date_counts[date] > 1)
                + f"_{resolution:.0f}m" * (len(shapes) > 1)
            )
            with create_raster(directory / "scenes" / f"{stem}.tif", image) as raster:
                raster.descriptions = metadata.bands[band_offset : band_offset + band_count]
                raster.update_tags(**tags)
        band_offset += band_count
