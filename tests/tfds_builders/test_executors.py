"""Jobs on Beam and in worker processes, and remote outputs. Beam runs in this process, so it opens no port."""

import functools
import shutil
import sys
import zipfile

import apache_beam
import pandas as pd
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability import prism_runner

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.datasets.metadata import read_metadata
from tests.helpers.field_files import make_checkerboard, write_polygons
from tests.helpers.scene_files import make_season, write_stacks
from tests.tfds_builders.test_bavarian_crops import source  # noqa: F401 (a fixture)
from tfds_builders import beam_runner, executors, ijgi18, worker
from tfds_builders.ijgi18 import Ijgi18, prepare_ijgi18
from tfds_builders.scenes import tiles


@pytest.fixture(autouse=True)
def configure_small_jobs_and_forbid_prism(monkeypatch):
    monkeypatch.setattr(prism_runner, "PrismRunner", lambda: pytest.fail("Beam would download Prism"))
    monkeypatch.setattr(ijgi18, "_TILES_PER_JOB", 4)
    monkeypatch.setattr(tiles, "JOB_WINDOW", 32)
    monkeypatch.setattr("mtlcc_keras.tables.table.BUCKET_ROWS", 30)


@pytest.fixture
def beam_job_indices(monkeypatch):
    """The indices of the jobs whose results were collected from Beam."""
    job_indices, collect = [], beam_runner.collect_job_result
    monkeypatch.setattr(
        beam_runner, "collect_job_result", lambda *arguments: job_indices.append(arguments[1]) or collect(*arguments)
    )
    return job_indices


@pytest.fixture
def arguments(request, reference_dir, tmp_path):
    if request.param == "ijgi18":
        return ["ijgi18", reference_dir / "ijgi18"]
    if request.param == "bavarian-crops":
        return ["bavarian-crops", shutil.make_archive(tmp_path / "all", "zip", request.getfixturevalue("source"))]
    if request.param == "table":
        rows = [
            {
                "id": index,
                "date": f"{year}-{month:02d}-05",
                "B04": 500 + index,
                "B08": 3000 + month,
                "label": index % 2 + 1,
            }
            for index in range(12)
            for year in (2018, 2019)
            for month in range(3, 10)
        ]
        pd.DataFrame(rows).to_csv(tmp_path / "table.csv", index=False)
        return ["table", tmp_path / "table.csv"]
    shapes, labels, _ = make_checkerboard(48)
    scenes = write_stacks(make_season(48, bands=("B02", "B08")), tmp_path / "images")
    return [
        "scenes",
        scenes,
        "--labels",
        write_polygons(tmp_path / "f.gpkg", shapes, crop=labels),
        "--as",
        request.param,
    ]


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("arguments", ["ijgi18", "bavarian-crops", "table", "tiles", "parcels"], indirect=True)
def test_beam_and_local_builds_are_identical(mtlcc, arguments, beam_job_indices, tmp_path):
    mtlcc("prepare", *arguments, "--out", tmp_path / "local")
    assert not beam_job_indices
    mtlcc("prepare", *arguments, "--out", tmp_path / "beam", "--beam")
    assert beam_job_indices
    assert read_file_contents(tmp_path / "beam") == read_file_contents(tmp_path / "local")


def test_staging_and_output_directories_can_be_remote(mtlcc, reference_dir, beam_job_indices, tmp_path):
    local_metadata = prepare_ijgi18(reference_dir / "ijgi18", tmp_path / "local")
    command = ["prepare", "ijgi18", reference_dir / "ijgi18", "--out", "ram://prepared/tiles"]
    mtlcc(*command, "--beam-option", "temp_location=ram://exchange/beam", "--beam-option", "runner=DirectRunner")
    assert beam_job_indices == [0, 1, 2, 3, 4]
    assert read_file_contents(as_path("ram://prepared/tiles")) == read_file_contents(tmp_path / "local")
    assert not list(as_path("ram://exchange/beam").glob("*"))
    assert prepare_ijgi18(reference_dir / "ijgi18", "ram://prepared/tiles") == local_metadata
    assert "--overwrite" in mtlcc(*command, "--fold", 1, fails=True)
    mtlcc(*command, "--fold", 1, "--overwrite")
    assert read_metadata(as_path("ram://prepared/tiles")).fingerprint != local_metadata.fingerprint


