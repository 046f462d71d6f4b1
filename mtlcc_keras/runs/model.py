"""`CropModel` on TensorFlow: its training step on one replica or many, and the recipe's optimizer."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.datasets.reader import MODEL_INPUTS, Tensors, without_autograph
from mtlcc_keras.layers import Observations
from mtlcc_keras.layers.base import register, use_cpu_routes
from mtlcc_keras.models.crop_model import CropModel, mask_labels
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.models.metrics import CohenKappa
from mtlcc_keras.models.settings import NetworkSettings
from mtlcc_keras.runs.device import runs_on_cpu
from mtlcc_keras.runs.fit_inputs import check_sources, convert_class_weight, count_fit_steps, find_sources
from mtlcc_keras.runs.info import ModelOrigin
from mtlcc_keras.runs.microbatches import accumulate_microbatches, can_split_training_batch
from mtlcc_keras.runs.optimizer import FusedAdam, make_optimizer, unwrap_optimizer
from mtlcc_keras.runs.predictor import get_input_signature


@register
class TensorFlowCropModel(CropModel):
    """A `CropModel` with a training step that is fast on a CPU and exact on any number of replicas.

    Attributes:
        origin: The data that the model was built for.
    """

    origin: ModelOrigin

    def _make_optimizer(self, epoch_count: int = 1, steps_per_epoch: int | None = None) -> FusedAdam:
        settings = self.recipe.settings
        if not isinstance(settings, NetworkSettings):
            raise ValueError(f"`fit` cannot train a {self.recipe.model}. Use `mtlcc_keras.train`.")
        step_count = max(settings.epochs or 1, epoch_count) * (steps_per_epoch or self.origin.steps_per_epoch or 1)
        optimizer = make_optimizer(settings, step_count)
        optimizer.follows_recipe = True
        return optimizer

    def _make_loss(self) -> keras.losses.Loss:
        return MaskedCrossEntropy(getattr(self.recipe.settings, "label_smoothing", 0.0), self.origin.class_weights)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Call `keras.Model.fit`, with `class_weight` for each pixel of a tile."""
        arguments = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        check_sources(arguments.setdefault("x", None), self.origin.info)
        if sources := list(find_sources(arguments["x"])):
            arguments.setdefault("shuffle", False)  # `load_dataset` shuffles, and Keras warns that it cannot.
            splits = {(fingerprint, source.split) for source in sources for fingerprint in source.info.datasets}
            set_origin(self, self.origin.model_copy(update={"fitted_splits": self.origin.fitted_splits | splits}))
        optimizer = unwrap_optimizer(getattr(self, "optimizer", None))
        if getattr(optimizer, "follows_recipe", False):
            self._adapt_schedule(optimizer, arguments.get("epochs", 1) - arguments.get("initial_epoch", 0), arguments)
        if arguments.get("class_weight"):
            arguments = convert_class_weight(arguments, len(self.origin.info.classes))
        return super().fit(**arguments)

    def _adapt_schedule(self, optimizer: FusedAdam, epoch_count: int, arguments: dict[str, Any]) -> None:
        """Adapt the recipe's schedule to the batches of the first `fit`, and warn if a later one outlasts it."""
        steps_per_epoch, schedule = count_fit_steps(arguments), optimizer.schedule
        if self.train_function is None and not int(optimizer.iterations.numpy()):
            optimizer.copy_duration(self._make_optimizer(epoch_count, steps_per_epoch))
        elif (
            schedule.decay == "cosine" and int(optimizer.iterations.numpy()) >= schedule.total_steps and epoch_count > 0
        ):
            warnings.warn("The learning rate schedule has reached 0. Call `compile` again to restart it.", stacklevel=3)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_sources(x, self.origin.info)
        return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        check_sources(x, self.origin.info)
        return super().predict(x, *args, **kwargs)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Create the variables of the optimizer and the metrics, so that a step is traced once.

        Keras's implementation joins the replicas' parts of the first batch, and fails if their sizes differ.
        """
        with self.distribute_strategy.scope():
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_weights)
            if self._compile_metrics is not None and not self._compile_metrics.built:
                shape = (1,) * len(self.output["observed"].shape)
                labels, logits = tf.zeros(shape, tf.int32), tf.zeros((*shape, self.output["logits"].shape[-1]))
                self._compile_metrics.build(labels, logits)
                for metric in self._compile_metrics.metrics:
                    if isinstance(metric, CohenKappa):
                        metric.build(logits.shape[-1])

    @without_autograph
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        inputs, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        batch = {name: inputs[name] for name in MODEL_INPUTS} | {"label": labels}
        batch |= {} if sample_weight is None else {"sample_weight": sample_weight}
        totals, logits = self.update_weights(batch, self.jit_compile, return_logits=True)
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(tf.math.divide_no_nan(totals[2], totals[1]), sample_weight=totals[1])
        outputs = {"logits": logits, "observed": self._find_observed(batch)}
        return self.compute_metrics(inputs, labels, outputs, sample_weight)

    @without_autograph
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        with use_cpu_routes("outputs" if runs_on_cpu(self.jit_compile) else None):
            return super().test_step(data)

    @without_autograph
    def predict_step(self, data: Any) -> dict[str, tf.Tensor]:
        with use_cpu_routes("outputs" if runs_on_cpu(self.jit_compile) else None):
            return super().predict_step(data)

    def update_weights(self, batch: Tensors, xla: bool, return_logits: bool = False) -> list[tf.Tensor]:
        """Take one optimizer step on this replica's part of a batch.

        Returns:
            `[examples, labels, summed loss]` over all replicas and, with `return_logits`, this replica's logits.
        """
        context, weights = tf.distribute.get_replica_context(), self.trainable_weights
        replica_count, microbatch_size = context.num_replicas_in_sync, self.origin.max_microbatch_size
        compute = functools.partial(self._compute_gradients, xla=xla, return_logits=return_logits)
        splits = (microbatch_size and not xla) or (
            runs_on_cpu(xla) and replica_count == 1 and can_split_training_batch(self)
        )
        label_count = None
        if splits or replica_count > 1:
            _, mask = mask_labels(batch["label"], {"observed": self._find_observed(batch)})
            label_count = tf.reduce_sum(mask)
            label_count = context.all_reduce("SUM", label_count) if replica_count > 1 else label_count
        if splits:
            zeros = [tf.zeros(shape) for shape in (*(weight.shape for weight in weights), (3,))]
            compute_part = functools.partial(compute, label_count=label_count)
            results = accumulate_microbatches(self, batch, compute_part, zeros, return_logits, microbatch_size)
        elif xla and replica_count > 1:
            # XLA cannot span an exchange between replicas, so it compiles each replica's forward and backward pass.
            results = tf.function(compute, autograph=False, jit_compile=True)(batch, label_count)
        else:
            results = compute(batch, label_count)
        gradients, (totals, *logits) = results[: len(weights)], results[len(weights) :]
        if replica_count > 1 and isinstance(unwrap_optimizer(self.optimizer), FusedAdam):
            *gradients, totals = context.all_reduce("SUM", [*gradients, totals])
        elif replica_count > 1:
            totals = context.all_reduce("SUM", totals)  # Keras's optimizers sum the gradients themselves.
        self.optimizer.apply(gradients, weights)
        return [totals, *logits]

    def _compute_gradients(
        self, batch: Tensors, label_count: tf.Tensor | None, xla: bool, return_logits: bool
    ) -> list[tf.Tensor]:
        """Return the gradients of the summed loss over `label_count` (by default the batch's own), then the totals."""
        inputs, weights = {name: batch[name] for name in MODEL_INPUTS}, self.trainable_weights
        with tf.GradientTape() as tape, use_cpu_routes("gradients" if runs_on_cpu(xla) else None):
            outputs = self(inputs, training=True)
            # Keras divides every loss by the number of replicas, whose label counts may differ.
            loss = self.compute_loss(inputs, batch["label"], outputs, batch.get("sample_weight"))
            loss *= tf.distribute.get_strategy().num_replicas_in_sync
            count = tf.reduce_sum(mask_labels(batch["label"], outputs)[1])
            objective = self.optimizer.scale_loss(
                loss if label_count is None else loss * count / tf.maximum(label_count, 1.0)
            )
        gradients = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(tape.gradient(objective, weights), weights, strict=True)
        ]
        totals = tf.stack([tf.cast(tf.shape(batch["label"])[0], tf.float32), count, loss * count])
        return [*gradients, totals, *([outputs["logits"]] if return_logits else [])]

    def _find_observed(self, batch: Tensors) -> tf.Tensor:
        return keras.Model(self.input, self.output["observed"])({name: batch[name] for name in MODEL_INPUTS})

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"origin": self.origin.model_dump_json()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        origin = ModelOrigin.model_validate_json(config.pop("origin"))
        model = super().from_config(config, custom_objects)
        set_origin(model, origin)
        return model


