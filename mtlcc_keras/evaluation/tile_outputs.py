"""Evaluated tiles as images for the report and as GeoTIFFs."""

import dataclasses
import datetime as dt
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import rasterio

from mtlcc_keras.core.classes import UNLABELED, CropClass, assign_map_codes
from mtlcc_keras.core.seasons import decode_date
from mtlcc_keras.evaluation.evaluator import Arrays, Evaluator, RowSampler, take_rows
from mtlcc_keras.evaluation.metrics import compute_cross_entropies
from mtlcc_keras.reporting.colors import Color, assign_class_colors, render_true_color, select_composite_bands
from mtlcc_keras.reporting.figures import encode_array_png

CONFIDENCE_COLORS = matplotlib.colormaps["viridis"]
_ERROR_COLORS = np.array([(222, 232, 224, 255), (200, 40, 40, 255)], np.uint8)
_SAMPLE_SIZE = 60
_EXAMPLE_COUNT = 6


@dataclasses.dataclass(frozen=True)
class TileExample:
    """A tile for the report. `images` maps titles to PNGs, and `legend` class indices to names and colors."""

    id: str
    season: str
    date: dt.date
    count: int
    accuracy: float
    images: dict[str, bytes]
    legend: dict[int, tuple[str, Color]]


class TileExampleCollector:
    """Renders a seeded random sample of the tiles, and selects examples across its range of accuracy."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._bands, self._classes = evaluator.run.info.bands, evaluator.classes
        self._colors = assign_class_colors(evaluator.classes)
        self._sampler = RowSampler(evaluator.size, _SAMPLE_SIZE if evaluator.metadata.kind == "tiles" else 0)
        self._tiles: list[TileExample] = []

    def add(self, batch: Arrays, outputs: Arrays) -> None:
        for row in self._sampler.rows(len(batch["label"])):
            if (outputs["observed"][row] & (batch["label"][row] != UNLABELED)).any():
                self._tiles.append(self._make_example(take_rows(batch, row), take_rows(outputs, row)))

    def select_examples(self) -> list[TileExample]:
        """Select tiles at evenly spaced accuracy ranks, from the half of the sample with the most labeled pixels."""
        most_labeled = sorted(self._tiles, key=lambda tile: -tile.count)[: max(_EXAMPLE_COUNT, len(self._tiles) // 2)]
        ranked = sorted(most_labeled, key=lambda tile: -tile.accuracy)
        return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(_EXAMPLE_COUNT, len(ranked)))]

    def _make_example(self, tile: Arrays, outputs: Arrays) -> TileExample:
        composites = render_true_color(tile["reflectance"][tile["dates"] > 0], self._bands)
        date_index = _find_clear_date_index(composites)
        labels, observed = tile["label"], outputs["observed"]
        prediction = np.where(observed, outputs["logits"].argmax(axis=-1), UNLABELED)
        is_scored = observed & (labels != UNLABELED)
        palette = np.array([*((*color, 255) for color in self._colors), (0, 0, 0, 0)], np.uint8)
        images = {
            f"Image ({select_composite_bands(self._bands)[1]})": composites[date_index],
            "Reference": palette[labels],
            "Prediction": palette[prediction],
            "Errors": _ERROR_COLORS[(prediction != labels).astype(int)] * is_scored[..., None],
            "Confidence": CONFIDENCE_COLORS(outputs["probabilities"].max(axis=-1), bytes=True) * observed[..., None],
        }
        return TileExample(
            id=bytes(tile["id"]).decode(),
            season=bytes(tile["season"]).decode(),
            date=decode_date(tile["dates"][tile["dates"] > 0][date_index]),
            count=int(is_scored.sum()),
            accuracy=float((prediction == labels)[is_scored].mean()),
            images={title: encode_array_png(image) for title, image in images.items()},
            legend={
                index: (self._classes[index].name, self._colors[index])
                for index in np.union1d(labels, prediction).tolist()
                if index != UNLABELED
            },
        )


def _find_clear_date_index(images: np.ndarray) -> int:
    """Return the date with the most contrast among the clearest third of `images` `(dates, rows, columns, 4)`."""
    rgb = images[..., :3].reshape(len(images), -1, 3)
    missing_fraction = (images[..., 3] == 0).mean(axis=(1, 2))
    haze = np.quantile(rgb.min(axis=-1), 0.95, axis=1) + 1000 * missing_fraction
    clear_indices = np.flatnonzero(
        (haze <= np.quantile(haze, 1 / 3)) & (missing_fraction <= missing_fraction.min() + 0.05)
    )
    if not len(clear_indices):
        return int(haze.argmin())
    return int(clear_indices[rgb[clear_indices].std(axis=1).sum(axis=-1).argmax()])


def write_tile_rasters(
    batch: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    classes: Sequence[CropClass],
    output_directory: Path,
) -> None:
    """Write `<prediction|ground_truth|loss|confidences>/<season>/<tile id>.tif` for each tile of a batch."""
    codes = np.array([*assign_map_codes(classes), 0], np.uint16)  # UNLABELED (-1) indexes the last.
    colors = dict(zip(codes.tolist(), assign_class_colors(classes), strict=False))
    observed = outputs["observed"][..., None]
    rasters = {
        "prediction": np.where(observed, codes[outputs["logits"].argmax(axis=-1, keepdims=True)], 0),
        "ground_truth": codes[batch["label"][..., None]],
        "loss": compute_cross_entropies(batch["label"], outputs)[..., None],
        "confidences": np.where(observed, outputs["probabilities"], np.nan),
    }
    for name, tiles in rasters.items():
        for index, tile in enumerate(tiles):
            season, tile_id = (urllib.parse.quote(batch[key][index], safe=" ") for key in ("season", "id"))
            path = output_directory / name / season.replace(".", "%2E") / f"{tile_id}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            is_class_map = tile.dtype == np.uint16
            with rasterio.open(
                path,
                "w",
                driver="GTiff",
                height=tile.shape[0],
                width=tile.shape[1],
                count=tile.shape[2],
                dtype=tile.dtype,
                nodata=0 if is_class_map else np.nan,
                crs=batch["crs"][index].decode() or None,
                transform=rasterio.Affine.from_gdal(*batch["transform"][index]),
                compress="deflate",
            ) as raster:
                if is_class_map:
                    raster.write_colormap(1, colors)
                elif name == "confidences":
                    raster.descriptions = [crop.name for crop in classes[: raster.count]]
                raster.write(np.moveaxis(tile, -1, 0))
