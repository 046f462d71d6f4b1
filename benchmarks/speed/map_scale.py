"""How `prepare` and `predict` scale with the area, and what windows cost in speed and accuracy.

    python -m benchmarks.speed.map_scale RUN SCENES [--side 384] [--dates 70]

RUN is a trained tile model, and SCENES a small season that it can map. The scenes are tiled by reflection to fill
an area of `--side` pixels and one ten times as large. Run it on an otherwise idle machine.
"""

import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import rasterio

from benchmarks.speed.usage import run_mtlcc
from mtlcc_keras.core.process import start_tensorflow
from mtlcc_keras.reporting.tables import format_text_table

_FIELD_SIDE = 20


def write_area(scenes: Any, side: int, directory: Path) -> None:
    """Write `images/` as tiled, compressed GeoTIFFs, and `labels.tif` with square fields."""
    (directory / "images").mkdir(parents=True)
    grid = scenes.grid
    profile = {"width": side, "height": side, "crs": grid.crs, "transform": grid.transform}
    profile |= {"tiled": True, "compress": "deflate"}
    for date, values in zip(scenes.dates, scenes.read(grid.window), strict=True):
        values = values[:side, :side]
        values = np.pad(values, [(0, side - values.shape[0]), (0, side - values.shape[1]), (0, 0)], "symmetric")
        if scenes.storage.dtype == "uint16":
            values = np.nan_to_num(values.clip(1)).astype(np.uint16)
        path = directory / "images" / f"{date:%Y%m%d}.tif"
        with rasterio.open(path, "w", count=len(scenes.bands), dtype=values.dtype, **profile) as raster:
            raster.descriptions = scenes.bands
            raster.write(np.moveaxis(values, -1, 0))
    fields = np.arange(side) // _FIELD_SIDE
    with rasterio.open(directory / "labels.tif", "w", count=1, dtype="uint8", **profile) as raster:
        raster.write((np.add.outer(fields, fields) % 3 + 1).astype(np.uint8), 1)


def measure_call_rate(call: Callable[[], object]) -> float:
    """Return calls per second over 10 s after a warm-up call, which averages out a shared machine's noise."""
    call()
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < 10:
        call()
        call_count += 1
    return call_count / (time.perf_counter() - start_time)


def read_map(path: Path) -> np.ndarray:
    with rasterio.open(path) as raster:
        return raster.read(1)


@click.command()
@click.argument("run_directory", metavar="RUN", type=click.Path(exists=True, path_type=Path))
@click.argument("source", metavar="SCENES")
@click.option("--side", default=384, help="The side length of the smaller area, in pixels. It should fill a window.")
@click.option("--dates", default=70, help="Use at most this many of the dates.")
@click.option("--window", default=48, help="The window size that is compared with a single-window map.")
def main(run_directory: Path, source: str, side: int, dates: int, window: int) -> None:
    start_tensorflow()
    from mtlcc_keras.prediction.maps import predict_map
    from mtlcc_keras.prediction.scene_predictor import ScenePredictor
    from mtlcc_keras.runs.run import load_run

    run = load_run(run_directory)
    scenes = ScenePredictor(run, source, None, None).scenes
    scenes = scenes.with_dates(scenes.dates[index] for index in np.linspace(0, len(scenes.dates) - 1, dates, dtype=int))
    sides = side, round(side * math.sqrt(10))
    print(f"{len(scenes.dates)} dates, {len(scenes.bands)} bands, {sides[0]} and {sides[1]} px, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as work_directory:
        small_directory, large_directory = Path(work_directory, "small"), Path(work_directory, "large")
        prepare_usages, predict_usages = [], []
        for area, pixels in zip((small_directory, large_directory), sides, strict=True):
            write_area(scenes, pixels, area)
            images, labels = area / "images", area / "labels.tif"
            prepare_usages.append(run_mtlcc("prepare", "scenes", images, "--labels", labels, "--out", area / "dataset"))
            predict_usages.append(run_mtlcc("predict", run_directory, images, "--out", area / "map.tif"))
        rows = [
            [
                name,
                small_usage.seconds,
                large_usage.seconds,
                large_usage.seconds / small_usage.seconds,
                round(small_usage.megabytes),
                round(large_usage.megabytes),
                large_usage.megabytes / small_usage.megabytes,
            ]
            for name, (small_usage, large_usage) in {"prepare": prepare_usages, "predict": predict_usages}.items()
        ]
        print(format_text_table(["command", "s at 1x", "s at 10x", "ratio", "MB at 1x", "MB at 10x", "ratio"], rows))

        predictor = ScenePredictor(run, large_directory / "images", None, None)
        read_window = predictor.plan_windows(None)[0].read
        inputs = (
            predictor.scenes.read(read_window)[None],
            predictor.season.model_dates[None],
            np.array([predictor.season.year]),
        )
        call_rate_before = measure_call_rate(lambda: run.probabilities(*inputs))
        start_time = time.perf_counter()
        predict_map(run, large_directory / "images", large_directory / "timed.tif")
        end_to_end_rate = sides[1] ** 2 / (time.perf_counter() - start_time)
        mean_call_rate = (call_rate_before + measure_call_rate(lambda: run.probabilities(*inputs))) / 2
        in_memory_rate = read_window.width * read_window.height * mean_call_rate
        print(f"Model alone on {read_window.width} px in memory: {in_memory_rate:,.0f} px/s")
        fraction = end_to_end_rate / in_memory_rate
        print(f"From files to a map, halos and writing included: {end_to_end_rate:,.0f} px/s, {fraction:.0%} of that")

        predict_map(run, small_directory / "images", small_directory / "single_window.tif", window=side)
        predict_map(run, small_directory / "images", small_directory / "windowed.tif", window=window)
        agreement = np.mean(
            read_map(small_directory / "single_window.tif") == read_map(small_directory / "windowed.tif")
        )
        print(f"Windows of {window} px agree with the single-window map on {agreement:.4%} of the pixels")


if __name__ == "__main__":
    main()
