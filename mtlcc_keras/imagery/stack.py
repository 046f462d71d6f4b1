"""A time series of scenes in any layout, exposed as one array on one grid with windowed reads."""

import dataclasses
import datetime as dt
import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from rasterio.windows import Window

from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.radiometry import Reference
from mtlcc_keras.core.records import Level, Resampling
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.imagery.band_files import BandFile, OpenScene
from mtlcc_keras.imagery.discovery import find_scenes
from mtlcc_keras.imagery.extent import Area, compute_common_grid, compute_degree_bounds
from mtlcc_keras.imagery.grid import Grid, intersect_windows, make_relative_window
from mtlcc_keras.imagery.mosaic import AlignedGridRegistry, DayMosaic, Sampler
from mtlcc_keras.imagery.radiometry import choose_lossless_storage, resolve_scale_and_offset
from mtlcc_keras.imagery.rasters import RasterPool, is_remote
from mtlcc_keras.imagery.scene import AUXILIARY, Scene
from mtlcc_keras.imagery.scene_filter import REMOTE_THREADS, SceneFilter, find_common_level, get_finest_grid
from mtlcc_keras.imagery.selection import SceneSelection

SIMULATED_TAG = "SIMULATED"
"""A raster tag with the value `yes` in simulated scenes, and in maps that derive from simulated data."""


@dataclasses.dataclass(frozen=True, eq=False)
class SceneStack:
    """The result of `open_scenes`.

    Attributes:
        dates: The acquisition dates, unique and ascending.
        level: The processing level, if the scenes declare it.
        storage: An encoding that represents every value of `read` losslessly.
        notes: The counts of dropped, mosaicked and resampled scenes. Each key is printed after its count.
        source: The absolute path or the URL from which the scenes were opened.
        selection: The selection with which they were opened. `with_dates` does not change it.
        local_paths: The files that the values depend on; None if any is remote.
    """

    dates: tuple[dt.date, ...]
    bands: tuple[str, ...]
    level: Level | None
    grid: Grid
    storage: Storage
    resampling: Resampling
    notes: Counter[str]
    source: str | Path = dataclasses.field(repr=False)
    selection: SceneSelection
    local_paths: tuple[Path, ...] | None = dataclasses.field(repr=False)
    _mosaics: dict[dt.date, DayMosaic] = dataclasses.field(repr=False)
    _aligned_grids: AlignedGridRegistry = dataclasses.field(repr=False)
    _pool: RasterPool = dataclasses.field(repr=False)
    _requested_pixel_size: float | None = dataclasses.field(repr=False)

    @property
    def simulated(self) -> bool:
        """Whether all files have the tag SIMULATED=yes."""
        return all(band.header.tags.get(SIMULATED_TAG, "").lower() == "yes" for band in self.list_band_files())

    @property
    def block_shape(self) -> tuple[int, int]:
        """The most common block shape (rows, columns) of the files on the grid, clipped to the grid size."""
        aligned = [band for band in self.list_band_files() if not self._aligned_grids.locate_grid(band.header.grid)[0]]
        shapes = Counter(band.header.block_shape for band in aligned or self.list_band_files())
        rows, columns = shapes.most_common(1)[0][0]
        return min(rows, self.grid.height), min(columns, self.grid.width)

    def with_dates(self, dates: Iterable[dt.date]) -> Self:
        """Return a view of the stack that is restricted to `dates`. It shares the open files."""
        selected_dates = tuple(sorted(set(dates)))
        if unknown_dates := [date for date in selected_dates if date not in self._mosaics]:
            raise ValueError(f"The stack has no scene on {format_list(unknown_dates)}")
        return dataclasses.replace(self, dates=selected_dates)

    def read(self, window: Window) -> np.ndarray:
        """Return float32 `(dates, rows, columns, bands)`, with NaN where missing or outside the grid. Thread-safe.

        Sentinel-2 bands are reflectance times 10000 with no offset. No value depends on the window.
        """
        window = Window(*map(int, window.flatten()))
        shape = (len(self.dates), window.height, window.width, len(self.bands))
        clipped = intersect_windows(window, self.grid.window)
        values = np.empty(shape, np.float32) if clipped == window else np.full(shape, np.nan, np.float32)
        if clipped is None:
            return values

        @functools.cache
        def get_sampler(grid_index: int) -> Sampler:
            return Sampler(self._aligned_grids.grids[grid_index], self.grid, clipped, self.resampling)

        def read_date(date: dt.date, out: np.ndarray) -> None:
            self._mosaics[date].read_into(out, get_sampler, self._pool, round_integers=self.resampling == "bilinear")

        with ThreadPoolExecutor(REMOTE_THREADS) as executor:
            map_function = executor.map if self.local_paths is None else map
            list(map_function(read_date, self.dates, values[:, *make_relative_window(clipped, window).toslices()]))
        return values

    def list_band_files(self) -> list[BandFile]:
        return [scene.bands[name] for date in self.dates for scene in self._mosaics[date].scenes for name in self.bands]


