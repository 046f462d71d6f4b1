"""Labelling polygons from scenes."""

import contextlib
import importlib.util
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, overload

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from mtlcc_keras.core.classes import UNLABELED, CropClass
from mtlcc_keras.core.cutoff import Day
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.imagery.footprints import (
    compute_footprints,
    compute_polygon_means,
    find_touched_windows,
    read_mean_series,
)
from mtlcc_keras.imagery.frame_layer import FrameLayer
from mtlcc_keras.imagery.layer_copy import LayerCopy, rename_conflicts
from mtlcc_keras.imagery.polygons import read_polygons
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.prediction.outcome import Outcome, format_title
from mtlcc_keras.prediction.scene_predictor import (
    Overrides,
    SceneOptions,
    ScenePredictor,
    find_best_class,
    list_input_paths,
)
from mtlcc_keras.runs.run import Run, load_run

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_BATCH_SIZE = 1024


class _ParcelOptions(SceneOptions, total=False):
    layer: str | None
    encoding: str | None
    buffer: float | None


@overload
def predict_parcels(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    parcels: "Path | str | GeoDataFrame",
    out: Path | str,
    **options: Unpack[_ParcelOptions],
) -> Outcome: ...
@overload
def predict_parcels(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    parcels: "Path | str | GeoDataFrame",
    out: None = None,
    **options: Unpack[_ParcelOptions],
) -> "GeoDataFrame": ...
@overload
def predict_parcels(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    parcels: "Path | str | GeoDataFrame",
    out: Path | str | None,
    **options: Unpack[_ParcelOptions],
) -> "Outcome | GeoDataFrame": ...
def predict_parcels(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    parcels: "Path | str | GeoDataFrame",
    out: Path | str | None = None,
    *,
    selection: SceneSelection | None = None,
    overrides: Overrides | None = None,
    until: Day | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    buffer: float | None = None,
    window: int | None = None,
    overwrite: bool = False,
) -> "Outcome | GeoDataFrame":
    """Copy polygons with their attributes, and add the columns `label`, `label_name` and `confidence`.

    These are null for a polygon without an observation. An attribute with one of these names gets the suffix `_input`.

    Args:
        run: A parcel model classifies each polygon's mean series. A tile model's pixel probabilities are averaged.
        source: The scenes, in any layout that `open_scenes` reads, or an open `SceneStack`.
        parcels: A vector file or a GeoDataFrame, in any CRS. It is not modified.
        out: The path of the GeoPackage to write.
        selection: The scenes and the area to read. Its fields override those of an open `SceneStack`.
        overrides: The season, and whether another processing level is accepted.
        until: The last date to use. If the scenes cover several seasons, it selects the season that contains it.
        layer: The layer name, for a file with several layers.
        encoding: The text encoding of a file's attributes. Defaults to the declared encoding, else UTF-8.
        buffer: The inward buffer in metres, which excludes mixed edge pixels. Defaults to the value from training.
        window: For a tile model, the maximum number of rows and columns predicted at once.
        overwrite: Whether to replace an existing output.

    Returns:
        With `out`, the summary. Without it, a GeoDataFrame with the rows, index and CRS of `parcels`, whose `attrs`
        contain `title`, `simulated` and `notes`. This requires geopandas.

    Raises:
        InputError: If the scenes or polygons cannot be read or do not fit the run, or `out` exists.

    Example:
        ```python
        labeled = mtlcc_keras.predict_parcels("run", "scenes", geopandas.read_file("fields.gpkg"))
        ```
    """
    staging: contextlib.AbstractContextManager[Path | None] = contextlib.nullcontext()
    if out is not None:
        out = Path(out)
        if out.suffix.lower() != ".gpkg":
            raise InputError(f"Labeled polygons are written as a GeoPackage, so `out` must end in .gpkg, got {out}.")
        parcel_files = [Path(parcels)] if isinstance(parcels, str | os.PathLike) else []
        staging = stage_output(out, overwrite, inputs=[*parcel_files, *list_input_paths(source, selection)])
    elif importlib.util.find_spec("geopandas") is None:
        raise InputError("Without `out`, the result is a GeoDataFrame. Run `pip install geopandas`, or pass `out`.")
    run = load_run(run)
    classes = run.info.classes
    with staging as staging_path:
        predictor = ScenePredictor(run, source, selection, overrides, until)
        polygons = read_polygons(parcels, predictor.scenes.grid, layer, encoding=encoding)
        # The attributes are validated before inference. Those of a frame that is only returned need no conversion.
        features: LayerCopy | GeoDataFrame
        if staging_path is None and isinstance(polygons.layer, FrameLayer):
            features = polygons.layer.frame
        else:
            features = LayerCopy(polygons.layer)
        footprints, notes = compute_footprints(
            polygons.geometries, predictor.scenes.grid, run.info.buffer if buffer is None else buffer
        )
        class_indices, confidence = _classify_footprints(predictor, footprints, window)
        columns = _make_label_columns(classes, class_indices, confidence)
        title = predictor.make_title("Labeled polygons")
        if staging_path is None:
            frame = features.to_geodataframe() if isinstance(features, LayerCopy) else features
            frame, renamed = _append_columns(frame, columns)
        else:
            renamed = features.write_geopackage(staging_path, columns, format_title(title, predictor.simulated))

    is_labeled = class_indices != UNLABELED
    notes += predictor.notes + polygons.notes
    notes["polygons without an observation, not labeled"] = int((shapely.is_geometry(footprints) & ~is_labeled).sum())
    renames = ", ".join(f"{old_name} to {new_name}" for old_name, new_name in renamed.items())
    notes[f"attribute(s) renamed because of a name conflict: {renames}"] = len(renamed)
    if out is None:
        frame.attrs.update(title=title, simulated=predictor.simulated, notes=dict(+notes))
        return frame
    counts = np.bincount(class_indices[is_labeled], minlength=len(classes)).tolist()
    return Outcome(title, [out], "polygons", classes, counts, +notes, predictor.simulated)


