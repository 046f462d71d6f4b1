"""The first layer of every model, which computes masks and season days, and helpers for dates."""

from typing import Any

import keras
from keras import ops

from mtlcc_keras.core.seasons import MARGIN_DAYS
from mtlcc_keras.layers.base import Tensor, register


def compute_day_number(year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    """Return the ordinal of a Gregorian date. Years start in March, so that a leap day is the last of its year."""
    year = year - ops.cast(ops.less(month, 3), "int32")
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day


def count_days_since(dates: Tensor, year: Tensor, month: int, day: int) -> Tensor:
    """Return the number of days from `month` and `day` of `year` to each of the YYYYMMDD `dates`."""
    return compute_day_number(dates // 10000, dates // 100 % 100, dates % 100) - compute_day_number(year, month, day)


def expand_to_pixels(date_values: Tensor, reference: Tensor) -> Tensor:
    """Insert axes after axis 1 of `date_values` `(batch, dates, ...)` until it has the rank of `reference`."""
    while len(date_values.shape) < len(reference.shape):
        date_values = ops.expand_dims(date_values, 2)
    return date_values


@register
class Observations(keras.layers.Layer):
    """Sorts the inputs by date, converts dates to days of the season, and computes masks for missing values.

    In the shapes, `...` is `rows, columns` for tiles and empty for parcels.

    Args:
        start_month: The month in which the season starts.
        start_day: The day of that month on which the season starts.
        season_days: The length of the season. Dates more than `core.seasons.MARGIN_DAYS` outside it are masked. None
            masks no date.
        need_all_bands: Whether a valid observation requires all bands. Otherwise it requires at least one.
        shift_days: The maximum random offset that is added to the `days` of each example in training.

    Call arguments:
        reflectance: Float tensor of shape `(batch, dates, ..., bands)`, with NaN for missing values.
        dates: int32 tensor of shape `(batch, dates)`, as YYYYMMDD in any order, with 0 for padding.
        season_year: int32 tensor of shape `(batch,)`: the year in which the season starts.
        training: Whether to apply `shift_days`.

    Returns:
        A dictionary of tensors, sorted by date with the padding last.

        - `values`, `(batch, dates, ..., bands)`: the reflectance, with 0 where `present` is false.
        - `present`, `(batch, dates, ..., bands)`: whether a value is finite and its date is not masked.
        - `valid`, `(batch, dates, ...)`: whether a pixel or parcel has a valid observation on a date.
        - `observed`, `(batch, ...)`: whether it has any valid observation.
        - `dates`, `(batch, dates)`: the sorted dates.
        - `days`, `(batch, dates)`: days since the start of the season, in float32.

    Example:
        ```python
        layer = mtlcc_keras.layers.Observations(start_month=3, start_day=1, season_days=240)
        reflectance, dates = np.array([[[np.nan], [900.0], [0.0]]]), np.array([[20240321, 20240311, 0]], "int32")
        outputs = layer(reflectance, dates, np.array([2024], "int32"))
        assert np.array_equal(outputs["days"], [[10, 20, 0]])
        assert np.array_equal(outputs["valid"], [[True, False, False]])
        ```
    """

    def __init__(
        self,
        start_month: int,
        start_day: int,
        season_days: int | None = None,
        need_all_bands: bool = False,
        shift_days: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.start_month = start_month
        self.start_day = start_day
        self.season_days = season_days
        self.need_all_bands = need_all_bands
        self.shift_days = shift_days
        self.seed_generator = keras.random.SeedGenerator() if shift_days else None

    def call(
        self, reflectance: Tensor, dates: Tensor, season_year: Tensor, training: bool = False
    ) -> dict[str, Tensor]:
        order = ops.argsort(ops.where(dates > 0, dates, 10**8), axis=1)
        dates = ops.take_along_axis(dates, order, axis=1)
        reflectance = take_dates(reflectance, order)
        days = count_days_since(dates, season_year[:, None], self.start_month, self.start_day)
        is_used = dates > 0
        if self.season_days is not None:
            is_used = is_used & (days >= -MARGIN_DAYS) & (days < self.season_days + MARGIN_DAYS)
        days = ops.cast(ops.where(is_used, days, 0), "float32")
        if training and self.shift_days:
            days += keras.random.uniform(
                (ops.shape(days)[0], 1), -self.shift_days, self.shift_days, "float32", self.seed_generator
            )
        present = ops.isfinite(reflectance) & expand_to_pixels(is_used, reflectance)
        valid = (ops.all if self.need_all_bands else ops.any)(present, axis=-1)
        return {
            "values": ops.where(present, reflectance, 0.0),
            "present": present,
            "valid": valid,
            "observed": ops.any(valid, axis=1),
            "dates": dates,
            "days": days,
        }


def take_dates(series: Tensor, indices: Tensor) -> Tensor:
    """Gather the dates `indices` `(batch, steps)` from `series` `(batch, dates, ...)`, as contiguous slices."""
    batch, dates, *trailing_shape = ops.shape(series)
    flat_indices = indices + dates * ops.arange(batch, dtype=indices.dtype)[:, None]
    return ops.take(ops.reshape(series, (batch * dates, *trailing_shape)), flat_indices, axis=0)
