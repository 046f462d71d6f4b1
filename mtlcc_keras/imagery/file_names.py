"""Parsing file names, and grouping rasters outside any product or catalog into scenes."""

import dataclasses
import datetime as dt
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath
from typing import cast

from mtlcc_keras.core.bands import MTLCC_BANDS, SENTINEL2_BANDS, canonicalize_band, is_sentinel2
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.records import Level
from mtlcc_keras.imagery.rasters import RasterPool
from mtlcc_keras.imagery.scene import AUXILIARY, CLASSIFICATION, Asset, Encoding, Scene, get_baseline_offset

_TIME_PATTERN = re.compile(
    r"(?<!\d)(19[89]\d|20\d\d)([-_.]?)(\d\d)\2(\d\d)(?:[T_ ]?(\d\d)[-:_]?(\d\d)[-:_]?(\d\d)\d*)?(?!\d)", re.IGNORECASE
)
_NESTED_DAY_PATTERN = re.compile(r"(?:^|/)(20\d\d)/(\d\d?)/(\d\d?)(?=[/.])")
_LEVEL_PATTERN = re.compile(r"(?:MSI|(?<![A-Z0-9]))(?:L|LEVEL-?|S2MSI)(1C|2A)")
_TILE_PATTERN = re.compile(r"(?<![A-Z0-9])T?(\d\d[C-X][A-Z]{2})(?![A-Z0-9])")
_BASELINE_PATTERN = re.compile(r"(?<![A-Z0-9])N(0\d)\.?(\d\d)(?!\d)")
_PROCESSED_PATTERN = re.compile(r"_T\d\d[A-Z]{3}_(\d{8})T(\d{6})")
_RESOLUTION_PATTERN = re.compile(r"R?([126]0)M")
_SPECTRAL_INDICES = frozenset({"NDVI", "NDWI", "NDMI", "NDRE", "NBR", "EVI", "SAVI", "LAI"})
_MEASUREMENT_PATTERN = re.compile(r"[A-Z]*VI\d?|[A-Z]?ND[A-Z]+\d?|NBR\d?|BSI|FAPAR|FCOVER|[HV][HV]")
_OTHER_SENSOR_PATTERN = re.compile(
    r"(?<![A-Z0-9])(HLS[._]?L30|L[COTEM]0[4-9]_|LND0[4-9]|LANDSAT|M[OY]D09)", re.IGNORECASE
)

_MTLCC_FILE_PATTERN = re.compile(r".*/(\d{8}_[126]0m|[126]0m/\d{8})\.tif")
_MTLCC_BANDS = {
    10: MTLCC_BANDS[:4],
    20: MTLCC_BANDS[4:10],
    60: MTLCC_BANDS[10:],
}
_TIME_TAGS = ("ACQUISITION_TIME", "ACQUISITION_DATE", "PRODUCT_START_TIME", "SENSING_TIME")


def is_measurement(band: str) -> bool:
    """Whether a canonical name is that of a Sentinel-2 band, a spectral index or a radar polarization."""
    return band in SENTINEL2_BANDS or band in _SPECTRAL_INDICES or bool(_MEASUREMENT_PATTERN.fullmatch(band))


def is_other_sensor_name(text: str) -> bool:
    """Whether a product name or platform is that of Landsat or MODIS, whose band numbers mean other wavelengths."""
    return bool(_OTHER_SENSOR_PATTERN.search(text))


def parse_time(text: str) -> dt.datetime | None:
    """Parse the first date in `text`, with its time of day if present."""
    for match in _TIME_PATTERN.finditer(text):
        year, _, *other_fields = match.groups("0")
        for fields in (other_fields, other_fields[:2]):
            try:
                return dt.datetime(int(year), *map(int, fields))  # type: ignore[arg-type]
            except ValueError:
                continue
    return None


def parse_path_time(path: PurePath) -> dt.datetime | None:
    """Parse the date in the file name, or else in the nearest parent directory, including nested `2020/10/11`."""
    normalized = _NESTED_DAY_PATTERN.sub(lambda day: "/{}{:0>2}{:0>2}".format(*day.groups()), path.as_posix())
    return next(filter(None, map(parse_time, reversed(normalized.split("/")))), None)


def parse_level(text: str) -> Level | None:
    matches = _LEVEL_PATTERN.findall(text.upper())
    return cast(Level, f"L{matches[-1]}") if matches else None


def parse_scene_name(name: str, time: dt.datetime, text: str) -> Scene:
    """Create a scene from the fields of ESA product names in `text`. The last match of each field is used."""
    text = text.upper()
    tile, baseline, processed = (
        "".join(["", *p.findall(text)][-1]) for p in (_TILE_PATTERN, _BASELINE_PATTERN, _PROCESSED_PATTERN)
    )
    return Scene(
        name, time, level=parse_level(text), tile=tile, baseline=int(baseline or 0), processed=int(processed or 0)
    )


def _split_words(text: str) -> list[str]:
    return [canonicalize_band(word) for word in re.findall(r"[^\W_]+", text)]


def _is_band(word: str, requested_bands: Collection[str]) -> bool:
    return word in SENTINEL2_BANDS or word in AUXILIARY or word in _SPECTRAL_INDICES or word in requested_bands


