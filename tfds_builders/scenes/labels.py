"""A label raster or labeled polygons, as classes on the grid of the scenes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from rasterio.windows import Window

from mtlcc_keras.core.classes import UNLABELED, CropClass, Label, check_class_count
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import format_label, normalize_labels
from mtlcc_keras.imagery.footprints import to_pixels
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.label_raster import LabelRaster
from mtlcc_keras.imagery.overlaps import make_disjoint
from mtlcc_keras.imagery.polygons import Polygons, read_polygons
from mtlcc_keras.imagery.vector_files import find_label_column, list_vector_layers
from mtlcc_keras.imagery.windows import split_window
from tfds_builders.class_file import assign_classes

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_CODE_SUFFIX = re.compile(r"[_ ]?(id|code|type)$")

_SCAN_WINDOW_SIZE = 1024
_SLIVER_PIXELS = 0.01


def find_label_field_index(polygons: Polygons, requested_name: str | None) -> int:
    """Return the index of the label attribute."""
    layer = polygons.layer
    return find_label_column(layer.path, layer.field_names, requested_name, examples=layer.read_examples())


def read_class_names(polygons: Polygons, field_index: int, labels: Sequence[Label | None]) -> dict[Label, str]:
    """Return the names from an attribute such as `CROP_NAME` for `CROP_ID`, if it maps one-to-one to `labels`."""
    layer = polygons.layer
    stem = _CODE_SUFFIX.sub("", layer.field_names[field_index].casefold())
    field_indices = {name.casefold(): index for index, name in enumerate(layer.field_names) if index != field_index}
    for candidate_name in (f"{stem}_name", f"{stem}name", stem, "class_name", "crop_name", "label_name", "name"):
        if candidate_name not in field_indices or layer.info["ogr_types"][field_indices[candidate_name]] != "OFTString":
            continue
        names_by_label = defaultdict(set)
        for label, value in set(
            zip(labels, layer.read_attribute(field_indices[candidate_name], polygons.bounds), strict=True)
        ):
            if label is not None and (name := format_label(value)):
                names_by_label[label].add(name)
        distinct_names = set().union(*names_by_label.values())
        if (
            names_by_label
            and all(len(label_names) == 1 for label_names in names_by_label.values())
            and len(distinct_names) == len(names_by_label)
        ):
            layer.check_values(field_indices[candidate_name], np.array([*distinct_names], object))
            return {label: label_names.pop() for label, label_names in names_by_label.items()}
    return {}


class RasterLabels:
    """Classes from a raster."""

    def __init__(self, path: Path, grid: Grid, class_file: Path | None) -> None:
        self._raster = LabelRaster(path, grid)
        pixel_counts: Counter[int] = Counter()
        for window in split_window(grid.window, _SCAN_WINDOW_SIZE):
            values, counts = np.unique(self._raster.read(window), return_counts=True)
            pixel_counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            del pixel_counts[0]
            if class_file is None:
                check_class_count(len(pixel_counts), str(path))
        self.classes, class_index_by_label = _assign_label_classes(path, pixel_counts, class_file)
        self._labels = np.array(sorted([0, *pixel_counts]))
        self._class_indices = np.array(
            [class_index_by_label.get(label, UNLABELED) for label in self._labels.tolist()], np.int16
        )
        ignored_pixel_count = sum(
            count for label, count in pixel_counts.items() if class_index_by_label[label] == UNLABELED
        )
        self.notes = Counter({"pixels with an ignored label, set to unlabeled": ignored_pixel_count})

    def read(self, window: Window) -> np.ndarray:
        """Return `(rows, columns)` class indices or `UNLABELED`."""
        return self._class_indices[np.searchsorted(self._labels, self._raster.read(window))]


class PolygonLabels:
    """Classes from polygons.

    Attributes:
        geometries: The labeled polygons in the CRS of the grid, disjoint.
        shapes: The same polygons in pixel coordinates.
        ids: The feature id of each polygon.
        class_indices: The index in `classes` of each polygon.
    """

    def __init__(
        self,
        source: "Path | GeoDataFrame",
        grid: Grid,
        class_file: Path | None,
        label_field: str | None,
        layer: str | None,
        encoding: str | None = None,
    ) -> None:
        polygons = read_polygons(source, grid, layer, only_nearby=True, encoding=encoding)
        field_index = find_label_field_index(polygons, label_field)
        has_geometry = shapely.is_geometry(polygons.geometries)
        values = polygons.layer.read_attribute(field_index, polygons.bounds)
        polygons.layer.check_values(field_index, values[has_geometry])
        labels = normalize_labels(
            value if is_valid else None for value, is_valid in zip(values, has_geometry, strict=True)
        )
        unique_labels = {label for label in labels if label is not None}
        self.classes, class_index_by_label = _assign_label_classes(
            polygons.layer.path, unique_labels, class_file, read_class_names(polygons, field_index, labels)
        )
        class_indices = np.array([UNLABELED if label is None else class_index_by_label[label] for label in labels])
        self.notes = polygons.notes.copy()
        for label in np.array(labels, object)[has_geometry & (class_indices == UNLABELED)]:
            reason = "no label" if label is None else "the label 0" if label in (0, "0") else "an ignored label"
            self.notes[f"polygons with {reason}, skipped"] += 1

        sliver_area = _SLIVER_PIXELS * abs(grid.transform.determinant)
        polygons.geometries[class_indices == UNLABELED] = None
        geometries, notes = make_disjoint(polygons.geometries, class_indices, sliver_area)
        self.notes += notes
        shapes = to_pixels(geometries, grid)
        has_shape = shapely.is_geometry(shapes)
        self.geometries, self.ids, self.class_indices = (
            geometries[has_shape],
            polygons.ids[has_shape],
            class_indices[has_shape],
        )
        self.shapes = shapes[has_shape]


Labels = RasterLabels | PolygonLabels


def open_labels(
    source: "Path | GeoDataFrame",
    grid: Grid,
    class_file: Path | None,
    label_field: str | None,
    layer: str | None,
    encoding: str | None = None,
) -> Labels:
    """Open a label raster or polygons. `encoding` overrides the one that polygons declare, which defaults to UTF-8."""
    if not isinstance(source, Path) or list_vector_layers(source):
        return PolygonLabels(source, grid, class_file, label_field, layer, encoding)
    labels = RasterLabels(source, grid, class_file)
    if label_field or layer or encoding:
        raise InputError(
            f"{source} is a raster, which has no attributes or layers. Omit `label_field`, `layer` and `encoding`."
        )
    return labels


def _assign_label_classes(
    source: Path | str, labels: Iterable[Label], class_file: Path | None, names: Mapping[Label, str] | None = None
) -> tuple[tuple[CropClass, ...], dict[Label, int]]:
    """Call `assign_classes` with the id 0 as unlabeled, and require at least two classes."""
    classes, class_index_by_label = assign_classes(
        labels, class_file, names, source=str(source), zero_is_unlabeled=True
    )
    if len(classes) < 2:
        raise InputError(
            f"{source} must have at least two classes within the scenes, but has: "
            f"{format_list(crop.name for crop in classes)}.\nThe label 0 means unlabeled. "
            "Check that the labels overlap the scenes, and that the correct file and attribute are selected."
        )
    return classes, class_index_by_label