@pytest.mark.parametrize(
    "config", [{"beam_options": PipelineOptions([])}, {"beam_runner": apache_beam.runners.DirectRunner()}]
)
def test_tfds_beam_settings_are_forwarded(config, reference_dir, beam_job_indices, tmp_path):
    builder = Ijgi18(data_dir=tmp_path)
    download_config = tfds.download.DownloadConfig(
        manual_dir=reference_dir / "ijgi18", try_download_gcs=False, **config
    )
    builder.download_and_prepare(download_config=download_config)
    assert (len(beam_job_indices), builder.info.splits["train"].num_examples) == (5, 10)


def test_repeated_job_is_counted_once(reference_dir, tmp_path, monkeypatch):
    prepare = functools.partial(prepare_ijgi18, reference_dir / "ijgi18")
    monkeypatch.setattr(
        beam_runner, "run_staged_job", lambda *job: [worker.run_staged_job(*job), worker.run_staged_job(*job)]
    )
    assert prepare(tmp_path / "beam", beam=PipelineOptions([])) == prepare(tmp_path / "local")


def test_input_error_of_a_worker_is_propagated(reference_dir, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiles.zip", "w") as zip_file:
        for path in filter(lambda path: path.is_file(), (reference_dir / "ijgi18").rglob("*")):
            name = path.relative_to(reference_dir).as_posix()
            zip_file.writestr(name, b"truncated" if name.endswith("data17/117.tfrecord.gz") else path.read_bytes())
    with pytest.raises(InputError, match=r"data17/117\.tfrecord\.gz is not a valid MTLCC tile"):
        prepare_ijgi18(tmp_path / "tiles.zip", tmp_path / "out", beam=PipelineOptions([]))
    assert [path.name for path in tmp_path.iterdir()] == ["tiles.zip"]


def test_unknown_runner_and_missing_beam_are_input_errors(mtlcc, reference_dir, tmp_path, monkeypatch):
    command = ["prepare", "ijgi18", reference_dir / "ijgi18", "--out", tmp_path / "out"]
    assert "Correct --beam-option" in mtlcc(*command, "--beam-option", "runner=Nowhere", fails=True)
    monkeypatch.delitem(sys.modules, "tfds_builders.beam_runner")
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    assert '".[beam]"' in mtlcc(*command, "--beam", fails=True)
    mtlcc(*command)


def test_worker_processes_write_identical_files_without_logging(reference_dir, tmp_path, monkeypatch, capfd):
    prepare_ijgi18(reference_dir / "ijgi18", tmp_path / "threads")
    monkeypatch.setattr(executors, "choose_process_count", lambda *_: 2)
    monkeypatch.setattr(executors, "run_job", lambda *_, **__: pytest.fail("A job ran in the parent process"))
    capfd.readouterr()
    prepare_ijgi18(reference_dir / "ijgi18", tmp_path / "processes")
    assert read_file_contents(tmp_path / "processes") == read_file_contents(tmp_path / "threads")
    assert "tensorflow" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize(
    ("core_count", "job_count", "memory_gib", "expected"),
    [(64, 31, 256, 0), (64, 32, 256, 4), (3, 256, 256, 0), (16, 256, 256, 16), (16, 256, 12, 7), (16, 256, 1, 0)],
)
def test_process_count_is_limited_by_cores_jobs_and_memory(core_count, job_count, memory_gib, expected):
    assert executors.choose_process_count(core_count, job_count, memory_gib * 2**30) == expected


def test_missing_staging_directory_error_names_temp_location(tmp_path):
    with pytest.raises(InputError, match="temp_location"):
        worker.run_staged_job(0, str(tmp_path / "unmounted"))
