"""Runs and datasets small enough for any test."""

import datetime as dt

import keras
import numpy as np

from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.core.seasons import Season, SeasonCalendar, encode_dates
from mtlcc_keras.core.storage import Storage
from mtlcc_keras.datasets.examples import Parcel, Tile
from mtlcc_keras.datasets.metadata import SPLITS, DatasetSpec
from mtlcc_keras.models.definition import Statistics
from mtlcc_keras.models.registry import DEFAULT_MODELS, Recipe
from mtlcc_keras.runs.history import write_history
from mtlcc_keras.runs.info import ModelOrigin, RunInfo
from mtlcc_keras.runs.model import make_step, make_trainable
from mtlcc_keras.runs.model_file import write_model
from mtlcc_keras.runs.run import load_run
from tfds_builders.builder import build_dataset
from tfds_builders.plan import Plan

BANDS = ("B02", "B03", "B04", "B08")
CLASSES = (CropClass(id=3, name="wheat"), CropClass(id=7, name="maize"), CropClass(id=1200, name="meadow"))
CALENDAR = SeasonCalendar(start_month=1, start_day=1, days=366)
SMALL_SETTINGS = {
    "convgru": {"filters": 4, "head_filters": 8},
    "convlstm": {"filters": 4, "head_filters": 8},
    "tile-attention": {"width": 8, "heads": 3, "head_filters": 8},
    "transformer": {"width": 8, "heads": 2, "layers": 1, "members": 1},
    "lstm": {"width": 8},
    "tempcnn": {"width": 8},
    "msresnet": {"width": 4},
    "duplo": {"width": 16},
    "random-forest": {"trees": 10},
}


def make_run_info(
    kind="tiles", bands=BANDS, classes=CLASSES, calendar=CALENDAR, model=None, recipe="default", settings=None, **fields
):
    model = model or DEFAULT_MODELS[kind]
    statistics = Statistics(
        centre=[2000] * len(bands) + [0],
        scale=[1000] * len(bands) + [0.2],
        ratio_bands=[0, 1],
        ratio_floors=[40, 40],
        first_day=0,
        last_day=calendar.days - 1,
        revisit_days=30,
    )
    return RunInfo(
        recipe=Recipe.named(model, recipe, SMALL_SETTINGS[model] | (settings or {})),
        bands=bands,
        classes=classes,
        calendar=calendar,
        **{"statistics": statistics} | fields,
    )


def build_small_model(precision="float32", origin=None, **arguments):
    """Return a `CropModel` without a dataset. `origin` holds fields of `ModelOrigin`."""
    info = make_run_info(**arguments)
    return make_trainable(info.recipe.build(info.spec, precision), ModelOrigin(info=info, **origin or {}))


def make_compiled_step(model, optimizer, xla=False):
    model.compile(optimizer, jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    return make_step(model, xla)


def write_untrained_run(directory, **arguments):
    """A run with random weights. Takes `make_run_info`'s arguments, and any further field of `RunInfo`."""
    info = make_run_info(**arguments)
    keras.utils.set_random_seed(info.seed)
    directory.mkdir(parents=True, exist_ok=True)
    write_model(info.recipe.build(info.spec), directory)
    write_history([], directory)
    info.write(directory / "run.json")
    return load_run(directory)


def make_separable_reflectance(rng, labels, dates):
    """Reflectance `(dates, *labels.shape, bands)` in which each class brightens a band of its own."""
    signal = 1500 * np.eye(len(BANDS))[labels]
    return (1500 + signal + rng.normal(0, 200, (dates, *signal.shape))).round().astype(np.float32)


def write_small_dataset(directory, kind="tiles", sizes=(12, 5, 5), classes=CLASSES, year=2020, change=None, **fields):
    """Easy examples with 3 to 6 dates. `change(split, example)` may replace each."""
    season = Season(name=str(year), start=dt.date(year, 3, 1), end=dt.date(year, 9, 1))
    size = 6 if kind == "tiles" else None
    spec = {"source": "small", "kind": kind, "bands": BANDS, "storage": Storage(), "tile_size": size} | fields

    def generate_examples(notes):
        rng = np.random.default_rng(0)
        for split, count in zip(("train", "validation", "test"), sizes, strict=True):
            for index in range(count):
                dates = encode_dates(season.start + dt.timedelta(30 * month) for month in range(3 + index % 4))
                common = (f"{split}{index}", season.name, f"{split}{index}", dates)
                if kind == "tiles":
                    label = rng.integers(0, 3, (2, 2)).repeat(3, 0).repeat(3, 1)
                    values = make_separable_reflectance(rng, label, len(dates))
                    label[0, 0] = -1
                    transform = (500000 + 60 * index, 10, 0, 5e6 - 600 * SPLITS.index(split), 0, -10)
                    example = Tile(*common, (values,), label, "EPSG:32632", transform)
                else:
                    example = Parcel(
                        *common, (make_separable_reflectance(rng, np.array(index % 3), len(dates)),), index % 3
                    )
                yield split, change(split, example) if change else example

    build_dataset(
        lambda: Plan(DatasetSpec(classes=classes, seasons=(season,), **spec), [generate_examples]),
        directory,
        None,
        overwrite=True,
    )
    return directory


def make_example_batch(kind, count=3, dates=5, pixels=(4, 6)):
    """A model's inputs and `label`, all of 2020."""
    rng = np.random.default_rng(1)
    label = np.arange(count, dtype=np.int32) % 3
    if kind == "tiles":
        label = (label[:, None, None] + np.zeros(pixels, np.int32) + (np.arange(pixels[1], dtype=np.int32) > 2)) % 3
    days = np.linspace(20, 340, dates).round()
    return {
        "reflectance": np.ascontiguousarray(np.moveaxis(make_separable_reflectance(rng, label, dates), 0, 1)),
        "dates": np.tile(encode_dates(dt.date(2020, 1, 1) + dt.timedelta(day) for day in days), (count, 1)),
        "season_year": np.full(count, 2020, np.int32),
        "label": label,
    }
