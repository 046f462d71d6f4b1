"""TempCNN (Pelletier, Webb and Petitjean, 2019), as Rußwurm and Körner (2020) built it."""

import keras
from pydantic import PositiveInt

from mtlcc_keras.layers import Dropout
from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.blocks import (
    PAPER_ADAM_RANGES,
    PAPER_DROPOUT_RANGE,
    PAPER_PARCEL_TRAINING,
    PAPER_WIDTH_RANGE,
    PARCEL_RANGES,
    ParcelSettings,
    make_batch_norm,
    resample_to_fixed_length,
)
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import OddSide, Rate


class TempCNNSettings(ParcelSettings):
    width: PositiveInt = 64
    kernel_size: OddSide = 5
    dropout: Rate = 0.2


def build_tempcnn(spec: ModelSpec, settings: TempCNNSettings) -> keras.Model:
    def apply_block(layer: keras.layers.Layer, features: Tensor) -> Tensor:
        normalized = make_batch_norm(f"{layer.name}_norm")(layer(features))
        return Dropout(settings.dropout)(keras.layers.ReLU()(normalized))

    inputs = build_inputs(spec, settings)
    steps = resample_to_fixed_length(inputs, settings)
    for number in (1, 2, 3):
        steps = apply_block(
            keras.layers.Conv1D(settings.width, settings.kernel_size, padding="same", name=f"conv{number}"), steps
        )
    hidden = apply_block(keras.layers.Dense(4 * settings.width, name="dense"), keras.layers.Flatten()(steps))
    return inputs.build_model("tempcnn", logits=keras.layers.Dense(spec.class_count, name="classes")(hidden))


_PAPER = TempCNNSettings(**PAPER_PARCEL_TRAINING, dropout=0.5, learning_rate=0.001, l2=1e-6)

TEMPCNN = ModelDefinition(
    "parcels",
    build_tempcnn,
    {"default": TempCNNSettings(), "paper": _PAPER},
    search_ranges={
        "default": PARCEL_RANGES | {"width": "16,32,64,128", "kernel_size": "3,5,7", "dropout": "0:0.5"},
        "paper": PAPER_ADAM_RANGES
        | {"width": PAPER_WIDTH_RANGE, "kernel_size": "3,5,7", "dropout": PAPER_DROPOUT_RANGE},
    },
    stage_titles={"scaled": "input", r"conv(\d+)": r"convolution \1", "dense": "dense"},
)
