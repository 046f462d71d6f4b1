"""Predicting a label for each series of a long table."""

import dataclasses
import datetime as dt
import warnings
from collections import Counter
from pathlib import Path
from typing import overload

import numpy as np
import pandas as pd

from mtlcc_keras.core.cutoff import Cutoff, Day, parse_day, resolve_cutoff
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.progress import track_progress
from mtlcc_keras.prediction.outcome import Outcome
from mtlcc_keras.prediction.seasons import (
    assign_rows_to_series,
    collect_season_years,
    compute_in_season_mask,
    find_season_years,
)
from mtlcc_keras.reporting.tables import write_csv
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.tables.files import PARQUET_SUFFIXES
from mtlcc_keras.tables.frames import DATAFRAME_NAME, TableFrame
from mtlcc_keras.tables.layout import TableLayout
from mtlcc_keras.tables.series import gather_series
from mtlcc_keras.tables.table import LongTable

_SERIES_PER_CALL = 4096


@overload
def predict_table(
    run: Run | Path | str,
    table: str | Path | pd.DataFrame,
    out: str | Path,
    *,
    layout: TableLayout | None = None,
    until: Day | None = None,
    any_level: bool = False,
    overwrite: bool = False,
) -> Outcome: ...


@overload
def predict_table(
    run: Run | Path | str,
    table: str | Path | pd.DataFrame,
    out: None = None,
    *,
    layout: TableLayout | None = None,
    until: Day | None = None,
    any_level: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame: ...


def predict_table(
    run: Run | Path | str,
    table: str | Path | pd.DataFrame,
    out: str | Path | None = None,
    *,
    layout: TableLayout | None = None,
    until: Day | None = None,
    any_level: bool = False,
    overwrite: bool = False,
) -> Outcome | pd.DataFrame:
    """Predict `id`, `label` and `confidence` for each series of `table`, ordered by the first occurrence of each id.

    A `season` column is added if any id has several seasons. A series without a valid observation has a null label.

    Args:
        run: A run for parcels, or its directory.
        table: A CSV file, Parquet file or DataFrame with `id`, `date`, the run's bands and optionally `season`.
        out: The `.csv` or `.parquet` file to write. If None, the predictions are returned.
        layout: Column names and parsing options.
        until: The last date to use, in any season of the table. It is shifted by whole years for the other seasons.
        any_level: Accept L1C values, which are detected by a B10 column, for a model trained on L2A.
        overwrite: Replace an existing `out`.

    Returns:
        With `out`, the summary. Otherwise the predictions, with the counts of dropped rows and values in
        `attrs["notes"]`; a warning reports series without a label. If `table` is a DataFrame, `id` keeps its dtype.

    Raises:
        InputError: If the table cannot be read or does not fit the run, or `out` exists.

    Example:
        ```python
        labels = mtlcc_keras.predict_table("run", pandas.read_parquet("series.parquet"))
        ```
    """
    run, until, layout = load_run(run), parse_day(until), layout or TableLayout()
    path = None if isinstance(table, pd.DataFrame) else Path(table)
    table = path or table
    if run.info.kind != "parcels":
        raise InputError(
            f"{path or DATAFRAME_NAME} is a table, and this run is a model of tiles. "
            "Pass a directory of scenes, or train a model on a dataset of parcels."
        )
    if out is None:
        predictions, outcome = _compute_predictions(run, table, layout, until, any_level)
        predictions.attrs["notes"] = outcome.notes
        if unlabeled_count := int(predictions["label"].isna().sum()):
            warnings.warn(
                f"{unlabeled_count:,} of {len(predictions):,} series have no valid observation in the model's season"
                f"{f' up to {until}' if until else ''}, so their label is null. "
                'The result\'s attrs["notes"] counts the dropped rows.',
                stacklevel=2,
            )
        return predictions

    out = Path(out)
    if out.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise InputError(f"Predictions for a table are written as .csv or .parquet, and `out` is {out}. Rename it.")
    with stage_output(out, overwrite, inputs=[path]) as staging_path:
        predictions, outcome = _compute_predictions(run, table, layout, until, any_level, keep_id_dtype=False)
        if out.suffix.lower() in PARQUET_SUFFIXES:
            predictions.to_parquet(staging_path, index=False)
        else:
            write_csv(predictions, staging_path)
    return dataclasses.replace(outcome, files=[out])


def _compute_predictions(
    run: Run,
    source: Path | pd.DataFrame,
    layout: TableLayout,
    until: dt.date | None,
    any_level: bool,
    keep_id_dtype: bool = True,
) -> tuple[pd.DataFrame, Outcome]:
    """Return the predictions and their summary. `id` is text, unless `keep_id_dtype` and `source` is a DataFrame."""
    table = LongTable(source, layout, run.info.bands, reference=run.reference)
    if not any_level:
        run.check_level(table.level, table.source)
    years = find_season_years(table, run.info.calendar)
    cutoff = None
    if until and (season_years := collect_season_years(table, run.info.calendar, years)):
        cutoff = resolve_cutoff(until, run.info.calendar, season_years, table.source)
    notes = table.notes.copy()
    bucket_predictions = []
    with track_progress("Predicting", len(table.bucket_indices)) as advance:
        for bucket_index in table.bucket_indices:
            bucket_predictions.append(_predict_bucket(run, table, bucket_index, years, cutoff, notes))
            advance()
    series = pd.concat(bucket_predictions, ignore_index=True)
    series["row_number"] = series.groupby("id")["row_number"].transform("min")
    series = series.sort_values(["row_number", "year", "season"], ignore_index=True)
    class_indices = series["class_index"].to_numpy()
    is_unlabeled = class_indices < 0
    first_date, last_date = series["first"].min(), series["last"].max()
    if cutoff and is_unlabeled.all() and series["has_in_season_date"].any():
        raise InputError(
            f"No usable observation in {table.source} lies up to `until` {until}. "
            f"The first date is {first_date:%Y-%m-%d}. Specify a later `until`."
        )
    if is_unlabeled.all() or not series["has_in_season_date"].any():
        raise InputError(
            f"No usable observation in {table.source} lies in the model's season.\nExpected: dates within "
            f"{run.info.calendar}, in any year\nFound: {first_date:%Y-%m-%d} to {last_date:%Y-%m-%d}\n"
            "Export that part of the year, or train on this one."
        )
    series["label"] = pd.array([crop.id for crop in run.info.classes]).take(class_indices, allow_fill=True)
    columns = ["id", *(["season"] if series["id"].duplicated().any() else []), "label", "confidence"]
    series = series.infer_objects()
    if keep_id_dtype and isinstance(table.source, TableFrame):
        series["id"] = table.source.take_rows(table.id_column_index, series["row_number"].to_numpy())

    unlabeled_note = f"series have no valid observation{' up to `until`' if cutoff else ''}, and so no label"
    notes[unlabeled_note] += int(is_unlabeled.sum())
    class_counts = np.bincount(class_indices[~is_unlabeled], minlength=len(run.info.classes)).tolist()
    title = f"Labeled {sum(class_counts):,} series from {first_date:%Y-%m-%d} to {last_date:%Y-%m-%d}"
    if cutoff:
        title += f", with the dates up to {format_list(cutoff.get_date(year) for year in sorted(season_years))}"
    return series[columns].copy(), Outcome(title, [], "series", run.info.classes, class_counts, dict(+notes))


def _predict_bucket(
    run: Run, table: LongTable, bucket_index: int, years: dict[str, int], cutoff: Cutoff | None, notes: Counter[str]
) -> pd.DataFrame:
    """Return one row for each series of the bucket, with its `class_index` (-1 for none) and `confidence`."""
    rows, values = table.read_rows(bucket_index)
    calendar = run.info.calendar
    series, memberships = assign_rows_to_series(rows, calendar, years)
    used_rows = memberships[memberships["observed"].to_numpy() & compute_in_season_mask(memberships, calendar)]
    notes["rows without a band value were left out"] += int((~rows["observed"]).sum())
    out_of_season_count = int(rows["observed"].sum()) - used_rows["row_index"].nunique()
    notes[f"rows lie outside the model's season ({calendar}) and were left out"] += out_of_season_count
    series["has_in_season_date"] = series.index.isin(
        used_rows["series_index"][compute_in_season_mask(used_rows, calendar, margin=0)]
    )
    if cutoff:
        dates = used_rows["date"].dt
        is_included = cutoff.includes(
            (dates.year * 10000 + dates.month * 100 + dates.day).to_numpy(), used_rows["year"].to_numpy()
        )
        notes["rows lie after `until` and were left out"] += (
            used_rows["row_index"].nunique() - used_rows["row_index"][is_included].nunique()
        )
        used_rows = used_rows[is_included]
    batch = gather_series(
        used_rows["series_index"].to_numpy(),
        len(series),
        used_rows["date"].to_numpy(),
        values[used_rows["row_index"]],
        notes,
    )

    class_indices, confidence = np.full(len(series), -1), np.full(len(series), np.nan)
    lengths = np.diff(batch.bounds)
    length_order = np.argsort(lengths)[np.count_nonzero(lengths == 0) :]
    for start in range(0, len(length_order), _SERIES_PER_CALL):
        series_indices = length_order[start : start + _SERIES_PER_CALL]
        probabilities = run.probabilities(
            *batch.pad_series(series_indices), series["year"].to_numpy(np.int32)[series_indices], check=False
        )
        has_prediction = probabilities.any(axis=1)
        class_indices[series_indices[has_prediction]] = probabilities[has_prediction].argmax(axis=1)
        confidence[series_indices[has_prediction]] = probabilities[has_prediction].max(axis=1)
    return series.assign(class_index=class_indices, confidence=confidence.round(6))
