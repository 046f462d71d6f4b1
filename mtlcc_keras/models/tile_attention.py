"""Both papers in one tile model: attention over each pixel's dates, then a light convolutional head."""

from typing import Literal

import keras
from keras import ops
from pydantic import PositiveInt

from mtlcc_keras.layers import DateAttention, Dropout, SeasonDateChannels
from mtlcc_keras.models.blocks import apply_conv_block
from mtlcc_keras.models.definition import ModelDefinition, ModelSpec, TileGeometry
from mtlcc_keras.models.inputs import build_inputs
from mtlcc_keras.models.settings import TILE_RANGES, DateDropout, Fraction, Rate, TileSettings


class TileAttentionSettings(TileSettings):
    width: PositiveInt = 12
    heads: PositiveInt = 20
    head_filters: PositiveInt = 32
    dropout: Rate = 0.3
    min_steps: PositiveInt = 1200
    flips: Fraction = 0.5
    date_dropout: DateDropout = 0.3
    encoding: Literal["season"] = "season"


def build_tile_attention(spec: ModelSpec, settings: TileAttentionSettings) -> keras.Model:
    """Each date of each pixel passes through one small layer only. All else works on the composites."""
    inputs = build_inputs(spec, settings, (None, None))
    statistics = spec.get_statistics()
    spectra = ops.transpose(inputs.scale_bands(), (0, 2, 3, 1, 4))
    calendar = SeasonDateChannels(spec.calendar.days, name="calendar")(None, inputs.days)
    date_embedding = keras.layers.Dense(settings.width, name="date_embedding")(calendar)
    band_embedding = keras.layers.Dense(settings.width, use_bias=False, name="embedding")(spectra)
    features = keras.layers.ReLU(name="features")(band_embedding + date_embedding[:, None, None])
    attention = DateAttention(settings.heads, statistics.first_day, statistics.last_day, name="attention")
    composites, _ = attention(features, inputs.days, inputs.valid)
    pooled = keras.layers.Dense(settings.head_filters, name="pooled")(Dropout(settings.dropout)(composites))
    head = apply_conv_block(
        pooled, inputs.observed, settings.head_filters, settings.head_kernel_size, "leaky_relu", "head"
    )
    return inputs.build_model("tile_attention", logits=keras.layers.Dense(spec.class_count, name="classes")(head))


TILE_ATTENTION = ModelDefinition(
    "tiles",
    build_tile_attention,
    {"default": TileAttentionSettings()},
    search_ranges={"default": TILE_RANGES | {"width": "8,12,24,48", "heads": "8,12,20,32", "dropout": "0:0.5"}},
    get_geometry=lambda settings: TileGeometry(halo=max(settings.head_kernel_size) // 2),
    stage_titles={"scaled": "input", "(attention|pooled|head)": r"\1"},
)
