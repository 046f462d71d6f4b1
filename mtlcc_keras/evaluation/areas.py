"""Area estimation for each class, from a map and a reference sample."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rasterio._err import CPLE_BaseError

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.labels import format_label, normalize_labels
from mtlcc_keras.core.outputs import check_replaceable, stage_output
from mtlcc_keras.core.paths import as_path, require_local_path
from mtlcc_keras.evaluation.area_estimates import AREAS_FILE, Areas, compute_stratified_estimates, write_areas
from mtlcc_keras.evaluation.map_reader import ClassMap
from mtlcc_keras.evaluation.reference_sample import ReferenceSample, read_reference
from mtlcc_keras.tables.layout import TableLayout


def estimate_areas(
    crop_map: Path | str,
    reference: Path | str,
    out: Path | str | None = None,
    *,
    label_field: str | None = None,
    layer: str | None = None,
    crs: str | None = None,
    layout: TableLayout | None = None,
    overwrite: bool = False,
) -> Areas:
    """Estimate areas and accuracies with 95 % confidence intervals, as Olofsson and others (2014) recommend.

    Args:
        crop_map: A single-band raster of classes. Nodata pixels are excluded.
        reference: A simple random sample of points, or one stratified by map class, with reference labels as class ids
            or names. A vector file, or a table with `lon` and `lat` or with `x` and `y` in the map's CRS.
        out: The output directory for `areas.json`, `areas.csv`, `sample_matrix.csv` and `report.html`.
        label_field: The column of the reference labels. By default it is detected by its name.
        layer: The layer of the points, in a file with several.
        crs: The CRS of the points. It overrides the declared or default one.
        layout: The `decimal` and `encoding` of a table.
        overwrite: Whether to replace existing estimates in `out`.

    Returns:
        The estimates for the map and for each class.

    Raises:
        InputError: If a file is invalid, no labeled point is on the map, or map and sample have no class in common.

    Example:
        ```python
        areas = mtlcc_keras.estimate_areas("map.tif", "sample.gpkg", label_field="crop")
        print({crop.name: crop.hectares.value for crop in areas.classes})
        ```
    """
    if out is not None:
        check_replaceable(as_path(out), overwrite, AREAS_FILE)
    class_map, reference_path = (
        ClassMap(require_local_path(crop_map, "The map")),
        require_local_path(reference, "The sample"),
    )
    sample = read_reference(reference_path, class_map.grid.crs, label_field, layer, crs, layout or TableLayout())
    notes = sample.notes.copy()
    labels, columns, rows = _locate_points(sample, class_map, reference_path, notes)
    hectares, values = class_map.measure_and_sample(columns, rows)
    has_data = ~np.isnan(values)
    if not has_data.any():
        raise InputError(f"All points of {reference_path} are on nodata pixels of {crop_map}. Sample the mapped area.")
    notes["points are on nodata pixels and were excluded"] = int((~has_data).sum())
    pixel_indices = (rows * class_map.grid.width + columns)[has_data]
    duplicate_count = len(pixel_indices) - len(np.unique(pixel_indices))
    notes["points share a pixel with another point; all are included"] = duplicate_count

    codes = sorted({*hectares, *class_map.legend})
    classes, label_indices = _match_classes(
        labels[has_data].tolist(), [class_map.get_class(code) for code in codes], reference_path, class_map.path
    )
    matrix = np.zeros((len(classes),) * 2, np.int64)
    np.add.at(matrix, (np.searchsorted(codes, values[has_data]), label_indices), 1)
    mapped_hectares = np.array([hectares.get(code, 0) for code in codes] + [0] * (len(classes) - len(codes)), float)
    areas = Areas(
        **dict(compute_stratified_estimates(matrix, mapped_hectares, classes)),
        simulated=class_map.simulated,
        unknown_classes=tuple(crop.id for crop in classes[len(codes) :]),
        caveats=tuple(f"{count:,} {note}." for note, count in notes.items() if count),
    )
    if out is not None:
        with stage_output(
            as_path(out), overwrite, AREAS_FILE, inputs=[class_map.path, reference_path]
        ) as staging_directory:
            write_areas(areas, class_map.path, reference_path, staging_directory)
    return areas


def _locate_points(
    sample: ReferenceSample, class_map: ClassMap, reference_path: Path, notes: Counter[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, columns and rows of the labeled points inside the map. Count the others in `notes`."""
    labels, grid = np.array(sample.labels, object), class_map.grid
    is_complete = np.isfinite(sample.xs + sample.ys) & labels.astype(bool)
    if not is_complete.any():
        raise InputError(
            f"{reference_path} has no point with both coordinates and a label. Add them, or check `label_field`."
        )
    notes["points lack coordinates or a label and were excluded"] = int((~is_complete).sum())
    xs, ys = sample.xs[is_complete], sample.ys[is_complete]

    def transform_to_pixels(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            return grid.to_pixel_coordinates(sample.crs, x, y)
        except CPLE_BaseError:
            # One point outside the domain of the map's CRS fails the whole call, so it is isolated by bisection.
            if len(x) == 1:
                return np.array([np.nan]), np.array([np.nan])
            halves = map(transform_to_pixels, np.array_split(x, 2), np.array_split(y, 2))
            columns, rows = map(np.concatenate, zip(*halves, strict=True))
            return columns, rows

    columns, rows = np.floor(transform_to_pixels(xs, ys))
    is_inside = (columns >= 0) & (columns < grid.width) & (rows >= 0) & (rows < grid.height)
    if not is_inside.any():
        raise InputError(
            f"No point of {reference_path} is inside {class_map.path}.\n"
            f"Map bounds: {format_list(f'{edge:.8g}' for edge in grid.bounds)} in {str(grid.crs)[:60]}\n"
            f"First point: {xs[0]:.8g}, {ys[0]:.8g} in {str(sample.crs)[:60]}\n"
            "Check that the coordinates are not swapped, and specify their CRS with `crs`."
        )
    notes["points are outside the map and were excluded"] = int((~is_inside).sum())
    return labels[is_complete][is_inside], columns[is_inside].astype(np.int64), rows[is_inside].astype(np.int64)


def _match_classes(
    labels: list[str], map_classes: Sequence[CropClass], reference_path: Path, crop_map: Path
) -> tuple[list[CropClass], list[int]]:
    """Return `map_classes` followed by the classes that only the sample has, and each label's index in that list."""
    index_by_key: dict[str, int] = {}
    for normalize in (str.casefold, str):
        for field in ("name", "id"):
            index_by_key |= {
                normalize(format_label(getattr(crop, field)) or ""): index for index, crop in enumerate(map_classes)
            }
    unknown_labels = {
        label.casefold(): label for label in sorted({*labels}) if not {label, label.casefold()} & index_by_key.keys()
    }
    if all(label not in index_by_key and label.casefold() in unknown_labels for label in labels):
        raise InputError(
            f"{reference_path} and {crop_map} have no class in common.\n"
            f"Expected: {format_list(crop.id for crop in map_classes)}, or their names\n"
            f"Found: {format_list(unknown_labels.values())}\n"
            "Select the label column with `label_field`, or use the map's class ids."
        )
    index_by_key |= {key: index for index, key in enumerate(unknown_labels, len(map_classes))}
    unknown_classes = [
        CropClass(id=label, name=str(label)) for label in normalize_labels(unknown_labels.values()) if label is not None
    ]
    return [*map_classes, *unknown_classes], [
        index_by_key[label if label in index_by_key else label.casefold()] for label in labels
    ]
