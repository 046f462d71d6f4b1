"""DuPLO (Interdonato and others, 2019), as Rußwurm and Körner (2020) built it for parcels."""

import keras
from pydantic import PositiveFloat, PositiveInt

from mtlcc_keras.layers import Dropout, SequenceGRU, SoftAttention, StepDense
from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.blocks import (
    PAPER_ADAM_RANGES,
    PAPER_DROPOUT_RANGE,
    PAPER_PARCEL_TRAINING,
    PARCEL_RANGES,
    ParcelSettings,
    make_batch_norm,
    resample_to_fixed_length,
)
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import Rate


class DuPLOSettings(ParcelSettings):
    width: PositiveInt = 128
    dropout: Rate = 0.4
    learning_rate: PositiveFloat = 1e-3


def build_duplo(spec: ModelSpec, settings: DuPLOSettings) -> keras.Model:
    """A parcel is a single pixel, so the original's 1 x 1 convolutions are dense layers here."""

    def apply_dense_blocks(features: Tensor, widths: list[int], name: str) -> Tensor:
        for number, width in enumerate(widths, 1):
            features = StepDense(max(width, 1), "relu", name=f"{name}{number}")(features)
            features = Dropout(settings.dropout)(make_batch_norm(f"{name}{number}_norm")(features))
        return features

    inputs = build_inputs(spec, settings)
    steps = resample_to_fixed_length(inputs, settings)
    stacked = keras.layers.Dense(128, name="stack")(keras.layers.Flatten()(steps))
    convolved = apply_dense_blocks(stacked, [settings.width // 4, settings.width // 2, settings.width], "convolution")
    gru = SequenceGRU(settings.width, name="gru")
    attended, _ = SoftAttention(name="attention")(gru(apply_dense_blocks(steps, [32, 64], "shallow")))
    pooled = keras.layers.Concatenate(name="pooled")([convolved, attended])
    return inputs.build_model(
        "duplo",
        logits=keras.layers.Dense(spec.class_count, name="classes")(pooled),
        convolution_logits=keras.layers.Dense(spec.class_count, name="convolution_classes")(convolved),
        recurrent_logits=keras.layers.Dense(spec.class_count, name="recurrent_classes")(attended),
    )


_PAPER = DuPLOSettings.model_validate(PAPER_PARCEL_TRAINING | {"epochs": 1500, "width": 1024})

DUPLO = ModelDefinition(
    "parcels",
    build_duplo,
    {"default": DuPLOSettings(), "paper": _PAPER},
    search_ranges={
        "default": PARCEL_RANGES | {"learning_rate": "1e-4:1e-2:log", "width": "64,128,256,512", "dropout": "0:0.6"},
        "paper": PAPER_ADAM_RANGES | {"width": "128,256,512,1024", "dropout": PAPER_DROPOUT_RANGE},
    },
    auxiliary_losses={"convolution_logits": 0.3, "recurrent_logits": 0.3},
    stage_titles={
        "scaled": "input",
        r"convolution(\d+)": r"convolution \1",
        r"shallow(\d+)": r"dense \1",
        "(gru|attention|pooled)": r"\1",
    },
    microbatch_size=256,
)
