"""The SavedModel's graph, and the check that a stock TF Serving can run it."""

import functools
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf import saved_model_pb2

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.runs.info import RunInfo
from mtlcc_keras.runs.predictor import get_input_signature, run_inference
from mtlcc_keras.runs.run import Run

SIGNATURE = "serving_default"
GRAPH_FILE = "saved_model.pb"

_UNSUPPORTED_OP_PREFIXES = ("PyFunc", "EagerPyFunc", "Cudnn", "Nccl", "Collective", "Xla", "TPU", "TRT", "_")
"""Name prefixes of operations that require Python, a GPU, other workers, a compiler or build-specific kernels."""


def get_class_ids(classes: Sequence[CropClass]) -> np.ndarray:
    """Return the id of each class, followed by an unused id for examples without a valid observation."""
    class_ids = [crop.id for crop in classes]
    if integer_ids := [value for value in class_ids if isinstance(value, int)]:
        return np.array([*integer_ids, 0 if 0 not in integer_ids else min(integer_ids) - 1], np.int64)
    return np.array([*class_ids, ""])


def save_graph(run: Run, directory: Path) -> None:
    """Write the model of `run` to `directory` as a SavedModel whose signature validates its inputs."""
    class_ids = get_class_ids(run.info.classes)
    specs = get_input_signature(run.model)

    def serve(reflectance: tf.Tensor, dates: tf.Tensor, season_year: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = {"reflectance": reflectance, "dates": dates, "season_year": season_year}
        with tf.control_dependencies([_check_shapes(inputs, specs, run.info), _check_dates(dates)]):
            inputs = {name: tf.identity(tensor) for name, tensor in inputs.items()}
        # The server's graph optimizer keeps the branch for its device. Both branches are correct on any device.
        device_index = tf.raw_ops.DeviceIndex(device_names=["CPU"])
        outputs = tf.switch_case(
            device_index, [functools.partial(run_inference, run.model, inputs, cpu) for cpu in (True, False)]
        )
        probabilities = outputs["probabilities"]
        class_index = tf.where(outputs["observed"], tf.argmax(probabilities, axis=-1), len(class_ids) - 1)
        return {
            "class_id": tf.gather(class_ids, class_index),
            "confidence": tf.reduce_max(probabilities, axis=-1),
            "probabilities": probabilities,
        }

    archive = keras.export.ExportArchive()
    archive.track(run.model)
    archive.add_endpoint(SIGNATURE, serve, [specs["reflectance"], specs["dates"], specs["season_year"]])
    archive.write_out(str(directory), verbose=False)


def _check_shapes(inputs: dict[str, tf.Tensor], specs: dict[str, tf.TensorSpec], info: RunInfo) -> tf.Operation:
    """Assert the input shapes. TF Serving does not validate them, and a model would broadcast some wrong shapes."""
    # `tf.shape` would be constant-folded from the signature.
    actual = {name: tf.raw_ops.Shape(input=tensor) for name, tensor in inputs.items()}
    static_shape = np.array([size or 0 for size in specs["reflectance"].shape], np.int32)

    def pad_shape(shape: tf.Tensor) -> tf.Tensor:
        return tf.concat([shape, [-1] * (len(static_shape) + 1)], 0)[: len(static_shape) + 1]

    shape = tf.where(static_shape > 0, static_shape, tf.maximum(pad_shape(actual["reflectance"])[:-1], 1))
    expected = {"reflectance": shape, "dates": shape[:2], "season_year": shape[:1]}
    is_valid = tf.reduce_all([pad_shape(actual[name]) == pad_shape(expected[name]) for name in inputs])
    spatial_axes = "" if info.kind == "parcels" else f"{info.fixed_size or 'height'}, {info.fixed_size or 'width'}, "
    message = (
        f"Expected reflectance (batch, dates, {spatial_axes}{len(info.bands)}) with the bands {', '.join(info.bands)}, "
        "dates (batch, dates) and season_year (batch), none of them empty. Found the shapes:"
    )
    return tf.debugging.Assert(is_valid, [message, *actual.values()], summarize=8)


def _check_dates(dates: tf.Tensor) -> tf.Operation:
    """Assert that `dates` are YYYYMMDD or 0. Days of the year or Unix times would otherwise be silently misread."""
    dates = tf.reshape(dates, [-1])
    date_fields = tf.stack([dates // 10000, dates // 100 % 100, dates % 100], axis=-1)
    is_valid = (dates == 0) | tf.reduce_all((date_fields >= (1000, 1, 1)) & (date_fields <= (9999, 12, 31)), axis=-1)
    message = "Expected dates as YYYYMMDD, such as 20250415, or 0 for padding. Found:"
    return tf.debugging.Assert(tf.reduce_all(is_valid), [message, tf.boolean_mask(dates, ~is_valid)])


def list_graph_nodes(directory: Path) -> list[NodeDef]:
    """Return the nodes of the SavedModel in `directory`, including those of its function library."""
    [meta_graph] = saved_model_pb2.SavedModel.FromString((directory / GRAPH_FILE).read_bytes()).meta_graphs
    graph = meta_graph.graph_def
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def find_unsupported_ops(directory: Path) -> list[str]:
    """List the operations, devices and compilers in a SavedModel that TF Serving on a CPU does not support."""
    unsupported = set()
    for node in list_graph_nodes(directory):
        # Operations from add-on libraries are named `Library>Operation`.
        if node.op.startswith(_UNSUPPORTED_OP_PREFIXES) or ">" in node.op:
            unsupported.add(f"the operation {node.op}")
        if tf.DeviceSpec.from_string(node.device).device_type not in (None, "CPU"):
            unsupported.add(f"the device {node.device}")
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            unsupported.add("XLA")
    return sorted(unsupported)
