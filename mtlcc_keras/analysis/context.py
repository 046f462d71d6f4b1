"""The inputs of an explanation: a run, a sample of a dataset with cloud labels, and its attributions."""

import dataclasses
import functools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np

from mtlcc_keras.analysis.cloud_sensitivity import measure_cloud_sensitivity
from mtlcc_keras.analysis.clouds import CloudRule, read_cloud_mask
from mtlcc_keras.analysis.example_attributions import ExampleAttributions, select_default_examples
from mtlcc_keras.analysis.examples import Sample, find_examples, read_parsed_examples, sample_records
from mtlcc_keras.analysis.probe import Probe
from mtlcc_keras.analysis.result import CloudTest
from mtlcc_keras.analysis.sample_attributions import SampleAttributions, compute_sample_attributions
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.datasets.reader import DatasetReader, Tensors, report_damaged_records
from mtlcc_keras.evaluation.evaluator import Evaluator
from mtlcc_keras.runs.compatibility import list_caveats
from mtlcc_keras.runs.run import Run

_DEFAULT_PARCEL_COUNT = 1000
_DEFAULT_PIXEL_COUNT = 16_384
_MIN_DEFAULT_TILE_COUNT = 6
_SMALL_SAMPLE_THRESHOLDS = {"tiles": 5, "parcels": 30}

CloudSource = CloudRule | Path | str | None
"""A rule, scenes with a scene classification, or None for the default rule if the dataset has its band."""


