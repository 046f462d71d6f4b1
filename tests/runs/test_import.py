"""What `import` does with directories that are not as the original wrote them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from mtlcc_keras import load_run
from mtlcc_keras.runs.tf1_import import read_original

REFERENCE = Path(__file__).parents[1] / "reference"
CLASSES = REFERENCE / "ijgi18/classes.txt"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(REFERENCE / "checkpoints/gru_uni_relu_k5", tmp_path / "model")


def test_unstated_settings_warn_and_can_be_passed(mtlcc, directory, tmp_path):
    (directory / "params.ini").unlink()
    (directory / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt-32"\n')
    output = mtlcc("import", directory, "--classes", CLASSES, "--activation", "relu", "--out", tmp_path / "run")
    assert "using 48" in output
    assert "leaky_relu" not in output
    assert load_run(tmp_path / "run").info.recipe.settings.activation == "relu"


def test_unused_compression_is_not_imported(directory):
    variables = read_original(directory).variables | {"convrnn1/comp/conv3d/kernel": np.ones((1, 1, 1, 15, 4), "f")}
    tf.raw_ops.SaveV2(
        prefix=str(directory / "model.ckpt-100"),
        tensor_names=list(variables),
        shape_and_slices=[""] * len(variables),
        tensors=[tf.constant(value) for value in variables.values()],
    )
    newest = read_original(directory)
    assert "convrnn1/comp/conv3d/kernel" in newest.variables
    assert newest.settings["compression_filters"] == 0


def test_invalid_input_error_names_the_cause(mtlcc, directory, tmp_path):
    def get_error_message(classes):
        return mtlcc("import", directory, "--classes", classes, "--out", tmp_path / "run", fails=True)

    (tmp_path / "few.txt").write_text("0|unknown\n1|wheat\n")
    assert "has 17" in get_error_message(tmp_path / "few.txt")
    (directory / "model.ckpt-32.data-00000-of-00001").write_bytes(b"cut off")
    assert "damaged" in get_error_message(CLASSES)
    (directory / "model.ckpt-32.index").unlink()
    assert "holds no checkpoint" in get_error_message(CLASSES)
    assert not (tmp_path / "run").exists()
