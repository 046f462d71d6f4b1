"""In-season scores, with every series truncated at the end of each month."""

import numpy as np

from mtlcc_keras.core.cutoff import list_month_ends
from mtlcc_keras.datasets.reader import MODEL_INPUTS
from mtlcc_keras.evaluation.evaluator import Arrays, Evaluator, RowSampler, take_rows
from mtlcc_keras.evaluation.metrics import MetricsAccumulator, MonthScores

_DEFAULT_PARCEL_COUNT = 2000
_DEFAULT_PIXEL_COUNT = 60_000
_MIN_TILE_COUNT = 8


class MonthlyScorer:
    """Scores a seeded random sample of a split at each month's end. Each month costs one more inference pass.

    The months are those of the run's calendar, limited by the dataset's seasons and by `until`.

    Args:
        evaluator: The run and the split.
        sample_size: The maximum number of tiles or parcels. None selects the default, and 0 disables the scores.
    """

    def __init__(self, evaluator: Evaluator, sample_size: int | None) -> None:
        if sample_size is None:
            tile_size = evaluator.metadata.tile_size
            sample_size = (
                max(_MIN_TILE_COUNT, _DEFAULT_PIXEL_COUNT // tile_size**2) if tile_size else _DEFAULT_PARCEL_COUNT
            )
        self._evaluator = evaluator
        self._year = year = max(evaluator.years.values())
        seasons = [
            (evaluator.years[season.name], season.end)
            for season in evaluator.metadata.seasons
            if season.name in evaluator.years
        ]
        self._accumulators = {
            end: MetricsAccumulator(evaluator.classes)
            for end in list_month_ends(evaluator.run.info.calendar, year)
            if sample_size
            and any(end.get_date(start_year).replace(day=1) <= last_day for start_year, last_day in seasons)
            and (evaluator.cutoff is None or end.get_date(year) <= evaluator.cutoff.get_date(year))
        }
        self.sampler = RowSampler(evaluator.size, sample_size if self._accumulators else 0)
        self._pending_batches: list[Arrays] = []

    def add(self, batch: Arrays) -> None:
        """Buffer the sampled rows of `batch`, and score the buffer when it reaches the batch size."""
        size = len(batch["label"])
        if len(rows := self.sampler.rows(size)):
            self._pending_batches.append(take_rows({name: batch[name] for name in (*MODEL_INPUTS, "label")}, rows))
        if sum(len(part["label"]) for part in self._pending_batches) >= size:
            self._score_pending_batches()

    def compute_scores(self) -> tuple[MonthScores, ...]:
        self._score_pending_batches()
        return tuple(
            MonthScores(
                until=end.get_date(self._year),
                unobserved=accumulator.unobserved,
                **{name: value for name, value in accumulator.compute_scores() if name in MonthScores.model_fields},
            )
            for end, accumulator in self._accumulators.items()
        )

    def _score_pending_batches(self) -> None:
        if not self._pending_batches:
            return
        batch, self._pending_batches = _concatenate_batches(self._pending_batches), []
        previous_date_count, outputs = -1, {}
        for end, accumulator in self._accumulators.items():
            truncated_batch = end.truncate_batch(batch)
            if (date_count := int(np.count_nonzero(truncated_batch["dates"]))) != previous_date_count:
                previous_date_count, outputs = date_count, self._evaluator.run.predictor(truncated_batch)
            accumulator.add(batch["label"], outputs)


def _concatenate_batches(batches: list[Arrays]) -> Arrays:
    """Concatenate `batches`, with the date axis padded to the longest."""
    length = max(part["dates"].shape[1] for part in batches)

    def pad_dates(name: str, array: np.ndarray) -> np.ndarray:
        if name not in ("dates", "reflectance"):
            return array
        return np.pad(array, [(0, length - size if axis == 1 else 0) for axis, size in enumerate(array.shape)])

    return {name: np.concatenate([pad_dates(name, part[name]) for part in batches]) for name in batches[0]}
