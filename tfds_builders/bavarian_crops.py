"""The parcels of Rußwurm and Körner (2020), as published on Zenodo."""

import dataclasses
import datetime as dt
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.csv
import tensorflow_datasets as tfds

from mtlcc_keras.core.bands import SENTINEL2_BANDS, find_band_indices
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.input_hash import compute_input_hash
from mtlcc_keras.core.seasons import Season
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.examples import Parcel
from mtlcc_keras.datasets.metadata import DatasetMetadata, DatasetSpec, Split
from mtlcc_keras.tables.series import gather_series
from tfds_builders.archive import Archive, locate_archive
from tfds_builders.builder import PlanBuilder, build_dataset
from tfds_builders.plan import BeamOptions, Plan, Publication
from tfds_builders.splits import partition_items

URL = "https://zenodo.org/record/5707142/files/BavarianCrops.zip"
PUBLICATION = Publication(
    description="Raw Sentinel-2 L1C time series of parcel means from three Bavarian regions, with crop labels.",
    homepage="https://zenodo.org/record/5707142",
    citation=r"""@misc{russwurm2020selfattention,
  author = {Ru{\ss}wurm, Marc and K{\"o}rner, Marco},
  title = {Self-attention for raw optical Satellite Time Series Classification},
  year = {2020}
}""",
)

Scheme = Literal["blocks", "random"]

_PARCELS_PER_JOB = 2000
_SPLIT_LIST_SUFFIXES: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "validation": ("valid",),
    "test": ("test", "eval"),
}


def parse_parcel(content: bytes, source: object) -> tuple[int | None, np.ndarray, np.ndarray]:
    """Return the crop code, `(rows,)` datetime64 dates and `(rows, bands)` values in `SENTINEL2_BANDS` order."""
    table = _read_csv(content, source, {"doa": pa.date32(), "label": pa.float64()})
    codes = table["label"].drop_null().unique().to_pylist()
    if len(codes) > 1:
        raise InputError(f"{source} has the labels {format_list(f'{code:g}' for code in codes)}. Expected one label.")
    column_indices = find_band_indices(SENTINEL2_BANDS, table.column_names, source)
    try:
        values = np.stack(
            [table[column_index].to_numpy().astype(np.float32) for column_index in column_indices], axis=1
        )
    except ValueError as error:
        raise InputError(f"{source} has a band value that is not a number: {error}. Correct or empty it.") from error
    return int(codes[0]) if codes else None, table["doa"].to_numpy(), values


def parse_classmapping(content: bytes, source: object) -> tuple[tuple[CropClass, ...], dict[int, int]]:
    """Return the classes, sorted by id, and the class index of each crop code."""
    columns = {"id": pa.int64(), "nutzcode": pa.int64(), "classname": pa.string()}
    class_names: dict[int, str] = {}
    class_ids: dict[int, int] = {}
    for row in _read_csv(content, source, columns).select(list(columns)).drop_null().to_pylist():
        class_names.setdefault(row["id"], row["classname"] or str(row["id"]))
        if class_ids.setdefault(row["nutzcode"], row["id"]) != row["id"]:
            raise InputError(f"{source} maps the nutzcode {row['nutzcode']} to two ids. Keep one of its lines.")
    if not class_ids:
        raise InputError(f"{source} maps no nutzcode to an id. List the codes below its header.")
    sorted_ids = sorted(class_names)
    classes = tuple(CropClass(id=class_id, name=class_names[class_id]) for class_id in sorted_ids)
    return classes, {code: sorted_ids.index(class_id) for code, class_id in class_ids.items()}


