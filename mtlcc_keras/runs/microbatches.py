"""Processing a batch in micro-batches, inside a graph for the CPU.

A micro-batch stays in the cache from one operation to the next, and several of them keep several cores busy.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from mtlcc_keras.core.process import is_intra_op_single_threaded
from mtlcc_keras.layers import SeriesMixup
from mtlcc_keras.models.custom import CUSTOM_PARCELS
from mtlcc_keras.models.date_limits import FULL_BATCH_DATE_COUNT, attends_to_all_dates
from mtlcc_keras.models.registry import MODELS

Batch = Mapping[str, tf.Tensor]

_PIXEL_COUNT = 2304
_SINGLE_THREADED_PIXEL_COUNT = 576
"""An operation that is divided among threads needs more work to be worth it."""
_PARALLEL_ITERATIONS = 32
"""TensorFlow's threads limit it further. It is not the number of cores, since an export runs on other machines."""
_MEMORY_BOUND_PARALLEL_ITERATIONS = 2

_MAX_BATCH_DATE_PAIRS = 256 * 150**2
"""Training the default Transformer takes about 170 bytes for each pair of dates of a series: 1 GB for this many."""
_MICROBATCH_DATE_PAIRS = 2**20
_MIN_MICROBATCH_SIZE = 4
"""Mixup takes its partners from the same micro-batch."""


def choose_max_microbatch_size(model: keras.Model, batch_size: int, date_count: int) -> int | None:
    """Return the number of series whose gradients to compute at once, or None if a whole batch fits in memory."""
    if not attends_to_all_dates(model) or batch_size * date_count**2 <= _MAX_BATCH_DATE_PAIRS:
        return None
    return max(_MIN_MICROBATCH_SIZE, _MICROBATCH_DATE_PAIRS // date_count**2)


def can_split_training_batch(model: keras.Model) -> bool:
    """Return whether the examples of a batch are independent in training. That is unknown of a custom model."""
    mixing_layers = keras.layers.BatchNormalization | SeriesMixup
    return not model.recipe.is_custom and not any(isinstance(layer, mixing_layers) for layer in model.layers)


def _compute_microbatch_size(model: keras.Model, shape: tf.Tensor) -> tf.Tensor | int:
    """Return the largest number of examples in a micro-batch, for `reflectance` of this `shape`."""
    if model.input["reflectance"].shape[2:-1]:
        pixel_count = _SINGLE_THREADED_PIXEL_COUNT if is_intra_op_single_threaded() else _PIXEL_COUNT
        half_batch_size = -(-shape[0] // 2)
        return tf.maximum(tf.minimum(pixel_count // (shape[2] * shape[3]), half_batch_size), 1)
    size = MODELS.get(model.name, CUSTOM_PARCELS).microbatch_size
    if attends_to_all_dates(model):
        date_count = tf.maximum(shape[1], FULL_BATCH_DATE_COUNT)
        return tf.maximum(size * FULL_BATCH_DATE_COUNT**2 // date_count // date_count, 1)
    return size


def _reduce_microbatches(
    model: keras.Model,
    batch: Batch,
    update: Callable[[Any, tf.Tensor, Batch], Any],
    initial: Any,
    max_size: int | None = None,
) -> Any:
    """Call `update` with its last result, a micro-batch's index and that micro-batch. Sizes differ by at most 1."""
    shape = tf.shape(batch["reflectance"])
    count = -(-shape[0] // (max_size or _compute_microbatch_size(model, shape)))

    def run_iteration(index: tf.Tensor, result: Any) -> tuple[tf.Tensor, Any]:
        start, stop = (edge * (shape[0] // count) + tf.minimum(edge, shape[0] % count) for edge in (index, index + 1))
        return index + 1, update(result, index, {name: value[start:stop] for name, value in batch.items()})

    parallel_count = _MEMORY_BOUND_PARALLEL_ITERATIONS if max_size else _PARALLEL_ITERATIONS
    return tf.while_loop(
        lambda index, _: index < count, run_iteration, (0, initial), parallel_iterations=parallel_count
    )[1]


def _make_tensor_array(dtype: str) -> tf.TensorArray:
    return tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False)


def concatenate_microbatches(model: keras.Model, batch: Batch, names: tuple[str, ...]) -> dict[str, tf.Tensor]:
    """Return the named outputs of the model in inference mode."""
    outputs = {name: model.output[name] for name in names}
    # A loop over dates that read variables would have to end before the next micro-batch could start.
    weights = [(weight, tf.convert_to_tensor(weight.value)) for weight in model.weights]

    def append_outputs(
        arrays: dict[str, tf.TensorArray], index: tf.Tensor, microbatch: Batch
    ) -> dict[str, tf.TensorArray]:
        with keras.StatelessScope(weights):
            results = model(dict(microbatch), training=False)
        return {name: array.write(index, results[name]) for name, array in arrays.items()}

    empty = {name: _make_tensor_array(output.dtype) for name, output in outputs.items()}
    arrays = _reduce_microbatches(model, batch, append_outputs, empty)
    return {name: tf.ensure_shape(arrays[name].concat(), output.shape) for name, output in outputs.items()}


def accumulate_microbatches(
    model: keras.Model,
    batch: Batch,
    function: Callable[[Batch], list[tf.Tensor]],
    zeros: list[tf.Tensor],
    return_logits: bool,
    max_size: int | None,
) -> list[tf.Tensor]:
    """Return the sums of the results of `function`, which are shaped like `zeros`.

    With `return_logits`, `function` has the logits as one more result, and those are concatenated.
    """

    def add_results(state: Any, index: tf.Tensor, microbatch: Batch) -> Any:
        (sums, arrays), results = state, function(microbatch)
        sums = [total + tf.ensure_shape(term, total.shape) for total, term in zip(sums, results, strict=False)]
        return sums, [array.write(index, results[-1]) for array in arrays]

    initial = zeros, [_make_tensor_array("float32")] * return_logits
    sums, arrays = _reduce_microbatches(model, batch, add_results, initial, max_size)
    return [*sums, *(tf.ensure_shape(array.concat(), model.output["logits"].shape) for array in arrays)]
