"""A run's `model.keras`."""

import hashlib
import zipfile
from pathlib import Path

import keras

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.outputs import replace_atomically
from mtlcc_keras.core.paths import open_local_copy
from mtlcc_keras.runs.files import MODEL_FILE

_CODE_MARKERS = (b'"__lambda__"', b'"TFSMLayer"', b'"TorchModuleWrapper"')


def read_model(path: Path, source: object) -> keras.Model:
    """Load a `.keras` file without executing any code that it stores. `source` names it in errors.

    Raises:
        InputError: If the file is damaged, stores code, or needs a class that this process has not registered.
    """
    with open_local_copy(path) as local_path:
        try:
            with zipfile.ZipFile(local_path) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum of {member}")
                config = archive.read("config.json")
        except (zipfile.BadZipFile, KeyError) as error:
            raise InputError(f"{source} is damaged ({error}). Copy the run again.") from error
        # `keras.config.enable_unsafe_deserialization` would override `safe_mode`.
        if any(marker in config for marker in _CODE_MARKERS):
            raise InputError(
                f"{source} contains code, such as a Lambda layer, and a run never executes stored code.\n"
                "Use `keras.ops` on the tensors directly, or a layer class of your own."
            )
        try:
            return keras.saving.load_model(local_path, compile=False, safe_mode=True)
        except (TypeError, ValueError) as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise InputError(
                f"{source} cannot be loaded: {str(cause).partition('. ')[0][:200]}.\nA layer class or function of your "
                "own needs `@keras.saving.register_keras_serializable()`, and its module has to be imported before the "
                "run is used. The command line cannot import it, so use Python or the exported SavedModel."
            ) from error


def write_model(model: keras.Model, run_directory: Path) -> None:
    """Store the graph and weights alone, as a plain functional model."""
    with replace_atomically(run_directory / MODEL_FILE) as staging_path:
        keras.Model(model.input, model.output, name=model.name).save(staging_path)


def hash_weights(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weights in model.get_weights():
        digest.update(weights.tobytes())
    return digest.hexdigest()
