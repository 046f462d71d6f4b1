"""The bidirectional LSTM of Rußwurm and Körner (2020)."""

import warnings

import keras
from pydantic import PositiveInt

from mtlcc_keras.layers import BidirectionalLSTM, Dropout, SeasonDateChannels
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
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import Rate

# Keras warns that an LSTM does not propagate masks. Each of ours receives the mask explicitly.
warnings.filterwarnings("ignore", r"Layer '\w*lstm\w*' .* was passed an input with a mask")


class LSTMSettings(ParcelSettings):
    width: PositiveInt = 64
    layers: PositiveInt = 1
    dropout: Rate = 0.2


def build_lstm(spec: ModelSpec, settings: LSTMSettings) -> keras.Model:
    """Classify the final memory of every layer and direction."""
    inputs = build_inputs(spec, settings)
    paper = settings.encoding == "paper"
    if paper:
        steps, valid = make_layer_norm("input_norm")(resample_to_fixed_length(inputs, settings)), None
    else:
        steps, valid = SeasonDateChannels(spec.calendar.days)(inputs.scale_bands(), inputs.days), inputs.valid
    memories = []
    for number in range(1, settings.layers + 1):
        if number > 1:
            steps = Dropout(settings.dropout)(steps)
        lstm = BidirectionalLSTM(settings.width, not paper, number < settings.layers, name=f"lstm{number}")
        steps, _, forward, _, backward = lstm(steps, mask=valid)
        memories += [forward, backward]
    pooled = make_layer_norm("pooled")(keras.layers.Concatenate()(memories))
    return inputs.build_model("lstm", logits=keras.layers.Dense(spec.class_count, name="classes")(pooled))


_PAPER = LSTMSettings(
    **PAPER_PARCEL_TRAINING, width=32, layers=4, dropout=0.710883, learning_rate=0.010489, l2=0.000371
)


def _is_searchable(name: str, settings: LSTMSettings, searched: set[str]) -> bool:
    """Dropout lies between the layers."""
    return name != "dropout" or "layers" in searched or settings.layers > 1


LSTM = ModelDefinition(
    "parcels",
    build_lstm,
    {"default": LSTMSettings(), "paper": _PAPER},
    search_ranges={
        "default": PARCEL_RANGES | {"width": "32,64,128", "layers": "1,2,3", "dropout": "0:0.5"},
        "paper": PAPER_ADAM_RANGES | {"width": PAPER_WIDTH_RANGE, "layers": "1:7", "dropout": PAPER_DROPOUT_RANGE},
    },
    is_searchable=_is_searchable,
    stage_titles={"scaled": "input", r"lstm(\d+)": r"lstm \1", "pooled": "pooled"},
    microbatch_size=256,
)
