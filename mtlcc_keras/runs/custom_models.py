"""Checking a user's own architecture, and measuring the facts that the registry states for ours."""

import datetime as dt
import hashlib
import json
import re
import tempfile
from pathlib import Path

import keras
import numpy as np

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.seasons import encode_dates
from mtlcc_keras.models.definition import ModelSpec, TileGeometry
from mtlcc_keras.runs.info import CustomModel
from mtlcc_keras.runs.model_file import read_model

_YEAR = 2020
_DATE_COUNT = 8
_PROBE_SIZE = 49
_AUTOMATIC_NUMBERS = re.compile(r'_\d+(?=")|"shared_object_id": \d+')


def describe_custom_model(model: keras.Model, spec: ModelSpec) -> CustomModel:
    """Return the architecture's hash and tile geometry.

    Raises:
        InputError: If the model cannot be loaded again without executing stored code, if it returns
            probabilities, or if padded dates or other examples of a batch change its predictions.
    """
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.keras"))
        probe = read_model(path, "`model`")
    # Weights that start at 0 would hide the paths that training opens.
    for weight in probe.trainable_weights:
        if not keras.ops.any(weight != 0):
            weight.assign(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    _check_logits(probe, spec)
    geometry = _measure_geometry(probe, spec) if spec.tile_size else TileGeometry()
    config = _AUTOMATIC_NUMBERS.sub("", json.dumps(json.loads(model.to_json())["config"], sort_keys=True))
    return CustomModel(architecture=hashlib.sha256(config.encode()).hexdigest(), geometry=geometry)


def _make_inputs(spec: ModelSpec, size: int | None) -> dict[str, np.ndarray]:
    statistics, band_count = spec.get_statistics(), len(spec.bands)
    days = np.linspace(statistics.first_day, statistics.last_day, _DATE_COUNT).round()
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, _DATE_COUNT, *([size] * 2 if size else []), band_count))
    return {
        "reflectance": (statistics.centre[:band_count] + noise * statistics.scale[:band_count]).astype(np.float32),
        "dates": np.tile(encode_dates(spec.calendar.get_start_date(_YEAR) + dt.timedelta(day) for day in days), (2, 1)),
        "season_year": np.full(2, _YEAR, np.int32),
    }


def _predict_logits(model: keras.Model, inputs: dict[str, np.ndarray]) -> np.ndarray:
    tensors = {name: keras.ops.convert_to_tensor(array) for name, array in inputs.items()}
    return keras.ops.convert_to_numpy(model(tensors, training=False)["logits"])


def _check_logits(model: keras.Model, spec: ModelSpec) -> None:
    inputs = _make_inputs(spec, spec.tile_size)
    try:
        expected = _predict_logits(model, inputs)[:1]
    except Exception as error:  # Each backend and layer has its own error for a size that does not fit.
        examples = (
            f"tiles of {spec.tile_size} px, the dataset's `tile_size`" if spec.tile_size else "a batch of parcels"
        )
        raise InputError(f"`model` fails on {examples}.\n{str(error)[:600]}") from error
    if spec.class_count > 1 and (expected >= 0).all() and np.allclose(expected.sum(axis=-1), 1, atol=1e-3):
        raise InputError("`model` ends in a softmax, and logits are expected. Remove the activation.")
    padded = {name: array[:1] for name, array in inputs.items()}
    for name in ("reflectance", "dates"):
        padded[name] = np.concatenate([padded[name], np.zeros_like(padded[name])], axis=1)
    difference = np.abs(_predict_logits(model, padded) - expected).max()
    if not difference <= 1e-3 * max(np.abs(expected).max(), 1e-3):
        raise InputError(
            f"Padded dates, other examples of a batch or chance change the logits of `model`, by {difference:.2g}.\n"
            "Pass `inputs.valid` as the mask of each layer that spans dates, as in "
            '`DatePooling("mean")(features, inputs.valid)`, or for parcels use `inputs.fill_gaps(features)`.'
        )


def _measure_geometry(model: keras.Model, spec: ModelSpec) -> TileGeometry:
    """Change the central pixel, and see how far from it the logits change."""
    assert spec.tile_size
    inputs = _make_inputs(spec, _PROBE_SIZE)
    try:
        logits = _predict_logits(model, inputs)
    except Exception:  # Each backend and layer has its own error for a size that does not fit.
        logits = np.empty(0)
    if logits.shape[1:3] != (_PROBE_SIZE, _PROBE_SIZE):
        return TileGeometry(halo=spec.tile_size // 4, has_fixed_size=True)
    center = _PROBE_SIZE // 2
    inputs["reflectance"][:, :, center, center] *= 3
    is_changed = (np.abs(_predict_logits(model, inputs) - logits) > 1e-6 * np.abs(logits).max()).any(axis=(0, 3))
    radius = int(np.abs(np.argwhere(is_changed) - center).max(initial=0))
    return TileGeometry(halo=radius) if radius < center else TileGeometry(halo=spec.tile_size // 4, spans_tile=True)
