"""Importing a TensorFlow 1 model directory of the original as a run."""

import configparser
import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtlcc_keras.core.bands import MTLCC_BANDS
from mtlcc_keras.core.classes import read_classes_txt
from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import stage_output
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.layers.conv_rnn import ConvGRUCell
from mtlcc_keras.models.mtlcc import ConvGRUSettings
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.runs.files import RUN_FILE
from mtlcc_keras.runs.history import write_history
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.model_file import write_model
from mtlcc_keras.runs.run import Run, load_run

_PUBLISHED_TILE_SIZE = 48
_OPTIMIZER_FLAGS = {"learning_rate": "learning_rate", "beta1": "beta_1", "beta2": "beta_2", "epsilon": "epsilon"}


@dataclasses.dataclass(frozen=True)
class OriginalModel:
    """`assumed` names the settings that no file stated."""

    variables: dict[str, np.ndarray]
    model: str
    settings: dict[str, Any]
    tile_size: int
    assumed: dict[str, object]


def get_cell_scope(layer: int, model: str, bidirectional: bool) -> str:
    direction = "bidirectional_rnn/fw" if bidirectional else "rnn"
    return f"convrnn{layer}/{direction}/conv_{model.removeprefix('conv')}_cell"


def read_original(directory: Path) -> OriginalModel:
    """Read a model. The shapes give all but the activation and the tile size, which `params.ini` or the graph give."""
    variables = _read_variables(directory)
    cells = [match for name in variables if (match := re.match(r"convrnn(\d+)/(\w+)/.*conv_(gru|lstm)_cell/", name))]
    if not cells or "class/conv2d/kernel" not in variables:
        raise InputError(
            f"{directory} holds no MTLCC model.\nExpected: variables under convrnn1/ and class/\n"
            f"Found: {format_list(sorted(variables), 5)}"
        )
    model, bidirectional = f"conv{cells[0][3]}", cells[0][2] == "bidirectional_rnn"
    scope = get_cell_scope(1, model, bidirectional)
    kernel = variables[f"{scope}/gates/kernel" if model == "convgru" else f"{scope}/kernel"]
    # With one direction the original makes the compression's variables and then feeds the cell around them.
    compression = variables.get("convrnn1/comp/conv3d/kernel") if bidirectional else None
    peephole = variables.get(f"{scope}/W_ci")
    flags = _read_flags(directory)
    assumed: dict[str, object] = {}
    settings = {
        "filters": kernel.shape[3] // (2 if model == "convgru" else 4),
        "layers": max(int(cell[1]) for cell in cells),
        "kernel_size": kernel.shape[:2],
        "bidirectional": bidirectional,
        "norm": "tile" if any("LayerNorm" in name for name in variables) else "none",
        "compression_filters": 0 if compression is None else compression.shape[-1],
        "head_kernel_size": variables["class/conv2d/kernel"].shape[:2],
        "activation": flags.get("cnn_activation") or _find_activation_in_graph(directory),
        **({"peephole": peephole is not None} if model == "convlstm" else {}),
        **{setting: flags[flag] for flag, setting in _OPTIMIZER_FLAGS.items() if flag in flags},
    }
    if settings["activation"] is None:
        settings["activation"] = assumed["activation"] = "leaky_relu"
    tile_size = len(peephole) if peephole is not None else int(flags.get("pix10m", 0))
    if not tile_size:
        tile_size = assumed["tile_size"] = _PUBLISHED_TILE_SIZE
    return OriginalModel(variables, model, settings, tile_size, assumed)


def _read_variables(directory: Path) -> dict[str, np.ndarray]:
    """Read the newest checkpoint. The `checkpoint` file is ignored, as it may name paths on another machine."""
    indexes = sorted(
        directory.glob("*.index"), key=lambda path: [int(digits) for digits in re.findall(r"\d+", path.name)]
    )
    if not indexes:
        raise InputError(
            f"{directory} holds no checkpoint.\nExpected: model.ckpt-<step>.index and .data-00000-of-00001\n"
            f"Found: {format_list(sorted(path.name for path in directory.glob('*')))}"
        )
    try:
        reader = tf.train.load_checkpoint(str(indexes[-1].with_suffix("")))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map() if "/Adam" not in name}
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise InputError(f"{indexes[-1]} or its .data file is missing or damaged. Copy both again.\n{error}") from error


