"""Commands print flags in place of the Python parameters that a message refers to."""

import pytest

from mtlcc_keras import InputError
from tfds_builders import prepare_scenes


@pytest.fixture
def prepare_scenes_with_error(mtlcc, tmp_path, monkeypatch):
    """Return a function that runs `mtlcc prepare scenes` with an error message, and returns the printed message."""

    def run_command(message):
        def raise_error(**_):
            raise InputError(message)

        monkeypatch.setattr("tfds_builders.scenes.builder.prepare_scenes", raise_error)
        output = mtlcc("prepare", "scenes", tmp_path, "--labels", __file__, "--out", tmp_path / "out", fails=True)
        return output.removeprefix("Error: ").rstrip()

    return run_command


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `block_size=80` (or `tile_size`).", "Set --block-size 80 (or --tile-size)."),
        ('Change `kind`, as in `kind="parcels"`.', "Change --as, as in --as parcels."),
        ("Pass `cloud_mask=False`, not `cloud_mask=True`.", "Pass --no-cloud-mask, not --cloud-mask."),
        ("Resume with `overwrite=False`.", "Resume with no --overwrite."),
        ("`source` is empty.", "SCENES is empty."),
        ("Train with `any_level=True`.", "Train with --any-level."),
        ("Run `mtlcc info` on the directory `scl`.", None),
        ("Cannot read /data/`season`/a`seed`.tif or the label '`kind`'.", None),
    ],
)
def test_parameter_is_printed_as_flag(prepare_scenes_with_error, message, expected):
    assert prepare_scenes_with_error(message) == (expected or message)


def test_python_error_names_the_parameter_and_the_command_names_the_flag(mtlcc, tmp_path):
    with pytest.raises(InputError, match='`kind="parcels"`'):
        prepare_scenes(tmp_path, labels=__file__, out=tmp_path / "out", buffer=10)
    arguments = [tmp_path, "--labels", __file__, "--out", tmp_path / "out", "--buffer", 10]
    output = mtlcc("prepare", "scenes", *arguments, fails=True)
    assert "--as parcels" in output and "`" not in output


@pytest.mark.parametrize("file_name", ["a`seed`.csv", "my `seed` list.csv", "`seed`"])
@pytest.mark.parametrize("arguments", [["--out", "{}"], ["--out={}"], ["--out", "./{}"]])
def test_file_name_with_backticks_is_not_changed(mtlcc, tmp_path, monkeypatch, file_name, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file_name).touch()
    output = mtlcc("demo", *(argument.format(file_name) for argument in arguments), fails=True)
    assert f"{file_name} is a file, but the output is a directory. Choose another --out." in output
