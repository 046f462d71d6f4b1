"""The interface between a source and the dataset writer."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mtlcc_keras.datasets.examples import Example
from mtlcc_keras.datasets.metadata import DatasetSpec, Split

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions as BeamOptions
else:
    BeamOptions = Any  # Beam is optional, and slow to import.

_Data = TypeVar("_Data")

Job = Callable[[Counter[str]], Iterable[tuple[Split, Example]]]
"""Yields `(split, example)` pairs, and counts the dropped data in its `notes` argument.

Jobs run concurrently in threads or processes, so they must be thread-safe and picklable.
"""


@dataclasses.dataclass(frozen=True)
class LazyInput(Generic[_Data]):
    """A job input that only the planning process can load. `stage_plan` loads and serializes it for other processes."""

    load: Callable[[], _Data]


@dataclasses.dataclass(frozen=True)
class Publication:
    """The fields of `tfds.core.DatasetInfo` that describe a published dataset. `citation` is a BibTeX entry."""

    description: str
    homepage: str
    citation: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """The specification of a dataset and the jobs that generate it. A job writes one shard for each split it yields.

    Attributes:
        notes: Counts of the data dropped, merged or repaired during planning, such as `{"rows without a date": 3}`.
        max_threads: If set, the jobs run in at most this many threads and never in local worker processes.
        publication: Written to `dataset_info.json`, if the source is a published dataset.
    """

    spec: DatasetSpec
    jobs: Sequence[Job]
    notes: Counter[str] = dataclasses.field(default_factory=Counter)
    max_threads: int | None = None
    publication: Publication | None = None
