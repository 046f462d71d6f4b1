"""ESA's products: SAFE directories, their zips, and band files beside a product's or tile's XML."""

import dataclasses
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, SENTINEL2_BANDS
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.file_names import parse_band, parse_resolution, parse_scene_name, parse_time
from mtlcc_keras.imagery.rasters import call_with_retries
from mtlcc_keras.imagery.scene import Asset, Encoding, Scene, get_baseline_offset

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
PRODUCT_XML = ("MTD_MSIL1C.xml", "MTD_MSIL2A.xml")
_TILE_XML = ("MTD_TL.xml", "metadata.xml", "granule_metadata.xml")
_ERRORS = (OSError, ElementTree.ParseError, zipfile.BadZipFile, zlib.error)


def find_product_xml(directory: Path) -> Path | None:
    """Return the product or tile XML in `directory`, or None if it is not a product."""
    for path in (directory / name for name in (*PRODUCT_XML, "product_metadata.xml", *_TILE_XML)):
        if path.is_file() and (path.name != "metadata.xml" or b"_Tile_ID" in path.read_bytes()):
            return path
    return None


def read_product_directory(xml: Path) -> Scene:
    root = call_with_retries(str(xml), lambda: ElementTree.parse(xml).getroot(), _ERRORS)
    files = [path.relative_to(xml.parent).as_posix() for path in xml.parent.rglob("*")]
    return _parse_product(root, xml.parent, xml, f"{xml.parent.absolute()}/", files)


def read_zipped_products(path: Path) -> list[Scene]:
    """Read the products in a zip file without extracting it. Returns an empty list for any other zip file."""

    def read_archive() -> list[Scene]:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            directories = {m: m.removesuffix(name) for m in members if (name := PurePosixPath(m).name) in PRODUCT_XML}
            return [
                _parse_product(
                    ElementTree.fromstring(archive.read(xml)),
                    path,
                    path,
                    f"/vsizip/{{{path.absolute()}}}/{directory}",
                    [member.removeprefix(directory) for member in members if member.startswith(directory)],
                )
                for xml, directory in directories.items()
            ]

    return call_with_retries(str(path), read_archive, _ERRORS)


def _parse_product(root: ElementTree.Element, source: Path, metadata: Path, prefix: str, files: Sequence[str]) -> Scene:
    def find_text(*tags: str) -> str:
        return next(filter(None, (root.findtext(f".//{tag}") for tag in tags)), "").strip()

    time = parse_time(find_text("PRODUCT_START_TIME", "SENSING_TIME"))
    if time is None:
        raise InputError(f"{metadata} has no PRODUCT_START_TIME or SENSING_TIME. Download the product again.")
    product_fields = (
        f"{find_text('PRODUCT_URI', 'TILE_ID')} {find_text('PRODUCT_TYPE')} N{find_text('PROCESSING_BASELINE')}"
    )
    scene = parse_scene_name(str(source), time, product_fields)
    quantification = float(find_text("QUANTIFICATION_VALUE", "BOA_QUANTIFICATION_VALUE") or REFLECTANCE_SCALE)
    offsets = {
        SENTINEL2_BANDS[int(element.attrib["band_id"])]: float(element.text or 0)
        for tag in ("RADIO_ADD_OFFSET", "BOA_ADD_OFFSET")
        for element in root.iter(tag)
    }
    assets = []
    for file in sorted(map(PurePosixPath, files)):
        is_image = file.suffix.lower() in RASTER_SUFFIXES and "QI_DATA" not in file.parts and "qi" not in file.parts
        if is_image and not file.name.startswith(".") and (band := parse_band(file)):
            # GeoTIFFs beside a tile's XML may be Earth Search's, from which the offset was removed.
            offset = offsets.get(band, get_baseline_offset(scene.baseline) if file.suffix.lower() == ".jp2" else None)
            encoding = Encoding(1 / quantification, None if offset is None else offset / quantification)
            encodings = (encoding,) if band in SENTINEL2_BANDS else ()
            assets.append(Asset(f"{prefix}{file}", (band,), encodings, parse_resolution(str(file))))
    cloud = find_text("Cloud_Coverage_Assessment", "CLOUDY_PIXEL_PERCENTAGE")
    return dataclasses.replace(
        scene, assets=tuple(assets), cloud=float(cloud) if cloud else None, metadata=(str(metadata),)
    )
