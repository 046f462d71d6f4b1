"""A run's `run.json`, and what a model in memory knows of its data."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any, Literal

import pydantic

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.records import Kind, Record, VersionedRecord
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.metadata import Provenance
from mtlcc_keras.models.definition import ModelSpec, Statistics, TileGeometry
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.runs.files import RUN_FILE

TrainingProvenance = tuple[tuple[str, ...], tuple[str, ...]]
"""The `datasets` and `held_out` of one run."""


def _get_library_versions() -> dict[str, str]:
    libraries = ("mtlcc-keras", "keras", "tensorflow", "numpy")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in libraries}


class CustomModel(Record):
    """The measured facts about a user's own architecture.

    Attributes:
        architecture: A hash of its layers and their connections.
    """

    architecture: str
    geometry: TileGeometry


class RunInfo(Provenance, VersionedRecord):
    """All that is needed to rebuild a model, and to read new data as its training data were read.

    Attributes:
        datasets: The fingerprints of the datasets that it was trained on; none for an imported model.
        held_out: Their seasons that it was not trained on.
        init: The fingerprint of the model that it was fine-tuned from.
        inherited: `datasets` and `held_out` of that model, and of each before it.
        trainer: `fit` if the user's own code trained the model, which then need not have followed `recipe`.
    """

    format_version: int = 3
    recipe: Recipe
    bands: tuple[str, ...]
    classes: tuple[CropClass, ...]
    calendar: SeasonCalendar
    statistics: Statistics | None = None
    seed: int = 0
    datasets: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    init: str | None = None
    inherited: tuple[TrainingProvenance, ...] = ()
    custom_model: CustomModel | None = None
    trainer: Literal["train", "fit"] = "train"
    versions: dict[str, str] = pydantic.Field(default_factory=_get_library_versions)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, fields: Any) -> Any:
        """Runs of version 1 were neither calibrated nor trained on truncated series, and lack both settings."""
        if not isinstance(fields, dict) or fields.get("format_version") != 1:
            return fields
        recipe = fields["recipe"]
        missing = {"calibrate": False} | ({"cut_off": 0.0} if "epochs" in recipe["settings"] else {})
        return fields | {"format_version": 2, "recipe": recipe | {"settings": recipe["settings"] | missing}}

    @property
    def training_provenance(self) -> tuple[TrainingProvenance, ...]:
        return (*self.inherited, (self.datasets, self.held_out))

    def was_trained_on(self, fingerprint: str, season: str) -> bool:
        """Return whether the weights have been trained on this season of this dataset, in this run or before it."""
        return any(
            fingerprint in datasets and season not in held_out for datasets, held_out in self.training_provenance
        )

    @property
    def kind(self) -> Kind:
        return self.recipe.definition.kind

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.bands, len(self.classes), self.calendar, self.statistics, self.tile_size)

    @property
    def geometry(self) -> TileGeometry:
        if self.custom_model:
            return self.custom_model.geometry
        return self.recipe.definition.get_geometry(self.recipe.settings)

    @property
    def fixed_size(self) -> int | None:
        """The only tile size that the model accepts, if there is one."""
        return self.tile_size if self.geometry.has_fixed_size else None

    @property
    def native_window(self) -> int | None:
        """The training tile size, if the model's output depends on the window's size."""
        return self.tile_size if self.geometry.spans_tile else None

    @property
    def halo(self) -> int:
        """The pixels of context that a window needs on each side."""
        return self.geometry.halo


class ModelOrigin(Record):
    """What a model in memory needs to train as its recipe says, and to be saved as a run.

    Attributes:
        info: The run that it would be saved as.
        run_directory: The run that its weights started from.
        steps_per_epoch: Of the training split that it was built for.
        class_weights: What the setting `balance` makes a label of each class count for.
        max_microbatch_size: The most series whose gradients fit in memory at once. None is a whole batch.
        fitted_splits: The fingerprint and split of each dataset that `fit` is known to have trained on.
    """

    info: RunInfo
    run_directory: str | None = None
    steps_per_epoch: int | None = None
    class_weights: tuple[float, ...] | None = None
    max_microbatch_size: int | None = None
    fitted_splits: frozenset[tuple[str, str]] = frozenset()


def read_info(run_directory: Path) -> RunInfo:
    return RunInfo.read(get_info_path(run_directory))


def get_info_path(run_directory: Path) -> Path:
    if not (run_directory / RUN_FILE).is_file():
        reason = f"it has no {RUN_FILE}" if run_directory.exists() else "it does not exist"
        raise InputError(f"{run_directory} is not a run: {reason}. Make one with `mtlcc train` or `mtlcc import`.")
    return run_directory / RUN_FILE
