"""Predicting a map of any size, window by window."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Unpack, get_args, overload

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.cutoff import Day
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.input_hash import compute_input_hash, list_files
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.imagery.grid import Grid
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.imagery.windows import InferenceWindow, get_shard_range
from mtlcc_keras.prediction.crop_map import CropMap, assemble_map, check_map_memory
from mtlcc_keras.prediction.map_files import check_map_name, count_classes, stage_map, write_map
from mtlcc_keras.prediction.outcome import Outcome
from mtlcc_keras.prediction.scene_predictor import (
    Overrides,
    SceneOptions,
    ScenePredictor,
    find_best_class,
    list_input_paths,
)
from mtlcc_keras.prediction.shards import get_shard_path
from mtlcc_keras.prediction.window_store import Extra, Layers, MapHeader, MapJob, WindowStore, open_store
from mtlcc_keras.runs.run import Run, load_run

MAX_MAP_PIXELS = 10**10
"""The limit for a map's bounding box: 1,000 km square at 10 m. Window lists and overviews grow with this area."""


class _MapOptions(SceneOptions, total=False):
    extras: Iterable[Extra]
    shard: tuple[int, int] | None


def check_map_extent(grid: Grid, source: object) -> None:
    """Raise `InputError` if `grid` has more than `MAX_MAP_PIXELS` pixels."""
    if grid.width * grid.height > MAX_MAP_PIXELS:
        raise InputError(
            f"The scenes of {source} span {grid.width:,} x {grid.height:,} px, and the limit for a map is "
            f"{MAX_MAP_PIXELS:,} px.\nMap each region separately with `aoi`, or remove the distant scenes."
        )


def select_covered_windows(scenes: SceneStack, windows: Sequence[InferenceWindow]) -> list[InferenceWindow]:
    """Return, in their order, the `windows` whose `keep` area intersects a file of `scenes`."""
    bounds = np.fromiter((window.keep.flatten() for window in windows), (np.int64, 4), len(windows))
    starts, stops = bounds[:, :2], bounds[:, :2] + bounds[:, 2:]
    is_covered = np.zeros(len(windows), bool)
    for file_grid in {band.header.grid for band in scenes.list_band_files()}:
        left, top, width, height = _compute_footprint(file_grid, scenes.grid).flatten()
        is_covered |= ((starts < (left + width, top + height)) & (stops > (left, top))).all(axis=1)
    return [windows[index] for index in np.flatnonzero(is_covered).tolist()]


def _compute_footprint(file_grid: Grid, map_grid: Grid) -> Window:
    """Return the bounding box of a file on `map_grid`, with a margin of one file pixel for resampling."""
    padded = file_grid.crop_to_window(Window(-1, -1, file_grid.width + 2, file_grid.height + 2))
    return map_grid.find_enclosing_window(padded.crs, *padded.sample_outline())


