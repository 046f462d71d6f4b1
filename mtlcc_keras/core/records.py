"""Immutable pydantic models that are stored as JSON."""

import json
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from mtlcc_keras.core.errors import InputError

Kind = Literal["tiles", "parcels"]
Level = Literal["L1C", "L2A"]
Resampling = Literal["bilinear", "tf1"]
"""The upsampling of coarse bands: bilinear between pixel centers, or TensorFlow 1's `resize_bilinear`."""


class Record(pydantic.BaseModel):
    """An immutable value that rejects unknown fields."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class VersionedRecord(Record):
    """A record that is stored as a file. Subclasses increment `format_version` when their schema changes."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.read_with_fields(path)[0]

    @classmethod
    def read_with_fields(cls, path: Path) -> tuple[Self, dict[str, Any]]:
        """Return the record and its raw JSON fields, which are in the stored format version and lack defaults."""
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> tuple[Self, dict[str, Any]]:
        """Return the same as `read_with_fields` for JSON `content` that is stored within the file `path`."""
        max_version = cls.model_fields["format_version"].default
        try:
            fields = json.loads(content)
            version = fields["format_version"]
            if version <= max_version:
                return cls.model_validate(fields), fields
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged or was not written by mtlcc: {error}") from error
        raise InputError(
            f"{path} has format version {version}, but this release supports at most {max_version}. "
            "Upgrade mtlcc-keras."
        )

    def write(self, path: Path) -> None:
        # TFDS reads this JSON in the locale's encoding, so it stays ASCII.
        path.write_text(json.dumps(self.model_dump(mode="json"), indent=2) + "\n", encoding="ascii")
