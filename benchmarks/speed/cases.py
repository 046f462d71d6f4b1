"""The models and shapes that are timed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from benchmarks.speed.table import Target

BAND_COUNT = 13
CLASS_COUNT = 17
LARGE_BATCH_FACTOR = 4
"""The size of the SavedModel and unthreaded rows' batches, as a multiple of the training batch size."""
Baseline = Literal["original", "plain PyTorch", "stock Keras", "paper ConvGRU 256"]


@dataclasses.dataclass(frozen=True)
class BenchmarkCase:
    """A model and its input shape.

    Attributes:
        pixels: The side length of a tile. None for parcels.
        steps_per_epoch: Chosen so that an epoch takes about a second.
        baselines: The implementations that training and inference are compared with.
        setting_overrides: Settings that replace the recipe's.
        has_unthreaded_row: Whether inference is also timed with one intra-op thread.
    """

    name: str
    model: str
    pixels: int | None
    dates: int
    batch_size: int
    steps_per_epoch: int
    baselines: Mapping[Baseline, Target]
    setting_overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    recipe: str = "paper"
    epochs: int = 4
    has_saved_model_rows: bool = True
    has_unthreaded_row: bool = False

    def shrink(self) -> "BenchmarkCase":
        """Return the case with minimal input sizes, for `--quick`."""
        return dataclasses.replace(self, pixels=self.pixels and 6, dates=8, batch_size=2, steps_per_epoch=2, epochs=2)


_MTLCC_TARGETS: dict[Baseline, Target] = {"original": Target(ratio=5, utilization=0.8)}
_CONVGRU_TARGETS: dict[Baseline, Target] = {**_MTLCC_TARGETS, "plain PyTorch": Target()}
_TRANSFORMER_TARGETS: dict[Baseline, Target] = {"original": Target(ratio=2), "plain PyTorch": Target()}
_PARITY_TARGETS: dict[Baseline, Target] = {"original": Target(ratio=1)}
_STOCK_KERAS_TARGETS: dict[Baseline, Target] = {"stock Keras": Target(ratio=1)}
_DEFAULT_RECIPE_TARGETS: dict[Baseline, Target] = {"paper ConvGRU 256": Target()}
_UNTUNED_TRANSFORMER_SETTINGS = {"width": 80, "heads": 5, "layers": 2}

PAPER_CONVGRU = BenchmarkCase("convgru 256", "convgru", 24, 30, 2, 2, _CONVGRU_TARGETS, epochs=3)
CASES = (
    BenchmarkCase("convgru 64", "convgru", 24, 30, 4, 4, _CONVGRU_TARGETS, {"filters": 64}, has_unthreaded_row=True),
    BenchmarkCase("convlstm 64", "convlstm", 24, 30, 4, 4, _MTLCC_TARGETS, {"filters": 64}),
    BenchmarkCase(
        "convlstm 64 without norm",
        "convlstm",
        24,
        30,
        4,
        4,
        _STOCK_KERAS_TARGETS,
        {"filters": 64, "norm": "none"},
        has_saved_model_rows=False,
    ),
    BenchmarkCase("convgru 48 untuned", "convgru", 38, 17, 3, 4, _CONVGRU_TARGETS, {"filters": 48}),
    BenchmarkCase("convlstm 256", "convlstm", 24, 30, 2, 2, _MTLCC_TARGETS, epochs=3),
    PAPER_CONVGRU,
    BenchmarkCase("default convgru", "convgru", 24, 30, 4, 24, _DEFAULT_RECIPE_TARGETS, recipe="default"),
    BenchmarkCase("default tile-attention", "tile-attention", 24, 30, 4, 64, _DEFAULT_RECIPE_TARGETS, recipe="default"),
    BenchmarkCase("transformer", "transformer", None, 70, 256, 4, _TRANSFORMER_TARGETS, has_unthreaded_row=True),
    BenchmarkCase(
        "transformer 80 untuned", "transformer", None, 45, 100, 16, _TRANSFORMER_TARGETS, _UNTUNED_TRANSFORMER_SETTINGS
    ),
    BenchmarkCase("lstm", "lstm", None, 70, 256, 16, _PARITY_TARGETS, has_unthreaded_row=True),
    BenchmarkCase("tempcnn", "tempcnn", None, 70, 256, 16, _PARITY_TARGETS, has_unthreaded_row=True),
    BenchmarkCase("msresnet", "msresnet", None, 70, 256, 16, _PARITY_TARGETS, has_unthreaded_row=True),
    BenchmarkCase("duplo", "duplo", None, 70, 256, 1, _PARITY_TARGETS, epochs=3),
    BenchmarkCase("default transformer", "transformer", None, 70, 256, 4, {}, recipe="default"),
)
