"""The multi-scale 1D ResNet (Wang and others, 2018), as Rußwurm and Körner (2020) built it."""

import keras
from keras import ops
from pydantic import PositiveInt

from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.blocks import (
    PAPER_ADAM_RANGES,
    PAPER_PARCEL_TRAINING,
    PAPER_WIDTH_RANGE,
    PARCEL_RANGES,
    ParcelSettings,
    make_batch_norm,
    resample_to_fixed_length,
)
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import build_inputs

_STEP_COUNT = 512


class MSResNetSettings(ParcelSettings):
    width: PositiveInt = 8


def build_msresnet(spec: ModelSpec, settings: MSResNetSettings) -> keras.Model:
    inputs = build_inputs(spec, settings)
    steps = resample_to_fixed_length(inputs, settings)
    steps = ops.take(steps, [step * steps.shape[1] // _STEP_COUNT for step in range(_STEP_COUNT)], axis=1)
    stem = keras.layers.ReLU()(_apply_conv(steps, settings.width, 7, stride=2, padding=3, name="stem"))
    # After a ReLU, padding with zeros cannot change a maximum.
    stem = keras.layers.MaxPooling1D(3, strides=2)(keras.layers.ZeroPadding1D(1)(stem))
    branches = []
    for kernel_size in (3, 5, 7):
        branch = stem
        for depth in range(3):
            branch = _apply_residual_block(
                branch, settings.width * 2**depth, kernel_size, f"branch{kernel_size}_{depth + 1}"
            )
        branches.append(keras.layers.GlobalAveragePooling1D()(branch))
    pooled = keras.layers.Concatenate(name="pooled")(branches)
    return inputs.build_model("msresnet", logits=keras.layers.Dense(spec.class_count, name="classes")(pooled))


def _apply_residual_block(steps: Tensor, width: int, kernel_size: int, name: str) -> Tensor:
    """Every kernel pads by 1, so the wider ones shorten the series, and the shortcut is cut to fit."""
    path = keras.layers.ReLU()(_apply_conv(steps, width, kernel_size, stride=2, padding=1, name=f"{name}_first"))
    path = _apply_conv(path, width, kernel_size, stride=1, padding=1, name=f"{name}_second")
    # On several cores, oneDNN's gradient of a strided 1 x 1 kernel crashes or hangs for some batch sizes.
    # Pooling and splitting pick the same steps as slicing would, in a fifth of its time.
    shortcut = _apply_conv(
        keras.layers.MaxPooling1D(1, 2)(steps), width, 1, stride=1, padding=0, name=f"{name}_shortcut"
    )
    shortcut, _ = ops.split(shortcut, [path.shape[1]], axis=1)
    return keras.layers.ReLU(name=name)(keras.layers.Add()([path, shortcut]))


def _apply_conv(steps: Tensor, width: int, kernel_size: int, stride: int, padding: int, name: str) -> Tensor:
    padded = keras.layers.ZeroPadding1D(padding)(steps) if padding else steps
    return make_batch_norm(f"{name}_norm")(
        keras.layers.Conv1D(width, kernel_size, stride, use_bias=False, name=name)(padded)
    )


_PAPER = MSResNetSettings(**PAPER_PARCEL_TRAINING, width=32, learning_rate=0.000657, l2=0.000059)

MSRESNET = ModelDefinition(
    "parcels",
    build_msresnet,
    {"default": MSResNetSettings(), "paper": _PAPER},
    search_ranges={
        "default": PARCEL_RANGES | {"width": "4,8,16,32"},
        "paper": PAPER_ADAM_RANGES | {"width": PAPER_WIDTH_RANGE},
    },
    stage_titles={"scaled": "input", r"branch\d+_(\d+)": r"residual blocks \1", "(stem|pooled)": r"\1"},
)
