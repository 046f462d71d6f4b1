"""The finished windows of a map, in one SQLite file, which serves as a checkpoint and as the shard format."""

import contextlib
import io
import sqlite3
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from rasterio.windows import Window

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.records import Record

Extra = Literal["confidence", "probabilities", "observations"]
Layers = Mapping[str, np.ndarray]
"""`(bands, rows, columns)` arrays: the class indices or `UNLABELED` under the key `classes`, and each extra."""


class MapHeader(Record):
    """The metadata of a map. It contains no paths, so shards from different machines have equal headers.

    Attributes:
        model: The fingerprint of the run.
        scenes: A hash of the scenes' file names and sizes, their dates and the season.
        windows: The number of windows in the whole map that are covered by a scene.
        window_size: Their rows and columns, including the halo.
        simulated: Whether the scenes or the run's training data are simulated.
    """

    model: str
    scenes: str
    crs: str
    transform: tuple[float, ...]
    width: int
    height: int
    classes: tuple[CropClass, ...]
    extras: tuple[Extra, ...]
    windows: int
    window_size: tuple[int, int]
    title: str
    notes: dict[str, int]
    simulated: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrate_title(cls, fields: Any) -> Any:
        """Convert a header of release 0.1.0, which stores `simulated` as a prefix of `title`."""
        if isinstance(fields, dict) and "simulated" not in fields:
            title = str(fields.get("title"))
            if title.startswith("Simulated"):
                return fields | {"title": title.replace("Simulated crop", "Crop", 1), "simulated": True}
        return fields


class MapJob(Record):
    """One shard of a map. `input_hash` changes if an input file is modified or moved."""

    header: MapHeader
    shard: tuple[int, int]
    input_hash: str = pydantic.Field(validation_alias=pydantic.AliasChoices("input_hash", "stamp"))


class WindowStore:
    """Stores each window atomically, in its own transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def begin_job(self, job: MapJob) -> int:
        """Delete the stored windows unless they belong to `job`, and return the number of deleted windows."""
        with self._connection as database:
            database.execute("CREATE TABLE IF NOT EXISTS job (json TEXT)")
            database.execute(
                "CREATE TABLE IF NOT EXISTS windows (number INTEGER PRIMARY KEY, x INTEGER, y INTEGER, layers BLOB)"
            )
            if database.execute("SELECT json FROM job").fetchone() == (job.model_dump_json(),):
                return 0
            database.execute("DELETE FROM job")
            database.execute("INSERT INTO job VALUES (?)", [job.model_dump_json()])
            return database.execute("DELETE FROM windows").rowcount

    def read_job(self) -> MapJob:
        return MapJob.model_validate_json(self._connection.execute("SELECT max(json) FROM job").fetchone()[0])

    def read_indices(self) -> set[int]:
        return {index for (index,) in self._connection.execute("SELECT number FROM windows")}

    def add_window(self, index: int, window: Window, layers: Layers) -> None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **layers)
        with self._connection as database:
            database.execute(
                "INSERT INTO windows VALUES (?, ?, ?, ?)", [index, window.col_off, window.row_off, buffer.getbuffer()]
            )

    def __iter__(self) -> Iterator[tuple[Window, Layers]]:
        for column, row, content in self._connection.execute("SELECT x, y, layers FROM windows ORDER BY number"):
            layers = dict(np.load(io.BytesIO(content)))
            _, height, width = layers["classes"].shape
            yield Window(column, row, width, height), layers


@contextlib.contextmanager
def open_store(path: Path, mode: Literal["ro", "rwc"]) -> Iterator[WindowStore]:
    """Open a store read-only (`ro`), or for writing, creating it if necessary (`rwc`)."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True)) as connection:
            yield WindowStore(connection)
    except (sqlite3.Error, pydantic.ValidationError, zipfile.BadZipFile) as error:
        advice = (
            "Expected a .shard file from `mtlcc predict --shard`. If it is damaged, predict that shard again."
            if mode == "ro"
            else "If the disk is full, free some space and run the command again. If the file is damaged, delete it."
        )
        raise InputError(f"{path} cannot be used as a window store: {str(error).splitlines()[0]}.\n{advice}") from error
