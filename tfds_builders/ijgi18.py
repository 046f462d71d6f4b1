"""The tiles of Rußwurm and Körner (2018), as published on Zenodo."""

import configparser
import csv
import dataclasses
import datetime as dt
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np
import tensorflow_datasets as tfds

from mtlcc_keras.core.bands import MTLCC_BANDS
from mtlcc_keras.core.classes import UNLABELED, read_classes_txt
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.input_hash import compute_input_hash
from mtlcc_keras.core.seasons import Season
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.examples import Tile
from mtlcc_keras.datasets.metadata import DatasetMetadata, DatasetSpec, Split
from tfds_builders.archive import Archive, locate_archive
from tfds_builders.builder import PlanBuilder, build_dataset
from tfds_builders.ijgi18_record import BAND_FACTORS, parse_record
from tfds_builders.plan import BeamOptions, Plan, Publication
from tfds_builders.splits import partition_items

URL = "https://zenodo.org/record/5712933/files/data_IJGI18.zip"
PUBLICATION = Publication(
    description=(
        "Sentinel-2 L1C time series north of Munich in 2016 and 2017, as tiles with a crop label for each pixel."
    ),
    homepage="https://zenodo.org/record/5712933",
    citation=r"""@misc{russwurm2018multitemporal,
  author = {Ru{\ss}wurm, Marc and K{\"o}rner, Marco},
  title = {Multi-Temporal Land Cover Classification with Sequential Recurrent Encoders},
  year = {2018}
}""",
)

_TILES_PER_JOB = 64
_NO_GEOREFERENCE = ("", (0.0, 1.0, 0.0, 0.0, 0.0, -1.0))
_Georeference = tuple[str, tuple[float, ...]]


@dataclasses.dataclass(frozen=True)
class _TileFile:
    id: str
    season: str
    split: Split
    relative_path: PurePosixPath
    georeference: _Georeference


def prepare_ijgi18(
    source: str | Path | None,
    out: str | Path,
    *,
    fold: int = 0,
    tile_size: int | None = None,
    download: bool = False,
    url: str | None = None,
    overwrite: bool = False,
    beam: BeamOptions | None = None,
) -> DatasetMetadata:
    """Write the MTLCC tiles of all seasons as a dataset.

    Args:
        source: The zip file, or a directory that contains `dataset.ini` at any depth. With `download`, the download
            directory; None selects the user's cache directory.
        out: The output directory.
        fold: The index of the published partition into train and validation.
        tile_size: The tile size in pixels, if the source has several. Defaults to the smallest.
        download: Whether to download the archive if it does not exist.
        url: The URL of a mirror. Defaults to Zenodo.
        overwrite: Whether to replace a dataset that was built from other inputs.
        beam: Beam's `PipelineOptions`, to run on Apache Beam. The output is identical.

    Returns:
        The metadata of the dataset.

    Raises:
        InputError: If the archive is missing or corrupt, or `out` contains another dataset and `overwrite` is false.

    Example:
        >>> prepare_ijgi18("data_IJGI18.zip", "munich", tile_size=24, fold=0)
    """
    path = locate_archive(None if source is None else Path(source), download, url or URL, PurePosixPath(URL).name)
    input_hash = compute_input_hash([path], {"source": "ijgi18", "fold": fold, "tile_size": tile_size})
    return build_dataset(lambda: plan_ijgi18(path, fold, tile_size), out, input_hash, overwrite, beam)


@dataclasses.dataclass(eq=False)
class Ijgi18Config(tfds.core.BuilderConfig):
    """Selects the tile size in pixels and the published partition into train and validation."""

    tile_size: int = 24
    fold: int = 0


