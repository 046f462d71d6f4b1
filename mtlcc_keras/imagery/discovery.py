"""Discovery of the scenes in a source of any layout."""

import dataclasses
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery import products, stac
from mtlcc_keras.imagery.file_names import group_loose_files
from mtlcc_keras.imagery.rasters import RasterPool, is_remote, read_layer_tag
from mtlcc_keras.imagery.scene import Scene

_NON_IMAGERY_PATTERN = re.compile(r"y|.*labels?([\W_].*)?|MSK_.*|.*(thumbnail|preview|visual)", re.IGNORECASE)


def find_scenes(
    source: str | Path,
    requested_bands: Collection[str],
    pool: RasterPool,
    notes: Counter[str],
    classification: bool = False,
) -> list[Scene]:
    """Find all scenes in a directory, file or URL.

    Args:
        requested_bands: Band names to recognize in file names, in addition to the standard ones.
        classification: Whether to also search the sibling directory `scl` for scene classifications.
    """
    if is_remote(str(source)):
        scenes = stac.read_stac_scenes(str(source))
    else:
        scenes = _find_local_scenes(Path(source), requested_bands, pool, notes, classification)
    if not scenes:
        raise InputError(
            f"Found no scenes in {source}.\nExpected SAFE directories or zips, STAC JSON, or GeoTIFF or JP2 files with "
            "a date such as 20240131 in their file or directory name."
        )
    return scenes


def _find_local_scenes(
    source: Path, requested_bands: Collection[str], pool: RasterPool, notes: Counter[str], classification: bool
) -> list[Scene]:
    if not source.exists():
        raise InputError(f"{source} does not exist. Expected a directory of scenes, a product or a STAC file.")
    source = Path(os.path.abspath(source))  # noqa: PTH100 (keeps symlinks)
    if source.is_file() and source.suffix.lower() in (".json", ".geojson"):
        return stac.read_stac_scenes(str(source))
    xml_paths, files = _walk_directory(source) if source.is_dir() else ([], [source])
    scenes = [products.read_product_directory(xml) for xml in xml_paths]
    scenes += [
        scene for path in files if path.suffix.lower() == ".zip" for scene in products.read_zipped_products(path)
    ]
    rasters = _filter_rasters(files, pool)
    stac_scenes = _find_stac_scenes(files, notes, offline=bool(rasters or scenes))
    stac_asset_paths = {os.path.realpath(asset.href) for scene in stac_scenes for asset in scene.assets}
    scenes = [scene for scene in scenes if not any(os.path.realpath(a.href) in stac_asset_paths for a in scene.assets)]
    rasters = [path for path in rasters if os.path.realpath(path) not in stac_asset_paths]
    directory = source if source.is_dir() else source.parent
    if classification and (sibling_directory := directory.parent / "scl").is_dir():
        rasters += _filter_rasters(_walk_directory(sibling_directory)[1], pool)
    return stac_scenes + scenes + group_loose_files(rasters, directory, requested_bands, pool, notes)


def _find_stac_scenes(files: Sequence[Path], notes: Counter[str], offline: bool) -> list[Scene]:
    """Read the STAC items among `files`. With `offline`, remote links and assets are ignored."""
    scenes_by_file = (
        stac.read_stac_scenes(str(path), remote_links=not offline) for path in files if stac.is_stac(path)
    )
    # An item may be reached both directly and through its catalog.
    scenes = list(dict.fromkeys(itertools.chain.from_iterable(scenes_by_file)))
    if not offline:
        return scenes
    local_scenes = [dataclasses.replace(s, assets=tuple(a for a in s.assets if not is_remote(a.href))) for s in scenes]
    notes["STAC items with only remote assets were ignored; pass their JSON file to read them"] += sum(
        not scene.assets for scene in local_scenes
    )
    return [scene for scene in local_scenes if scene.assets]


def _filter_rasters(files: Sequence[Path], pool: RasterPool) -> list[Path]:
    rasters = [
        p for p in files if p.suffix.lower() in products.RASTER_SUFFIXES and not _NON_IMAGERY_PATTERN.fullmatch(p.stem)
    ]
    # Maps are skipped without a note: notes are part of a job's identity, and a new map must not invalidate shards.
    return [path for path in rasters if path.suffix.lower() not in (".tif", ".tiff") or not read_layer_tag(path, pool)]


def _walk_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the XML file of each product below `directory`, and all files outside products."""
    if xml := products.find_product_xml(directory):
        return [xml], [path for path in directory.iterdir() if path.suffix == ".json"]
    xml_paths, files = [], []
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "__MACOSX")) or path.name == "QI_DATA":
            continue
        child_xml_paths, child_files = _walk_directory(path) if path.is_dir() else ([], [path])
        xml_paths += child_xml_paths
        files += child_files
    return xml_paths, files
