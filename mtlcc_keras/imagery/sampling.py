"""Reading a few pixels of a scene for the radiometric check."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.radiometry import DARK_BANDS, NIR_BANDS, SWIR_BANDS, DateSample, OffsetEvidence, summarize_dates
from mtlcc_keras.imagery.band_files import BandFile, OpenScene
from mtlcc_keras.imagery.grid import intersect_windows, make_relative_window
from mtlcc_keras.imagery.rasters import RasterPool, is_remote
from mtlcc_keras.imagery.scene import CLASSIFICATION

_WINDOW_SIDE = 256
_REMOTE_WINDOW_SIDE = 64
_SAMPLE_SIDE = 128
WINDOW_POSITIONS = ((0.5, 0.5), (0.1, 0.1), (0.9, 0.9), (0.1, 0.9), (0.9, 0.1))


def sample_scene(scene: OpenScene, pool: RasterPool, all_bands: bool, position_index: int) -> DateSample:
    """Summarize one window of a scene, after its scale and with any offset still in the reflectance.

    Unless `all_bands` is set, only the bands that reveal an offset are read, until one has dark pixels. ESA's own JP2
    files of a known baseline are not read: their metadata is reliable, and they are slow to decode.
    """
    date = int(f"{scene.scene.date:%Y%m%d}")
    sample = DateSample(date, {}, np.empty(0))
    bands = {
        name: band
        for name, band in scene.bands.items()
        if name != CLASSIFICATION and not (band.offset is not None and band.href.lower().endswith(".jp2"))
    }
    groups = (DARK_BANDS, NIR_BANDS, ("B10",), ("B02", "B03"), SWIR_BANDS)
    names = [name for group in groups for name in [name for name in group if name in bands][:1]]
    names += list(bands) if all_bands else [] if names else [name for name in bands if bands[name].is_reflectance][:1]
    for name in dict.fromkeys(names):
        band = bands[name]
        values = read_sample(
            dataclasses.replace(band, offset=None) if band.is_reflectance else band, pool, position_index
        )
        if not values.size and not sample.bands:
            break
        for summary in summarize_dates([name], np.full(len(values), date), values[:, None]):
            sample = sample.merge(summary)
        # A band that is dark throughout does not distinguish water or forest from a smaller scale.
        is_conclusive = sample.evidence is OffsetEvidence.ABSENT and (
            len(sample.bands) > 1 or values.max(initial=0) > 1000
        )
        if not all_bands and is_conclusive:
            break
    return sample


def read_sample(band: BandFile, pool: RasterPool, position_index: int = 0) -> np.ndarray:
    """Read the decoded valid values of the first window that has any, from `position_index` on."""
    for window, step in _get_windows(band, position_index):
        values = band.decode(pool.read(band.href, [band.index], window, step))
        if (values := values[~np.isnan(values)]).size:
            break
    return values


def read_sample_pair(band: BandFile, other: BandFile, pool: RasterPool) -> np.ndarray:
    """Read `(2, pixels)`: the pixels that are valid in both bands, from the first window of `band` that has any.

    The result is empty unless the pixels of the two grids coincide.
    """
    if other_window := band.header.grid.find_aligned_window(other.header.grid):
        for window, step in _get_windows(band, 0):
            if shared := intersect_windows(window, other_window):
                windows = (band, shared), (other, make_relative_window(shared, other_window))
                pair = np.stack([b.decode(pool.read(b.href, [b.index], w, step)).ravel() for b, w in windows])
                if (is_valid := ~np.isnan(pair).any(axis=0)).any():
                    return pair[:, is_valid]
    return np.empty((2, 0), np.float32)


def _get_windows(band: BandFile, position_index: int) -> Iterator[tuple[Window, int]]:
    """Yield block-aligned windows with their step in pixels, and finally the full raster."""
    header, side = band.header, _REMOTE_WINDOW_SIDE if is_remote(band.href) else _WINDOW_SIDE
    width, height = header.grid.width, header.grid.height
    block_rows, block_columns = header.block_shape
    columns = min(width, block_columns * max(1, side // block_columns))
    rows = min(height, block_rows * max(1, side**2 // columns // block_rows))
    step = max(1, min(rows, columns) // _SAMPLE_SIDE)
    corners = ((int(x * (width // columns)), int(y * (height // rows))) for x, y in WINDOW_POSITIONS[position_index:])
    for column, row in dict.fromkeys(corners):
        yield Window(column * columns, row * rows, columns, rows), step
    if (columns, rows) != (width, height):
        yield header.grid.window, 1 + max(width, height) // (8 * _WINDOW_SIDE)
