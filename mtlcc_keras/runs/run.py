"""A finished run."""

import datetime as dt
import functools
import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from mtlcc_keras.core.bands import canonicalize_band
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.radiometry import Reference
from mtlcc_keras.core.records import Level
from mtlcc_keras.layers import Observations, SeriesMixup
from mtlcc_keras.models.crop_model import CropModel
from mtlcc_keras.runs.files import MODEL_FILE
from mtlcc_keras.runs.history import read_history
from mtlcc_keras.runs.info import ModelOrigin, RunInfo, read_info
from mtlcc_keras.runs.model import make_trainable
from mtlcc_keras.runs.model_file import hash_weights, read_model
from mtlcc_keras.runs.predictor import Predictor
from mtlcc_keras.runs.radiometry import convert_reflectance
from mtlcc_keras.runs.summary import summarize_run


class Run:
    """A trained or imported model with its description. Get one from `load_run`, `train` or `save_run`.

    Attributes:
        folder: The run's directory.
        info: Its `run.json`: the recipe, bands, classes and season calendar.

    Example:
        ```python
        run = mtlcc_keras.load_run("run")
        print(run.info.classes, run.history.validation_kappa.max())
        run.model.summary()
        ```
    """

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self.folder = folder
        self.info = info
        self._stored_weights_hash: str | None = None

    @functools.cached_property
    def model(self) -> CropModel:
        """The Keras model, loaded on first use. To train it further, compile it, fit it and pass it to `save_run`."""
        graph = read_model(self.folder / MODEL_FILE, self.folder / MODEL_FILE)
        for layer in graph.layers:
            # Release 0.1.0 stored `paper` models without the season's length, and mixup without its condition.
            if isinstance(layer, Observations) and layer.season_days is None:
                layer.season_days = self.info.calendar.days
            if isinstance(layer, SeriesMixup) and layer.name == "mixup":
                layer.only_in_crop_model = True
        self._stored_weights_hash = hash_weights(graph)
        successor = {
            "datasets": (),
            "held_out": (),
            "init": self._file_hash,
            "inherited": self.info.training_provenance,
        }
        origin = ModelOrigin(info=self.info.model_copy(update=successor), run_directory=str(self.folder.resolve()))
        return make_trainable(graph, origin)

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model)

    @property
    def fingerprint(self) -> str:
        """A hash of the model's file, or of its weights once they have been changed in memory."""
        if "model" in vars(self) and (weights_hash := hash_weights(self.model)) != self._stored_weights_hash:
            return weights_hash
        return self._file_hash

    @functools.cached_property
    def _file_hash(self) -> str:
        return hashlib.sha256((self.folder / MODEL_FILE).read_bytes()).hexdigest()

    @property
    def history(self) -> pd.DataFrame:
        """One row for each epoch."""
        return read_history(self.folder)

    @property
    def reference(self) -> Reference | None:
        """The training statistics for the radiometric check. An imported run has none."""
        if not (statistics := self.info.statistics):
            return None
        bands = zip(map(canonicalize_band, self.info.bands), statistics.centre, statistics.scale, strict=False)
        return Reference("the model's training data", {name: (center, spread) for name, center, spread in bands})

    def probabilities(
        self,
        reflectance: np.ndarray,
        dates: np.ndarray,
        season_year: np.ndarray,
        *,
        scale: float | None = None,
        offset: int | None = None,
        offset_from: dt.date | None = None,
        check: bool = True,
    ) -> np.ndarray:
        """Return class probabilities `(batch, [rows, columns,] classes)`, all 0 where nothing was observed.

        Args:
            reflectance: `(batch, dates, [rows, columns,] bands)` in the run's band order. NaN is missing.
            dates: `(batch, dates)` YYYYMMDD. 0 is padding.
            season_year: `(batch,)`, the year in which each example's season starts.
            scale: The value of a reflectance of 1 in the Sentinel-2 bands. By default 1 or 10000, for each example.
            offset: What was added to those bands, as reflectance x 10000: 1000 or 0.
            offset_from: The first date that carries `offset`. By default all do.
            check: False passes `reflectance` to the model unchanged, for values that a reader has already checked.

        Raises:
            InputError: The values are not reflectance of that scale and offset, or contradict the training data.
        """
        if reflectance.size == 0:
            return np.zeros((len(reflectance), *reflectance.shape[2:-1], len(self.info.classes)), np.float32)
        if check:
            reflectance = convert_reflectance(
                reflectance, np.asarray(dates), self.info.bands, self.reference, scale, offset, offset_from
            )
        elif (scale, offset, offset_from) != (None, None, None):
            raise ValueError("scale, offset and offset_from require check=True")
        return self.predictor({"reflectance": reflectance, "dates": dates, "season_year": season_year})["probabilities"]

    def check_level(self, level: Level | None, source: object) -> None:
        """Refuse top-of-atmosphere data for a model of surface reflectance, and the reverse."""
        if level and self.info.level and level != self.info.level:
            raise InputError(
                f"{self.folder} was trained on {self.info.level} reflectance, and {source} holds {level}. "
                f"Use {self.info.level} data, or pass `any_level=True` to continue regardless."
            )

    def __repr__(self) -> str:
        return summarize_run(self.folder, self.info)


def load_run(run: Run | Path | str) -> Run:
    """Open a run. No code that it stores is ever executed.

    Args:
        run: A run's directory, which may be in a bucket. A `Run` is returned as it is.

    Returns:
        The run, whose model loads on first use.

    Raises:
        InputError: If the directory holds no finished run, or one of a later release.

    Example:
        ```python
        run = mtlcc_keras.load_run("run")
        ```
    """
    if isinstance(run, Run):
        return run
    run_directory = as_path(run)
    info = read_info(run_directory)
    if not (run_directory / MODEL_FILE).is_file():
        raise InputError(
            f"{run_directory} has no {MODEL_FILE}: its training has not ended. The same `mtlcc train` resumes it."
        )
    return Run(run_directory, info)
