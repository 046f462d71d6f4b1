"""Every network trains with `compile` and `fit` on JAX, without TensorFlow."""

import json
import os
import subprocess
import sys

from mtlcc_keras.models.registry import MODELS
from tests.helpers.small_runs import SMALL_SETTINGS

SCRIPT = """
import json, sys
sys.modules["tensorflow"] = None
import keras, numpy as np
from mtlcc_keras.core.seasons import SeasonCalendar
from mtlcc_keras.models.crop_model import CropModel
from mtlcc_keras.models.definition import ModelSpec, Statistics
from mtlcc_keras.models.registry import Recipe

statistics = Statistics(
    centre=[2000, 2000, 0], scale=[1000, 1000, 0.3], ratio_bands=[0, 1], ratio_floors=[40, 40],
    first_day=0, last_day=300, revisit_days=30,
)
spec = ModelSpec(("B04", "B08"), 2, SeasonCalendar(start_month=1, start_day=1, days=365), statistics)
for name, settings in json.loads(sys.argv[1]).items():
    keras.utils.set_random_seed(0)
    recipe = Recipe.named(name, "default", settings)
    tile_shape = (2, 2) if recipe.definition.kind == "tiles" else ()
    labels = np.broadcast_to(np.arange(8).reshape(8, *[1] * len(tile_shape)) % 2, (8, *tile_shape))
    noise = np.random.default_rng(0).uniform(1000, 1200, (8, 3, *tile_shape, 2))
    inputs = {
        "reflectance": (noise + 2000 * np.eye(2)[labels][:, None]).astype("float32"),
        "dates": np.array([[20200301, 20200601, 0]] * 8, "int32"),
        "season_year": np.full(8, 2020, "int32"),
    }
    model = CropModel.from_graph(recipe.build(spec), recipe)
    if name == "random-forest":
        print(keras.backend.backend(), name, bool(np.isfinite(model(inputs)["features"]).all()))
        continue
    model.compile(keras.optimizers.Adam(0.02))
    logs = model.fit(inputs, labels, epochs=30, verbose=0).history
    has_learned = np.mean(logs["loss"][-5:]) < 0.8 * logs["loss"][0] and logs["cohen_kappa"][-1] > 0.5
    print(keras.backend.backend(), name, has_learned)

from benchmarks.speed.timers.gpu_keras import make_training_step
case = {"model": "convgru", "settings": {"filters": 4}, "classes": 3}
step = make_training_step(case | {"batch": 2, "pixels": 4, "dates": 2})
losses = [float(step()) for _ in range(20)]
print(keras.backend.backend(), "benchmark", losses[-1] < losses[0])
"""


def test_every_model_runs_on_the_jax_backend():
    command = [sys.executable, "-c", SCRIPT, json.dumps({name: SMALL_SETTINGS[name] for name in MODELS})]
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # It compiles faster.
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"jax {name} True" for name in (*MODELS, "benchmark")], result.stderr
