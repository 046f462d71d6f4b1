"""A run's `examples.parquet`: the content hashes and locations of the examples that it was trained and stopped on."""

import dataclasses
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import add_manifest_entry, replace_atomically
from mtlcc_keras.core.records import VersionedRecord
from mtlcc_keras.datasets.example_index import SCHEMA, ExampleIndex, describe_batch
from mtlcc_keras.datasets.metadata import DatasetMetadata
from mtlcc_keras.datasets.reader import DatasetReader
from mtlcc_keras.runs.files import EXAMPLES_FILE
from mtlcc_keras.runs.info import RunInfo

_METADATA_KEY = b"mtlcc"


class _Header(VersionedRecord):
    datasets: frozenset[str]


@dataclasses.dataclass(frozen=True)
class TrainedExamples:
    """The indexed examples, and the fingerprints of the `datasets` that they came from."""

    index: ExampleIndex
    datasets: frozenset[str]

    @classmethod
    def make_empty(cls, info: RunInfo) -> Self:
        return cls(ExampleIndex.from_tables([], info.bands), frozenset())

    @classmethod
    def read(cls, run_directory: Path, info: RunInfo) -> Self:
        """Read a run's file. Imported runs and those of release 0.1.0 have none, and give an empty result."""
        path = run_directory / EXAMPLES_FILE
        if not path.is_file():
            return cls.make_empty(info)
        try:
            table = pq.read_table(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
            header, _ = _Header.parse(table.schema.metadata[_METADATA_KEY], path)
        except (pa.ArrowException, OSError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Copy the run again.") from error
        return cls(ExampleIndex.from_tables([table.cast(SCHEMA)], info.bands), header.datasets)

    def write(self, run_directory: Path) -> None:
        header = _Header(datasets=self.datasets).model_dump_json()
        table = self.index.table.replace_schema_metadata({_METADATA_KEY: header})
        add_manifest_entry(run_directory, EXAMPLES_FILE)
        with replace_atomically(run_directory / EXAMPLES_FILE) as staging_path:
            pq.write_table(table, staging_path, write_page_checksum=True)

    def add_rows(self, tables: list[pa.Table], fingerprints: frozenset[str]) -> Self:
        index = ExampleIndex.from_tables([self.index.table, *tables], self.index.bands)
        return type(self)(index, self.datasets | fingerprints)

    def add_dataset(self, directory: Path, metadata: DatasetMetadata, info: RunInfo) -> Self:
        """Add the train and validation splits of a dataset that the run was trained on but does not index."""
        seasons = [season.name for season in metadata.seasons if info.was_trained_on(metadata.fingerprint, season.name)]
        if metadata.fingerprint in self.datasets or not seasons:
            return self
        reader = DatasetReader(directory, metadata, info.bands, metadata.classes, info.calendar)
        tables = [
            describe_batch(batch, info.bands)
            for split in ("train", "validation")
            for season in seasons
            for batch in reader.read_arrays(split, season)
        ]
        return self.add_rows(tables, frozenset([metadata.fingerprint]))

    def is_complete(self, info: RunInfo) -> bool:
        """Return whether every dataset of the run and of its predecessors is indexed."""
        return all(self.datasets.issuperset(fingerprints) for fingerprints, _ in info.training_provenance)
