"""Layers that scale bands and derive features from them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, canonicalize_band
from mtlcc_keras.layers.base import Tensor, register

# The released code uses B8A as near infrared in NDVI and EVI, and B08 in NDWI. Each is the other's fallback.
_NARROW_NIR_BANDS, _BROAD_NIR_BANDS = ("B8A", "B08"), ("B08", "B8A")
_SPECTRAL_INDICES: dict[str, tuple[list[tuple[str, ...]], Callable[..., tuple[Tensor, Tensor]]]] = {
    "NDVI": ([_NARROW_NIR_BANDS, ("B04",)], lambda nir, red: (nir - red, nir + red)),
    "EVI": (
        [_NARROW_NIR_BANDS, ("B04",), ("B02",)],
        lambda nir, red, blue: (2.5 * (nir - red), nir + 6 * red - 7.5 * blue + 1),
    ),
    "IRECI": ([("B07",), ("B04",), ("B06",), ("B05",)], lambda b7, b4, b6, b5: ((b7 - b4) * b6, b5)),
    "BI": ([("B04",), ("B03",)], lambda red, green: (red, green * 2**0.5)),
    "NDWI": ([_BROAD_NIR_BANDS, ("B11",)], lambda nir, swir: (nir - swir, nir + swir)),
}
"""For each index, the accepted bands of each argument, and a function that returns numerator and denominator."""


@register
class StandardBands(keras.layers.Layer):
    """Standardizes each band to `z`, and compresses outliers such as clouds to `z / sqrt(1 + abs(z) / 2)`.

    Args:
        centre: The value to subtract from each band, such as its median in the train split.
        scale: The divisor for each band, such as a robust standard deviation.

    Call arguments:
        values: Float tensor of shape `(..., bands)`.
        present: Boolean tensor of shape `(..., bands)`, false for missing values.

    Returns:
        A float32 tensor of shape `(..., bands)`, which is 0 where `present` is false.

    Example:
        ```python
        layer = mtlcc_keras.layers.StandardBands(centre=[1000, 3000], scale=[100, 500])
        assert np.allclose(layer(np.array([[1600.0, 0.0]]), np.array([[True, False]])), [[3, 0]])
        ```
    """

    def __init__(self, centre: Sequence[float], scale: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.centre = tuple(centre)
        self.scale = tuple(scale)

    def call(self, values: Tensor, present: Tensor) -> Tensor:
        center, scale = (ops.convert_to_tensor(constants, "float32") for constants in (self.centre, self.scale))
        standardized = ops.where(present, (values - center) / scale, 0.0)
        return standardized * ops.rsqrt(1 + ops.abs(standardized) / 2)


@register
class BandRatios(keras.layers.Layer):
    """Appends the normalized difference `(a - b) / (a + b)` of every pair of the selected bands.

    Args:
        bands: The channel indices of the bands to pair.
        floors: For each of `bands`, a small positive offset that stabilizes the ratios of dark pixels. It is added
            after negative values are clipped to 0.

    Call arguments:
        values: Float tensor of shape `(..., channels)`.
        present: Boolean tensor of shape `(..., channels)`, false for missing values.

    Returns:
        A tuple `(values, present)`, both of shape `(..., channels + pairs)`, with the pairs in the order of
        `itertools.combinations`. A pair is present where both of its bands are.

    Example:
        ```python
        layer = mtlcc_keras.layers.BandRatios(bands=[0, 1], floors=[100, 100])
        values, present = layer(np.array([[2900.0, 900.0]]), np.ones((1, 2), bool))
        assert np.allclose(values, [[2900, 900, 0.5]])
        ```
    """

    def __init__(self, bands: Sequence[int], floors: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.bands = tuple(bands)
        self.floors = tuple(floors)

    def call(self, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.bands) < 2:
            return values, present
        pair_indices = list(zip(*itertools.combinations(range(len(self.bands)), 2), strict=True))
        offset_values = ops.relu(ops.take(values, self.bands, axis=-1)) + ops.convert_to_tensor(self.floors, "float32")
        band_present = ops.take(present, self.bands, axis=-1)
        first, second = (ops.take(offset_values, indices, axis=-1) for indices in pair_indices)
        pair_present = ops.logical_and(*(ops.take(band_present, indices, axis=-1) for indices in pair_indices))
        return ops.concatenate([values, (first - second) / (first + second)], -1), ops.concatenate(
            [present, pair_present], -1
        )


@register
class SpectralIndices(keras.layers.Layer):
    """Appends those of NDVI, EVI, IRECI, BI and NDWI that can be computed from `bands` and are not among them.

    Args:
        bands: The name of each input channel, such as `"B04"`.

    Call arguments:
        values: Float tensor of shape `(..., bands)`: reflectance x 10000.

    Returns:
        A float32 tensor of shape `(..., bands + indices)`. An index is 0 where its denominator is 0. The attribute
        `arguments` maps the name of each appended index, in order, to the channel indices of its bands.

    Example:
        ```python
        layer = mtlcc_keras.layers.SpectralIndices(["B04", "B08"])
        assert list(layer.arguments) == ["NDVI"]
        assert np.allclose(layer(np.array([[1000.0, 4000.0]])), [[1000, 4000, 0.6]])
        ```
    """

    def __init__(self, bands: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        band_indices = {canonicalize_band(band): band_index for band_index, band in enumerate(bands)}
        self.arguments = {}
        for index_name, (required_bands, _) in _SPECTRAL_INDICES.items():
            available = [[band_indices[band] for band in choices if band in band_indices] for choices in required_bands]
            if all(available) and index_name not in band_indices:
                self.arguments[index_name] = tuple(choices[0] for choices in available)

    def call(self, values: Tensor) -> Tensor:
        channels = [values]
        for index_name, band_indices in self.arguments.items():
            numerator, denominator = _SPECTRAL_INDICES[index_name][1](
                *(values[..., band_index : band_index + 1] / REFLECTANCE_SCALE for band_index in band_indices)
            )
            channels.append(ops.divide_no_nan(numerator, denominator))
        return ops.concatenate(channels, axis=-1)
