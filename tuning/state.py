"""The state of a search. It is stored in one atomically replaced file, so a kill cannot leave it inconsistent."""

from typing import Any, Literal, Self

from mtlcc_keras.core.records import Record, VersionedRecord
from mtlcc_keras.models.registry import Recipe
from tuning.ranges import Range, Value

Method = Literal["hyperband", "bayesian", "random"]

_LOSS_WEIGHT = 1e-9


class Setup(Record):
    """The search space and the data. They must match when a search resumes, and on all its workers.

    Attributes:
        recipe: The recipe with the fixed settings and the epochs of a full-length trial.
        datasets: The fingerprints of the datasets.
        init: The fingerprint of the run that every trial starts from.
    """

    recipe: Recipe
    method: Method
    space: dict[str, Range]
    seed: int
    datasets: tuple[str, ...]
    init: str | None = None
    held_out: tuple[str, ...] = ()

    @property
    def epochs(self) -> int | None:
        """The epochs of a full-length trial, or None for the random forest."""
        return getattr(self.recipe.settings, "epochs", None)

    def list_differences(self, other: Self) -> list[str]:
        old_options, new_options = self._get_options(), other._get_options()
        changed_names = (name for name in old_options | new_options if old_options.get(name) != new_options.get(name))
        return [f"{name} {old_options.get(name, 'none')} -> {new_options.get(name, 'none')}" for name in changed_names]

    def _get_options(self) -> dict[str, object]:
        return {
            "dataset": ", ".join(fingerprint[:12] for fingerprint in self.datasets),
            "model": self.recipe.model,
            "recipe": self.recipe.name,
            "method": self.method,
            "seed": self.seed,
            "init": (self.init or "none")[:12],
            "held out": ", ".join(self.held_out) or "none",
            **dict(self.recipe.settings),
            **{f"range of {name}": str(values) for name, values in self.space.items()},
        }


class Scores(Record):
    """The validation metrics of the epoch whose weights the run kept."""

    validation_kappa: float
    validation_accuracy: float
    validation_loss: float
    kept_epoch: int

    @property
    def objective(self) -> float:
        """The value to maximize: kappa. The loss only breaks ties, which are common on a small split."""
        return self.validation_kappa - _LOSS_WEIGHT * self.validation_loss


class Outcome(Record):
    """Either scores or an error."""

    scores: Scores | None = None
    error: str | None = None
    seconds: float | None = None


class Trial(Record):
    """One training run. Trial 0 uses the unmodified recipe.

    Attributes:
        values: The settings that override the recipe, including Hyperband's `epochs`.
        parent: The number of the shorter trial whose settings Hyperband promoted to this one.
        worker: The worker that runs or ran the trial. None while it is queued.
        starts: The number of assignments, excluding those that the worker released.
    """

    number: int
    values: dict[str, Value] = {}  # noqa: RUF012 - pydantic copies it.
    parent: int | None = None
    worker: str | None = None
    starts: int = 0
    outcome: Outcome | None = None

    @property
    def scores(self) -> Scores | None:
        return self.outcome.scores if self.outcome else None

    @property
    def status(self) -> Literal["completed", "failed", "running", "waiting"]:
        if self.outcome:
            return "completed" if self.scores else "failed"
        return "running" if self.worker else "waiting"


class Search(VersionedRecord):
    """The content of `search.json`. `brackets` is the state of KerasTuner's Hyperband oracle."""

    setup: Setup
    trials: tuple[Trial, ...] = ()
    brackets: dict[str, Any] = {}  # noqa: RUF012

    @property
    def unfinished_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.outcome]

    @property
    def ranking(self) -> list[tuple[Trial, Scores]]:
        """The completed trials, best first. Ties are ordered by trial number."""
        return sorted(
            ((trial, trial.scores) for trial in self.trials if trial.scores), key=lambda pair: -pair[1].objective
        )

    def get_recipe(self, trial: Trial) -> Recipe:
        return self.setup.recipe.changed(trial.values)

    def with_trial(self, trial: Trial, **changes: object) -> Self:
        """Return a copy in which `trial`, with `changes` applied, is replaced or appended."""
        trials = (*self.trials[: trial.number], trial.model_copy(update=changes), *self.trials[trial.number + 1 :])
        return self.model_copy(update={"trials": trials})
