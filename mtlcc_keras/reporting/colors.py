"""Class colors, and reflectance as a true-color image."""

import colorsys
from collections.abc import Sequence

import numpy as np

from mtlcc_keras.core.bands import canonicalize_band, is_sentinel2
from mtlcc_keras.core.classes import CropClass

Color = tuple[int, int, int]

_HUES = (0.13, 0.33, 0.60, 0.0, 0.78, 0.07, 0.49, 0.90, 0.21, 0.68)
_SHADES = ((0.80, 0.90), (0.85, 0.52), (0.35, 1.0), (0.42, 0.70))
"""Saturation and value: bright, dark, pale and muted."""

_GOLDEN_RATIO = 0.6180339887

_COMPOSITES = {("B04", "B03", "B02"): "true color", ("B08", "B04", "B03"): "color infrared"}
_WHITE_POINTS = {"B01": 2500, "B02": 2500, "B03": 2500, "B04": 2500}
_DEFAULT_WHITE_POINT = 5500
_GAMMA = 1.4


def assign_class_colors(classes: Sequence[CropClass]) -> list[Color]:
    """Return an RGB color from 0 to 255 for each class. The first 40 colors are visually distinct."""
    colors = []
    for index in range(len(classes)):
        shade, hue = divmod(index, len(_HUES))
        cycle, shade = divmod(shade, len(_SHADES))
        saturation, value = _SHADES[shade]
        red, green, blue = colorsys.hsv_to_rgb(
            (_HUES[hue] + cycle * _GOLDEN_RATIO) % 1, saturation, value * 0.98**cycle
        )
        colors.append((round(255 * red), round(255 * green), round(255 * blue)))
    return colors


def format_hex_color(color: Color) -> str:
    """Return `color` as `#rrggbb`."""
    return f"#{bytes(color).hex()}"


def select_composite_bands(bands: Sequence[str]) -> tuple[list[int], str]:
    """Return the indices of the bands for the red, green and blue channels, and the title of the composite."""
    names = [canonicalize_band(name) for name in bands]
    for composite_bands, title in _COMPOSITES.items():
        if set(composite_bands) <= set(names):
            return [names.index(name) for name in composite_bands], title
    if len(bands) < 3:
        return [0, 0, 0], f"{bands[0]} in grey"
    return [2, 1, 0], f"{bands[2]}, {bands[1]}, {bands[0]} as red, green, blue"


def render_true_color(reflectance: np.ndarray, bands: Sequence[str]) -> np.ndarray:
    """Convert `(..., bands)` to uint8 RGBA, transparent where missing, using the bands of `select_composite_bands`.

    Sentinel-2 bands have a fixed scale, so images are comparable. Any other band is stretched over the whole array.
    """
    channels = []
    for index in select_composite_bands(bands)[0]:
        values, name = reflectance[..., index], canonicalize_band(bands[index])
        black, white = 0, _WHITE_POINTS.get(name, _DEFAULT_WHITE_POINT)
        if not is_sentinel2(name) and np.isfinite(values).any():
            black, white = np.nanquantile(values, [0.02, 0.98])
        channels.append(((values - black) / (white - black or 1)).clip(0, 1) ** (1 / _GAMMA))
    is_present = np.isfinite(channels).all(axis=0)
    return (255 * np.nan_to_num(np.stack([*channels, is_present], axis=-1))).round().astype(np.uint8)
