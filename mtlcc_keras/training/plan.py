"""The plan of a run, from its options and its datasets' metadata. No record is read."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import keras

from mtlcc_keras.core.classes import CropClass, join_classes
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.records import Kind
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.datasets.joining import find_common_bands, join_provenance
from mtlcc_keras.datasets.metadata import DatasetMetadata, read_metadata
from mtlcc_keras.models.inputs import BuildFunction
from mtlcc_keras.models.registry import CUSTOM_MODELS, DEFAULT_MODELS, MODELS, Recipe
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.info import RunInfo, read_info
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.training.fine_tuning import STEP_FRACTION, check_init_compatibility, make_fine_tuning_recipe

Datasets = Path | str | Sequence[Path | str]

_MIN_EPOCHS = 30
_BATCH_SIZE_RANGES = {"tiles": (4, 32), "parcels": (32, 256)}


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """`info` lacks `custom_model`, and lacks `statistics` unless they come from the run `init`."""

    datasets: Mapping[Path, DatasetMetadata]
    info: RunInfo
    init: Run | None = None
    build_function: BuildFunction | None = None
    any_level: bool = False

    @property
    def recipe(self) -> Recipe:
        return self.info.recipe


def plan_run(
    datasets: Datasets,
    *,
    model: str | BuildFunction | None = None,
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    init: Run | Path | str | None = None,
    hold_out: str | Sequence[str] = (),
    any_level: bool = False,
) -> RunPlan:
    """Check the arguments of `train`, and resolve all that follows from them."""
    opened = open_datasets(datasets)
    provenance = join_provenance(opened, any_level)
    held_out = tuple(sorted({hold_out} if isinstance(hold_out, str) else set(hold_out)))
    _check_held_out(opened, held_out)
    directory, kind = next((directory, metadata.kind) for directory, metadata in opened.items())
    if isinstance(model, keras.Model):
        raise InputError(
            "`model` is a Keras model, and a name or a build function is expected. "
            "Train a Keras model with its own `fit`, and store it with `mtlcc_keras.save_run`."
        )
    model_name, build_function = (CUSTOM_MODELS[kind], model) if callable(model) else (model, None)
    init_run = None if init is None else load_run(init)
    if init_run is None:
        resolved = Recipe.named(model_name or DEFAULT_MODELS[kind], recipe, settings)
    else:
        resolved = make_fine_tuning_recipe(init_run, model_name, recipe, settings or {})
    if resolved.definition.kind != kind:
        compatible = [name for name, definition in MODELS.items() if definition.kind == kind]
        raise InputError(
            f"{resolved.model} takes {resolved.definition.kind}, and {directory} holds {kind}. "
            f"Choose from {format_list(compatible)}, or prepare a dataset of {resolved.definition.kind}."
        )
    if resolved.is_custom and not build_function:
        raise InputError("The model has an architecture of your own. Pass its build function as `model`, in Python.")
    if isinstance(resolved.settings, NetworkSettings):
        example_count = sum(metadata.splits["train"].exclude_seasons(held_out).size for metadata in opened.values())
        resolved = resolved.changed(
            choose_batch_size_and_epochs(resolved.settings, kind, example_count, bool(init_run))
        )

    seasons = [season for metadata in opened.values() for season in metadata.seasons if season.name not in held_out]
    if init_run is None:
        inputs = {"bands": find_common_bands(opened), "calendar": SeasonCalendar.from_seasons(seasons)}
    else:
        check_init_compatibility(init_run, opened, seasons, held_out)
        inputs = {name: getattr(init_run.info, name) for name in ("bands", "calendar", "statistics")}
    info = RunInfo.model_validate(
        {
            **dict(provenance),
            **inputs,
            "recipe": resolved,
            "classes": _list_classes(opened, held_out, init_run),
            "seed": seed,
            "datasets": [metadata.fingerprint for metadata in opened.values()],
            "held_out": held_out,
            "init": init_run.fingerprint if init_run else None,
            "inherited": init_run.info.training_provenance if init_run else (),
        }
    )
    return RunPlan(opened, info, init_run, build_function, any_level)


def uses_thread_pool(datasets: Datasets, model: str | None, recipe: str, init: Path | None) -> bool:
    """Return whether training with these arguments gains from TensorFlow's thread pool. It runs no operation."""
    if init:
        stored = read_info(init).recipe
        return stored.name in stored.definition.threaded_recipes
    name = model or DEFAULT_MODELS[next(iter(open_datasets(datasets).values())).kind]
    return name in MODELS and recipe in MODELS[name].threaded_recipes


