"""Inference of a run on the examples of a dataset split."""

import datetime as dt
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.cutoff import Day, parse_day, resolve_cutoff
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.datasets.metadata import read_metadata
from mtlcc_keras.datasets.reader import DatasetReader
from mtlcc_keras.evaluation.metrics import Splits
from mtlcc_keras.runs.compatibility import check_dataset_compatibility, join_run_classes, list_caveats
from mtlcc_keras.runs.files import EXAMPLES_FILE
from mtlcc_keras.runs.radiometry import check_dataset
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.runs.trained_examples import TrainedExamples

Arrays = dict[str, np.ndarray]


def take_rows(arrays: Arrays, rows: np.ndarray | int) -> Arrays:
    """Index every array of a batch, or of its outputs, by `rows`."""
    return {name: array[rows] for name, array in arrays.items()}


class RowSampler:
    """A seeded random sample of `sample_size` out of `size` examples that are read in batches."""

    def __init__(self, size: int, sample_size: int) -> None:
        self.count = min(size, sample_size)
        self._sampled_indices = np.sort(np.random.default_rng(0).choice(size, self.count, replace=False))
        self._offset = 0

    def rows(self, batch_size: int) -> np.ndarray:
        """Return the sampled row indices within the next batch."""
        start, self._offset = self._offset, self._offset + batch_size
        return self._sampled_indices[slice(*np.searchsorted(self._sampled_indices, [start, self._offset]))] - start


class Evaluator:
    """Validates dataset, split, season and cutoff date against a run, and runs its model on the examples.

    Attributes:
        classes: The run's classes, then those that only the dataset has. Labels are indices into these.
        years: For each scored season, by name, the year in which it starts on the run's calendar.
        size: The number of tiles or parcels.
        trained_count: The number of labels that `predict_batches` recognized as training or validation examples.
        known_location_count: The number of other labels at a location that the run was trained on.
    """

    def __init__(
        self,
        run: Run | Path | str,
        dataset: Path | str,
        split: Splits,
        season: str | None,
        until: Day | None,
        any_level: bool,
        geotiffs: bool = False,
    ) -> None:
        self.run, self.dataset, self.split = load_run(run), as_path(dataset), split
        self.metadata = metadata = read_metadata(self.dataset)
        info = self.run.info
        check_dataset_compatibility(self.run, self.dataset, metadata, geotiffs, any_level)
        self.classes = join_run_classes(self.run, self.dataset, metadata)
        reader = DatasetReader(self.dataset, metadata, info.bands, self.classes, info.calendar)
        check_dataset(reader, info.bands, split, self.run.reference, any_level)
        self._reader, self._season = reader, season
        self.trained_count = self.known_location_count = 0
        split_counts = [split_info.examples for name, split_info in metadata.splits.items() if split in (name, "all")]
        season_names = sorted({name for counts in split_counts for name in counts})
        if season is not None and season not in season_names:
            raise InputError(f"{self} has no season {season!r}. Choose from {format_list(season_names)}.")
        self.years = {name: reader.season_years[name] for name in season_names if season in (name, None)}
        self.size = sum(counts.get(name, 0) for counts in split_counts for name in self.years)
        self.unit = "pixels" if metadata.kind == "tiles" else "parcels"
        self.simulated = metadata.simulated or info.simulated
        self.cutoff = None
        if day := parse_day(until):
            in_scored_season = any(info.calendar.contains(day, year, margin=0) for year in self.years.values())
            years = self.years if in_scored_season else reader.season_years
            self.cutoff = resolve_cutoff(day, info.calendar, years.values(), self.dataset)

    def predict_batches(self) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield each batch, in stored order, with the model's outputs for it.

        Dates after the cutoff are masked. So are the labels of the run's training examples, unless `split` is `train`
        or `validation`.
        """
        self.trained_count = self.known_location_count = 0
        for batch in self._reader.read_arrays(self.split, self._season):
            batch = self._mask_trained_labels(batch)
            batch = self.cutoff.truncate_batch(batch) if self.cutoff else batch
            yield batch, self.run.predictor(batch)

    def _mask_trained_labels(self, batch: Arrays) -> Arrays:
        info, is_labeled = self.run.info, batch["label"] != UNLABELED
        matches = self._trained_examples.index.match_batch(batch)
        is_trained = matches.same_content
        # Training excluded the test splits of its own datasets, whose parcels may still be near training parcels.
        if not (self.split == "test" and self.metadata.fingerprint in info.datasets and info.init is None):
            is_trained = is_trained | matches.same_location_and_season
            self.known_location_count += int((is_labeled & matches.same_location & ~is_trained).sum())
        self.trained_count += int((is_labeled & is_trained).sum())
        return (
            batch
            if self.includes_trained_examples
            else batch | {"label": np.where(is_trained, UNLABELED, batch["label"])}
        )

    @functools.cached_property
    def _trained_examples(self) -> TrainedExamples:
        info = self.run.info
        return TrainedExamples.read(self.run.folder, info).add_dataset(self.dataset, self.metadata, info)

    @property
    def includes_trained_examples(self) -> bool:
        """Whether `split` is `train` or `validation`, for which training examples are scored."""
        return self.split in ("train", "validation")

    @property
    def last_days(self) -> dict[str, dt.date]:
        """The cutoff date of each season. Empty without `until`."""
        return {name: self.cutoff.get_date(year) for name, year in self.years.items() if self.cutoff}

    @property
    def trained_seasons(self) -> list[str]:
        """The scored seasons of this dataset whose train split the run was trained on."""
        return [name for name in self.years if self.run.info.was_trained_on(self.metadata.fingerprint, name)]

    def list_caveats(self) -> Iterator[str]:
        yield from list_caveats(self.run, self.metadata)
        description = f"{self.trained_count:,} labeled {self.unit}"
        if self.trained_count and self.includes_trained_examples:
            yield f'The run was trained or validated on {description}, so the scores are too high. Use `split="test"`.'
        elif self.trained_count:
            yield f"{description} were excluded, because the run was trained or validated on them."
        if self.known_location_count and self.split == "test":
            yield f"{self.known_location_count:,} {self.unit} are at training locations of another season."
        if not self._trained_examples.is_complete(self.run.info):
            yield (
                f"The run, or the one that it was fine-tuned from, has no {EXAMPLES_FILE}, so its training examples "
                "cannot be recognized in other datasets. Repeat its `mtlcc train` command to add that file."
            )

    def make_empty_split_error(self) -> InputError:
        if self.trained_count and not self.includes_trained_examples:
            return InputError(
                f"{self.run.folder} was trained or validated on {self.trained_count:,} labeled {self.unit} of "
                f'{self.dataset}, which leaves nothing to score with `split="{self.split}"`.\n'
                "Use other fields or another season, or a dataset with the split that the run was trained on."
            )
        if days := self.last_days:
            return InputError(
                f"{self} has no label with a valid observation up to {format_list(days.values())}. Use a later `until`."
            )
        return InputError(
            f"{self} has no label with a valid observation in the run's season ({self.run.info.calendar}). "
            "Evaluate on data of the same months."
        )

    def __str__(self) -> str:
        return str(self.dataset) if self.split == "all" else f"The {self.split} split of {self.dataset}"