class Ijgi18(PlanBuilder):
    """The TFDS builder `ijgi18`, with the configs `24px_fold0` (the default) to `48px_fold9`."""

    PUBLICATION = PUBLICATION
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"Put {URL}, or its extracted content, in the manual directory."
    BUILDER_CONFIGS: ClassVar[list[Ijgi18Config]] = [
        Ijgi18Config(
            name=f"{tile_size}px_fold{fold}",
            description=f"Tiles of {tile_size} x {tile_size} px, with the train and validation lists of fold {fold}.",
            tile_size=tile_size,
            fold=fold,
        )
        for tile_size in (24, 48)
        for fold in range(10)
    ]

    def make_plan(self, manual_dir: Path) -> Plan:
        zip_path, config = manual_dir / PurePosixPath(URL).name, self.builder_config
        return plan_ijgi18(zip_path if zip_path.exists() else manual_dir, config.fold, config.tile_size)


def plan_ijgi18(path: Path, fold: int = 0, tile_size: int | None = None) -> Plan:
    archive = Archive(path)
    root = _find_root(archive, tile_size)
    notes: Counter[str] = Counter()
    splits = archive.read_split_lists(_find_split_lists(archive, root, fold), "tiles", notes)
    georeferences = _read_georeferences(archive, root / "geotransforms.csv")

    seasons, files = [], []
    for season, section in _read_ini(archive, root).items():
        data_directory = root / section["datadir"]
        listed_files = [
            _TileFile(
                tile_id,
                season,
                split,
                data_directory / f"{tile_id}.tfrecord.gz",
                georeferences.get(tile_id, _NO_GEOREFERENCE),
            )
            for tile_id, split in splits.items()
        ]
        existing_files = [file for file in listed_files if file.relative_path in archive.files]
        notes[f"listed tiles have no file in {season}"] += len(listed_files) - len(existing_files)
        if existing_files:
            seasons.append(Season(name=season, start=dt.date(int(season), 1, 1), end=dt.date(int(season), 12, 31)))
            files += existing_files
    if not files:
        raise InputError(
            f"None of the {len(splits)} tiles listed in {path / root / 'tileids'} has a file. "
            "Expected <id>.tfrecord.gz in the directories that dataset.ini names as datadir."
        )
    notes["tiles have no geotransform and are not georeferenced"] += sum(
        file.georeference is _NO_GEOREFERENCE for file in files
    )

    spec = DatasetSpec(
        source="ijgi18",
        kind="tiles",
        bands=MTLCC_BANDS,
        band_factors=BAND_FACTORS,
        classes=read_classes_txt(archive.read_text(root / "classes.txt"), path / root / "classes.txt"),
        seasons=tuple(seasons),
        storage=Storage(dtype="uint16"),
        level="L1C",
        resampling="tf1",
        tile_size=len(parse_record(archive.read(files[0].relative_path), path / files[0].relative_path).label),
        pixel_size=10,
    )
    partitions = partition_items(files, lambda file: f"{file.season}/{file.id}", _TILES_PER_JOB)
    jobs = [functools.partial(_read_tiles, archive, spec, partition) for partition in partitions]
    return Plan(spec, jobs, notes, publication=PUBLICATION)


def _read_tiles(
    archive: Archive, spec: DatasetSpec, files: Sequence[_TileFile], notes: Counter[str]
) -> Iterator[tuple[Split, Tile]]:
    # Freeing this block raises glibc's mmap threshold, so that each tile reuses heap memory instead of new pages.
    np.empty(30 * 2**20, np.uint8)
    class_indices = {crop.id: index for index, crop in enumerate(spec.classes)}
    for file in files:
        record = parse_record(archive.read(file.relative_path), archive.path / file.relative_path)
        if len(record.label) != spec.tile_size:
            raise InputError(
                f"{archive.path / file.relative_path} is {len(record.label)} px wide, and other tiles are "
                f"{spec.tile_size} px. Keep each tile size in a separate directory."
            )
        if not len(record.dates):
            notes["tiles without a date were dropped"] += 1
            continue
        ids, inverse = np.unique(record.label, return_inverse=True)
        label = np.array([class_indices.get(code, UNLABELED) for code in ids.tolist()], np.int16)[inverse]
        is_unknown = label == UNLABELED
        is_unobserved = ~record.compute_observed_mask() & ~is_unknown
        label[is_unobserved] = UNLABELED
        notes["pixels of the unknown class, or with an id that classes.txt lacks, are unlabeled"] += int(
            is_unknown.sum()
        )
        notes["pixels that were never observed are unlabeled"] += int(is_unobserved.sum())
        notes["values above 65535 are missing"] += record.overflow_count
        yield (
            file.split,
            Tile(file.id, file.season, file.id, record.dates, record.reflectance, label, *file.georeference),
        )