def open_datasets(datasets: Datasets) -> dict[Path, DatasetMetadata]:
    """Return each dataset once, in order of time, so that the order in which they are passed changes nothing."""
    is_sequence = isinstance(datasets, Iterable) and not isinstance(datasets, str | os.PathLike)
    directories = [as_path(path) for path in (datasets if is_sequence else [datasets])]  # type: ignore[union-attr,arg-type]
    if not directories:
        raise InputError("Expected at least one dataset, and got none.")
    distinct = {(metadata := read_metadata(directory)).fingerprint: (directory, metadata) for directory in directories}
    return dict(sorted(distinct.values(), key=lambda pair: (max(s.end for s in pair[1].seasons), pair[1].fingerprint)))


def list_season_names(datasets: Mapping[Path, DatasetMetadata]) -> list[str]:
    seasons = sorted((season.start, season.name) for metadata in datasets.values() for season in metadata.seasons)
    return list(dict.fromkeys(name for _, name in seasons))


def count_steps_per_epoch(example_count: int, batch_size: int, replica_count: int = 1) -> int:
    """The last batch may be smaller. It is dropped unless it has two examples for batch norm, and one per replica."""
    return max(1, math.ceil((example_count - min(max(2, replica_count), batch_size) + 1) / batch_size))


def choose_batch_size_and_epochs(
    settings: NetworkSettings, kind: Kind, example_count: int, is_fine_tuning: bool
) -> dict[str, int]:
    """Return the batch size and the number of epochs. A small dataset gets small batches and enough epochs to learn."""
    min_size, max_size = _BATCH_SIZE_RANGES[kind]
    batch_size = settings.batch_size or max(min(2 ** (example_count.bit_length() - 6), max_size), min_size)
    step_count = count_steps_per_epoch(example_count, batch_size)
    min_epochs = round(_MIN_EPOCHS * STEP_FRACTION) if is_fine_tuning else _MIN_EPOCHS
    return {
        "batch_size": batch_size,
        "epochs": settings.epochs or max(min_epochs, math.ceil(settings.min_steps / step_count)),
    }


def _check_held_out(datasets: Mapping[Path, DatasetMetadata], held_out: Sequence[str]) -> None:
    names = list_season_names(datasets)
    if unknown := [name for name in held_out if name not in names]:
        raise InputError(f"There is no season {unknown[0]!r} to hold out. The datasets have {format_list(names, 30)}.")
    for split in ("train", "validation"):
        if not any(metadata.splits[split].exclude_seasons(held_out).size for metadata in datasets.values()):
            raise InputError(f"Without season {format_list(held_out)}, the {split} split is empty. Add other seasons.")


def _list_classes(
    datasets: Mapping[Path, DatasetMetadata], held_out: Sequence[str], init: Run | None
) -> tuple[CropClass, ...]:
    """A class that only a held-out season has is unknown to the run, as it would be in real use."""
    classes = join_classes({directory: metadata.classes for directory, metadata in datasets.items()})
    if init:
        names = {
            crop.key: crop.name
            for crop in join_classes({init.folder: init.info.classes, format_list(datasets): classes})
        }
        classes = tuple(crop.model_copy(update={"name": names[crop.key]}) for crop in classes)
    if not held_out:
        return classes
    seen = {
        crop.key
        for metadata in datasets.values()
        for summary in metadata.splits.values()
        for counts in summary.exclude_seasons(held_out).labels.values()
        for crop, count in zip(metadata.classes, counts, strict=True)
        if count
    }
    return tuple(crop for crop in classes if crop.key in seen)
