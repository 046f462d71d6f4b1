"""The recipes' optimizer and its learning rate schedule."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from mtlcc_keras.layers.base import Tensor, register
from mtlcc_keras.models.settings import NetworkSettings


@register
class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up to `peak`, followed by a `cosine`, `constant` or `inverse-sqrt` decay.

    `inverse-sqrt` is the Transformer's: it multiplies `peak` by the inverse roots of `width` and the step.

    Attributes:
        override: A constant that replaces the schedule, or NaN. Callbacks such as `ReduceLROnPlateau` set it.
    """

    def __init__(
        self,
        peak: float,
        decay: str,
        warmup_steps: int,
        total_steps: int,
        width: int = 1,
        override: float | None = None,
    ) -> None:
        self.peak, self.decay, self.width = peak, decay, width
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        self.override = tf.Variable(math.nan if override is None else override, trainable=False)

    def __call__(self, step: Tensor) -> Tensor:
        step_count = ops.cast(step, "float32") + 1
        rate = self.peak * ops.minimum(step_count / self.warmup_steps, 1.0)
        if self.decay == "inverse-sqrt":
            rate *= ops.rsqrt(self.width * ops.maximum(step_count, float(self.warmup_steps)))
        elif self.decay == "cosine":
            decay_steps = max(1, self.total_steps + 1 - self.warmup_steps)
            progress = ops.clip((step_count - self.warmup_steps) / decay_steps, 0.0, 1.0)
            rate = rate * (1 + ops.cos(progress * math.pi)) / 2
        return tf.where(tf.math.is_nan(self.override), rate, self.override)

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in ("peak", "decay", "warmup_steps", "total_steps", "width")}
        return config | {"override": None if math.isnan(self.override) else float(self.override)}


@register
class FusedAdam(keras.optimizers.Adam):
    """Keras's AdamW with one operation for each weight instead of twenty.

    It takes gradients that are already summed over the replicas, because Keras would clip them before their sum.

    Args:
        learning_rate: The schedule.
        matrix_decay: Decoupled weight decay, which excludes biases and normalization weights.
        l2: The factor of each weight that is added to its gradient, as PyTorch's `weight_decay` is.
        **kwargs: Further arguments of `keras.optimizers.Adam`.

    Attributes:
        follows_recipe: Whether `compile` created it, so that `fit` may set the length of its schedule.
    """

    follows_recipe = False

    def __init__(self, learning_rate: WarmupSchedule, matrix_decay: float, l2: float, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self.schedule, self.matrix_decay, self.l2 = learning_rate, matrix_decay, l2

    @keras.optimizers.Adam.learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.schedule.override.assign(value)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable]) -> None:
        if self.l2:
            grads = [gradient + self.l2 * weight for gradient, weight in zip(grads, trainable_variables, strict=True)]
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if self.matrix_decay and len(variable.shape) > 1:
            variable.assign_sub(variable * (self.matrix_decay * learning_rate), read_value=False)
        index, step_count = self._get_variable_index(variable), tf.cast(self.iterations.value + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step_count,
            beta2_power=self.beta_2**step_count,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )

    def copy_duration(self, other: "FusedAdam") -> None:
        """Take the schedule's length and the weight decay of `other`. No step may have been traced."""
        self.schedule.warmup_steps, self.schedule.total_steps = other.schedule.warmup_steps, other.schedule.total_steps
        self.matrix_decay = other.matrix_decay

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"matrix_decay": self.matrix_decay, "l2": self.l2}


def make_optimizer(settings: NetworkSettings, total_steps: int) -> FusedAdam:
    """Return the optimizer for a run of `total_steps`. Weight decay is spread out over a run beyond `min_steps`."""
    warmup_steps = max(1, total_steps // 10 if settings.warmup_steps is None else settings.warmup_steps)
    width = getattr(settings, "width", 1)
    return FusedAdam(
        WarmupSchedule(settings.learning_rate, settings.schedule, warmup_steps, total_steps, width),
        matrix_decay=settings.weight_decay * min(1, settings.min_steps / total_steps),
        l2=settings.l2,
        beta_1=settings.beta_1,
        beta_2=settings.beta_2,
        epsilon=settings.epsilon,
        global_clipnorm=settings.clip_norm or None,
    )


def unwrap_optimizer(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """Return the optimizer within a `LossScaleOptimizer`, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)