def set_origin(model: keras.Model, origin: ModelOrigin) -> None:
    """Store `origin` on the first layer too, which a user's functional model on the same inputs shares."""
    for owner in (model, *(layer for layer in model.layers if isinstance(layer, Observations))):
        owner.origin = origin


def get_origin(model: keras.Model) -> ModelOrigin:
    """Return the origin of `model`, or of the model on whose inputs it was built."""
    for owner in (model, *getattr(model, "layers", ())):
        if isinstance(origin := getattr(owner, "origin", None), ModelOrigin):
            return origin
    raise InputError(
        f"`model` is a {type(model).__name__} that does not know its bands and classes. Pass a model from "
        "`build_model` or `Run.model`, or a functional model on the `input` of one."
    )


def make_trainable(graph: keras.Model, origin: ModelOrigin) -> CropModel:
    """Return the `CropModel` of Keras's backend that shares the layers of the functional model `graph`."""
    model_class = TensorFlowCropModel if keras.backend.backend() == "tensorflow" else CropModel
    model = model_class.from_graph(graph, origin.info.recipe)
    set_origin(model, origin)
    return model


def make_step(
    model: TensorFlowCropModel, xla: bool, date_count: int | None = None, strategy: tf.distribute.Strategy | None = None
) -> Callable[[Tensors], tf.Tensor]:
    """Return a function, traced once, that trains the compiled `model` on a batch and returns its float64 totals.

    Args:
        model: Its variables and optimizer were created in the scope of `strategy`.
        xla: Whether to compile with XLA.
        date_count: The number of dates of every batch, if that is fixed.
        strategy: Divides this worker's batch among its replicas.
    """

    def step(batch: Tensors) -> tf.Tensor:
        return tf.cast(model.update_weights(batch, xla)[0], tf.float64)

    def distributed_step(batch: Tensors) -> tf.Tensor:
        assert strategy
        local_count = len(strategy.extended.worker_devices)
        with tf.device("CPU"):
            parts = strategy.experimental_distribute_values_from_function(
                lambda context: {
                    name: batch[name][context.replica_id_in_sync_group % local_count :: local_count] for name in batch
                }
            )
        return strategy.experimental_local_results(strategy.run(step, (parts,)))[0]

    signature = get_input_signature(model, date_count)
    signature["label"] = tf.TensorSpec(model.output["observed"].shape, tf.int32)
    is_distributed = strategy is not None and strategy.num_replicas_in_sync > 1
    # `partial` keeps TensorFlow from warning of retracing when one process trains many runs.
    function = functools.partial(distributed_step if is_distributed else step)
    return tf.function(function, [signature], autograph=False, jit_compile=xla and not is_distributed)
