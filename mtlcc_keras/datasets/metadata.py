"""The schema of `metadata.json`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.records import Kind, Level, Record, Resampling, VersionedRecord
from mtlcc_keras.core.seasons import Season
from mtlcc_keras.core.storage import Storage

METADATA_FILE = "metadata.json"
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

_LEGACY_SPLIT_RULE_PATTERN = re.compile(
    r"(?P<shares>\d+:\d+:\d+) in (?:(?:(?P<block_size>\d[\d.e+-]*)|nan) m )?(?P<unit>blocks|groups|ids)"
    r"(?: of (?P<crs>[^;]+))?"
)


class SplitRule(Record):
    """The parameters with which a builder assigned examples to splits.

    Attributes:
        shares: Relative sizes of train, validation and test.
        unit: The unit of assignment: all examples of one unit are in the same split.
        block_size: The side length of a block in meters, if `unit` is "blocks".
        crs: The CRS of the block grid. None for the longitude/latitude grid of a table.
    """

    shares: tuple[float, float, float]
    unit: Literal["blocks", "groups", "ids"]
    block_size: float | None = None
    crs: str | None = None

    def __str__(self) -> str:
        """Return the rule for reports, such as `67:17:17 in 3840 m blocks of EPSG:32632`."""
        percentages = ":".join(f"{100 * share / sum(self.shares):.0f}" for share in self.shares)
        size = "" if self.block_size is None else f"{self.block_size:.{0 if self.block_size >= 1 else 2}f} m "
        return f"{percentages} in {size}{self.unit}" + (f" of {self.crs}" if self.crs else "")


class Provenance(Record):
    """The preprocessing options of a dataset. A run inherits them, so that `predict` applies them to new data.

    Attributes:
        level: The processing level, if known.
        tile_size: Rows and columns of every tile; None for parcels.
        pixel_size: The pixel size of the finest grid in meters, if the source is imagery.
        cloud_mask: Whether cloud pixels were masked.
        max_cloud: The cloud cover in percent above which scenes were dropped.
        buffer: The inward buffer of the parcels in meters.
        split_rule: None if the source defines the splits.
        simulated: Whether the data are synthetic, which every summary and report states.
    """

    level: Level | None = None
    resampling: Resampling = "bilinear"
    tile_size: int | None = None
    pixel_size: float | None = None
    cloud_mask: bool = False
    max_cloud: float | None = None
    buffer: float = 0
    split_rule: SplitRule | None = None
    simulated: bool = False

    @pydantic.field_validator("split_rule", mode="before")
    @classmethod
    def _migrate_split_rule(cls, value: Any) -> Any:
        """Parse the text that dataset format 1 and run formats 1 and 2 stored. Its shares are rounded percentages.

        A run's text can list several rules, or state that the source defined the splits. Both become None.
        """
        if not isinstance(value, str):
            return value
        match = _LEGACY_SPLIT_RULE_PATTERN.fullmatch(value)
        return match.groupdict() | {"shares": match["shares"].split(":")} if match else None

    @property
    def filters(self) -> str:
        """The command-line options that removed values from the imagery."""
        options = ["--cloud-mask"] if self.cloud_mask else []
        options += [] if self.max_cloud is None else [f"--max-cloud {self.max_cloud:g}"]
        return " ".join(options + ([f"--buffer {self.buffer:g}"] if self.buffer else []))


class DatasetSpec(Provenance):
    """The metadata that is known before the examples are written.

    Attributes:
        source: The builder's TFDS name.
        band_factors: The downsampling factor of each stored band, ascending. None if all factors are 1.
        scale_stated: Whether the user passed `--scale`, which disables the radiometric check of the scale.
        offset_stated: Whether the user passed `--offset`, which disables the radiometric check of the offset.
    """

    source: str
    kind: Kind
    bands: tuple[str, ...]
    classes: tuple[CropClass, ...]
    seasons: tuple[Season, ...]
    storage: Storage
    band_factors: tuple[int, ...] | None = None
    scale_stated: bool = False
    offset_stated: bool = False


class SplitSummary(Record):
    """Counts of one split, by season. `labels` counts the labeled pixels or parcels of each class."""

    examples: dict[str, int]
    labels: dict[str, tuple[int, ...]]
    most_dates: int

    @property
    def size(self) -> int:
        return sum(self.examples.values())

    @property
    def class_counts(self) -> np.ndarray:
        return np.sum(list(self.labels.values()), axis=0)

    def exclude_seasons(self, seasons: Collection[str]) -> Self:
        included_seasons = [name for name in self.examples if name not in seasons]
        return self.model_copy(
            update={
                field: {name: getattr(self, field)[name] for name in included_seasons}
                for field in ("examples", "labels")
            }
        )


class DatasetMetadata(DatasetSpec, VersionedRecord):
    """The metadata of a written dataset.

    Attributes:
        notes: Counts of the dropped, merged or repaired data, by description.
        fingerprint: A hash of the records and of the `DatasetSpec`, computed once when the dataset is written.
        input_stamp: A hash of the options and of the source files' sizes and timestamps. None for remote sources.
    """

    format_version: int = 2
    splits: dict[Split, SplitSummary]
    notes: dict[str, int]
    fingerprint: str
    input_stamp: str | None

    @property
    def cuts_fields(self) -> bool:
        """Whether a field can span several splits. Format 1 split scenes by tile, and format 2 splits by field."""
        return self.format_version == 1 and (self.source, self.kind) == ("scenes", "tiles")


def read_metadata(dataset_directory: Path) -> DatasetMetadata:
    if not (dataset_directory / METADATA_FILE).is_file():
        reason = f"it has no {METADATA_FILE}" if dataset_directory.exists() else "it does not exist"
        raise InputError(f"{dataset_directory} is not a dataset: {reason}. Create one with `mtlcc prepare`.")
    return DatasetMetadata.read(dataset_directory / METADATA_FILE)
