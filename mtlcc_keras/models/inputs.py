"""The input layers that every model starts from."""

import dataclasses
from collections.abc import Callable

import keras
from keras import ops

from mtlcc_keras.core.bands import REFLECTANCE_SCALE, is_sentinel2
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.layers import BandRatios, InterpolatedDates, Observations, SeriesMixup, StandardBands
from mtlcc_keras.layers.base import Tensor
from mtlcc_keras.models.definition import ModelSpec
from mtlcc_keras.models.settings import NetworkSettings, Settings

_MIN_CALENDAR_STEPS = 8


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    """The symbolic inputs of a model, sorted by date and separated into values and masks.

    `build_model` and `train` pass one to a build function of your own, which returns the logits.

    Attributes:
        spec: `bands`, `class_count`, `calendar`, `statistics` and `tile_size` of the data.
        settings: The recipe's settings.
        values: `(batch, dates, [rows, columns,] bands)` reflectance x 10000, with 0 where it is missing.
        present: Of the same shape, false where it is missing.
        valid: `(batch, dates, [rows, columns])`, false for padding and for dates without an observation.
        observed: `(batch, [rows, columns])`, whether any date is valid.
        dates: `(batch, dates)` YYYYMMDD.
        days: `(batch, dates)` float32 days since the season's start.

    Example:
        ```python
        def build_gru(inputs):
            series = inputs.fill_gaps(inputs.scale_bands())
            return keras.layers.Dense(inputs.spec.class_count)(keras.layers.GRU(64)(series))


        run = mtlcc_keras.train("dataset", "run", model=build_gru)
        ```
    """

    spec: ModelSpec
    settings: Settings
    values: Tensor
    present: Tensor
    valid: Tensor
    observed: Tensor
    dates: Tensor
    days: Tensor
    _inputs: dict[str, Tensor]
    _loss_outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def scale_bands(self) -> Tensor:
        """Return the standardized bands and any band ratios in float32, with the recipe's noise and mixup.

        Call it once for a model.
        """
        settings = self.settings
        assert isinstance(settings, NetworkSettings)
        if settings.encoding == "paper":
            factors = [1 / REFLECTANCE_SCALE if is_sentinel2(band) else 1.0 for band in self.spec.bands]
            scaled = keras.layers.Rescaling(factors, dtype="float32", name="scaled")(self.values)
        else:
            statistics, values, present = self.spec.get_statistics(), self.values, self.present
            if settings.band_ratios:
                ratios = BandRatios(statistics.ratio_bands, statistics.ratio_floors, name="ratios")
                values, present = ratios(values, present)
            count = values.shape[-1]
            scaled = StandardBands(statistics.centre[:count], statistics.scale[:count], name="scaled")(values, present)
        if settings.noise:
            scaled = keras.layers.GaussianNoise(settings.noise, dtype="float32")(scaled)
        if max_fraction := getattr(settings, "mixup", 0):
            mixup = SeriesMixup(max_fraction, only_in_crop_model=True, name="mixup")
            scaled, self._loss_outputs["partner_share"] = mixup(scaled, self.days, self.valid)
        return scaled

    def fill_gaps(self, features: Tensor, max_steps: int = 128) -> Tensor:
        """Interpolate a parcel's `features` `(batch, dates, channels)` onto a regular calendar of a fixed length.

        The calendar is as dense as the training data, with at most `max_steps` steps.
        """
        if len(self.observed.shape) > 1:
            raise InputError("`fill_gaps` takes parcels, and this dataset holds tiles. Use `DatePooling` or `ConvGRU`.")
        statistics = self.spec.get_statistics()
        step_count = round((statistics.last_day - statistics.first_day) / statistics.revisit_days) + 1
        step_count = min(max(step_count, _MIN_CALENDAR_STEPS), max_steps)
        return InterpolatedDates(statistics.first_day, statistics.last_day, step_count)(features, self.days, self.valid)

    def build_model(self, name: str, **outputs: Tensor) -> keras.Model:
        """Return the functional model from the inputs to `outputs` in float32, and to what the loss needs."""
        outputs = {key: ops.cast(value, "float32") for key, value in outputs.items()}
        return keras.Model(self._inputs, {**outputs, **self._loss_outputs, "observed": self.observed}, name=name)


BuildFunction = Callable[[ModelInputs], Tensor | keras.Model]
"""A user's architecture. It returns logits `(batch, [rows, columns,] classes)`, or a functional model that does."""


def build_inputs(spec: ModelSpec, settings: Settings, tile_shape: tuple[int | None, ...] = ()) -> ModelInputs:
    """Start a model. `tile_shape` holds the rows and columns of a tile, and is empty for a parcel."""
    inputs = {
        "reflectance": keras.Input((None, *tile_shape, len(spec.bands)), dtype="float32", name="reflectance"),
        "dates": keras.Input((None,), dtype="int32", name="dates"),
        "season_year": keras.Input((), dtype="int32", name="season_year"),
    }
    observations = Observations(
        spec.calendar.start_month,
        spec.calendar.start_day,
        season_days=spec.calendar.days,
        need_all_bands=settings.encoding == "paper",
        shift_days=settings.date_shift if isinstance(settings, NetworkSettings) else 0.0,
        name="observations",
    )
    tensors = observations(inputs["reflectance"], inputs["dates"], inputs["season_year"])
    return ModelInputs(spec, settings, **tensors, _inputs=inputs)
