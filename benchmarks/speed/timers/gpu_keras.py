"""Our training step in mixed bfloat16 under XLA, on data that is on the device, with Keras's current backend."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_async_rate, run_timer_main
from mtlcc_keras.core.bands import MTLCC_BANDS
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.models.definition import ModelSpec
from mtlcc_keras.models.losses import MaskedCrossEntropy
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.models.settings import NetworkSettings


def make_training_step(case: Request) -> Callable[[], Any]:
    """Return a function that queues one step of the `paper` recipe, and returns a tensor that waits for it."""
    recipe = Recipe.named(case["model"], "paper", case["settings"])
    settings, calendar = recipe.settings, SeasonCalendar(start_month=1, start_day=1, days=365)
    assert isinstance(settings, NetworkSettings)
    model = recipe.build(ModelSpec(MTLCC_BANDS, case["classes"], calendar), "mixed_bfloat16")
    rng, size, pixels = np.random.default_rng(0), case["batch"], [case["pixels"]] * 2 if case["pixels"] else []
    arrays = {
        "reflectance": 4000 * rng.random((size, case["dates"], *pixels, len(MTLCC_BANDS)), np.float32),
        "dates": 20160000 + 100 * rng.integers(1, 13, (size, case["dates"]), np.int32) + 15,
        "season_year": np.full(size, 2016, np.int32),
        "label": rng.integers(case["classes"], size=(size, *pixels), dtype=np.int32),
    }
    batch = {name: keras.ops.convert_to_tensor(array) for name, array in arrays.items()}
    if keras.backend.backend() == "jax":
        return _make_jax_step(model, settings, batch)
    from mtlcc_keras.runs.info import ModelOrigin, RunInfo
    from mtlcc_keras.runs.model import make_step, make_trainable
    from mtlcc_keras.runs.optimizer import make_optimizer

    info = RunInfo(recipe=recipe, bands=MTLCC_BANDS, classes=(), calendar=calendar)
    model = make_trainable(model, ModelOrigin(info=info))
    model.compile(make_optimizer(settings, 1000), jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    step = make_step(model, xla=True, date_count=case["dates"])
    return lambda: step(batch)


def _make_jax_step(model: keras.Model, settings: NetworkSettings, batch: dict[str, Any]) -> Callable[[], Any]:
    """Return the equivalent of `make_step`."""
    import jax

    optimizer = keras.optimizers.Adam(epsilon=settings.epsilon)
    optimizer.build(model.trainable_variables)

    def compute_loss(weights: Any, state_variables: Any, batch: Any) -> Any:
        inputs = {name: batch[name] for name in model.input}
        outputs, state_variables = model.stateless_call(weights, state_variables, inputs, training=True)
        return MaskedCrossEntropy()(batch["label"], outputs["logits"]), state_variables

    def update_weights(state: Any, batch: Any) -> Any:
        weights, state_variables, moments = state
        (loss, state_variables), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
            weights, state_variables, batch
        )
        gradients = [gradient + settings.l2 * weight for gradient, weight in zip(gradients, weights, strict=True)]
        weights, moments = optimizer.stateless_apply(moments, gradients, weights)
        return (weights, state_variables, moments), loss

    compiled = jax.jit(update_weights, donate_argnums=0)
    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
    state = tuple([variable.value for variable in group] for group in groups)

    def step() -> Any:
        nonlocal state
        state, loss = compiled(state, batch)
        return loss

    return step


def time_keras(case: Request) -> dict[str, Measurement]:
    if case["gpu"] and not keras.distribution.list_devices("gpu"):
        raise SystemExit(f"Keras on {keras.backend.backend()} sees no GPU.")
    wait = keras.ops.convert_to_numpy
    return {"training": measure_async_rate(make_training_step(case), wait, case["batch"], case["seconds"])}


if __name__ == "__main__":
    run_timer_main(time_keras)
