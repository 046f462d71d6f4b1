"""A dataset from a user's own scenes and labels."""

import dataclasses
import datetime as dt
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.input_hash import compute_input_hash
from mtlcc_keras.core.records import Kind
from mtlcc_keras.core.seasons import MAX_SEASON_LENGTH, Season, find_season_start
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.metadata import DatasetMetadata, DatasetSpec, SplitRule
from mtlcc_keras.imagery.frame_layer import is_geodataframe
from mtlcc_keras.imagery.polygons import hash_polygons
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import SceneStack, open_scenes
from tfds_builders.builder import PlanBuilder, build_dataset
from tfds_builders.plan import BeamOptions, Plan
from tfds_builders.scenes.blocks import choose_blocks
from tfds_builders.scenes.labels import PolygonLabels, open_labels
from tfds_builders.scenes.parcels import compute_centroids, plan_parcel_jobs
from tfds_builders.scenes.tiles import plan_tiles
from tfds_builders.splits import parse_shares

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

MIN_TILE_SIZE = 4
_SIDECAR_SUFFIXES = (".dbf", ".shx", ".prj", ".cpg", ".tfw")


@dataclasses.dataclass(frozen=True)
class ScenesOptions:
    """The options of `prepare_scenes`, which documents them."""

    label_field: str | None = None
    layer: str | None = None
    classes: Path | None = None
    kind: Kind = "tiles"
    tile_size: int | None = None
    buffer: float = 0
    split: str = "4:1:1"
    block_size: float | None = None
    season: str | None = None
    season_start: dt.date | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        parse_shares(self.split)
        if self.kind not in ("tiles", "parcels"):
            raise InputError(f"`kind` must be tiles or parcels, got {self.kind!r}.")
        if self.kind == "tiles" and self.buffer:
            raise InputError('`buffer` applies only to parcels. Pass `kind="parcels"`, or omit `buffer`.')
        if self.kind == "parcels" and self.tile_size is not None:
            raise InputError('`tile_size` applies only to tiles. Omit it with `kind="parcels"`.')
        if self.tile_size is not None and self.tile_size < MIN_TILE_SIZE:
            raise InputError(f"`tile_size` must be at least {MIN_TILE_SIZE} pixels, got {self.tile_size}.")


def prepare_scenes(
    source: Path | str | SceneStack,
    labels: "Path | str | GeoDataFrame",
    out: Path | str,
    *,
    selection: SceneSelection | None = None,
    label_field: str | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    classes: Path | str | None = None,
    kind: Kind = "tiles",
    tile_size: int | None = None,
    buffer: float | None = None,
    split: str = "4:1:1",
    block_size: float | None = None,
    season: str | None = None,
    season_start: dt.date | None = None,
    overwrite: bool = False,
    beam: BeamOptions | None = None,
) -> DatasetMetadata:
    """Write one season of scenes and its labels as a dataset, in which each field belongs to one split.

    Args:
        source: The scenes, in any layout that `open_scenes` reads, or an open `SceneStack`.
        labels: An integer raster, a vector file or a GeoDataFrame, in any CRS. The label 0 means unlabeled.
        out: The output directory. An existing dataset that was built from the same inputs and options is reused.
        selection: The scenes, area and bands to read. Its fields override those of an open `SceneStack`.
        label_field: The polygon attribute that contains the labels. Optional if it is unambiguous.
        layer: The layer name, for a vector file with several layers.
        encoding: The text encoding of a vector file's attributes. Defaults to the declared one, else UTF-8.
        classes: A CSV file that names, merges or ignores labels.
        kind: `tiles` have a label for each pixel; `parcels` are the mean time series of each polygon.
        tile_size: The tile size in pixels. Defaults to 24, or less for a small area.
        buffer: The inward buffer of each parcel in meters, which excludes the mixed pixels at its edge.
        split: The shares of train, validation and test.
        block_size: The side length of the spatial blocks in meters. Defaults to 3840, or less for a small area.
        season: The name of the season. Defaults to the year in which it starts.
        season_start: The first day of the season. Earlier scenes are dropped.
        overwrite: Whether to replace an existing dataset at `out`.
        beam: Beam's `PipelineOptions`, to run on Apache Beam. The output is identical.

    Returns:
        The metadata of the dataset.

    Raises:
        InputError: If an input is invalid, or `out` contains another dataset and `overwrite` is false.

    Example:
        >>> prepare_scenes("images", "fields.gpkg", "dataset", label_field="crop")
    """
    if isinstance(labels, str | os.PathLike):
        labels = Path(labels)
        if not labels.exists():
            raise InputError(f"{labels} does not exist. Pass a label raster or labeled polygons as `labels`.")
    elif not is_geodataframe(labels):
        raise InputError(f"`labels` must be a path or a GeoDataFrame, got {type(labels).__name__}.")
    class_file = Path(classes) if classes else None
    options = ScenesOptions(
        label_field, layer, class_file, kind, tile_size, buffer or 0, split, block_size, season, season_start, encoding
    )
    scenes = open_scenes(source, selection or SceneSelection())
    input_hash = _hash_inputs(scenes, labels, options)
    return build_dataset(lambda: plan_scenes(scenes, labels, options), out, input_hash, overwrite, beam)


