"""MTLCC (Rußwurm and Körner, 2018): a convolutional RNN over the dates, and a convolutional classifier."""

import dataclasses
import functools
from typing import Any, Literal

import keras
from pydantic import NonNegativeInt, PositiveInt

from mtlcc_keras.layers import (
    ConvGRU,
    ConvLSTM,
    DatePooling,
    Dropout,
    PaperDateChannels,
    SeasonDateChannels,
)
from mtlcc_keras.layers.normalization import Norm
from mtlcc_keras.models.blocks import apply_conv_block
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec, TileGeometry
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import PAPER_TRAINING, TILE_RANGES, Kernel, Rate, TileSettings

_RECURRENT_RADIUS_FACTOR = 5


class ConvGRUSettings(TileSettings):
    filters: PositiveInt = 32
    layers: PositiveInt = 1
    kernel_size: Kernel = (1, 1)
    bidirectional: bool = True
    norm: Norm = "none"
    compression_filters: NonNegativeInt = 0
    aggregation: Literal["state", "pooled", "mean", "sum"] = "pooled"
    head_filters: NonNegativeInt = 32
    activation: Literal["leaky_relu", "relu"] = "leaky_relu"
    dropout: Rate = 0.0
    recurrent_dropout: Rate = 0.0


class ConvLSTMSettings(ConvGRUSettings):
    peephole: bool = False


def build_mtlcc(spec: ModelSpec, settings: ConvGRUSettings) -> keras.Model:
    """Return the model for tiles of any size. Peepholes fix the size at `spec.tile_size`."""
    name, layer_class, size = "convgru", functools.partial(ConvGRU), None
    if isinstance(settings, ConvLSTMSettings):
        name, layer_class = "convlstm", functools.partial(ConvLSTM, peephole=settings.peephole)
        size = spec.tile_size if settings.peephole else None
    inputs = build_inputs(spec, settings, (size, size))
    if settings.encoding == "paper":
        images = PaperDateChannels(name="channels")(inputs.scale_bands(), inputs.dates)
    else:
        images = SeasonDateChannels(spec.calendar.days, name="channels")(inputs.scale_bands(), inputs.days)

    states = []
    for number in range(1, settings.layers + 1):
        if settings.compression_filters:
            images = apply_conv_block(
                images, inputs.valid, settings.compression_filters, (1, 1), settings.activation, f"compress{number}"
            )
        if settings.dropout:
            images = Dropout(settings.dropout)(images)
        sequences = number < settings.layers or settings.aggregation in ("mean", "sum")
        encoded = layer_class(
            settings.filters,
            settings.kernel_size,
            settings.norm,
            settings.bidirectional,
            sequences,
            settings.recurrent_dropout,
            pool=settings.aggregation == "pooled",
            name=f"encoder{number}",
        )(images, inputs.valid)
        state, images = encoded if sequences else (encoded, None)
        states.append(state)

    width = settings.head_filters or spec.class_count
    if settings.aggregation in ("state", "pooled"):
        joined = keras.layers.Concatenate(name="states")(states)
        logits = apply_conv_block(
            joined, inputs.observed, width, settings.head_kernel_size, settings.activation, "head"
        )
    else:
        each_date = apply_conv_block(
            images, inputs.valid, width, settings.head_kernel_size, settings.activation, "head"
        )
        logits = DatePooling(settings.aggregation)(each_date, inputs.valid)
    if settings.head_filters:
        logits = keras.layers.Dense(spec.class_count, name="classes")(logits)
    return inputs.build_model(name, logits=logits)


_PAPER: dict[str, Any] = PAPER_TRAINING | {
    "filters": 256,
    "norm": "tile",
    "kernel_size": 3,
    "aggregation": "state",
    "head_filters": 0,
    "flips": 0.0,
    "sample_dates": 30,
    "epochs": 60,
    "learning_rate": 0.01,
    "epsilon": 0.9,
}


def _get_geometry(settings: ConvGRUSettings) -> TileGeometry:
    """A recurrent kernel's receptive field grows with every date, but its effect decays quickly."""
    spans_tile, radius = settings.norm == "tile", max(settings.kernel_size) // 2
    return TileGeometry(
        halo=max(settings.head_kernel_size) // 2 + _RECURRENT_RADIUS_FACTOR * (radius or spans_tile),
        spans_tile=spans_tile,
        has_fixed_size=getattr(settings, "peephole", False),
    )


CONVGRU = ModelDefinition(
    "tiles",
    build_mtlcc,
    {"default": ConvGRUSettings(), "paper": ConvGRUSettings(**_PAPER, batch_size=32)},
    search_ranges={
        "default": TILE_RANGES | {"filters": "16,32,64,128", "kernel_size": "1,3"},
        "paper": {
            "learning_rate": "1e-3:1e-1:log",
            "filters": "32,64,128,256",
            "kernel_size": "1,3,5",
            "head_kernel_size": "1,3,5",
        },
    },
    get_geometry=_get_geometry,
    stage_titles={
        "scaled": "input",
        r"compress(\d+)": r"compression \1",
        r"encoder(\d+)": r"encoder \1",
        "head": "head",
    },
    threaded_recipes=("paper",),
)
CONVLSTM = dataclasses.replace(
    CONVGRU, recipes={"default": ConvLSTMSettings(), "paper": ConvLSTMSettings(**_PAPER, batch_size=28)}
)