class ExplanationContext:
    """Reads and validates the examples on construction. The model first runs when `attributions` is accessed.

    Attributes:
        sample: The examples on which statistics are computed.
        cloud_source: A description of the source of the cloud labels, or None if there is none.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        season: str | None,
        sample_size: int | None,
        example_ids: Sequence[str | int] | str,
        clouds: CloudSource,
    ) -> None:
        self.evaluator = evaluator
        metadata = evaluator.metadata
        if isinstance(clouds, CloudRule) and not clouds.is_applicable(metadata.bands):
            raise InputError(
                f"`cloud_rule` requires the band {clouds.band}, but {evaluator.dataset} has "
                f"{format_list(metadata.bands)}. Use one of those bands."
            )
        if clouds is None and CloudRule().is_applicable(metadata.bands):
            clouds = CloudRule()
        self._rule = clouds if isinstance(clouds, CloudRule) else None
        self._reader = _open_reader(evaluator, [self._rule.band] if self._rule else [])
        if sample_size is None and metadata.tile_size:
            sample_size = max(_MIN_DEFAULT_TILE_COUNT, _DEFAULT_PIXEL_COUNT // metadata.tile_size**2)
        with report_damaged_records(evaluator.dataset):
            requested_records = find_examples(self._reader, example_ids, season)
            split_records = read_parsed_examples(self._reader, evaluator.split, season)
            sampled_records = sample_records(split_records, evaluator.size, sample_size or _DEFAULT_PARCEL_COUNT)
        self._records = [*sampled_records, *requested_records]
        examples = self._decode_records(self._records)
        self.cloud_source = f"the rule {self._rule}" if self._rule else None
        if isinstance(clouds, Path | str):
            examples = dataclasses.replace(examples, cloudy=read_cloud_mask(clouds, examples))
            self.cloud_source = "the scene classification"
        self._all_examples, self.sample = examples, examples[: len(sampled_records)]

    @functools.cached_property
    def probe(self) -> Probe:
        return _make_probe(self.evaluator.run)

    @functools.cached_property
    def band_spread(self) -> np.ndarray:
        """The spread of each band in the training data or, for a run without statistics, in the sample."""
        info = self.evaluator.run.info
        if info.statistics:
            return np.array(info.statistics.scale[: len(info.bands)], np.float32)
        return np.ma.masked_invalid(self.sample.reflectance.reshape(-1, len(info.bands))).std(axis=0).filled(1)

    @functools.cached_property
    def attributions(self) -> SampleAttributions:
        attributions = compute_sample_attributions(self.probe, self.sample, self.band_spread)
        if not attributions.valid.any():
            raise self.evaluator.make_empty_split_error()
        return attributions

    def run_cloud_test(self) -> CloudTest | None:
        run = self.evaluator.run

        def compute_control() -> SampleAttributions:
            probe = Probe(build_untrained_model(run.model), stage_titles={})
            return compute_sample_attributions(probe, self.sample, self.band_spread)

        if self.cloud_source is None:
            return None
        return measure_cloud_sensitivity(run, self.sample, self.attributions, self.cloud_source, compute_control)

    @property
    def plotted_indices(self) -> Sequence[int]:
        """The indices of the requested examples, which follow those of the sample, or else of default examples."""
        requested_indices = range(len(self.sample), len(self._all_examples))
        return requested_indices or select_default_examples(self.sample, self.attributions.valid)

    def compute_example_attributions(
        self, other_evaluators: Sequence[Evaluator]
    ) -> Iterator[tuple[ExampleAttributions, dict[str, ExampleAttributions]]]:
        """Yield each plotted example's attributions for this run, and by model name those for the other runs."""
        other_runs = {
            other.run.info.recipe.model: (_make_probe(other.run), _open_reader(other, [])) for other in other_evaluators
        }
        for index in self.plotted_indices:
            other_attributions = {
                name: ExampleAttributions.from_sample(probe, Sample.from_records(reader, [self._records[index]]))
                for name, (probe, reader) in other_runs.items()
            }
            yield ExampleAttributions.from_sample(self.probe, self._all_examples[[index]]), other_attributions

    def list_notes(self, cloud_test: CloudTest | None) -> Iterator[str]:
        evaluator, metadata = self.evaluator, self.evaluator.metadata
        yield from list_caveats(evaluator.run, metadata)
        if evaluator.split in ("train", "all") and evaluator.trained_seasons:
            yield "The run was trained on some of these examples, so confidence and accuracy are overestimated."
        elif len(self.sample) == evaluator.size < _SMALL_SAMPLE_THRESHOLDS[metadata.kind]:
            hint = "" if evaluator.split == "all" else " --split all includes the other splits."
            yield f"The sample has only {len(self.sample)} {metadata.kind}.{hint}"
        if self.cloud_source is None:
            yield (
                f"The cloud test was skipped because the dataset has no band {CloudRule().band}. "
                "Pass --clouds SCENES, or a --cloud-rule for one of its bands."
            )
        elif cloud_test is None:
            yield (
                "The cloud test was skipped because it requires both cloudy and clear observations according to "
                f"{self.cloud_source}." + " The dataset was prepared with --cloud-mask." * metadata.cloud_mask
            )
        elif cloud_test.unknown:
            yield (
                f"{cloud_test.unknown:,} observations are excluded from the cloud test because {cloud_test.source} "
                "does not cover them."
            )

    def _decode_records(self, records: Sequence[Tensors]) -> Sample:
        sample = Sample.from_records(self._reader, records)
        if self._rule is None:
            return sample
        cloudy = self._rule.classify_values(sample.reflectance[..., -1])
        return dataclasses.replace(sample, reflectance=sample.reflectance[..., :-1], cloudy=cloudy)


def build_untrained_model(model: keras.Model) -> keras.Model:
    """Return the same architecture and input scaling with deterministic random weights."""
    random_state = random.getstate()
    random.seed(0)  # Keras seeds its initializers from Python's generator.
    try:
        untrained_model = type(model).from_config(model.get_config())
    finally:
        random.setstate(random_state)
    for layer, untrained_layer in zip(model.layers, untrained_model.layers, strict=True):
        if isinstance(layer, keras.layers.Normalization):  # Its adapted statistics are weights, not configuration.
            untrained_layer.set_weights(layer.get_weights())
            untrained_layer.finalize_state()
    return untrained_model


def _make_probe(run: Run) -> Probe:
    return Probe(run.model, run.info.recipe.definition.stage_titles)


def _open_reader(evaluator: Evaluator, extra_bands: Sequence[str]) -> DatasetReader:
    info = evaluator.run.info
    bands = [*info.bands, *extra_bands]
    return DatasetReader(evaluator.dataset, evaluator.metadata, bands, evaluator.classes, info.calendar)