def _read_csv(content: bytes, source: object, required_columns: Mapping[str, pa.DataType]) -> pa.Table:
    expected_format = f"Expected: comma-separated UTF-8 with the columns {format_list(required_columns)}"
    try:
        table = pa.csv.read_csv(
            pa.scalar(content).as_buffer(),  # Arrow's threads must not keep a reference to a Python object.
            pa.csv.ReadOptions(use_threads=False),
            convert_options=pa.csv.ConvertOptions(column_types=required_columns),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{source} cannot be read: {error}\n{expected_format}\nCorrect or remove the file.") from error
    if required_columns.keys() - set(table.column_names):
        raise InputError(f"{source} lacks a column.\n{expected_format}\nFound: {format_list(table.column_names, 30)}")
    return table


@dataclasses.dataclass(frozen=True)
class _ParcelFile:
    id: str
    split: Split
    relative_path: PurePosixPath


def prepare_bavarian_crops(
    source: str | Path | None,
    out: str | Path,
    *,
    regions: Sequence[str] = (),
    scheme: Scheme = "blocks",
    class_count: int | None = None,
    classmapping: str | Path | None = None,
    download: bool = False,
    url: str | None = None,
    overwrite: bool = False,
    beam: BeamOptions | None = None,
) -> DatasetMetadata:
    """Write the BavarianCrops parcels as a dataset.

    Args:
        source: The zip file, or a directory that contains `csv` and `ids` at any depth. With `download`, the
            download directory; None selects the user's cache directory.
        out: The output directory.
        regions: Any of holl, nowa and krum. Defaults to all regions in the source.
        scheme: The published split. `random` has no validation list, so a tenth of train is used.
        class_count: Selects the published mapping to 12 or 23 classes. Defaults to 23.
        classmapping: A custom CSV mapping with the columns id, nutzcode and classname.
        download: Whether to download the archive if it does not exist.
        url: The URL of a mirror. Defaults to Zenodo.
        overwrite: Whether to replace a dataset that was built from other inputs.
        beam: Beam's `PipelineOptions`, to run on Apache Beam. The output is identical.

    Returns:
        The metadata of the dataset.

    Raises:
        InputError: If the archive is missing or corrupt, or `out` contains another dataset and `overwrite` is false.

    Example:
        >>> prepare_bavarian_crops("BavarianCrops.zip", "holl", regions=["holl"], class_count=12)
    """
    if class_count and classmapping:
        raise InputError("`class_count` and `classmapping` are mutually exclusive. Pass one of them.")
    path = locate_archive(None if source is None else Path(source), download, url or URL, PurePosixPath(URL).name)
    mapping_path = None if classmapping is None else Path(classmapping)
    requested_regions = sorted({region.casefold() for region in regions})
    options = {
        "source": "bavarian_crops",
        "regions": requested_regions,
        "scheme": scheme,
        "classes": (class_count, mapping_path),
    }
    input_hash = compute_input_hash([path, mapping_path], options)
    return build_dataset(
        lambda: plan_bavarian_crops(path, requested_regions, scheme, class_count, mapping_path),
        out,
        input_hash,
        overwrite,
        beam,
    )


@dataclasses.dataclass(eq=False)
class BavarianCropsConfig(tfds.core.BuilderConfig):
    """Selects the published split scheme and class mapping."""

    scheme: Scheme = "blocks"
    class_count: int = 23


class BavarianCrops(PlanBuilder):
    """The TFDS builder `bavarian_crops`, with the configs `blocks_23classes` (the default) to `random_12classes`."""

    PUBLICATION = PUBLICATION
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"Put {URL}, or its extracted content, in the manual directory."
    BUILDER_CONFIGS: ClassVar[list[BavarianCropsConfig]] = [
        BavarianCropsConfig(
            name=f"{scheme}_{class_count}classes",
            description=f"All regions, with the split scheme `{scheme}` and the mapping to {class_count} classes.",
            scheme=scheme,
            class_count=class_count,
        )
        for scheme in get_args(Scheme)
        for class_count in (23, 12)
    ]

    def make_plan(self, manual_dir: Path) -> Plan:
        zip_path, config = manual_dir / PurePosixPath(URL).name, self.builder_config
        path = zip_path if zip_path.exists() else manual_dir
        return plan_bavarian_crops(path, (), config.scheme, config.class_count, None)


def plan_bavarian_crops(
    path: Path, regions: Sequence[str], scheme: Scheme, class_count: int | None, mapping_path: Path | None
) -> Plan:
    archive = Archive(path)
    root, region_directories = _find_regions(archive)
    if unknown_regions := set(regions) - region_directories.keys():
        raise InputError(
            f"{path} has no region {format_list(sorted(unknown_regions))}. "
            f"Choose from: {format_list(region_directories)}."
        )
    classes, class_indices = _read_classes(archive, root, class_count, mapping_path)

    notes: Counter[str] = Counter()
    files: dict[str, _ParcelFile] = {}
    for region in regions or region_directories:
        splits = archive.read_split_lists(_find_split_lists(archive, root, region, scheme), "parcels", notes)
        for parcel_id, split in splits.items():
            file = _ParcelFile(parcel_id, split, region_directories[region] / f"{parcel_id}.csv")
            if file.relative_path not in archive.files:
                notes["listed parcels have no file"] += 1
            elif files.setdefault(parcel_id, file) is not file:
                notes["parcels listed in two regions were kept in the first only"] += 1

    year = _infer_year(archive, list(files.values()))
    spec = DatasetSpec(
        source="bavarian_crops",
        kind="parcels",
        bands=SENTINEL2_BANDS,
        classes=classes,
        seasons=(Season(name=str(year), start=dt.date(year, 1, 1), end=dt.date(year, 12, 31)),),
        storage=Storage(dtype="float32"),
        level="L1C",
    )
    partitions = partition_items(list(files.values()), lambda file: file.id, _PARCELS_PER_JOB)
    jobs = [functools.partial(_read_parcels, archive, year, class_indices, partition) for partition in partitions]
    return Plan(spec, jobs, notes, publication=PUBLICATION)


def _read_parcels(
    archive: Archive, year: int, class_indices: Mapping[int, int], files: Sequence[_ParcelFile], notes: Counter[str]
) -> Iterator[tuple[Split, Parcel]]:
    for file in files:
        code, dates, values = parse_parcel(archive.read(file.relative_path), archive.path / file.relative_path)
        if code is not None and code not in class_indices:
            notes["parcels whose code the class mapping lacks were dropped"] += 1
            continue
        is_complete = ~np.isnan(values).any(axis=1) & values.any(axis=1)
        is_used = is_complete & (dates.astype("M8[Y]") == np.datetime64(str(year)))
        notes["rows with an empty band were dropped"] += int((~is_complete).sum())
        notes[f"rows from outside {year} were dropped"] += int((is_complete & ~is_used).sum())
        if code is None or not is_used.any():
            notes["parcels without a label or a complete row were dropped"] += 1
            continue
        values = np.where(values == 0, np.float32("nan"), values)[is_used]
        series = gather_series(np.zeros(len(values), int), 1, dates[is_used], values, notes)
        yield file.split, Parcel(file.id, str(year), file.id, series.dates, (series.values,), class_indices[code])


def _find_regions(archive: Archive) -> tuple[PurePosixPath, dict[str, PurePosixPath]]:
    """Return the parent directory of `csv`, and the directory of each region by lowercase name."""
    parents = sorted({name.parent for name in archive.files if name.suffix == ".csv"})
    region_directories = [directory for directory in parents if directory.parent.name == "csv"]
    roots = sorted({directory.parent.parent for directory in region_directories})
    if len(roots) != 1:
        raise InputError(
            f"Expected one directory with csv/<region>/<id>.csv in {archive.path}, and found: {format_list(roots)}.\n"
            "Pass BavarianCrops.zip, or the directory that contains csv and ids."
        )
    return roots[0], {directory.name.casefold(): directory for directory in region_directories}


def _find_split_lists(archive: Archive, root: PurePosixPath, region: str, scheme: Scheme) -> dict[Split, PurePosixPath]:
    """Return the id list of each split. The older layout has only the block scheme, directly in `ids`."""
    for directory in [root / "ids" / scheme, *([root / "ids"] if scheme == "blocks" else [])]:
        list_paths = {
            split: name
            for split, suffixes in _SPLIT_LIST_SUFFIXES.items()
            for name in (directory / f"{region}_{suffix}.txt" for suffix in reversed(suffixes))
            if name in archive.files
        }
        if "train" in list_paths:
            return list_paths
    existing_names = sorted(name.relative_to(root) for name in archive.files if name.is_relative_to(root / "ids"))
    raise InputError(
        f"{archive.path / root} has no ids/{scheme}/{region}_train.txt. Found: {format_list(existing_names)}\n"
        "Choose another `scheme` or other `regions`."
    )


def _read_classes(
    archive: Archive, root: PurePosixPath, class_count: int | None, mapping_path: Path | None
) -> tuple[tuple[CropClass, ...], dict[int, int]]:
    if mapping_path:
        return parse_classmapping(mapping_path.read_bytes(), mapping_path)
    names = [f"classmapping{class_count}.csv"] if class_count else ["classmapping23.csv", "classmapping.csv"]
    for name in names:
        if root / name in archive.files:
            return parse_classmapping(archive.read(root / name), archive.path / root / name)
    existing_names = sorted(name.name for name in archive.files if name.parent == root)
    raise InputError(
        f"{archive.path / root} has no {names[0]}. Found: {format_list(existing_names)}\nPass a file as `classmapping`."
    )


def _infer_year(archive: Archive, files: Sequence[_ParcelFile]) -> int:
    """Return the year of the median date of the first parcel that has dates."""
    for file in files:
        _, dates, _ = parse_parcel(archive.read(file.relative_path), archive.path / file.relative_path)
        if len(valid_dates := np.sort(dates[~np.isnat(dates)])):
            return valid_dates[len(valid_dates) // 2].item().year
    raise InputError(f"No parcel that {archive.path} lists under ids has a file with rows. Extract the archive again.")