def open_scenes(
    source: str | Path | SceneStack,
    selection: SceneSelection = SceneSelection(),  # noqa: B008 (it is immutable)
    *,
    bands: Sequence[str] | None = None,
    resampling: Resampling | None = None,
    pixel_size: float | None = None,
    reference: Reference | None = None,
    until: dt.date | None = None,
) -> SceneStack:
    """Find, select and validate the scenes in `source`.

    Args:
        source: A directory of scenes in any layout, one product, the path or URL of STAC JSON, or an open stack.
            An open stack is not modified. Its settings are the defaults of the other arguments, and the result has no
            dates other than its `dates`.
        selection: The scenes, area and bands to read. For an open stack, see `merge_selection`.
        bands: A run's bands in its order, matched by name. Defaults to `selection.bands`, else to all bands.
        resampling: The method for files that are not aligned with the grid. Defaults to bilinear.
        pixel_size: A run's pixel size in metres. Scenes that differ by more than 5 % are resampled to it.
        reference: The statistics of that run's training data, for the radiometric check.
        until: The cutoff date of an in-season prediction. Later scenes are dropped.

    Returns:
        The scenes on one grid. Pixels are read on demand.

    Raises:
        InputError: If there are no scenes, a band is missing, or the values fail the radiometric check.

    Example:
        ```python
        scenes = mtlcc_keras.open_scenes("scenes", mtlcc_keras.SceneSelection(max_cloud=80))
        reflectance = scenes.read(scenes.grid.window)
        ```
    """
    if not isinstance(source, SceneStack):
        return _open_source(source, selection, bands, resampling or "bilinear", pixel_size, reference, until)
    stack = _open_source(
        source.source,
        merge_selection(source, selection),
        bands or (None if selection.bands else source.bands),
        resampling or source.resampling,
        pixel_size or source._requested_pixel_size,
        reference,
        until,
    )
    # The subset is applied last, so that it changes neither the grid nor the inferred offsets, as in `with_dates`.
    if not (dates := set(stack.dates) & set(source.dates)):
        raise InputError(
            f"No date of the SceneStack of {source.source} passes the date and cloud filters.\n"
            f"Dates of the stack: {format_list(source.dates)}\nDates that pass: {format_list(stack.dates)}"
        )
    return stack.with_dates(dates)


def merge_selection(source: str | Path | SceneStack, selection: SceneSelection | None) -> SceneSelection:
    """Return the effective selection for `source`.

    For an open stack, the fields of `selection` that are not None override those of `source.selection`, except that
    `start` and `end` can only narrow its date range.
    """
    selection = selection or SceneSelection()
    if not isinstance(source, SceneStack):
        return selection
    fields = {name: value for name, value in vars(selection).items() if value is not None}
    fields["start"] = max(filter(None, (selection.start, source.selection.start)), default=None)
    fields["end"] = min(filter(None, (selection.end, source.selection.end)), default=None)
    return dataclasses.replace(source.selection, **fields)


def _open_source(
    source: str | Path,
    selection: SceneSelection,
    bands: Sequence[str] | None,
    resampling: Resampling,
    pixel_size: float | None,
    reference: Reference | None,
    until: dt.date | None,
) -> SceneStack:
    pool = RasterPool()
    notes: Counter[str] = Counter()
    requested_bands = _resolve_bands(selection, bands)
    area = None if selection.aoi is None else Area.from_aoi(selection.aoi, pool)
    candidates = find_scenes(source, requested_bands, pool, notes, classification=selection.uses_clouds)
    if until:
        if selection.start and selection.start > until:
            raise InputError(f"`start` {selection.start} is after `until` {until}. Specify a later `until`.")
        candidates = _drop_scenes_after(until, candidates, source, notes)
        selection = dataclasses.replace(selection, end=min(until, selection.end or until))
    scenes, band_names = SceneFilter(source, selection, area, pool, notes).select_scenes(candidates, requested_bands)
    level = find_common_level(scenes, source)
    scenes = resolve_scale_and_offset(scenes, source, selection, reference, pool, notes)

    native_grids = [get_finest_grid(scene) for scene in scenes]
    grid = compute_common_grid(native_grids, pixel_size)
    if area:
        if (window := area.find_window(grid)) is None:
            raise InputError(f"`aoi` covers no whole pixel of {source}. Enlarge it.")
        grid = grid.crop_to_window(window)
    aligned_grids = AlignedGridRegistry(grid)
    # Where scenes overlap, one that needs no resampling takes precedence, because it is not blurred.
    scenes.sort(key=lambda scene: (scene.scene.date, aligned_grids.locate_grid(get_finest_grid(scene))[0] > 0))
    mosaics = {
        date: DayMosaic(list(group), band_names, aligned_grids, bool(selection.cloud_mask))
        for date, group in itertools.groupby(scenes, key=lambda scene: scene.scene.date)
    }
    notes["scenes were mosaicked with another of their day"] += len(scenes) - len(mosaics)
    notes.update(_describe_resampling(native, grid) for native in native_grids if aligned_grids.locate_grid(native)[0])

    is_fractional = resampling == "tf1" and any(mosaic.is_resampled for mosaic in mosaics.values())
    band_files = [scene.bands[name] for scene in scenes for name in band_names]
    return SceneStack(
        dates=tuple(mosaics),
        bands=band_names,
        level=level,
        grid=grid,
        storage=Storage() if is_fractional else choose_lossless_storage(band_files),
        resampling=resampling,
        notes=+notes,
        source=_make_absolute(source),
        selection=selection,
        local_paths=_list_local_paths(scenes, selection),
        _mosaics=mosaics,
        _aligned_grids=aligned_grids,
        _pool=pool,
        _requested_pixel_size=pixel_size,
    )


