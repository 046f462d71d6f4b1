"""Remote paths, on TensorFlow's in-memory file system."""

import os
import pickle
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from etils import epath

from mtlcc_keras import InputError
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path, copy_tree, open_local_copy, remove_path


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return as_path(f"ram://{uuid.uuid4().hex}")


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/a b/[1]", "ram://bucket/run", "hdfs:///data/run"])
def test_path_operations_preserve_the_url(url):
    path = as_path(f"{url}/")
    assert isinstance(path, epath.Path)
    for equal_path in (path.resolve(), path.absolute(), (path / "a").parent, pickle.loads(pickle.dumps(path))):
        assert (str(equal_path), equal_path) == (url, as_path(path))
    assert (f"{path / 'a/b.json'}", path.name) == (f"{url}/a/b.json", url.rpartition("/")[2])


@pytest.mark.parametrize("convert", [Path, os.fspath])
def test_local_file_operation_on_a_remote_path_fails(bucket, tmp_path, convert):
    with pytest.raises(NotADirectoryError):
        Path(convert(bucket / "run")).mkdir(parents=True)
    assert not any(tmp_path.iterdir())


def test_error_about_the_local_form_of_a_url_omits_credentials():
    assert "SECRET" not in str(InputError(f"{Path(as_path('https://user:SECRET@host/a.zip?sig=SECRET'))} is missing."))


def test_url_converted_to_a_local_path_is_rejected_as_output(bucket, tmp_path):
    with pytest.raises(InputError, match=f"URL {bucket}/map.tif"), stage_output(Path(f"{bucket}/map.tif"), True):
        pass
    assert not any(tmp_path.iterdir())


def test_copy_tree_merges_directories_in_every_direction(bucket, tmp_path):
    for name, text in {
        "source/a.txt": "new",
        "source/b/c.txt": "nested",
        "target/a.txt": "old",
        "target/d": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    copy_tree(tmp_path / "source", tmp_path / "new/local")
    copy_tree(tmp_path / "new/local", bucket / "[1]")
    assert [path.name for path in (bucket / "[1]").glob("*.txt")] == ["a.txt"]
    copy_tree(bucket / "[1]", bucket / "new/copy")
    copy_tree(bucket / "new/copy", target := tmp_path / "target")
    contents = {str(path.relative_to(target)): path.read_text() for path in target.rglob("*") if path.is_file()}
    assert contents == {"a.txt": "new", "b/c.txt": "nested", "d": ""}


def test_remote_file_is_opened_locally_and_removed(bucket):
    (bucket / "run").mkdir(parents=True)
    for name in "ab":
        (bucket / "run" / name).write_text(name)
    with open_local_copy(bucket / "run/a") as local_path:
        assert local_path.read_text() == "a"
    assert not local_path.exists()
    for path in (bucket / "run/a", bucket / "run", bucket / "missing"):
        remove_path(path)
        assert not path.exists()


@pytest.mark.parametrize(
    "operation",
    [
        lambda path: path.exists(),
        lambda path: path.read_bytes(),
        lambda path: path.iterdir(),
        lambda path: copy_tree(Path(__file__), path),
        remove_path,
    ],
)
def test_tensorflow_errors_are_os_errors(operation):
    with pytest.raises(OSError, match="cannot access unregistered://bucket/run"):
        operation(as_path("unregistered://bucket/run"))


def test_local_paths_and_the_command_line_import_neither_tensorflow_nor_epath(tmp_path):
    script = """
import sys
import mtlcc_keras.cli.main
from mtlcc_keras.core.paths import as_path, copy_tree, remove_path

copy_tree(as_path(sys.argv[1]), as_path(sys.argv[2]))
remove_path(as_path(sys.argv[2]))
assert not {"tensorflow", "etils.epath"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, __file__, tmp_path / "copy"], check=True)
