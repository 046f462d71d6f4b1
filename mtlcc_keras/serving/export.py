"""Export of a run as a numbered SavedModel version in a TF Serving model directory."""

import contextlib
import errno
import json
import shutil
import tempfile
import time
from pathlib import Path

import tensorflow as tf

from mtlcc_keras.core.errors import InputError, format_list
from mtlcc_keras.core.outputs import MANIFEST, TEMPORARY_PREFIX, stage_output
from mtlcc_keras.core.paths import as_path, is_remote
from mtlcc_keras.runs.files import RUN_FILE
from mtlcc_keras.runs.run import Run, load_run
from mtlcc_keras.serving.check import OutputMismatchError, compare_outputs
from mtlcc_keras.serving.client import decode_text_output, make_model_config, make_rest_body, make_warmup_record
from mtlcc_keras.serving.graph import GRAPH_FILE, SIGNATURE, find_unsupported_ops, save_graph
from mtlcc_keras.serving.stac_item import make_stac_item
from mtlcc_keras.serving.synthetic_requests import make_edge_case_request, make_example_request

EXTRA_DIRECTORY = "assets.extra"
WARMUP_FILE = "tf_serving_warmup_requests"
REQUEST_FILE = "example_request.json"
CONFIG_FILE = "models.config"
ITEM_FILE = "stac_item.json"

_TOLERANCE = 1e-4
_STALE_STAGING_SECONDS = 3600


def check_model_directory(out: Path) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file, but the output is a directory. Choose another `out`.")
    if (out / GRAPH_FILE).exists():
        raise InputError(
            f"{out} is itself a SavedModel. Set `out` to the parent of the versions, such as {out.parent}."
        )
    # An interrupted upload to a bucket has a manifest, but no graph.
    if unrelated_names := [
        path.name for path in _list_versions(out) if not any((path / name).is_file() for name in (GRAPH_FILE, MANIFEST))
    ]:
        raise InputError(
            f"{out} is not a model directory: its numbered entries {format_list(unrelated_names)} contain no "
            f"{GRAPH_FILE}. Choose another `out`, such as {out / 'model'}."
        )


def add_version(saved_model: Path, out: Path) -> Path:
    """Copy the directory `saved_model` to the next version number in `out`, and return the version's directory.

    On a local file system, the version appears atomically, and concurrent jobs get different numbers.
    """
    if is_remote(out):
        with stage_output(version := _get_next_version(out), overwrite=False, marker=GRAPH_FILE) as staging_path:
            shutil.copytree(saved_model, staging_path, dirs_exist_ok=True)
        return version

    out.mkdir(parents=True, exist_ok=True)
    for temporary_path in out.glob(f"{TEMPORARY_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime > _STALE_STAGING_SECONDS:
                shutil.rmtree(temporary_path)
    with tempfile.TemporaryDirectory(dir=out, prefix=TEMPORARY_PREFIX) as temporary_directory:
        staging_path = shutil.copytree(saved_model, Path(temporary_directory, "version"))
        while True:
            try:
                return staging_path.rename(_get_next_version(out))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise


def _get_next_version(out: Path) -> Path:
    return out / str(max((int(path.name) for path in _list_versions(out)), default=0) + 1)


def _list_versions(out: Path) -> list[Path]:
    return sorted(path for path in out.glob("*") if path.name.isdecimal())


def export(run: Run | Path | str, out: Path | str) -> Path:
    """Export `run` as the next numbered SavedModel version in a TF Serving model directory.

    The version is added only after the SavedModel has been reloaded on the CPU and its outputs match those of `run`.
    Its `assets.extra` contains a warmup request, an example REST request, a model config, a STAC item and `run.json`.

    Args:
        run: The run, or its directory.
        out: The model directory, as a local path or a bucket URL. Its base name is the model name.

    Returns:
        The directory of the new version.

    Raises:
        InputError: `out` is not a model directory, the graph requires Python, XLA or a GPU, or the outputs of the
            SavedModel differ from those of `run`.
        OSError: The SavedModel cannot be written.

    Example:
        ```python
        version_directory = mtlcc_keras.export("run", "models/crops")  # models/crops/1
        ```
    """
    run, out = load_run(run), as_path(out)
    check_model_directory(out)
    # TensorFlow interprets paths as glob patterns, so it cannot write to an `out` that contains brackets.
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_path = Path(temporary_directory, "model")
        try:
            save_graph(run, staging_path)
            _write_extra_assets(run, out, staging_path / EXTRA_DIRECTORY)
        except tf.errors.ResourceExhaustedError as error:
            raise OSError(f"The SavedModel cannot be written. Is the disk full?\n{error.message}") from error
        _verify_saved_model(run, staging_path)
        return add_version(staging_path, out)


def _write_extra_assets(run: Run, out: Path, directory: Path) -> None:
    name, request = out.resolve().name, make_example_request(run.info)
    directory.mkdir()
    with tf.io.TFRecordWriter(str(directory / WARMUP_FILE)) as writer:
        writer.write(make_warmup_record(request, name))
    run.info.write(directory / RUN_FILE)
    item = make_stac_item(run, name, {RUN_FILE: "The run's description", REQUEST_FILE: "A synthetic REST request"})
    file_contents = {
        REQUEST_FILE: make_rest_body(request),
        CONFIG_FILE: make_model_config(name, str(out.resolve())),
        ITEM_FILE: json.dumps(item, indent=2) + "\n",
    }
    for file_name, text in file_contents.items():
        (directory / file_name).write_text(text, encoding="utf-8")


def _verify_saved_model(run: Run, directory: Path) -> None:
    if unsupported_ops := find_unsupported_ops(directory):
        raise InputError(
            f"The model of {run.folder} requires {format_list(unsupported_ops)}, which TF Serving on a CPU does not "
            "support. Nothing was exported. Build its layers from standard Keras operations."
        )
    request = make_edge_case_request(run.info, date_count=5)
    with tf.device("CPU"):
        outputs = tf.saved_model.load(str(directory)).signatures[SIGNATURE](**request)
    response = {name: decode_text_output(value.numpy()) for name, value in outputs.items()}
    try:
        compare_outputs(run, request, response, _TOLERANCE)
    except OutputMismatchError as error:
        raise InputError(
            f"The SavedModel does not match the run {run.folder}, so nothing was exported.\n{error}\n"
            "Check the run with `mtlcc evaluate`, and export with the library versions in its run.json."
        ) from error
