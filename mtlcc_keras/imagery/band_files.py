"""Mapping the bands of a scene to files, and decoding their stored values."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, SENTINEL2_BANDS, canonicalize_band
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.radiometry import is_out_of_range
from mtlcc_keras.imagery.file_names import parse_time
from mtlcc_keras.imagery.rasters import Header, RasterPool, is_remote
from mtlcc_keras.imagery.scene import AUXILIARY, Asset, Encoding, Scene


@dataclasses.dataclass(frozen=True)
class BandFile:
    """One band of a file. Its values are `stored * scale + offset`; None means undeclared."""

    name: str
    href: str = dataclasses.field(repr=False)
    index: int
    header: Header
    scale: float | None
    offset: float | None
    nodata: float | None

    @property
    def is_reflectance(self) -> bool:
        return self.name in SENTINEL2_BANDS

    @property
    def is_integer(self) -> bool:
        """Whether all decoded values are integers."""
        return self.header.dtype.kind in "iu" and self.scale in (None, 1) and (self.offset or 0) % 1 == 0

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Apply the scale, offset and nodata value to the float32 `values`, in place."""
        is_missing = values == 0 if self.is_reflectance else np.isinf(values)
        if self.nodata is not None:
            is_missing |= values == self.nodata
        if self.is_reflectance and self.header.dtype == np.int16:
            is_missing |= values == np.iinfo(np.int16).max
        if self.scale not in (None, 1):
            with np.errstate(over="ignore"):
                values *= self.scale
        if self.offset:
            values += self.offset
        if self.is_reflectance:
            is_missing |= is_out_of_range(values)
        np.copyto(values, np.nan, where=is_missing)
        return values


@dataclasses.dataclass(frozen=True)
class OpenScene:
    """A scene with its opened `bands`. `available_bands` also names those that were not opened."""

    scene: Scene
    bands: dict[str, BandFile]
    available_bands: tuple[str, ...]


def open_bands(
    scene: Scene,
    requested_bands: Collection[str],
    auxiliary_bands: Collection[str],
    default_names: Sequence[str],
    pool: RasterPool,
) -> OpenScene:
    """Open the files that may contain the requested bands.

    Args:
        requested_bands: Empty for all bands except auxiliary layers.
        auxiliary_bands: Auxiliary layers to open if they exist.
        default_names: The band names of files that do not declare any.
    """

    def is_needed(name: str) -> bool:
        return name in auxiliary_bands or (name in requested_bands if requested_bands else name not in AUXILIARY)

    bands: dict[str, BandFile] = {}
    available_bands: list[str] = []
    for asset in sorted(scene.assets, key=_get_asset_sort_key):
        names = asset.names
        if not names or any(is_needed(name) and name not in bands for name in names):
            header = pool.read_header(asset.href)
            if not header.grid.crs or header.grid.transform.is_identity:
                raise InputError(
                    f"{asset.href} has no {'geotransform' if header.grid.crs else 'CRS'}, so it is not georeferenced.\n"
                    "Assign one, as with `rio edit-info --crs EPSG:32632 FILE`, or download the file again."
                )
            names = _resolve_band_names(asset, header, default_names)
            encodings = dict(zip(asset.names, asset.encodings, strict=False))
            for index, name in enumerate(names, start=1):
                if is_needed(name) and name not in bands:
                    bands[name] = _make_band_file(name, asset.href, index, header, encodings.get(name, Encoding()))
        available_bands += names
    return OpenScene(scene, bands, tuple(sort_bands(available_bands)))


def sort_bands(names: Iterable[str]) -> list[str]:
    """Return the unique `names`: Sentinel-2 bands by wavelength, then the others in input order."""
    unique = dict.fromkeys(names)
    return [name for name in SENTINEL2_BANDS if name in unique] + [n for n in unique if n not in SENTINEL2_BANDS]


def _get_asset_sort_key(asset: Asset) -> tuple[object, ...]:
    return asset.resolution, is_remote(asset.href), asset.href.lower().endswith(".jp2"), asset.href


def _resolve_band_names(asset: Asset, header: Header, default_names: Sequence[str]) -> tuple[str, ...]:
    band_count = len(header.names)
    header_names = tuple(canonicalize_band(name) for name in header.names if name)
    # Exporters fill descriptions with placeholders such as "Band 1".
    has_header_names = len(set(header_names)) == band_count and not any(
        name.startswith(("BAND", "LAYER", "GRAY")) for name in header_names
    )
    if len(asset.names) == band_count and (band_count == 1 or not has_header_names):
        return asset.names
    if has_header_names:
        _check_single_date(asset.href, header_names)
        return header_names
    if len(default_names) == band_count:
        return tuple(default_names)
    mismatch = f", but `bands` lists {len(default_names)} names: {format_list(default_names)}" if default_names else ""
    raise InputError(
        f"{asset.href} has {band_count} band(s) without names{mismatch}.\n"
        "List all of them in file order as `bands`, such as B02,B03,B04,B08, or remove the file if it is not a scene."
    )


def _check_single_date(href: str, names: Sequence[str]) -> None:
    """Refuse a file whose band names differ in a date, or in nothing but a counter, as `B2` and `B2_1` do."""
    first_names: dict[tuple[str, ...], str] = {}
    repeated = []
    for name in names:
        words = [canonicalize_band(word) for word in re.findall(r"[^\W_]+", name)]
        key = tuple(filter(None, (word if word in SENTINEL2_BANDS else re.sub(r"\d", "", word) for word in words)))
        if set(key) & set(SENTINEL2_BANDS) and first_names.setdefault(key, name) != name:
            repeated += [first_names[key], name]
    names_by_date = {time.date(): name for name in names if (time := parse_time(name))}
    if examples := repeated or (list(names_by_date.values()) if len(names_by_date) > 1 else []):
        raise InputError(
            f"{href} contains several dates in its {len(names)} bands, such as {examples[0]} and {examples[1]}.\n"
            "Expected one date in each file. Export a file for each date, with the date in its name."
        )


def _make_band_file(name: str, href: str, index: int, header: Header, external: Encoding) -> BandFile:
    """Combine the encodings. Each field of `external` overrides that of the file's header."""
    scaling = header.scales[index - 1], header.offsets[index - 1]
    tags = header.tags | header.band_tags[index - 1]
    tagged_offset = name in SENTINEL2_BANDS and (tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET"))
    internal = (
        Encoding(*scaling) if scaling != (1, 0) else Encoding(offset=float(tagged_offset) if tagged_offset else None)
    )
    scale = internal.scale if external.scale is None else external.scale
    offset = internal.offset if external.offset is None else external.offset
    if name in SENTINEL2_BANDS:
        # A scale converts to reflectance. An offset is in reflectance (-0.1) or in digital numbers (-1000).
        scale = None if scale in (None, 1) else round(scale * REFLECTANCE_SCALE, 3)
        if offset is not None and abs(offset) < 1:
            offset = round(offset * REFLECTANCE_SCALE, 3)
    return BandFile(name, href, index, header, scale, offset, external.nodata)