@overload
def predict_map(
    run: Run | Path | str, source: Path | str | SceneStack, out: Path | str, **options: Unpack[_MapOptions]
) -> Outcome: ...
@overload
def predict_map(
    run: Run | Path | str, source: Path | str | SceneStack, out: None = None, **options: Unpack[_MapOptions]
) -> CropMap: ...
def predict_map(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    out: Path | str | None = None,
    *,
    selection: SceneSelection | None = None,
    overrides: Overrides | None = None,
    until: Day | None = None,
    window: int | None = None,
    extras: Iterable[Extra] = (),
    shard: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> Outcome | CropMap:
    """Predict a crop map, and either write it as a Cloud Optimized GeoTIFF with a legend and a preview, or return it.

    If a job with `out` is interrupted, the same call resumes from its finished windows.

    Args:
        run: A tile model, or a parcel model, which then classifies each pixel independently.
        source: The scenes, in any layout that `open_scenes` reads, or an open `SceneStack`.
        out: The path of the map, a `.tif`. Its band contains the class ids, and 0 where no scene has a value.
        selection: The scenes and the area to read. Its fields override those of an open `SceneStack`.
        overrides: The season, and whether another processing level is accepted.
        until: The last date to use. If the scenes cover several seasons, it selects the season that contains it.
        window: The maximum number of rows and columns predicted at once, excluding the halo.
        extras: Any of `confidence`, `probabilities` and `observations`, each written as `<out>.<extra>.tif`.
        shard: `(K, N)` to predict only the Kth of N shards, into `<out>.K-of-N.shard` for `merge_shards`.
        overwrite: Whether to replace an existing output. Inputs and other programs' rasters are never replaced.

    Returns:
        With `out`, the summary. Without it, a `CropMap`, which may use at most half of the total memory.

    Raises:
        InputError: If the scenes cannot be read or do not fit the run, or `out` exists.

    Example:
        ```python
        crop_map = mtlcc_keras.predict_map("run", "scenes", extras=["confidence"])
        print(crop_map.class_ids.shape, crop_map.crs)
        ```
    """
    extras = tuple(sorted(set(extras)))
    if unknown_extras := set(extras) - set(get_args(Extra)):
        raise InputError(f"`extras` must be among {format_list(get_args(Extra))}, got {format_list(unknown_extras)}.")
    if out is None:
        if shard is not None:
            raise InputError("`shard` requires `out`, because a shard is a file for `merge_shards`.")
        return _predict_in_memory(ScenePredictor(load_run(run), source, selection, overrides, until), window, extras)

    out = Path(out)
    check_map_name(out)
    output_path = get_shard_path(out, *shard) if shard else out
    store_path = output_path.with_name(f".{output_path.name}.windows")
    inputs = list_input_paths(source, selection)
    with (
        stage_output(output_path, overwrite, inputs=inputs)
        if shard
        else stage_map(out, extras, overwrite, store_path.exists(), inputs)
    ) as staging_path:
        predictor = ScenePredictor(load_run(run), source, selection, overrides, until)
        windows = _plan_map_windows(predictor, window)
        job = _make_job(predictor, windows, extras, shard or (1, 1))
        with open_store(store_path, "rwc") as store:
            try:
                notes = _fill_store(store, job, predictor, windows)
            except InputError:
                if not store.read_indices():
                    store_path.unlink()
                raise
            if shard:
                outcome = _summarize_shard(store, job, output_path)
            else:
                outcome = write_map(job.header, store, staging_path, out)
        if shard:
            store_path.replace(staging_path)
    store_path.unlink(missing_ok=True)
    return dataclasses.replace(outcome, notes={**outcome.notes, **notes})


def _predict_in_memory(predictor: ScenePredictor, window_size: int | None, extras: tuple[Extra, ...]) -> CropMap:
    grid = predictor.scenes.grid
    check_map_memory(grid, predictor.run.info.classes, extras)
    windows = _plan_map_windows(predictor, window_size)
    results = _predict_layers(predictor, windows, extras)
    return assemble_map(_make_header(predictor, windows, extras), grid, results)


def _plan_map_windows(predictor: ScenePredictor, window_size: int | None) -> list[InferenceWindow]:
    check_map_extent(predictor.scenes.grid, predictor.source)
    return select_covered_windows(predictor.scenes, predictor.plan_windows(window_size))


def _make_header(predictor: ScenePredictor, windows: Sequence[InferenceWindow], extras: tuple[Extra, ...]) -> MapHeader:
    scenes, grid = predictor.scenes, predictor.scenes.grid
    # These are invariant under copying the scenes to another machine. The grid represents `aoi`.
    portable_inputs = {
        "files": sorted((file.name, file.stat().st_size) for file in list_files(scenes.local_paths or ())),
        "season": predictor.season,
        "selection": dataclasses.replace(scenes.selection, aoi=None),
        "run": predictor.run.info,
    }
    return MapHeader(
        model=predictor.run.fingerprint,
        scenes=compute_input_hash([], portable_inputs),
        crs=grid.crs.to_wkt(),
        transform=grid.transform.to_gdal(),
        width=grid.width,
        height=grid.height,
        classes=predictor.run.info.classes,
        extras=extras,
        windows=len(windows),
        window_size=(windows[0].read.height, windows[0].read.width),
        title=predictor.make_title("Crop map"),
        notes=dict(sorted((+predictor.notes).items())),
        simulated=predictor.simulated,
    )


def _make_job(
    predictor: ScenePredictor, windows: Sequence[InferenceWindow], extras: tuple[Extra, ...], shard: tuple[int, int]
) -> MapJob:
    paths = predictor.scenes.local_paths or ()
    input_hash = compute_input_hash(paths, {"source": None if paths else str(predictor.scenes.source)})
    return MapJob(header=_make_header(predictor, windows, extras), shard=shard, input_hash=input_hash)


def _predict_layers(
    predictor: ScenePredictor, windows: Sequence[InferenceWindow], extras: Sequence[Extra], finished_count: int = 0
) -> Generator[tuple[Window, Layers], None, None]:
    """Yield the `keep` area and the layers of each of `windows`. The progress bar starts at `finished_count`."""
    results = predictor.predict_windows(windows, "observations" in extras)
    with track_progress("Mapping", finished_count + len(windows), finished_count) as advance:
        for window, (probabilities, observations) in zip(windows, results, strict=True):
            class_indices, confidence = find_best_class(probabilities)
            layers = {
                "classes": class_indices[None],
                "confidence": confidence[None],
                "probabilities": np.moveaxis(probabilities, -1, 0),
            }
            if observations is not None:
                layers["observations"] = observations[None]
            yield window.keep, {name: layers[name] for name in ("classes", *extras)}
            advance()


def _fill_store(
    store: WindowStore, job: MapJob, predictor: ScenePredictor, windows: Sequence[InferenceWindow]
) -> Counter[str]:
    """Predict the windows of `job` that are missing from `store`, and return notes."""
    notes = Counter({"windows of an interrupted job with other inputs or options, discarded": store.begin_job(job)})
    finished = store.read_indices()
    notes["windows reused from an interrupted job"] = len(finished)
    pending = [index for index in get_shard_range(len(windows), *job.shard) if index not in finished]
    results = _predict_layers(predictor, [windows[index] for index in pending], job.header.extras, len(finished))
    with contextlib.closing(results):
        for index, (window, layers) in zip(pending, results, strict=True):
            store.add_window(index, window, layers)
    return +notes


def _summarize_shard(store: WindowStore, job: MapJob, path: Path) -> Outcome:
    header, class_count = job.header, len(job.header.classes)
    counts = sum((count_classes(layers, class_count) for _, layers in store), np.zeros(class_count, np.int64))
    title = f"{header.title}\nShard {job.shard[0]} of {job.shard[1]}. When all shards are finished, run `mtlcc merge`."
    return Outcome(title, [path], "pixels", header.classes, counts.tolist(), header.notes, header.simulated)
