"""One entry point for maps, polygons and tables."""

import dataclasses
import datetime as dt
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack, overload

import pandas as pd

from mtlcc_keras.core.cutoff import Day
from mtlcc_keras.core.errors import refuse_options
from mtlcc_keras.core.paths import require_local_path
from mtlcc_keras.imagery.selection import SceneSelection
from mtlcc_keras.imagery.stack import SceneStack
from mtlcc_keras.prediction.crop_map import CropMap
from mtlcc_keras.prediction.maps import predict_map
from mtlcc_keras.prediction.outcome import Outcome
from mtlcc_keras.prediction.parcels import predict_parcels
from mtlcc_keras.prediction.scene_predictor import Overrides
from mtlcc_keras.prediction.table import predict_table
from mtlcc_keras.prediction.window_store import Extra
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.tables.files import is_table
from mtlcc_keras.tables.layout import TableLayout

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_RADIOMETRY_FIELDS = ("scale", "offset", "offset_from")


class _Options(TypedDict, total=False):
    selection: SceneSelection | None
    until: Day | None
    season_year: int | None
    season_start: dt.date | None
    any_level: bool
    window: int | None
    extras: Iterable[Extra]
    shard: tuple[int, int] | None
    layer: str | None
    buffer: float | None
    layout: TableLayout | None
    overwrite: bool


@overload
def predict(
    run: Run | Path | str,
    source: Path | str | SceneStack | pd.DataFrame,
    out: Path | str,
    *,
    parcels: "Path | str | GeoDataFrame | None" = None,
    **options: Unpack[_Options],
) -> Outcome: ...
@overload
def predict(
    run: Run | Path | str, source: SceneStack, out: None = None, *, parcels: None = None, **options: Unpack[_Options]
) -> CropMap: ...
@overload
def predict(
    run: Run | Path | str, source: Path | str, out: None = None, *, parcels: None = None, **options: Unpack[_Options]
) -> CropMap | pd.DataFrame: ...
@overload
def predict(
    run: Run | Path | str, source: pd.DataFrame, out: None = None, *, parcels: None = None, **options: Unpack[_Options]
) -> pd.DataFrame: ...
@overload
def predict(
    run: Run | Path | str,
    source: Path | str | SceneStack,
    out: None = None,
    *,
    parcels: "Path | str | GeoDataFrame",
    **options: Unpack[_Options],
) -> "GeoDataFrame": ...
def predict(
    run: Run | Path | str,
    source: Path | str | SceneStack | pd.DataFrame,
    out: Path | str | None = None,
    *,
    parcels: "Path | str | GeoDataFrame | None" = None,
    selection: SceneSelection | None = None,
    until: Day | None = None,
    season_year: int | None = None,
    season_start: dt.date | None = None,
    any_level: bool = False,
    window: int | None = None,
    extras: Iterable[Extra] = (),
    shard: tuple[int, int] | None = None,
    layer: str | None = None,
    buffer: float | None = None,
    layout: TableLayout | None = None,
    overwrite: bool = False,
) -> "Outcome | CropMap | pd.DataFrame | GeoDataFrame":
    """Label a table, label polygons from scenes, or map scenes. The arguments are never modified.

    `predict_table`, `predict_parcels` and `predict_map` document the other arguments. An argument that does not apply
    to the kind of prediction raises `InputError`. `scale`, `offset` and `offset_from` apply to any source, from
    `selection` or `layout`. `layout.encoding` also applies to a `parcels` file.

    Args:
        run: A run, or its directory.
        source: A table (CSV, Parquet or DataFrame), or scenes (a path, a URL or an open `SceneStack`).
        out: A `.csv` for a table, a `.gpkg` for polygons, a `.tif` for a map. If None, no output is written.
        parcels: Polygons to label instead of predicting a map: a vector file or a GeoDataFrame.
        until: The last date to use, for an in-season prediction.
        season_year: The year in which the season to predict starts, for scenes that cover several seasons.
        season_start: The first date of the season, if its month and day differ from the model's.
        any_level: Whether to accept scenes of another processing level than the model was trained on.

    Returns:
        With `out`, the summary. Without it, a DataFrame for a table, a GeoDataFrame for polygons, or a `CropMap`.

    Raises:
        InputError: If the source cannot be read, does not fit the run, or `out` exists.

    Example:
        ```python
        mtlcc_keras.predict("run", "scenes", "map.tif")
        labels = mtlcc_keras.predict("parcel-run", data_frame)
        ```
    """
    run, extras = load_run(run), tuple(extras)
    out = None if out is None else require_local_path(out, "`out`")
    overrides = Overrides(season_year, season_start, any_level)
    selection, layout = selection or SceneSelection(), layout or TableLayout()
    radiometry = {
        name: getattr(options, name)
        for options in (selection, layout)
        for name in _RADIOMETRY_FIELDS
        if getattr(options, name) is not None
    }
    selection, layout = dataclasses.replace(selection, **radiometry), dataclasses.replace(layout, **radiometry)
    map_options = _list_passed_arguments(shard=shard, **dict.fromkeys(extras, True))
    parcel_options = _list_passed_arguments(parcels=parcels, layer=layer, buffer=buffer)
    scene_options = _list_passed_arguments(
        window=window, season_year=season_year, season_start=season_start
    ) + _list_set_fields(selection)

    source_name = f"The {type(source).__name__}" if isinstance(source, SceneStack | pd.DataFrame) else source
    if not isinstance(source, SceneStack) and is_table(source):
        refuse_options(map_options + parcel_options + scene_options, f"{source_name} is a table")
        return predict_table(run, source, out, layout=layout, until=until, any_level=any_level, overwrite=overwrite)
    table_options = [name for name in _list_set_fields(layout) if name != "encoding" or parcels is None]
    refuse_options(table_options, f"{source_name} is not a CSV or Parquet table")
    if parcels is None:
        refuse_options(parcel_options, "Without `parcels` the output is a map")
        return predict_map(
            run,
            source,
            out,
            selection=selection,
            overrides=overrides,
            until=until,
            window=window,
            extras=extras,
            shard=shard,
            overwrite=overwrite,
        )
    refuse_options(map_options, "With `parcels` the output is not a map")
    return predict_parcels(
        run,
        source,
        parcels,
        out,
        selection=selection,
        overrides=overrides,
        until=until,
        layer=layer,
        encoding=layout.encoding,
        buffer=buffer,
        window=window,
        overwrite=overwrite,
    )


def _list_passed_arguments(**arguments: object) -> list[str]:
    return [name for name, value in arguments.items() if value is not None and value is not False]


def _list_set_fields(options: SceneSelection | TableLayout) -> list[str]:
    return [name for name, value in vars(options).items() if value is not None and name not in _RADIOMETRY_FIELDS]
