"""The Transformer of Rußwurm and Körner (2020), and the default recipe's version of it."""

from typing import Self

import keras
from keras import ops
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from mtlcc_keras.layers import DatePooling, Dropout, LocalChange, SelfAttention, SinusoidalPositions, StepDense
from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.blocks import (
    PAPER_ADAM_RANGES,
    PAPER_DROPOUT_RANGE,
    PAPER_PARCEL_TRAINING,
    PAPER_WIDTH_RANGE,
    PARCEL_RANGES,
    ParcelSettings,
    make_layer_norm,
    resample_to_fixed_length,
)
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec
from mtlcc_keras.models.inputs import ModelInputs, build_inputs
from mtlcc_keras.models.settings import Rate


class TransformerSettings(ParcelSettings):
    members: PositiveInt = 3
    width: PositiveInt = 32
    heads: PositiveInt = 4
    layers: PositiveInt = 2
    expansion: PositiveInt = 2
    noise: NonNegativeFloat = 0.0
    change_days: NonNegativeInt = 20
    calendar_points: NonNegativeInt = 26
    dropout: Rate = 0.0
    attention_dropout: Rate = 0.0

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads > self.width:
            raise ValueError(f"{self.heads} heads do not fit a width of {self.width}")
        return self


def build_transformer(spec: ModelSpec, settings: TransformerSettings) -> keras.Model:
    """Several `members` are trained in parallel, each with its own loss, and their logits are averaged."""
    inputs = build_inputs(spec, settings)
    paper = settings.encoding == "paper"
    if paper:
        encode, steps = _encode_by_index, resample_to_fixed_length(inputs, settings)
    else:
        encode, steps = _encode_by_day, inputs.scale_bands()
        if settings.change_days:
            steps = LocalChange(settings.change_days, name="change")(steps, inputs.days, inputs.valid)
    logits = []
    for member in range(1, settings.members + 1):
        prefix = f"member{member}_" if member > 1 else ""
        pooled = encode(steps, inputs, settings, prefix)
        logits.append(keras.layers.Dense(spec.class_count, use_bias=not paper, name=f"{prefix}classes")(pooled))
    members = ops.stack(logits, axis=1)
    return inputs.build_model("transformer", logits=ops.mean(members, axis=1), member_logits=members)


def _encode_by_index(steps: Tensor, inputs: ModelInputs, settings: TransformerSettings, prefix: str) -> Tensor:
    """Positions are indices, blocks normalize after the residual sum, and the maximum is pooled."""
    steps = StepDense(settings.width, name=f"{prefix}projection")(make_layer_norm(f"{prefix}input_norm")(steps))
    steps = make_layer_norm(f"{prefix}projection_norm")(steps)
    steps = steps + ops.cast(SinusoidalPositions(settings.width)(steps), steps.dtype)
    for number in range(1, settings.layers + 1):
        name = f"{prefix}block{number}"
        steps = make_layer_norm(f"{name}_attention_norm")(
            _add_residual(steps, _apply_attention(steps, None, settings, name), settings)
        )
        steps = make_layer_norm(f"{name}_dense_norm")(
            _add_residual(steps, _apply_feedforward(steps, settings, name), settings)
        )
    return keras.layers.GlobalMaxPooling1D(name=f"{prefix}pooled")(make_layer_norm(f"{prefix}output_norm")(steps))


def _encode_by_day(steps: Tensor, inputs: ModelInputs, settings: TransformerSettings, prefix: str) -> Tensor:
    """Positions are days, gaps are masked, and blocks normalize their input.

    The date enters before the first activation, so a spectrum can mean one thing in May and another in August. Beside
    the pooled mean and maximum, the classifier reads the encoded series at fixed points of the calendar.
    """

    def apply_dense(name: str, features: Tensor) -> Tensor:
        return StepDense(settings.width, name=prefix + name)(features)

    days = SinusoidalPositions(settings.width, longest=300.0, unit=3.0)(inputs.days)
    steps = keras.layers.ReLU()(apply_dense("embedding", steps) + apply_dense("date_embedding", days))
    steps = keras.layers.Add()([apply_dense("projection", steps), days])
    for number in range(1, settings.layers + 1):
        name = f"{prefix}block{number}"
        attended = _apply_attention(make_layer_norm(f"{name}_attention_norm")(steps), inputs.valid, settings, name)
        steps = _add_residual(steps, attended, settings)
        steps = _add_residual(
            steps, _apply_feedforward(make_layer_norm(f"{name}_dense_norm")(steps), settings, name), settings
        )
    steps = make_layer_norm(f"{prefix}output_norm")(steps)
    pooled = [DatePooling("mean")(steps, inputs.valid), DatePooling("max")(steps, inputs.valid)]
    if settings.calendar_points:
        points = inputs.fill_gaps(steps, settings.calendar_points)
        pooled.append(keras.layers.Flatten()(keras.layers.Rescaling(points.shape[1] ** -0.5)(points)))
    return keras.layers.Concatenate(name=f"{prefix}pooled")(pooled)


def _apply_attention(steps: Tensor, valid: Tensor, settings: TransformerSettings, name: str) -> Tensor:
    return SelfAttention(settings.heads, settings.attention_dropout, name=f"{name}_attention")(steps, valid)[0]


def _apply_feedforward(steps: Tensor, settings: TransformerSettings, name: str) -> Tensor:
    hidden = StepDense(settings.expansion * settings.width, "relu", name=f"{name}_expand")(steps)
    return StepDense(settings.width, name=f"{name}_contract")(hidden)


def _add_residual(steps: Tensor, change: Tensor, settings: TransformerSettings) -> Tensor:
    return keras.layers.Add()([steps, Dropout(settings.dropout)(change)])


_PAPER = PAPER_PARCEL_TRAINING | {
    "members": 1,
    "width": 128,
    "heads": 3,
    "layers": 3,
    "expansion": 4,
    "dropout": 0.262039,
    "attention_dropout": 0.1,
    "l2": 0.000413,
    "schedule": "inverse-sqrt",
    "learning_rate": 1.0,
    "warmup_steps": 1000,
    "beta_2": 0.98,
    "epsilon": 1e-9,
}

TRANSFORMER = ModelDefinition(
    "parcels",
    build_transformer,
    {"default": TransformerSettings(), "paper": TransformerSettings.model_validate(_PAPER)},
    search_ranges={
        "default": PARCEL_RANGES | {"width": "16,32,64,128", "heads": "1,2,4,8", "layers": "1,2,3", "dropout": "0:0.3"},
        # Width and warm-up determine the learning rate. The one that the original searched was never used.
        "paper": {
            "warmup_steps": "10,100,1000",
            "l2": PAPER_ADAM_RANGES["l2"],
            "width": PAPER_WIDTH_RANGE,
            "heads": "1:8",
            "layers": "1:8",
            "dropout": PAPER_DROPOUT_RANGE,
        },
    },
    stage_titles={
        "scaled": "input",
        "projection": "embedding",
        r"block(\d+)_contract": r"block \1",
        "pooled": "pooled",
    },
    microbatch_size=32,
)
