"""STAC items, item collections and catalogs."""

import dataclasses
import datetime as dt
import json
import re
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname, urlopen

from pystac.utils import make_absolute_href, str_to_datetime

from mtlcc_keras.core.bands import SENTINEL2_BANDS, canonicalize_band
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.file_names import parse_resolution, parse_scene_name, parse_time
from mtlcc_keras.imagery.products import RASTER_SUFFIXES
from mtlcc_keras.imagery.rasters import call_with_retries, is_remote
from mtlcc_keras.imagery.scene import Asset, Encoding, Scene, get_baseline_offset

Json = dict[str, Any]

_COMMON_NAMES = dict(
    zip(
        "COASTAL BLUE GREEN RED REDEDGE1 REDEDGE2 REDEDGE3 NIR NIR08 NIR09 CIRRUS SWIR16 SWIR22".split(),  # noqa: SIM905
        SENTINEL2_BANDS,
        strict=True,
    )
)
_NON_DATA_PATTERN = re.compile(r"visual|thumbnail|overview|preview|tci", re.IGNORECASE)


def is_stac(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".geojson") and b'"stac_version"' in path.read_bytes()


def read_stac_scenes(href: str, remote_links: bool = True) -> list[Scene]:
    """Read the items in the document at `href` and in those that it links to as children, items or next pages."""
    scenes, visited_hrefs, pending_hrefs = [], set(), [href if is_remote(href) else str(Path(href).absolute())]
    while pending_hrefs:
        if (href := pending_hrefs.pop()) in visited_hrefs:
            continue
        visited_hrefs.add(href)
        document = _load_document(href)
        try:
            items = [document] if document["type"] == "Feature" else document.get("features", [])
            scenes += [_parse_item(item, href) for item in items]
            pending_hrefs += [link for link in _iterate_links(document, href) if remote_links or not is_remote(link)]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{href} is not a STAC item, item collection or catalog ({type(error).__name__}: {error}).\n"
                "Every item needs an id, a datetime and assets."
            ) from None
    return scenes


def _load_document(href: str) -> Json:
    if is_remote(href) and (not href.startswith("http") or urlparse(href).path.endswith((*RASTER_SUFFIXES, ".zip"))):
        raise InputError(
            f"A remote source has to be STAC JSON at an http(s) URL, and {href.partition('?')[0]} is not.\n"
            "Download it, or list remote rasters as the assets of STAC items."
        )

    def load_json() -> Json:
        with urlopen(href, timeout=30) if is_remote(href) else Path(href).open("rb") as file:
            return json.load(file)

    return call_with_retries(href, load_json, (OSError, HTTPException, ValueError))


def _make_absolute(href: str, base: str) -> str:
    href = make_absolute_href(href, base)
    return url2pathname(urlparse(href).path) if href.startswith("file:") else href


def _iterate_links(document: Json, href: str) -> Iterator[str]:
    # A saved search result still links to the server's next page, which the user did not request.
    relations = ("child", "item", "items", "next") if is_remote(href) else ("child", "item")
    for link in document.get("links", []):
        if link["rel"] in relations:
            yield _make_absolute(link["href"], href)


def _parse_item(item: Json, href: str) -> Scene:
    properties = item["properties"]
    product = properties.get("s2:product_uri", "")
    time = str_to_datetime(properties.get("datetime") or properties["start_datetime"])
    time = (time.astimezone(dt.UTC) if time.tzinfo else time).replace(tzinfo=None)
    if (product_time := parse_time(product)) and product_time.date() == time.date():
        # The start of the data take is the same in every processing, unlike the tile's sensing time.
        time = product_time
    baseline = properties.get("s2:processing_baseline") or properties.get("processing:version")
    product_fields = [item.get("collection"), item["id"], product, f"N{baseline}"]
    product_fields += [properties.get(key) for key in ("grid:code", "s2:mgrs_tile", "s2:product_type", "product:type")]
    scene = parse_scene_name(f"{item['id']} in {href}", time, " ".join(map(str, product_fields)))
    generation_time = parse_time(properties.get("s2:generation_time") or properties.get("processing:datetime") or "")
    bbox = item.get("bbox")
    assets = (_parse_asset(key, asset, href, properties, scene.baseline) for key, asset in item["assets"].items())
    return dataclasses.replace(
        scene,
        assets=tuple(filter(None, assets)),
        processed=int(f"{generation_time:%Y%m%d%H%M%S}") if generation_time else scene.processed,
        cloud=properties.get("eo:cloud_cover"),
        footprint=tuple(bbox) if bbox and len(bbox) == 4 and bbox[0] < bbox[2] else None,
        metadata=(href,),
        platform=f"{properties.get('platform', '')} {item['id']}",
    )


def _parse_band_name(name: str) -> str:
    name = canonicalize_band(re.sub(r"[-_](jp2|[126]0m)$", "", name, flags=re.IGNORECASE))
    return _COMMON_NAMES.get(name, name)


def _parse_asset(key: str, asset: Json, base: str, properties: Json, baseline: int) -> Asset | None:
    href = _make_absolute(asset["href"], base)
    path = urlparse(href).path.lower()
    is_raster = path.endswith(RASTER_SUFFIXES) or asset.get("type", "").startswith(("image/tiff", "image/jp2"))
    if not is_raster or _NON_DATA_PATTERN.search(" ".join([key, *asset.get("roles", [])])):
        return None
    bands = asset.get("bands") or asset.get("eo:bands") or []
    names = [_parse_band_name(band.get("name") or band.get("common_name") or key) for band in bands]
    if not names or (len(names) == 1 and _parse_band_name(key) in SENTINEL2_BANDS):
        names = [_parse_band_name(key)]
    # Earth Search subtracts the offset from its GeoTIFFs, but still declares it as for ESA's JPEG 2000 files.
    flags = (value for field, value in properties.items() if field.endswith(":boa_offset_applied"))
    is_offset_applied = any(flags) and not path.endswith(".jp2")
    band_fields = asset.get("raster:bands") or bands
    encodings = []
    for band_index, name in enumerate(names):
        fields = properties | asset | (band_fields[band_index] if band_index < len(band_fields) else {})
        scale, offset = (fields.get(f"raster:{field}", fields.get(field)) for field in ("scale", "offset"))
        if name in SENTINEL2_BANDS and (is_offset_applied or offset is None):
            offset = 0 if is_offset_applied else get_baseline_offset(baseline)
        nodata = fields.get("nodata")
        encodings.append(Encoding(scale, offset, None if nodata is None else float(nodata)))
    return Asset(href, tuple(names), tuple(encodings), parse_resolution(key))
