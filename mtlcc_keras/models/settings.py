"""The settings that all models share. Each model adds its own, and `--set` can change any of them."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from mtlcc_keras.core.records import Record

Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DateDropout = Annotated[float, Field(ge=0, le=0.5)]
Precision = Literal["float32", "mixed_bfloat16", "mixed_float16"]


def _check_odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError("a kernel's side must be odd")
    return side


def _parse_pair(value: Any) -> Any:
    sides = value.strip("()[] ").replace("x", ",").split(",") if isinstance(value, str) else value
    sides = [sides] if isinstance(sides, int) else sides
    return list(sides) * 2 if isinstance(sides, list | tuple) and len(sides) == 1 else sides


OddSide = Annotated[PositiveInt, AfterValidator(_check_odd)]
Kernel = Annotated[tuple[OddSide, OddSide], BeforeValidator(_parse_pair)]


class Settings(Record):
    """Settings of every model. `docs/models.md` explains each.

    Attributes:
        encoding: `season` scales bands by the training split's statistics and aligns dates on the season's calendar.
            `paper` gives the model the published inputs.
        balance: A class's labels are weighted by its size to the power of minus this. At 1, all classes count alike.
        calibrate: Whether the probabilities are fitted to the validation split when training ends.
    """

    model_config = Record.model_config | {"allow_inf_nan": False}

    encoding: Literal["season", "paper"] = "season"
    balance: Fraction = 0.0
    calibrate: bool = True


class NetworkSettings(Settings):
    """How a network is trained. None stands for a value that is chosen from the data or the device."""

    epochs: PositiveInt | None = None
    min_steps: PositiveInt = 600
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat = 3e-3
    schedule: Literal["cosine", "constant", "inverse-sqrt"] = "cosine"
    warmup_steps: NonNegativeInt | None = None
    beta_1: Rate = 0.9
    beta_2: Rate = 0.99
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.05
    l2: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat = 1.0
    label_smoothing: Rate = 0.0
    keep: Literal["best", "last"] = "best"
    patience: NonNegativeInt = 0

    sample_dates: NonNegativeInt = 0
    date_dropout: DateDropout = 0.25
    cut_off: Fraction = 0.25
    band_ratios: bool = False
    date_shift: NonNegativeFloat = 0.0
    noise: NonNegativeFloat = 0.0

    precision: Precision | None = None
    xla: bool | None = None


class TileSettings(NetworkSettings):
    """What the tile models share: their training, and a convolutional head."""

    learning_rate: PositiveFloat = 0.01
    min_steps: PositiveInt = 700
    flips: Fraction = 0.3
    head_kernel_size: Kernel = (3, 3)


PAPER_TRAINING: dict[str, Any] = {
    "encoding": "paper",
    "schedule": "constant",
    "warmup_steps": 0,
    "beta_2": 0.999,
    "weight_decay": 0.0,
    "clip_norm": 0.0,
    "label_smoothing": 0.0,
    "keep": "last",
    "date_dropout": 0.0,
    "cut_off": 0.0,
    "date_shift": 0.0,
    "noise": 0.0,
    "band_ratios": False,
}
"""Plain Adam and no augmentation, as in both papers."""

NETWORK_RANGES = {"learning_rate": "5e-4:3e-2:log", "weight_decay": "0.01:1:log", "date_dropout": "0:0.5"}
TILE_RANGES = NETWORK_RANGES | {"head_filters": "16,32,64", "head_kernel_size": "1,3,5"}
