from pathlib import Path

import pytest

from mtlcc_keras import InputError
from mtlcc_keras.core.outputs import stage_output


def write_output(out, text, overwrite=False, fail=False):
    with stage_output(out, overwrite, "marker") as staging_path:
        (staging_path / "marker").write_text(text)
        (staging_path / text).touch()
        if fail:
            raise KeyboardInterrupt


def list_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != ".mtlcc")


def test_output_is_replaced_atomically_and_only_with_overwrite(tmp_path):
    out = tmp_path / "out"
    write_output(out, "first")
    with pytest.raises(InputError, match="`overwrite=True`"):
        write_output(out, "second")
    with pytest.raises(KeyboardInterrupt):
        write_output(out, "second", overwrite=True, fail=True)
    assert list_names(out) == ["first", "marker"]
    write_output(out, "second", overwrite=True)
    assert (list_names(tmp_path), list_names(out)) == (["out"], ["marker", "second"])


def test_directory_without_manifest_is_not_replaced(tmp_path):
    (tmp_path / "marker").write_text("user content")
    with pytest.raises(InputError, match="not an output of this command"):
        write_output(tmp_path, "new", overwrite=True)
    assert (tmp_path / "marker").read_text() == "user content"


def test_overwrite_preserves_user_files(tmp_path):
    write_output(tmp_path, "first")
    (tmp_path / "notes").touch()
    write_output(tmp_path, "second", overwrite=True)
    with pytest.raises(InputError, match="contains notes, which mtlcc did not write"):
        write_output(tmp_path, "notes", overwrite=True)
    assert list_names(tmp_path) == ["marker", "notes", "second"]


def test_staging_files_of_an_interrupted_job_are_deleted(tmp_path):
    (tmp_path / ".out.partial/new/out").mkdir(parents=True)
    (tmp_path / ".out.partial/new/out/stale").touch()
    write_output(tmp_path / "out", "new")
    assert (list_names(tmp_path), list_names(tmp_path / "out")) == (["out"], ["marker", "new"])


def test_concurrent_write_to_one_output_is_rejected(tmp_path):
    with stage_output(tmp_path / "out", False, "marker") as staging_path:
        with pytest.raises(InputError, match="Another job"):
            write_output(tmp_path / "out", "second")
        (staging_path / "marker").touch()
    assert list_names(tmp_path / "out") == ["marker"]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_output_that_is_an_input_is_rejected_with_overwrite(tmp_path, link):
    source, alias = tmp_path / "series.csv", tmp_path / "alias.csv"
    source.write_text("input")
    link(alias, source)
    for out, inputs in [(source, [None, str(source)]), (alias, [source]), (source, [alias])]:
        with (
            pytest.raises(InputError, match="would replace the input"),
            stage_output(out, True, inputs=inputs) as staging_path,
        ):
            staging_path.write_text("output")
    assert source.read_text() == "input"


def test_input_in_output_directory_is_rejected_only_if_it_would_be_replaced(tmp_path):
    def write_report(inputs):
        with stage_output(tmp_path, True, "report.json", inputs=inputs) as staging_path:
            (staging_path / "report.json").write_text("{}")
            (staging_path / "tiles").mkdir()
            (staging_path / "tiles" / "a.tif").write_text("tile")

    write_report([])
    (tmp_path / "labels.csv").write_text("input")
    write_report([tmp_path / "labels.csv", "https://127.0.0.1/a.tif"])
    for source in (tmp_path, tmp_path / "tiles", tmp_path / "tiles" / "a.tif"):
        with pytest.raises(InputError, match="would replace the input"):
            write_report([source])


def write_tree(out, file_names, reserved_entries=()):
    with stage_output(out, True, "marker", reserved_entries) as staging_path:
        create_files(staging_path, ["marker", *file_names], "output")


def create_files(directory, file_names, text):
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name not in (".mtlcc", "marker"))
    return {str(path.relative_to(directory)): path.read_text() for path in files}


def test_user_files_at_any_depth_are_preserved(tmp_path):
    write_tree(tmp_path, ["figures/old.png", "tiles/2020/a.tif", "arrays/a.npz"], reserved_entries=["logs/events.*"])
    create_files(tmp_path, ["logs/events.1"], "output")
    user_files = ["figures/notes.txt", "tiles/2020/b.tif", "logs/notes.txt", ".partial/a", ".partial-download/a"]
    create_files(tmp_path, user_files, "user")
    write_tree(tmp_path, ["figures/new.png"])
    assert read_tree(tmp_path) == dict.fromkeys(user_files, "user") | {"figures/new.png": "output"}
    assert not (tmp_path / "arrays").exists()


@pytest.mark.parametrize("name", ["figures/notes.txt", "figures/notes.txt/a.png", "figures"])
def test_conflict_with_a_nested_user_file_is_rejected(tmp_path, name):
    write_tree(tmp_path, ["figures/old.png"])
    create_files(tmp_path, ["figures/notes.txt"], "user")
    with pytest.raises(InputError, match=r"contains figures/notes\.txt"):
        write_tree(tmp_path, [name])
    assert read_tree(tmp_path) == {"figures/old.png": "output", "figures/notes.txt": "user"}


def test_output_with_a_top_level_manifest_is_replaced_without_deleting_user_files(tmp_path):
    create_files(tmp_path, ["marker", "old.csv", "figures/a.png", "figures/notes.txt", "logs/events.1"], "earlier")
    (tmp_path / ".mtlcc").write_text("marker\nfigures\nlogs\nold.csv")
    with pytest.warns(UserWarning, match=r"still contains figures/notes\.txt\."):
        write_tree(tmp_path, ["figures/a.png"], reserved_entries=["logs/events.*"])
    assert read_tree(tmp_path) == {"figures/a.png": "output", "figures/notes.txt": "earlier"}
