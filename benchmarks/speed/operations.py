"""The floating-point operations of the papers' models, with direct convolution.

Only matrix products and convolutions count, at two operations per multiply-accumulate (MAC). Winograd convolution
needs fewer, so its nominal utilization can exceed 100% of the machine's matmul peak.
"""

from collections.abc import Mapping
from typing import Any

TRAINING_PASSES = 3
"""The backward pass costs two forward passes."""


def count_forward_flops(case: Mapping[str, Any]) -> int:
    """Count for one example. `case` has `model`, `settings`, `pixels`, `dates`, `bands` and `classes`."""
    return 2 * _MAC_COUNTERS[case["model"]](**{**case, **case["settings"]})


def _count_mtlcc_macs(model: str, pixels: int, dates: int, bands: int, classes: int, filters: int, **_: object) -> int:
    gates = 3 if model == "convgru" else 4
    cell = 9 * (bands + 2 + filters) * gates * filters
    return pixels**2 * (2 * dates * cell + 9 * 2 * filters * classes)


def _count_transformer_macs(
    dates: int, bands: int, classes: int, width: int, heads: int, layers: int, **_: object
) -> int:
    inner = width // heads * heads
    block = 4 * width * inner + 2 * dates * inner + 8 * width**2
    return dates * (bands * width + layers * block) + width * classes


def _count_lstm_macs(dates: int, bands: int, classes: int, width: int, layers: int, **_: object) -> int:
    inputs = bands + (layers - 1) * 2 * width
    return 2 * dates * 4 * width * (inputs + layers * width) + 2 * layers * width * classes


def _count_tempcnn_macs(dates: int, bands: int, classes: int, width: int, kernel_size: int, **_: object) -> int:
    return dates * kernel_size * width * (bands + 2 * width) + 4 * width * (dates * width + classes)


def _count_msresnet_macs(bands: int, classes: int, width: int, **_: object) -> int:
    total = 256 * 7 * bands * width + 3 * 4 * width * classes
    for kernel in (3, 5, 7):
        length, channels = 128, width
        for filters in (width, 2 * width, 4 * width):
            strided_length = (length + 2 - kernel) // 2 + 1
            shortcut, length = (length + 1) // 2, strided_length + 3 - kernel
            total += filters * (channels * (strided_length * kernel + shortcut) + filters * length * kernel)
            channels = filters
    return total


def _count_duplo_macs(dates: int, bands: int, classes: int, width: int, **_: object) -> int:
    stacked = 128 * (dates * bands + width // 4) + width // 2 * (width // 4 + width)
    per_date = 32 * (bands + 64) + 3 * width * (64 + width) + width * (width + 2)
    return stacked + dates * per_date + 4 * width * classes


_MAC_COUNTERS: dict[str, Any] = {
    "convgru": _count_mtlcc_macs,
    "convlstm": _count_mtlcc_macs,
    "transformer": _count_transformer_macs,
    "lstm": _count_lstm_macs,
    "tempcnn": _count_tempcnn_macs,
    "msresnet": _count_msresnet_macs,
    "duplo": _count_duplo_macs,
}
