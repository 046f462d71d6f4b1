"""Windowed inference of a run on scenes."""

import dataclasses
import datetime as dt
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.cutoff import Day, parse_day
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.imagery.grid import make_relative_window
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import SceneStack, merge_selection, open_scenes
from mtlcc_keras.imagery.window_reader import choose_cell_shape, map_with_prefetch, read_windows
from mtlcc_keras.imagery.windows import InferenceWindow, find_last_cell, plan_inference_windows
from mtlcc_keras.prediction.seasons import fit_season
from mtlcc_keras.runs.predictor import choose_prediction_batch_size
from mtlcc_keras.runs.run import Run

_HALOS_PER_WINDOW = 32
"""A default window is this many halos wide, which keeps the halo overhead below one ninth."""

_MAX_WINDOW_BYTES = 256 * 2**20
_MIN_DEFAULT_WINDOW_SIZE = 64
_MIN_READ_SIZE = 4
_MODEL_THREAD_COUNT = 2
"""The small operations of one model call leave cores idle, which a concurrent call uses."""


@dataclasses.dataclass(frozen=True)
class Overrides:
    """Explicit values that replace the inferred season and disable the processing level check.

    Attributes:
        season_year: The year in which the season to predict starts, for scenes that cover several seasons.
        season_start: The first date of the season, if its month and day differ from the model's.
        any_level: Whether to accept scenes of another processing level than the model was trained on.
    """

    season_year: int | None = None
    season_start: dt.date | None = None
    any_level: bool = False


class SceneOptions(TypedDict, total=False):
    """The keyword arguments that `predict_map` and `predict_parcels` share, for their overloads."""

    selection: SceneSelection | None
    overrides: Overrides | None
    until: Day | None
    window: int | None
    overwrite: bool


