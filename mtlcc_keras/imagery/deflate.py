"""Verification of the checksums of Deflate blocks in GeoTIFFs.

libtiff stops decoding when a block's output buffer is full, and reports success without reading the Adler-32 checksum
at the end of the stream. Corrupt data usually decodes to too many bytes, so GDAL returns it as pixels.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal import isal_zlib
from rasterio.enums import Compression, Interleaving
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.windows import Window


class DeflateVerifier:
    """Verifies each block of one local GeoTIFF at most once. Not thread-safe."""

    def __init__(self, dataset: DatasetReader) -> None:
        self._block_shape = block_height, block_width = dataset.block_shapes[0]
        self._is_pixel_interleaved = dataset.interleaving == Interleaving.pixel
        plane_count = 1 if self._is_pixel_interleaved else dataset.count
        shape = plane_count, -(-dataset.height // block_height), -(-dataset.width // block_width)
        self._unverified = np.ones(shape, bool)

    @staticmethod
    def supports_dataset(dataset: DatasetReader) -> bool:
        return dataset.driver == "GTiff" and dataset.compression == Compression.deflate and Path(dataset.name).is_file()

    def verify_window(self, dataset: DatasetReader, indexes: Sequence[int], window: Window) -> None:
        """Raise `RasterioIOError` if a block of the bands `indexes` that intersects `window` is corrupt."""
        rows, columns = (
            slice(max(0, int(start)) // size, -(-int(stop) // size))
            for (start, stop), size in zip(window.toranges(), self._block_shape, strict=True)
        )
        for band_index in [1] if self._is_pixel_interleaved else indexes:
            unverified = self._unverified[band_index - 1, rows, columns]
            if unverified.any():
                blocks = np.add(np.argwhere(unverified), (rows.start, columns.start))
                _verify_blocks(dataset, band_index, blocks.tolist())
                unverified[:] = False


def _verify_blocks(dataset: DatasetReader, band_index: int, blocks: Sequence[Sequence[int]]) -> None:
    with Path(dataset.name).open("rb") as file:
        for row, column in blocks:
            offset, size = (
                dataset.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band_index) for item in ("OFFSET", "SIZE")
            )
            if offset is None:  # A sparse file omits blocks of nodata.
                continue
            file.seek(int(offset))
            try:
                isal_zlib.decompress(file.read(int(size)))
            except isal_zlib.error as error:  # type: ignore[misc]  # The stub declares an instance.
                raise RasterioIOError(f"the Deflate block at byte {offset} is corrupt ({error})") from error
