"""Building a parcel dataset from a long table."""

import dataclasses
import datetime as dt
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.input_hash import compute_input_hash
from mtlcc_keras.core.labels import normalize_labels
from mtlcc_keras.core.process import count_usable_cores
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.examples import Parcel
from mtlcc_keras.datasets.metadata import SPLITS, DatasetMetadata, DatasetSpec, Split
from mtlcc_keras.tables.files import PARQUET_SUFFIXES
from mtlcc_keras.tables.frames import compute_frame_hash
from mtlcc_keras.tables.layout import TableLayout
from mtlcc_keras.tables.series import SeriesBatch, gather_series
from mtlcc_keras.tables.spans import merge_spans
from mtlcc_keras.tables.table import TRAINING_ROLES, LongTable
from tfds_builders.builder import PlanBuilder, build_dataset
from tfds_builders.class_file import assign_classes
from tfds_builders.plan import BeamOptions, LazyInput, Plan
from tfds_builders.splits import hash_names, parse_shares
from tfds_builders.table_seasons import SeasonRule, choose_season_rule, create_seasons
from tfds_builders.table_splits import split_series

_Rows = tuple[pd.DataFrame, np.ndarray]
_SERIES_KEY = ["id", "season"]
_MAX_CONCURRENT_JOBS = 2
"""The jobs mostly hold the GIL, so more threads would only increase memory use."""


def prepare_table(
    table: str | Path | pd.DataFrame,
    out: str | Path,
    *,
    bands: Sequence[str] | None = None,
    classes: str | Path | None = None,
    split: str = "4:1:1",
    block_size: float | None = None,
    season: str | None = None,
    season_start: dt.date | None = None,
    layout: TableLayout | None = None,
    overwrite: bool = False,
    beam: BeamOptions | None = None,
) -> DatasetMetadata:
    """Write the labeled series of a long table as a dataset of parcels.

    Args:
        table: A CSV file, Parquet file or DataFrame with `id`, `date`, the bands and `label`, and optionally
            `season`, `split`, `group`, `lon`, `lat`.
        out: The dataset directory to write.
        bands: The band columns. Defaults to all with a Sentinel-2 name.
        classes: A CSV that names, merges or ignores labels.
        split: Shares of train, validation and test, where the table has no `split` column.
        block_size: In meters, for a spatial split. Defaults to the largest of 5000, 1000 and 200 at which no block
            contains more than 5% of the ids.
        season: Assigns all rows to one season with this name.
        season_start: The day of the year on which seasons start. Earlier dates are dropped.
        layout: Column names and parsing options.
        overwrite: Replace an existing dataset. Otherwise it is reused if the inputs and options are unchanged; a
            DataFrame is compared by a hash of its content.
        beam: Beam's `PipelineOptions`, to run on Apache Beam. The dataset is the same.

    Returns:
        The dataset's metadata.

    Raises:
        InputError: If the table cannot be read, or `out` holds a dataset from other inputs.

    Example:
        ```python
        tfds_builders.prepare_table(pandas.read_csv("series.csv"), "dataset")
        ```
    """
    class_file = None if classes is None else Path(classes)
    start = season_start.date() if isinstance(season_start, dt.datetime) else season_start
    options = _Options(
        bands and tuple(map(str, bands)), class_file, split, block_size, season, start, layout or TableLayout()
    )
    hashed_options = {"source": "table", **dataclasses.asdict(options)}
    if isinstance(table, pd.DataFrame):
        input_hash = compute_input_hash([class_file], hashed_options | {"frame_hash": compute_frame_hash(table)})
    else:
        table = Path(table)
        input_hash = compute_input_hash([table, class_file], hashed_options)
    return build_dataset(lambda: _create_plan(table, options), out, input_hash, overwrite, beam)


@dataclasses.dataclass(frozen=True)
class _Options:
    bands: Sequence[str] | None = None
    classes: Path | None = None
    split: str = "4:1:1"
    block_size: float | None = None
    season: str | None = None
    season_start: dt.date | None = None
    layout: TableLayout = dataclasses.field(default_factory=TableLayout)


