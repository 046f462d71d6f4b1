"""Writing a plan as a TFDS dataset: to an output directory, or through a TFDS builder."""

import abc
import dataclasses
import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import check_replaceable, stage_output
from mtlcc_keras.core.paths import as_path, copy_tree, is_remote
from mtlcc_keras.datasets.examples import ExampleFormat
from mtlcc_keras.datasets.metadata import METADATA_FILE, SPLITS, DatasetMetadata, Split, SplitSummary, read_metadata
from mtlcc_keras.datasets.reader import list_shards
from tfds_builders.executors import run_locally
from tfds_builders.jobs import Shard
from tfds_builders.plan import BeamOptions, Plan, Publication

TFDS_VERSION = "1.0.0"


def write_dataset(
    plan: Plan, output_directory: Path, input_hash: str | None = None, beam: BeamOptions | None = None
) -> DatasetMetadata:
    """Run the jobs of `plan` locally or on Beam, and write the dataset to the empty, local `output_directory`."""
    if beam is None:
        results = run_locally(plan, output_directory)
    else:
        from tfds_builders.beam_runner import run_on_beam

        results = run_on_beam(plan, output_directory, beam)
    notes = sum((result.notes for result in results), plan.notes)
    shards = {split: [result.shards[split] for result in results if split in result.shards] for split in SPLITS}
    shards = {split: split_shards for split, split_shards in shards.items() if split_shards}
    if empty_splits := [split for split in ("train", "validation") if split not in shards]:
        raise InputError(
            f"The {' or '.join(empty_splits)} split has no labeled example. Provide more labels, or change `split`.\n"
            f"Splits with examples: {format_list(shards)}. "
            f"Dropped: {format_list(f'{count} {note}' for note, count in notes.items() if count)}."
        )
    example_format = ExampleFormat(plan.spec)
    tfds.folder_dataset.write_metadata(
        data_dir=output_directory,
        features=example_format.features,
        supervised_keys=example_format.supervised_keys,
        split_infos=[
            _rename_shards(output_directory, plan.spec.source, split, split_shards)
            for split, split_shards in shards.items()
        ],
        version=TFDS_VERSION,
        check_data=False,
        **(dataclasses.asdict(plan.publication) if plan.publication else {}),
    )
    fingerprint = hashlib.sha256(plan.spec.model_dump_json().encode())
    for split, split_shards in shards.items():
        fingerprint.update(split.encode() + b"".join(shard.digest for shard in split_shards))
    metadata = DatasetMetadata(
        **dict(plan.spec),
        splits={split: _summarize_shards(split_shards) for split, split_shards in shards.items()},
        notes=dict(+notes),
        fingerprint=fingerprint.hexdigest(),
        input_stamp=input_hash,
    )
    metadata.write(output_directory / METADATA_FILE)
    return metadata


def _rename_shards(output_directory: Path, dataset_name: str, split: Split, shards: list[Shard]) -> tfds.core.SplitInfo:
    byte_count = sum((output_directory / shard.file_name).stat().st_size for shard in shards)
    for shard_index, shard in enumerate(shards):
        (output_directory / shard.file_name).rename(
            output_directory / f"{dataset_name}-{split}.tfrecord-{shard_index:05d}-of-{len(shards):05d}"
        )
    return tfds.core.SplitInfo(
        name=split, shard_lengths=[shard.example_counts.total() for shard in shards], num_bytes=byte_count
    )


def _summarize_shards(shards: list[Shard]) -> SplitSummary:
    example_counts = sum((shard.example_counts for shard in shards), Counter[str]())
    return SplitSummary(
        examples=dict(sorted(example_counts.items())),
        labels={
            season: np.sum(
                [shard.label_counts[season] for shard in shards if season in shard.example_counts], 0
            ).tolist()
            for season in sorted(example_counts)
        },
        most_dates=max(shard.max_date_count for shard in shards),
    )


def build_dataset(
    make_plan: Callable[[], Plan],
    out: Path | str,
    input_hash: str | None,
    overwrite: bool,
    beam: BeamOptions | None = None,
) -> DatasetMetadata:
    """Write a dataset to `out`, or return the metadata of the existing one if it has the same `input_hash`."""
    out = as_path(out)
    check_replaceable(out, overwrite=True, marker=METADATA_FILE)
    if not overwrite and (out / METADATA_FILE).is_file():
        existing = read_metadata(out)
        if input_hash is None or existing.input_stamp != input_hash:
            raise InputError(
                f"{out} contains a dataset that was built from other files or options, or by another release. "
                "Choose another `out`, or pass `overwrite=True` to replace it."
            )
        try:
            for split in existing.splits:
                list_shards(out, split)
            return existing
        except InputError:
            overwrite = True  # The inputs are unchanged, so a rebuild restores the corrupt shards.
    with stage_output(out, overwrite, METADATA_FILE) as staging_directory:
        return write_dataset(make_plan(), staging_directory, input_hash, beam)


class PlanBuilder(tfds.core.dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A TFDS builder that writes a plan, for `tfds build` and `tfds.load`.

    The features and supervised keys depend on the bands and tile size of the source, so `info` has them only after
    the dataset is built.
    """

    VERSION = tfds.core.Version(TFDS_VERSION)
    RELEASE_NOTES: ClassVar[dict[str, str]] = {TFDS_VERSION: "Initial release."}
    PUBLICATION: ClassVar[Publication | None] = None

    @abc.abstractmethod
    def make_plan(self, manual_dir: Path) -> Plan:
        """Return the plan for the files in `manual_dir`."""

    def download_and_prepare(self, **kwargs: Any) -> None:
        super().download_and_prepare(**kwargs)
        # `_download_and_prepare` loaded `info` from the temporary directory, without release notes or config.
        self.info.read_from_directory(self.data_path)

    def _info(self) -> tfds.core.DatasetInfo:
        fields = dataclasses.asdict(self.PUBLICATION) if self.PUBLICATION else {"description": self.__doc__}
        return tfds.core.DatasetInfo(builder=self, **fields)

    def _download_and_prepare(
        self, dl_manager: tfds.download.DownloadManager, download_config: tfds.download.DownloadConfig
    ) -> None:
        beam = None
        if download_config.beam_runner is not None or download_config.beam_options is not None:
            from tfds_builders.beam_runner import set_runner

            beam = set_runner(download_config.beam_options, download_config.beam_runner)
        plan, output_directory = self.make_plan(Path(dl_manager.manual_dir)), as_path(str(self.data_path))
        if is_remote(output_directory):
            with tempfile.TemporaryDirectory() as staging_directory:
                write_dataset(plan, Path(staging_directory), beam=beam)
                copy_tree(Path(staging_directory), output_directory)
        else:
            write_dataset(plan, output_directory, beam=beam)
        self.info.read_from_directory(self.data_path)
        dict(self.info.metadata)  # TFDS loads metadata lazily, and is about to rename the directory.
