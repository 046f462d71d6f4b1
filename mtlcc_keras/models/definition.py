"""What a model is built from, and what its registry entry declares."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import keras

from mtlcc_keras.core.records import Kind, Record
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.models.settings import Settings

RecipeName = Literal["default", "paper"]
SearchRanges = Mapping[str, str]
"""The range of each setting, as `tune --range` takes it: `16,32,64`, `0:0.5` or `1e-4:1e-2:log`."""


class Statistics(Record):
    """Statistics of the training split.

    Attributes:
        centre: The median of each band, and then of each ratio.
        scale: Their spread: the interquartile range, scaled to a standard deviation.
        ratio_bands: The indices of the bands whose pairs give ratios; see `BandRatios`.
        ratio_floors: Their floors.
        first_day: The earliest day of the season's calendar that has an observation.
        last_day: The latest such day.
        revisit_days: The median interval between an example's dates.
    """

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    ratio_bands: tuple[int, ...] = ()
    ratio_floors: tuple[float, ...] = ()
    first_day: int
    last_day: int
    revisit_days: float


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """What the data determine about a model. Only the `paper` encoding works without `statistics`."""

    bands: tuple[str, ...]
    class_count: int
    calendar: SeasonCalendar
    statistics: Statistics | None = None
    tile_size: int | None = None

    def get_statistics(self) -> Statistics:
        if self.statistics is None:
            raise ValueError("The season encoding needs statistics of the training split.")
        return self.statistics


class TileGeometry(Record):
    """How a model's output depends on the window that it is given.

    Attributes:
        halo: The pixels of context that a window needs on each side.
        spans_tile: Whether every pixel depends on the whole window, which then should have the training tiles' size.
        has_fixed_size: Whether the model accepts only that size.
    """

    halo: int = 0
    spans_tile: bool = False
    has_fixed_size: bool = False


@dataclasses.dataclass(frozen=True)
class ModelDefinition:
    """An entry of the registry, which holds every fact about one model.

    Attributes:
        kind: The kind of example that it takes.
        build: Returns a functional model for a `ModelSpec` and settings, by way of `ModelInputs.build_model`. An
            ensemble adds the output `member_logits` `(batch, members, classes)`, which training uses for `logits`.
        recipes: The settings of each named recipe.
        search_ranges: What `tune` searches under each recipe.
        is_searchable: Whether a setting has an effect, given the settings and the names of the searched ones.
        auxiliary_losses: The weights of further outputs that are logits with a loss of their own.
        get_geometry: Returns the `TileGeometry` under some settings.
        stage_titles: For `explain`: a pattern for the names of the layers that end a stage, and its title.
        microbatch_size: The most parcels that a CPU processes at once. A loop over dates needs many.
        threaded_recipes: The recipes whose operations are large enough for TensorFlow's thread pool on two cores.
        min_agreement_fraction: The fraction of examples on which two runtimes must agree within the tolerance.
    """

    kind: Kind
    build: Callable[[ModelSpec, Any], keras.Model]
    recipes: Mapping[RecipeName, Settings]
    search_ranges: Mapping[RecipeName, SearchRanges] = dataclasses.field(default_factory=dict)
    is_searchable: Callable[[str, Any, set[str]], bool] = lambda name, settings, searched: True
    auxiliary_losses: Mapping[str, float] = dataclasses.field(default_factory=dict)
    get_geometry: Callable[[Any], TileGeometry] = lambda settings: TileGeometry()
    stage_titles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    microbatch_size: int = 128
    threaded_recipes: tuple[RecipeName, ...] = ()
    min_agreement_fraction: float = 1.0
