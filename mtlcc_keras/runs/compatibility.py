"""Whether a dataset fits a run that was perhaps trained on another."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtlcc_keras.core.classes import CropClass, join_classes
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.seasons import Season, SeasonCalendar
from mtlcc_keras.datasets.metadata import DatasetMetadata, Provenance
from mtlcc_keras.runs.run import Run


def check_dataset_compatibility(
    run: Run, dataset: Path, metadata: DatasetMetadata, geotiffs: bool, any_level: bool
) -> None:
    info = run.info
    if metadata.kind != info.kind:
        raise InputError(f"{run.folder} takes {info.kind}, and {dataset} holds {metadata.kind}. Prepare {info.kind}.")
    if info.fixed_size not in (None, metadata.tile_size):
        raise InputError(
            f"{run.folder} takes only tiles of {info.fixed_size} px, and those of {dataset} have "
            f"{metadata.tile_size} px. Prepare it with `tile_size={info.fixed_size}`."
        )
    if geotiffs and metadata.kind != "tiles":
        raise InputError(f"`geotiffs=True` needs tiles, and {dataset} holds parcels.")
    if not any_level:
        run.check_level(metadata.level, dataset)


def join_run_classes(run: Run, dataset: Path, metadata: DatasetMetadata) -> tuple[CropClass, ...]:
    """Return the run's classes, then those that only the dataset has, which the model can only get wrong."""
    if not {crop.key for crop in run.info.classes} & {crop.key for crop in metadata.classes}:
        raise InputError(
            f"{run.folder} and {dataset} have no class id in common.\nRun: "
            f"{format_list(c.id for c in run.info.classes)}\n"
            f"Dataset: {format_list(crop.id for crop in metadata.classes)}\nPrepare it with `classes`."
        )
    joined = join_classes({run.folder: run.info.classes, dataset: metadata.classes})
    return (*run.info.classes, *joined[len(run.info.classes) :])


def list_caveats(run: Run, metadata: DatasetMetadata) -> Iterator[str]:
    """Yield the differences between a run and a dataset that may be intended, and so are reported and not refused."""
    info = run.info
    yield from list_reading_differences(info, metadata)
    if metadata.cuts_fields:
        yield (
            "The dataset was prepared by release 0.1.0, whose splits cut through fields, so a run that was trained on "
            "it scores too high. Prepare it again with `overwrite=True`, and retrain."
        )
    for text in list_out_of_calendar_seasons(info.calendar, metadata.seasons):
        yield f"{text} The model leaves such dates out."


def list_reading_differences(info: Provenance, metadata: Provenance) -> Iterator[str]:
    if metadata.filters != info.filters:
        yield f"The dataset was read with {metadata.filters or 'no filter'}, the run's with {info.filters or 'none'}."
    if metadata.pixel_size and info.pixel_size:
        if not math.isclose(metadata.pixel_size, info.pixel_size, rel_tol=0.05):
            yield f"The dataset has {metadata.pixel_size:.0f} m pixels, the run's {info.pixel_size:.0f} m."
        if metadata.resampling != info.resampling:
            yield f"The dataset's coarse bands are resampled by {metadata.resampling}, the run's by {info.resampling}."


def list_out_of_calendar_seasons(calendar: SeasonCalendar, seasons: Sequence[Season]) -> Iterator[str]:
    for season in seasons:
        year = calendar.find_season_year(season.start, season.end)
        if not (calendar.contains(season.start, year) and calendar.contains(season.end, year)):
            yield (
                f"Season {season.name} ({season.start} to {season.end}) reaches well beyond the run's "
                f"({calendar.get_start_date(year)} to {calendar.get_end_date(year)})."
            )