def _hash_inputs(scenes: SceneStack, labels: "Path | GeoDataFrame", options: ScenesOptions) -> str | None:
    """Return a hash of everything that determines the dataset, or None if a scene is remote."""
    if scenes.local_paths is None:
        return None
    paths = [*scenes.local_paths, options.classes]
    settings = {name: getattr(scenes, name) for name in ("selection", "grid", "dates", "bands", "resampling")}
    if isinstance(labels, Path):
        paths += [labels, *(labels.with_name(labels.name + suffix) for suffix in ("-wal", ".aux.xml"))]
        paths += [labels.with_suffix(variant) for suffix in _SIDECAR_SUFFIXES for variant in (suffix, suffix.upper())]
    else:
        settings["polygons"] = hash_polygons(labels)
    return compute_input_hash(paths, settings | {"options": options})


def plan_scenes(scenes: SceneStack, label_source: "Path | GeoDataFrame", options: ScenesOptions) -> Plan:
    notes, selection = Counter(scenes.notes), scenes.selection
    first_date, last_date = scenes.dates[0], scenes.dates[-1]
    if options.season_start and options.season_start > last_date:
        raise InputError(
            f"`season_start` is {options.season_start}, after the last scene ({last_date}). Pass an earlier date."
        )
    season = Season.from_dates(
        first_date, last_date, options.season, find_season_start(first_date, last_date, options.season_start)
    )
    dates = [date for date in scenes.dates if date >= season.start]
    notes["dates before the season's start, skipped"] = len(scenes.dates) - len(dates)
    scenes = scenes.with_dates(dates)
    if (season_length := last_date - season.start) > MAX_SEASON_LENGTH:
        notes["days form one season; for crops, select one year with `start` and `end`"] = season_length.days + 1
    labels = open_labels(
        label_source, scenes.grid, options.classes, options.label_field, options.layer, options.encoding
    )
    notes += labels.notes
    shares = parse_shares(options.split)

    if options.kind == "tiles":
        jobs, blocks, block_notes = plan_tiles(
            scenes, labels, season.name, shares, options.tile_size, options.block_size
        )
    elif isinstance(labels, PolygonLabels):
        blocks, block_notes = choose_blocks(
            scenes.grid, compute_centroids(labels.geometries, scenes.grid), None, options.block_size
        )
        jobs, parcel_notes = plan_parcel_jobs(scenes, labels, season.name, blocks, shares, options.buffer)
        notes += parcel_notes
    else:
        raise InputError(
            f'`kind="parcels"` needs polygons, but {label_source} is a raster. Pass polygons, or use tiles.'
        )

    block_size = blocks.size * scenes.grid.pixel_size
    spec = DatasetSpec(
        source=Scenes.name,
        kind=options.kind,
        bands=scenes.bands,
        classes=labels.classes,
        seasons=(season,),
        storage=scenes.storage if options.kind == "tiles" else Storage(),
        level=scenes.level,
        resampling=scenes.resampling,
        tile_size=blocks.tile_size if options.kind == "tiles" else None,
        pixel_size=scenes.grid.pixel_size,
        cloud_mask=bool(selection.cloud_mask),
        max_cloud=selection.cloud_limit,
        buffer=options.buffer,
        split_rule=SplitRule(shares=shares, unit="blocks", block_size=block_size, crs=str(scenes.grid.crs)),
        scale_stated=selection.scale is not None,
        offset_stated=selection.offset is not None,
        simulated=scenes.simulated,
    )
    return Plan(spec, jobs, notes + block_notes)


class Scenes(PlanBuilder):
    """One season of Sentinel-2 scenes with labels, as tiles or parcels, split by spatial blocks."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "The manual directory contains the scenes in `images/`, one of `labels.tif`, `labels.gpkg`, `labels.shp` or "
        "`labels.geojson`, and optionally `classes.csv`."
    )
    _LABEL_FILES: Sequence[str] = ("labels.tif", "labels.gpkg", "labels.shp", "labels.geojson")

    def __init__(
        self, *, options: ScenesOptions | None = None, selection: SceneSelection | None = None, **kwargs: Any
    ) -> None:
        self._options = options or ScenesOptions()
        self._selection = selection or SceneSelection()
        super().__init__(**kwargs)

    def make_plan(self, manual_dir: Path) -> Plan:
        options = self._options
        # `label_field` and parcels require polygons, so a label raster in the same directory is then ignored.
        names = self._LABEL_FILES[1:] if options.label_field or options.kind == "parcels" else self._LABEL_FILES
        label_file = next((manual_dir / name for name in names if (manual_dir / name).is_file()), None)
        if label_file is None:
            raise InputError(f"{manual_dir} has no labels. Expected one of these files: {format_list(names)}.")
        if options.classes is None and (manual_dir / "classes.csv").is_file():
            options = dataclasses.replace(options, classes=manual_dir / "classes.csv")
        return plan_scenes(open_scenes(manual_dir / "images", self._selection), label_file, options)
