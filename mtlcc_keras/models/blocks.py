"""Building blocks and settings that several models share."""

from typing import Any

import keras
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from mtlcc_keras.layers import BatchNorm, EvenlySpacedDates, ReflectConv, ValidBatchNorm
from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.inputs import ModelInputs
from mtlcc_keras.models.settings import NETWORK_RANGES, PAPER_TRAINING, DateDropout, NetworkSettings, Rate

PAPER_DATES = 70
PAPER_PARCEL_TRAINING: dict[str, Any] = PAPER_TRAINING | {
    "sample_dates": PAPER_DATES,
    "epochs": 150,
    "batch_size": 256,
    "mixup": 0.0,
}


def apply_conv_block(
    images: Tensor, valid: Tensor, filters: int, kernel_size: tuple[int, int], activation: str, name: str
) -> Tensor:
    """Apply a convolution, batch norm over the valid pixels, and `relu` or `leaky_relu`."""
    images = ReflectConv(filters, kernel_size, name=f"{name}_conv")(images)
    images = ValidBatchNorm(momentum=0.9, epsilon=1e-3, name=f"{name}_norm")(images, valid)
    return keras.layers.ReLU(negative_slope=0.2 if activation == "leaky_relu" else 0.0, name=name)(images)


PARCEL_RANGES = NETWORK_RANGES | {"mixup": "0:0.5", "noise": "0:0.3"}
# The ranges of Rußwurm and Körner (2020): the paper's where it states them, and else those of `src/tune.py` in
# MarcCoru/crop-type-mapping. That gave hyperopt these exponents of 10 where it expects natural logarithms.
PAPER_ADAM_RANGES = {"learning_rate": "1e-8:1e-1:log", "l2": "1e-12:1e-1:log"}
PAPER_WIDTH_RANGE = "16,32,64,128,256"
PAPER_DROPOUT_RANGE = "0:0.99"


class ParcelSettings(NetworkSettings):
    """The default recipe's training, for every parcel network."""

    learning_rate: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 0.4
    min_steps: PositiveInt = 800
    date_dropout: DateDropout = 0.3
    mixup: Rate = 0.3
    band_ratios: bool = True
    label_smoothing: Rate = 0.1
    date_shift: NonNegativeFloat = 10.0
    noise: NonNegativeFloat = 0.1


def resample_to_fixed_length(inputs: ModelInputs, settings: NetworkSettings) -> Tensor:
    """Return scaled bands `(batch, steps, bands)`: evenly spaced dates for the paper, or else gap-filled."""
    if settings.encoding == "paper":
        steps = settings.sample_dates or PAPER_DATES
        return EvenlySpacedDates(steps, name="steps")(inputs.scale_bands(), inputs.valid)
    return inputs.fill_gaps(inputs.scale_bands())


def make_layer_norm(name: str) -> keras.layers.Layer:
    """Return a layer norm with PyTorch's epsilon."""
    return keras.layers.LayerNormalization(epsilon=1e-5, name=name)


def make_batch_norm(name: str) -> keras.layers.Layer:
    """Return a batch norm with PyTorch's epsilon and momentum."""
    return BatchNorm(momentum=0.9, epsilon=1e-5, name=name)