def _classify_footprints(
    predictor: ScenePredictor, footprints: np.ndarray, window_size: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index and the confidence of each footprint; `UNLABELED` and NaN if it has no observation."""
    class_indices, confidence = np.full(len(footprints), UNLABELED), np.full(len(footprints), np.nan)
    if predictor.run.info.kind == "tiles":
        results = _average_pixel_probabilities(predictor, footprints, window_size)
    else:
        results = _predict_mean_series(predictor, footprints)
    with track_progress("Labelling", int(shapely.is_geometry(footprints).sum())) as advance:
        for index, probabilities in results:
            class_indices[index], confidence[index] = find_best_class(probabilities)
            advance()
    return class_indices, confidence


def _predict_mean_series(predictor: ScenePredictor, footprints: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    series = read_mean_series(predictor.scenes, footprints)
    while batch := list(itertools.islice(series, _BATCH_SIZE)):
        indices, values = zip(*batch, strict=True)
        yield from zip(indices, predictor.predict_probabilities(np.stack(values)), strict=True)


def _average_pixel_probabilities(
    predictor: ScenePredictor, footprints: np.ndarray, window_size: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    windows = predictor.plan_windows(window_size)
    windows = [windows[index] for index in find_touched_windows(footprints, [window.keep for window in windows])]
    probabilities = (values for values, _ in predictor.predict_windows(windows))
    return compute_polygon_means(footprints, [window.keep for window in windows], probabilities)


def _make_label_columns(
    classes: Sequence[CropClass], class_indices: np.ndarray, confidence: np.ndarray
) -> dict[str, pa.Array]:
    is_null = class_indices == UNLABELED
    nullable_indices = pa.array(class_indices, mask=is_null)
    return {
        "label": pa.array([crop.id for crop in classes]).take(nullable_indices),
        "label_name": pa.array([crop.name for crop in classes]).take(nullable_indices),
        "confidence": pa.array(confidence, mask=is_null),
    }


def _append_columns(frame: "GeoDataFrame", columns: dict[str, pa.Array]) -> tuple["GeoDataFrame", dict[str, str]]:
    """Return a copy of `frame` with `columns` appended by position, and the new names of conflicting columns."""
    renamed = rename_conflicts([name for name in frame.columns if isinstance(name, str)], columns)
    geometry_name = renamed.get(frame.active_geometry_name, frame.active_geometry_name)
    result = frame.copy().rename(columns=renamed).set_geometry(geometry_name)
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.string(): pd.StringDtype()}
    for name, column in columns.items():
        result[name] = column.to_pandas(types_mapper=nullable_dtypes.get).array
    return result, renamed
