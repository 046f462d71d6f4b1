"""An ablation of the default Transformer recipe: kappa with each setting disabled in turn.

    python -m benchmarks.accuracy.ingredients TABLES WORK [--only NAME...]

Each of a table's three folds is trained with its own seed, and the predictions are pooled. To save time, all rows
but the last have one encoder, and start from the noise that the other parcel networks have.
Finished runs in WORK are reused.
"""

import argparse
import datetime as dt
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import mtlcc_keras
from benchmarks.accuracy.real_tables import compute_kappa, prepare_folds
from mtlcc_keras.core.seasons import decode_date, encode_dates
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.evaluation.evaluate import score
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.evaluation.metrics import MetricsAccumulator

TABLES = ("france", "rondonia")
SHIFT_DAYS = 14
ABLATED_SETTINGS = (
    "cut_off",
    "band_ratios",
    "change_days",
    "calendar_points",
    "mixup",
    "date_dropout",
    "date_shift",
    "noise",
    "label_smoothing",
    "weight_decay",
)
BASELINE_SETTINGS = {"members": 1, "noise": 0.1}
VARIANTS: dict[str, Mapping[str, object]] = {
    "one encoder": BASELINE_SETTINGS,
    **{f"no {name}": BASELINE_SETTINGS | {name: 0} for name in ABLATED_SETTINGS},
    "default": {},
}


def compute_shifted_confusion(run: mtlcc_keras.Run, dataset: Path) -> np.ndarray:
    """Return the summed confusion matrices of the test split with dates shifted by -`SHIFT_DAYS` and +`SHIFT_DAYS`."""
    evaluator = Evaluator(run, dataset, "test", season=None, until=None, any_level=False)
    accumulator = MetricsAccumulator(evaluator.classes)
    for batch, _ in evaluator.predict_batches():
        for days in (-SHIFT_DAYS, SHIFT_DAYS):
            dates = batch["dates"].copy()
            dates[dates > 0] = encode_dates(
                decode_date(encoded_date) + dt.timedelta(days) for encoded_date in dates[dates > 0]
            )
            accumulator.add(batch["label"], run.predictor({**batch, "dates": dates}))
    return np.array(accumulator.compute_scores().confusion_matrix)


def compute_kappas(datasets: Sequence[Path], name: str, settings: Mapping[str, object]) -> pd.Series:
    confusions = []
    for seed, dataset in enumerate(datasets):
        run = mtlcc_keras.train(dataset, dataset.with_name(name), settings=settings, seed=seed)
        mid_season = read_metadata(dataset).seasons[0].start + dt.timedelta(run.info.calendar.days // 2)
        full_season, first_half = (score(run, dataset, until=day).confusion_matrix for day in (None, mid_season))
        confusions.append(np.array([full_season, first_half, compute_shifted_confusion(run, dataset)]))
    return pd.Series(map(compute_kappa, np.sum(confusions, axis=0)), ["whole season", "first half", "moved"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    arguments = parser.parse_args()
    folds = {table: prepare_folds(arguments.tables, table, arguments.work) for table in TABLES}
    rows = {}
    for name in arguments.only:
        rows[name] = pd.concat({table: compute_kappas(folds[table], name, VARIANTS[name]) for table in TABLES})
        print(name, rows[name].round(3).tolist(), flush=True)
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