def find_best_class(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the argmax and the maximum over the last axis; `UNLABELED` and NaN where `probabilities` is NaN."""
    confidence = probabilities.max(-1)
    return np.where(np.isnan(confidence), UNLABELED, probabilities.argmax(-1)).astype(np.int16), confidence


def list_input_paths(source: Path | str | SceneStack, selection: SceneSelection | None) -> list[Path | str]:
    """Return the paths of the scenes and of the area of interest, which an output must not replace."""
    inputs = [source.source, source.selection.aoi] if isinstance(source, SceneStack) else [source]
    return [path for path in (*inputs, selection.aoi if selection else None) if isinstance(path, str | Path)]


def _count_observations(tiles: np.ndarray) -> np.ndarray:
    """Count the dates on which each pixel has a value."""
    # Reducing over the bands is slow, so it is restricted to pixels whose first band is NaN.
    is_missing = np.isnan(tiles[..., 0])
    is_missing[is_missing] = np.isnan(tiles[is_missing]).all(-1)
    return (~is_missing).sum(1, np.uint16)


class ScenePredictor:
    """Opens scenes with the run's training settings, validates their level and season, and runs the model on them."""

    def __init__(
        self,
        run: Run,
        source: Path | str | SceneStack,
        selection: SceneSelection | None,
        overrides: Overrides | None,
        until: Day | None = None,
    ) -> None:
        info, overrides, until = run.info, overrides or Overrides(), parse_day(until)
        self.run = run
        self.source = source.source if isinstance(source, SceneStack) else source
        if until and selection and selection.end:
            raise InputError("`until` and `end` both specify the last date. Pass only one of them.")
        selection = merge_selection(source, selection)
        cloud_defaults = {
            name: getattr(info, name) for name in ("cloud_mask", "max_cloud") if getattr(selection, name) is None
        }
        scenes = open_scenes(
            source,
            dataclasses.replace(selection, **cloud_defaults),
            bands=info.bands,
            resampling=info.resampling,
            pixel_size=info.pixel_size,
            reference=run.reference,
            until=until,
        )
        if not overrides.any_level:
            run.check_level(scenes.level, self.source)
        self.season = fit_season(
            info.calendar, scenes.dates, self.source, overrides.season_year, overrides.season_start, until
        )
        self.scenes = scenes.with_dates(self.season.dates)
        self.simulated = info.simulated or scenes.simulated
        self.notes = scenes.notes.copy()
        self.notes["dates outside the model's season, dropped"] = len(scenes.dates) - len(self.season.dates)

    def make_title(self, product: str) -> str:
        dates = self.season.dates
        season = self.run.info.calendar.format_season(self.season.year)
        return f"{product} of season {season}, from {len(dates)} dates ({dates[0]} to {dates[-1]})"

    def predict_probabilities(self, reflectance: np.ndarray) -> np.ndarray:
        """Map `(batch, dates, [rows, columns,] bands)` to `(batch, [rows, columns,] classes)`; NaN if unobserved."""
        result = np.zeros((len(reflectance), *reflectance.shape[2:-1], len(self.run.info.classes)), np.float32)
        is_observed = ~np.isnan(reflectance).reshape(len(reflectance), -1).all(1)
        if observed_count := int(is_observed.sum()):
            reflectance = reflectance if is_observed.all() else reflectance[is_observed]
            dates = np.tile(self.season.model_dates, (observed_count, 1))
            result[is_observed] = self.run.probabilities(
                reflectance, dates, np.full(observed_count, self.season.year, np.int32), check=False
            )
        result[~result.any(-1)] = np.nan
        return result

    def plan_windows(self, window_size: int | None) -> list[InferenceWindow]:
        """Return windows that cover the grid, in the most efficient read order. `window_size` excludes the halo."""
        info, grid = self.run.info, self.scenes.grid
        if window_size is not None and window_size < 1:
            raise InputError(f"`window` must be at least 1 pixel, got {window_size}.")
        if info.fixed_size and window_size not in (None, info.fixed_size):
            raise InputError(
                f"`window` is {window_size}, but the peephole weights of this model require {info.fixed_size} px. "
                "Omit it."
            )
        halo, min_size = info.halo, _MIN_READ_SIZE
        if tile_size := info.fixed_size or (info.native_window if window_size is None else None):
            halo = min(halo, tile_size // 4)
            window_size = tile_size - 2 * halo
            min_size = tile_size if info.fixed_size else min(tile_size, max(min_size, min(grid.width, grid.height)))
        elif window_size is None:
            max_size = math.isqrt(_MAX_WINDOW_BYTES // (4 * len(self.scenes.dates) * len(info.bands))) - 2 * halo
            window_size = max(_MIN_DEFAULT_WINDOW_SIZE, min(_HALOS_PER_WINDOW * halo, max_size))
        cell_shape = choose_cell_shape(self.scenes)
        return sorted(
            plan_inference_windows(grid.width, grid.height, window_size, halo, min_size),
            key=lambda window: find_last_cell(window.read, cell_shape),
        )

    def predict_windows(
        self, windows: Sequence[InferenceWindow], count_dates: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield `(rows, columns, classes)` probabilities for each `keep` area, and observation counts if `count_dates`.

        The model runs in worker threads, concurrently with reading and with the caller.
        """
        if not windows:
            return
        _ = self.run.predictor  # Loads the model once, before the threads access it.
        arrays = read_windows(self.scenes, (window.read for window in windows))
        shape = (windows[0].read.height, windows[0].read.width)
        if self.run.info.kind == "tiles":
            batch_size = choose_prediction_batch_size(shape)
        else:
            batch_size = max(1, choose_prediction_batch_size(()) // math.prod(shape))
        batches = (np.stack(list(itertools.islice(arrays, batch_size))) for _ in range(0, len(windows), batch_size))
        inputs = ((tiles, _count_observations(tiles) if count_dates else [None] * len(tiles)) for tiles in batches)
        results = map_with_prefetch(
            lambda batch: zip(self._predict_pixels(batch[0]), batch[1], strict=True), inputs, _MODEL_THREAD_COUNT
        )
        for window, (probabilities, observations) in zip(windows, itertools.chain.from_iterable(results), strict=True):
            slices = make_relative_window(window.keep, window.read).toslices()
            yield probabilities[slices], None if observations is None else observations[slices]

    def _predict_pixels(self, tiles: np.ndarray) -> np.ndarray:
        if self.run.info.kind == "tiles":
            return self.predict_probabilities(tiles)
        tile_count, date_count, height, width, band_count = tiles.shape
        series = np.moveaxis(tiles, 1, 3).reshape(-1, date_count, band_count)
        return self.predict_probabilities(series).reshape(tile_count, height, width, -1)