def _find_root(archive: Archive, tile_size: int | None) -> PurePosixPath:
    """Return the directory of the `dataset.ini` for `tile_size`. Demo copies have the lowest priority."""
    tile_sizes = {
        name.parent: int(next(iter(_read_ini(archive, name.parent).values()))["pix10"])
        for name in sorted(name for name in archive.files if name.name == "dataset.ini")
    }
    if not tile_sizes:
        raise InputError(
            f"{archive.path} has no dataset.ini. Found: "
            f"{format_list(sorted({name.parts[0] for name in archive.files}))}\n"
            "Pass data_IJGI18.zip, or a directory such as data_IJGI18/datasets/full/240."
        )
    ranks = {root: ("demo" in root.parts, size) for root, size in tile_sizes.items() if tile_size in (None, size)}
    candidates = [root for root, rank in ranks.items() if rank == min(ranks.values())]
    if len(candidates) != 1:
        raise InputError(
            f"Expected one dataset{f' of {tile_size} px' if tile_size else ''} in {archive.path}.\n"
            f"Found: {format_list(f'{root} ({size} px)' for root, size in tile_sizes.items())}\n"
            "Pass the directory of one of them, or select it with `tile_size` or the TFDS config."
        )
    return candidates[0]


def _read_ini(archive: Archive, root: PurePosixPath) -> dict[str, configparser.SectionProxy]:
    parser = configparser.ConfigParser(interpolation=None)
    expected_format = "Expected a section for each year, such as [2016], with datadir and pix10."
    try:
        parser.read_string(archive.read_text(root / "dataset.ini"))
    except configparser.Error as error:
        raise InputError(f"{archive.path / root / 'dataset.ini'} cannot be read: {error}\n{expected_format}") from error
    sections = {name: parser[name] for name in parser.sections()}
    if not sections or not all(
        len(name) == 4 and name.isdecimal() and "datadir" in section and section.get("pix10", "").isdecimal()
        for name, section in sections.items()
    ):
        section_summary = format_list(f"[{name}] with {format_list(section)}" for name, section in sections.items())
        raise InputError(
            f"{archive.path / root / 'dataset.ini'} has the sections: {section_summary}.\n{expected_format}"
        )
    return sections


def _find_split_lists(archive: Archive, root: PurePosixPath, fold: int) -> dict[Split, PurePosixPath]:
    names: dict[Split, str] = {"train": f"train_fold{fold}", "validation": f"test_fold{fold}", "test": "eval"}
    list_paths = {split: root / "tileids" / f"{name}.tileids" for split, name in names.items()}
    if list_paths["train"] not in archive.files:
        existing_names = sorted(name.name for name in archive.files if name.parent == root / "tileids")
        raise InputError(
            f"{archive.path / list_paths['train']} is missing. Found: {format_list(existing_names)}\n"
            "Choose another `fold`."
        )
    return list_paths


def _read_georeferences(archive: Archive, relative_path: PurePosixPath) -> dict[str, _Georeference]:
    georeferences: dict[str, _Georeference] = {}
    for line_number, row in enumerate(
        csv.reader(archive.read_text(relative_path).splitlines() if relative_path in archive.files else []), start=1
    ):
        if not "".join(row).strip():
            continue
        try:
            tile_id, left, width, row_skew, top, column_skew, height, epsg_code = map(float, row)
            georeferences[str(int(tile_id))] = (
                f"EPSG:{int(epsg_code)}",
                (left, width, row_skew, top, column_skew, height),
            )
        except ValueError:
            raise InputError(
                f"{archive.path / relative_path}, line {line_number}: expected the 8 numbers "
                f"`id,xmin,10,0,ymax,0,-10,EPSG code`, found {','.join(row)!r}. Correct or remove the line."
            ) from None
    return georeferences
