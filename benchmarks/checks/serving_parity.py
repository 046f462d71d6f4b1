"""Every model, exported and run by TensorFlow's C++ loader, against Keras.

    python -m benchmarks.checks.serving_parity RUN... [--all-networks] [--library libtensorflow.so]

Each gets its warm-up request, its example REST body, batches with 1 and 23 dates, and one band instead of all.
"""

import argparse
import itertools
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from benchmarks.checks import c_loader
from mtlcc_keras import Run, export, load_run
from mtlcc_keras.models.registry import MODELS, Recipe
from mtlcc_keras.runs.model_file import write_model
from mtlcc_keras.serving.check import compare_outputs
from mtlcc_keras.serving.export import EXTRA_DIRECTORY, REQUEST_FILE, WARMUP_FILE
from mtlcc_keras.serving.graph import GRAPH_FILE, SIGNATURE, list_graph_nodes
from mtlcc_keras.serving.synthetic_requests import Arrays, make_edge_case_request

TOLERANCE = 1e-4


def read_signature(version: Path) -> meta_graph_pb2.SignatureDef:
    saved = saved_model_pb2.SavedModel.FromString((version / GRAPH_FILE).read_bytes())
    return saved.meta_graphs[0].signature_def[SIGNATURE]


def read_tensor_names(version: Path) -> dict[str, str]:
    signature = read_signature(version)
    return {name: tensor.name for name, tensor in [*signature.inputs.items(), *signature.outputs.items()]}


def parse_rest_inputs(version: Path, body: bytes) -> Arrays:
    """Return the inputs of a columnar REST request, in the signature's dtypes."""
    types = {name: tf.as_dtype(tensor.dtype).as_numpy_dtype for name, tensor in read_signature(version).inputs.items()}
    return {name: np.array(value, types[name]) for name, value in json.loads(body)["inputs"].items()}


def read_bundled_requests(version: Path) -> list[Arrays]:
    """Return the export's warm-up request and its example REST request."""
    extra_directory = version / EXTRA_DIRECTORY
    [record] = tf.data.TFRecordDataset(str(extra_directory / WARMUP_FILE)).as_numpy_iterator()
    warmup = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
    return [
        {name: tf.make_ndarray(tensor) for name, tensor in warmup.inputs.items()},
        parse_rest_inputs(version, (extra_directory / REQUEST_FILE).read_bytes()),
    ]


def measure_max_difference(run: Run, version: Path, library: Path) -> float:
    """Return the largest difference from Keras's probabilities, in a process that loads only `library`."""
    requests = [
        *read_bundled_requests(version),
        make_edge_case_request(run.info, 1),
        make_edge_case_request(run.info, 23),
    ]
    one_band = requests[0] | {"reflectance": requests[0]["reflectance"][..., :1]}
    job = pickle.dumps((library, version, read_tensor_names(version), [*requests, one_band]))
    process = subprocess.run([sys.executable, c_loader.__file__], input=job, capture_output=True)
    if process.returncode:
        raise SystemExit(process.stderr.decode())
    *responses, rejection = pickle.loads(process.stdout)
    if failures := [response for response in responses if isinstance(response, str)]:
        raise SystemExit(f"{run.folder}: {failures[0]}")
    if "Expected reflectance" not in rejection:
        raise SystemExit(f"{run.folder}: one band was not rejected by the graph's check: {rejection}")
    return max(compare_outputs(run, *pair, TOLERANCE) for pair in zip(requests, responses, strict=True))


def make_remaining_runs(runs: list[Run], work_directory: Path) -> Iterator[Run]:
    """Yield each network and recipe that is not in `runs`, with random weights and a run's bands and statistics."""
    templates = {run.info.kind: run.info for run in runs}
    existing = {(run.info.recipe.model, run.info.recipe.name) for run in runs}
    for model, definition in MODELS.items():
        for recipe in definition.recipes:
            if model != "random-forest" and definition.kind in templates and (model, recipe) not in existing:
                info = templates[definition.kind].model_copy(update={"recipe": Recipe.named(model, recipe, {})})
                (run_directory := work_directory / f"{model}-{recipe}").mkdir()
                write_model(info.recipe.build(info.spec), run_directory)
                yield Run(run_directory, info)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--all-networks", action="store_true", help="add all other networks, with random weights")
    parser.add_argument("--library", action="append", default=[], type=Path, help="an additional TensorFlow C library")
    options = parser.parse_args()
    libraries = [c_loader.find_installed_library(), *options.library]
    runs, operations = [load_run(run) for run in options.runs], set()
    print("model", "recipe", *libraries, sep="\t")
    with tempfile.TemporaryDirectory() as work_directory:
        for run in itertools.chain(
            runs, make_remaining_runs(runs, Path(work_directory)) if options.all_networks else ()
        ):
            version = export(run, Path(work_directory, "served"))
            operations |= {node.op for node in list_graph_nodes(version)}
            differences = [f"{measure_max_difference(run, version, library):.1e}" for library in libraries]
            print(run.info.recipe.model, run.info.recipe.name, *differences, sep="\t", flush=True)
    print(f"{len(operations)} operations:", *sorted(operations))


if __name__ == "__main__":
    main()