def _read_flags(directory: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(directory / "params.ini", encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise InputError(f"{directory / 'params.ini'} cannot be read. Repair or remove it.\n{error}") from error
    return dict(parser["flags"]) if parser.has_section("flags") else {}


def _find_activation_in_graph(directory: Path) -> str | None:
    for graph in directory.glob("*.meta"):
        return "leaky_relu" if b"LeakyRelu" in graph.read_bytes() else "relu"
    return None


def map_original_weights(model: keras.Model, settings: ConvGRUSettings) -> dict[str, keras.Variable]:
    """Return the weights by their original names. The original compression kernel has one more axis, of size 1."""
    named: dict[str, keras.Variable] = {}

    def add_weights(scope: str, layer: keras.layers.Layer) -> None:
        named.update({f"{scope}/{weight.name}": weight for weight in layer.weights})

    add_weights("class/conv2d", model.get_layer("head_conv"))
    add_weights("class/bn", model.get_layer("head_norm"))
    for layer_number in range(1, settings.layers + 1):
        if settings.compression_filters:
            add_weights(f"convrnn{layer_number}/comp/conv3d", model.get_layer(f"compress{layer_number}_conv"))
            add_weights(f"convrnn{layer_number}/comp/bn", model.get_layer(f"compress{layer_number}_norm"))
        cell = model.get_layer(f"encoder{layer_number}").cell
        scope = get_cell_scope(layer_number, model.name, settings.bidirectional)
        if isinstance(cell, ConvGRUCell):
            add_weights(f"{scope}/gates", cell.gates)
            add_weights(f"{scope}/candidate", cell.candidate)
            norms = ["gates/LayerNorm", "gates/LayerNorm_1", "candidate/LayerNorm"]
        else:
            add_weights(scope, cell.gates)
            norms = ["LayerNorm", *(f"LayerNorm_{index}" for index in range(1, 5))]
            if cell.peephole:
                named.update({f"{scope}/W_c{gate}": weight for gate, weight in zip("ifo", cell.peepholes, strict=True)})
        for name, norm in zip(norms, cell.norms, strict=True):
            add_weights(f"{scope}/{name}", norm)
    return named


def import_model(
    folder: Path | str,
    classes: Path | str,
    out: Path | str,
    *,
    activation: str | None = None,
    tile_size: int | None = None,
    overwrite: bool = False,
) -> Run:
    """Make a run from the newest checkpoint in a TensorFlow 1 model directory.

    Args:
        folder: Holds `model.ckpt-<step>.*`, and perhaps `params.ini` or `graph.meta`.
        classes: The `classes.txt` that the model was trained with.
        out: The run's directory.
        activation: `leaky_relu` or `relu`, if the directory does not state it.
        tile_size: The size of the training tiles, if the directory does not state it. Maps are made in such windows.
        overwrite: Whether to replace a run that is already in `out`.

    Returns:
        The run.

    Raises:
        InputError: If `folder` holds no MTLCC checkpoint, or `classes` has another layer_number of classes.

    Example:
        ```python
        run = mtlcc_keras.import_model("models/convgru256", "classes.txt", "run")
        ```
    """
    folder, classes = Path(folder), Path(classes)
    original = read_original(folder)
    given = {"activation": activation, "tile_size": tile_size}
    for name, value in original.assumed.items():
        if given[name] is None:
            warnings.warn(
                f"{folder} does not state its {name.replace('_', ' ')}: using {value}. Pass `{name}` if that is wrong.",
                stacklevel=2,
            )
    settings = original.settings | {"calibrate": False} | ({"activation": activation} if activation else {})
    info = RunInfo(
        recipe=Recipe.named(original.model, "paper", settings),
        bands=MTLCC_BANDS,
        classes=read_classes_txt(classes.read_text(encoding="utf-8-sig", errors="replace"), classes),
        calendar=SeasonCalendar(start_month=1, start_day=1, days=366),
        level="L1C",
        resampling="tf1",
        pixel_size=10,
        tile_size=tile_size or original.tile_size,
    )
    output_count = original.variables["class/conv2d/kernel"].shape[-1]
    if output_count != len(info.classes):
        raise InputError(
            f"{classes} lists {len(info.classes)} classes after its first line, and the model in {folder} "
            f"has {output_count}. Pass the classes.txt that it was trained with."
        )
    model = info.recipe.build(info.spec)
    assert isinstance(info.recipe.settings, ConvGRUSettings)
    for name, weight in map_original_weights(model, info.recipe.settings).items():
        value = original.variables.get(name)
        if value is None or value.shape[-len(weight.shape) :] != weight.shape:
            raise InputError(
                f"{folder} is not an MTLCC model of the 13 Sentinel-2 bands.\n"
                f"Expected: {name} of shape {weight.shape}\n"
                f"Found: {'no such variable' if value is None else value.shape}"
            )
        weight.assign(value.reshape(weight.shape))
    with stage_output(as_path(out), overwrite, RUN_FILE) as staging_path:
        write_model(model, staging_path)
        write_history([], staging_path)
        info.write(staging_path / RUN_FILE)
    return load_run(out)