def _make_absolute(source: str | Path) -> str | Path:
    return source if is_remote(str(source)) else Path(os.path.abspath(source))  # noqa: PTH100 (keeps symlinks)


def _drop_scenes_after(until: dt.date, scenes: Sequence[Scene], source: object, notes: Counter[str]) -> list[Scene]:
    remaining = [scene for scene in scenes if scene.date <= until]
    if not remaining:
        raise InputError(
            f"All {len(scenes)} scenes in {source} are after `until` {until}. "
            f"The first date is {min(scene.date for scene in scenes)}. Specify a later `until`."
        )
    notes["scenes were dropped as later than `until`"] += len(scenes) - len(remaining)
    return remaining


def _resolve_bands(selection: SceneSelection, bands: Sequence[str] | None) -> list[str]:
    """Return the canonical names of the bands to read. An empty list means all bands."""
    names = [canonicalize_band(name) for name in selection.bands or ()]
    if len(set(names)) < len(names):
        raise InputError(f"`bands` names a band twice: {format_list(names)}. Remove the duplicate.")
    # `selection.bands` must name every layer of a file without band names, including those that are not model inputs.
    return [canonicalize_band(name) for name in bands] if bands else [name for name in names if name not in AUXILIARY]


def _list_local_paths(scenes: Sequence[OpenScene], selection: SceneSelection) -> tuple[Path, ...] | None:
    hrefs = {href for scene in scenes for href in scene.scene.metadata}
    hrefs.update(band.href for scene in scenes for band in scene.bands.values())
    if isinstance(selection.aoi, str | Path):
        hrefs.add(str(selection.aoi))
    if any(map(is_remote, hrefs)):
        return None
    # A zip file is listed as metadata, and represents its members. GDAL sidecars can define names, scales and a CRS.
    paths = (Path(href + suffix) for href in sorted(hrefs) for suffix in ("", ".aux.xml"))
    return tuple(path for path in paths if path.exists())


def _describe_resampling(native_grid: Grid, grid: Grid) -> str:
    if native_grid.crs != grid.crs:
        return f"scenes were warped from {native_grid.crs} to {grid.crs}"
    if math.isclose(native_grid.pixel_size, grid.pixel_size, rel_tol=0.01):
        return "scenes were resampled from a shifted grid"
    return f"scenes were resampled from {native_grid.pixel_size:.4g} m to {grid.pixel_size:.4g} m"


def summarise_scenes(stack: SceneStack) -> str:
    """Return the summary that `mtlcc info` prints.

    Args:
        stack: The result of `open_scenes`.

    Returns:
        A few lines on the dates, bands and grid.

    Example:
        ```python
        print(mtlcc_keras.imagery.summarise_scenes(mtlcc_keras.open_scenes("scenes")))
        ```
    """
    grid, dates = stack.grid, stack.dates
    gaps = [((after - before).days, before) for before, after in itertools.pairwise(dates)]
    lines = [
        f"{'Simulated scenes' if stack.simulated else 'Scenes'} on {len(dates)} dates, from {dates[0]} to {dates[-1]}",
        *(["Longest gap: {} days, after {}".format(*max(gaps))] if gaps else []),
        f"Bands: {', '.join(stack.bands)}" + (f" ({stack.level})" if stack.level else ""),
        f"Grid: {grid.width:,} x {grid.height:,} px of {grid.pixel_size:.4g} m, {grid.crs}",
        "Bounds: {:.5f},{:.5f},{:.5f},{:.5f} (west, south, east, north)".format(*compute_degree_bounds(grid)),
        *(f"Note: {count:,} {note}" for note, count in stack.notes.items()),
    ]
    return "\n".join(lines)