def parse_band(path: PurePath, requested_bands: Collection[str] = ()) -> str | None:
    """Parse the single band in the file name, or else in the directory name."""
    bands = [word for word in _split_words(path.stem) if _is_band(word, requested_bands)]
    if not bands and _is_band(directory := canonicalize_band(path.parent.name), requested_bands):
        return directory
    return bands[0] if len(bands) == 1 else None


def parse_resolution(text: str) -> int:
    """Return 10, 20 or 60 if `text` contains a word such as `10m`, and 0 otherwise."""
    return next(
        (int(match[1]) for word in reversed(_split_words(text)) if (match := _RESOLUTION_PATTERN.fullmatch(word))), 0
    )


def make_scene_key(path: PurePath, requested_bands: Collection[str] = ()) -> tuple[str, ...]:
    """Return the key that the files of one scene share: `path` without band, resolution and suffix."""
    words = _split_words(str(path.with_suffix("")))
    return tuple(
        word for word in words if not _is_band(word, requested_bands) and not _RESOLUTION_PATTERN.fullmatch(word)
    )


def group_loose_files(
    paths: Sequence[Path], directory: Path, requested_bands: Collection[str], pool: RasterPool, notes: Counter[str]
) -> list[Scene]:
    """Group absolute `paths` that differ only in band and resolution into scenes."""
    mtlcc_files = {path for path in paths if _MTLCC_FILE_PATTERN.fullmatch(path.as_posix())}
    is_mtlcc = {parse_resolution(str(path)) for path in mtlcc_files} > {10}
    groups: defaultdict[tuple[object, ...], list[Scene]] = defaultdict(list)
    for path, time in _assign_times(paths, directory, pool, notes):
        relative_path = Path(os.path.relpath(path, directory.parent))
        scene = parse_scene_name(str(path), time, str(relative_path))
        band, resolution = parse_band(relative_path, requested_bands), parse_resolution(str(relative_path))
        asset = Asset(str(path), (band,) if band else (), resolution=resolution)
        if is_mtlcc and path in mtlcc_files:
            asset = dataclasses.replace(asset, names=_MTLCC_BANDS[resolution])
            scene = dataclasses.replace(scene, level=scene.level or "L1C")
            notes[f"files are named as MTLCC's, whose unnamed 10 m bands are {format_list(_MTLCC_BANDS[10])}"] += 1
        elif band in SENTINEL2_BANDS and path.suffix.lower() == ".jp2":
            # Only JP2 files are ESA originals. The offset may have been removed from a derived GeoTIFF.
            asset = dataclasses.replace(asset, encodings=(Encoding(offset=get_baseline_offset(scene.baseline)),))
        groups[time, *make_scene_key(relative_path, requested_bands)].append(
            dataclasses.replace(scene, assets=(asset,))
        )
    scenes = [dataclasses.replace(group[0], assets=tuple(s.assets[0] for s in group)) for group in groups.values()]
    return _attach_classifications(scenes)


def _assign_times(
    paths: Sequence[Path], directory: Path, pool: RasterPool, notes: Counter[str]
) -> Iterator[tuple[Path, dt.datetime]]:
    def parse_file_time(path: Path) -> dt.datetime | None:
        tag_times = (parse_time(pool.read_header(str(path)).tags.get(tag, "")) for tag in _TIME_TAGS)
        return parse_path_time(Path(os.path.relpath(path, directory))) or next(filter(None, tag_times), None)

    times = [parse_file_time(path) for path in paths]
    # The directory name is only a fallback, because it can also be the start date of a season.
    directory_time = None if any(times) else parse_time(directory.name)
    for path, file_time in zip(paths, times, strict=True):
        if time := file_time or directory_time:
            yield path, time
        elif any(is_sentinel2(name or "") for name in (*pool.read_header(str(path)).names, parse_band(path))):
            raise InputError(
                f"{path} contains Sentinel-2 bands but has no date.\nExpected a date such as 20240131 in its file or "
                "directory name, or a tag ACQUISITION_TIME. Rename it, or move it out of the directory."
            )
        else:
            notes["rasters without a date were ignored"] += 1


def _attach_classifications(scenes: Sequence[Scene]) -> list[Scene]:
    """Attach a separately stored classification to each scene that has exactly one match."""
    classifications_by_date: defaultdict[dt.date, list[Scene]] = defaultdict(list)
    images = []
    for scene in scenes:
        layers = {name for asset in scene.assets for name in asset.names or [""]}
        if not layers <= AUXILIARY:
            images.append(scene)
        elif CLASSIFICATION in layers:
            classifications_by_date[scene.date].append(scene)

    def attach_classification(scene: Scene) -> Scene:
        matches = [
            other
            for other in classifications_by_date[scene.date]
            if other.tile in ("", scene.tile) or not scene.tile
            if other.time == scene.time or dt.time() in (other.time.time(), scene.time.time())
        ]
        return dataclasses.replace(scene, assets=scene.assets + matches[0].assets) if len(matches) == 1 else scene

    return [attach_classification(scene) for scene in images]
