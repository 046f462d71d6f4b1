"""Band names."""

import re
from collections.abc import Sequence

from mtlcc_keras.core.errors import InputError, format_list

SENTINEL2_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
MTLCC_BANDS = ("B04", "B03", "B02", "B08", "B05", "B06", "B07", "B8A", "B11", "B12", "B01", "B09", "B10")
"""The band order of the original MTLCC's tiles and models: the 10 m, the 20 m and the 60 m bands."""
REFLECTANCE_SCALE = 10_000
"""Sentinel-2 bands are stored as reflectance times this factor, with no offset."""


def canonicalize_band(name: str) -> str:
    """Return the canonical band name: `b2` is `B02`, `B08a` is `B8A` and `ndvi` is `NDVI`."""
    name = name.strip().upper()
    if re.fullmatch(r"B0?8A", name):
        return "B8A"
    return f"B0{name[1]}" if re.fullmatch(r"B\d", name) else name


def is_sentinel2(name: str) -> bool:
    return canonicalize_band(name) in SENTINEL2_BANDS


def find_band_indices(expected_bands: Sequence[str], available_bands: Sequence[str], source: object) -> list[int]:
    """Return the index of each of `expected_bands` in `available_bands`, the bands of `source`."""
    band_indices = {canonicalize_band(name): index for index, name in enumerate(available_bands)}
    if missing_bands := [name for name in expected_bands if canonicalize_band(name) not in band_indices]:
        raise InputError(
            f"{source} lacks the band(s) {format_list(missing_bands)}.\nExpected: {format_list(expected_bands)}\n"
            f"Found: {format_list(available_bands)}\n"
            "Add the missing bands, or prepare and train with the available bands."
        )
    return [band_indices[canonicalize_band(name)] for name in expected_bands]
