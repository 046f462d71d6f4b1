"""Limits for the layers whose memory is quadratic in the number of dates."""

import keras

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.layers import SelfAttention

MAX_DATE_COUNT = 1000
FULL_BATCH_DATE_COUNT = 128
"""Batches of longer series shrink, so that they hold no more pairs of dates than a batch of this length."""


def attends_to_all_dates(model: keras.Model) -> bool:
    """Return whether `model` has self-attention over the input's dates, and not over a fixed number of steps."""
    return any(isinstance(layer, SelfAttention) and layer.output[0].shape[1] is None for layer in model.layers)


def check_date_count(date_count: int, source: str) -> None:
    """Refuse more than `MAX_DATE_COUNT` dates. `source` names the series in the message."""
    if date_count > MAX_DATE_COUNT:
        raise InputError(
            f"{source} has {date_count:,} dates, and self-attention and mixup take at most {MAX_DATE_COUNT:,}. "
            "Use fewer dates or shorter seasons, or train tempcnn with the setting mixup=0."
        )


def limit_batch_size(model: keras.Model, batch_size: int, date_count: int) -> int:
    """Return how many of `batch_size` series of `date_count` dates to run at once.

    Raises:
        InputError: If the series are too long for `model`.
    """
    if not attends_to_all_dates(model):
        return batch_size
    check_date_count(date_count, "A series")
    return max(1, batch_size * FULL_BATCH_DATE_COUNT**2 // max(date_count, FULL_BATCH_DATE_COUNT) ** 2)