class Table(PlanBuilder):
    """Parcel time series from a long table with the columns id, date, Sentinel-2 bands and label."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = "Put one CSV or Parquet table in the manual directory, and optionally a classes.csv."

    def make_plan(self, manual_dir: Path) -> Plan:
        class_file = manual_dir / "classes.csv"
        files = sorted(set(manual_dir.iterdir()) - {class_file})
        tables = [path for path in files if path.suffix.lower() in (".csv", *PARQUET_SUFFIXES)]
        if len(tables) != 1:
            file_names = format_list(path.name for path in files)
            raise InputError(f"{self.MANUAL_DOWNLOAD_INSTRUCTIONS} Found in {manual_dir}: {file_names}")
        return _create_plan(tables[0], _Options(classes=class_file if class_file.exists() else None))


def _create_plan(source: Path | pd.DataFrame, options: _Options) -> Plan:
    shares = parse_shares(options.split)
    table = LongTable(source, options.layout, options.bands, TRAINING_ROLES)
    rule = choose_season_rule(table, options.season, options.season_start)
    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_CONCURRENT_JOBS)) as pool:
        summaries = list(pool.map(lambda index: _summarize_bucket(table, index, rule), table.bucket_indices))
    series = pd.concat([bucket_series for bucket_series, _ in summaries], ignore_index=True)
    notes = table.notes + Counter(
        {"rows without a band value were left out": sum(row_count for _, row_count in summaries)}
    )

    def filter_series(mask: pd.Series, reason: str) -> pd.DataFrame:
        if not mask.any():
            raise InputError(f"{table.source} has only series {reason}. Expected labeled series with values.")
        notes[f"series {reason} were left out"] += int((~mask).sum())
        return series[mask]

    series = filter_series(series["first"].notna(), "without a valid observation")
    series = filter_series(series["label"].notna(), "without a label")
    texts = series["label"].unique()
    labels = {text: label for text, label in zip(texts, normalize_labels(texts), strict=True) if label is not None}
    classes, class_indices = assign_classes(labels.values(), options.classes, source=str(table.source))
    series = series.assign(label=series["label"].map({text: class_indices[label] for text, label in labels.items()}))
    series = filter_series(series["label"] != UNLABELED, "with an ignored label")
    seasons = create_seasons(table, merge_spans([series.set_index("season")]), options.season_start)
    series = series.assign(start=series["season"].map({season.name: pd.Timestamp(season.start) for season in seasons}))
    series = filter_series(series["last"] >= series["start"], "that end before the season start")
    series, split_rule = split_series(series, table.source, shares, options.block_size, notes)

    spec = DatasetSpec(
        source="table",
        kind="parcels",
        bands=table.bands,
        classes=classes,
        seasons=seasons,
        storage=Storage(dtype="uint16" if series["fits_uint16"].all() else "float32"),
        level=table.level,
        split_rule=split_rule,
        scale_stated=options.layout.scale is not None,
        offset_stated=options.layout.offset is not None,
    )
    jobs = [
        functools.partial(
            _generate_parcels,
            LazyInput(functools.partial(_read_rows, table, bucket_index, rule)),
            bucket_series,
            spec.storage,
        )
        for bucket_index, bucket_series in series.groupby("bucket_index")
    ]
    return Plan(spec, jobs, notes, _MAX_CONCURRENT_JOBS)


def _read_rows(table: LongTable, bucket_index: int, rule: SeasonRule) -> _Rows:
    rows, values = table.read_rows(bucket_index)
    return rows.assign(season=rule(rows)), values


def _summarize_bucket(table: LongTable, bucket_index: int, rule: SeasonRule) -> tuple[pd.DataFrame, int]:
    """Return each series' key, attributes, span and `fits_uint16`, and the number of rows without a value."""
    rows, values = _read_rows(table, bucket_index, rule)
    rows = rows.assign(observed_date=rows["date"].where(rows["observed"]))
    groups = rows.groupby(_SERIES_KEY, observed=True, dropna=False, sort=False)
    series_indices = groups.ngroup().to_numpy()
    series = groups.agg(
        first=("observed_date", "min"), last=("observed_date", "max"), row_number=("row_number", "min")
    ).reset_index()
    series = series.astype(dict.fromkeys(_SERIES_KEY, object))
    for role in ("label", "split", "group"):
        series[role] = _get_unique_values(table, rows, series_indices, role) if role in rows else None
    for role in ("lon", "lat"):
        series[role] = groups[role].median().to_numpy() if role in rows else np.nan
    merged_values = _gather_observed(rows, values, series_indices, len(series), Counter()).values
    fits_uint16 = (np.isnan(merged_values) | (merged_values == merged_values.round().clip(1, 65535))).all()
    return series.assign(bucket_index=bucket_index, fits_uint16=fits_uint16), int((~rows["observed"]).sum())


def _get_unique_values(table: LongTable, rows: pd.DataFrame, series_indices: np.ndarray, role: str) -> pd.Series:
    """Return each series' non-null value of the column `role`, by series index. Conflicts raise `InputError`."""
    cells = rows[["id", "row_number", role]].assign(series_index=series_indices).dropna()
    distinct = cells.drop_duplicates(["series_index", role])
    if (is_conflict := distinct["series_index"].duplicated()).any():
        conflicts = distinct[distinct["series_index"] == distinct["series_index"][is_conflict].iloc[0]]
        first, second = conflicts.iloc[:2].to_dict("records")
        raise InputError(
            f"{table.source.format_location(second['row_number'])}: id {first['id']} has two {role}s in one season: "
            f"{second[role]!r} here, and {first[role]!r} at {table.source.format_location(first['row_number'])}.\n"
            f"Use one {role} for each id. If these rows are from different seasons, add a season column."
        )
    return distinct.set_index("series_index")[role].astype(object)


def _gather_observed(
    rows: pd.DataFrame, values: np.ndarray, series_indices: np.ndarray, series_count: int, notes: Counter[str]
) -> SeriesBatch:
    is_used = rows["observed"].to_numpy() & (series_indices >= 0)
    return gather_series(
        series_indices[is_used], series_count, rows["date"].to_numpy()[is_used], values.compress(is_used, axis=0), notes
    )


def _generate_parcels(
    bucket: LazyInput[_Rows], series: pd.DataFrame, storage: Storage, notes: Counter[str]
) -> Iterator[tuple[Split, Parcel]]:
    series = series.iloc[hash_names("order/" + series["season"] + "/" + series["id"]).argsort()]
    rows, values = bucket.load()
    series_indices = pd.MultiIndex.from_frame(series[_SERIES_KEY]).get_indexer(
        pd.MultiIndex.from_frame(rows[_SERIES_KEY])
    )
    is_before_start = (series_indices >= 0) & (rows["date"].to_numpy() < series["start"].to_numpy()[series_indices])
    notes["rows before the start of their season were left out"] += int((is_before_start & rows["observed"]).sum())
    batch = _gather_observed(rows, values, np.where(is_before_start, -1, series_indices), len(series), notes)
    encoded_values = storage.encode(batch.values)
    for series_index, row in enumerate(series.itertuples()):
        steps = batch.get_slice(series_index)
        parcel = Parcel(
            row.id, row.season, row.group, batch.dates[steps], (encoded_values[steps],), row.label, row.lon, row.lat
        )
        yield SPLITS[row.split], parcel
