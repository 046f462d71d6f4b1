"""A predicted map in memory."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from mtlcc_keras.core.classes import CropClass, assign_map_codes
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.process import get_memory_limit
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.prediction.map_files import count_classes, describe_layer, encode_layers, make_map_notes
from mtlcc_keras.prediction.outcome import Outcome
from mtlcc_keras.prediction.window_store import Extra, Layers, MapHeader


@dataclasses.dataclass(frozen=True, eq=False)
class CropMap:
    """The result of `predict_map` without `out`. Each array has the values and the dtype of the corresponding file.

    `str()` returns a summary. An extra that was not requested is None.

    Attributes:
        class_ids: `(rows, columns)` uint8 or uint16 values from `codes`, and 0 where no scene has a value.
        grid: The CRS, transform and size of the arrays.
        classes: The run's classes.
        counts: The pixel count of each of `classes`.
        title: The season and the dates from which the map was predicted.
        simulated: Whether the scenes or the run's training data are simulated.
        notes: The counts of dropped scenes and of nodata pixels.
        confidence: `(rows, columns)` float32 probabilities of the predicted class, NaN for nodata.
        probabilities: `(classes, rows, columns)` float32 probabilities in the order of `classes`, NaN for nodata.
        observations: `(rows, columns)` uint16 counts of the dates on which the pixel has a value.
    """

    class_ids: np.ndarray = dataclasses.field(repr=False)
    grid: Grid
    classes: Sequence[CropClass]
    counts: Sequence[int]
    title: str
    simulated: bool
    notes: Mapping[str, int]
    confidence: np.ndarray | None = dataclasses.field(default=None, repr=False)
    probabilities: np.ndarray | None = dataclasses.field(default=None, repr=False)
    observations: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def crs(self) -> CRS:
        return self.grid.crs

    @property
    def transform(self) -> Affine:
        return self.grid.transform

    @property
    def codes(self) -> list[int]:
        """The pixel value of each of `classes`: its id if all ids are integers from 1 to 65535, else its index + 1."""
        return assign_map_codes(self.classes)

    def __str__(self) -> str:
        return str(Outcome(self.title, [], "pixels", self.classes, self.counts, self.notes, self.simulated))


def check_map_memory(grid: Grid, classes: Sequence[CropClass], extras: Sequence[Extra]) -> None:
    """Raise `InputError` if the arrays would need more than half of the memory. The rest is for inference."""
    formats = [describe_layer(layer, classes) for layer in ("classes", *extras)]
    pixel_bytes = sum(np.dtype(layer.dtype).itemsize * len(layer.band_names) for layer in formats)
    byte_count, max_bytes = grid.width * grid.height * pixel_bytes, get_memory_limit() // 2
    if byte_count > max_bytes:
        raise InputError(
            f"A map of {grid.width:,} x {grid.height:,} px needs {byte_count / 1e9:,.1f} GB in memory, and the limit "
            f"is {max_bytes / 1e9:,.1f} GB (half of the total memory).\nPass `out` to write it window by window, "
            f"or reduce it with a smaller `aoi`{' or fewer `extras`' if extras else ''}."
        )


def assemble_map(header: MapHeader, grid: Grid, windows: Iterable[tuple[Window, Layers]]) -> CropMap:
    """Copy `windows` into arrays. Omitted windows are nodata."""
    arrays = {}
    for name in ("classes", *header.extras):
        layer = describe_layer(name, header.classes)
        arrays[name] = np.full((len(layer.band_names), grid.height, grid.width), layer.nodata or 0, layer.dtype)
    counts = np.zeros(len(header.classes), np.int64)
    for window, layers in windows:
        counts += count_classes(layers, len(counts))
        for name, values in encode_layers(layers, header.classes).items():
            arrays[name][:, *window.toslices()] = values
    return CropMap(
        class_ids=arrays["classes"][0],
        grid=grid,
        classes=header.classes,
        counts=counts.tolist(),
        title=header.title,
        simulated=header.simulated,
        notes=make_map_notes(header, counts, "CropMap.codes"),
        **{name: arrays[name] if name == "probabilities" else arrays[name][0] for name in header.extras},
    )
