"""The results of a search: the trial table, the file for `train --config`, and the text summary."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from mtlcc_keras.reporting.tables import format_text_table
from mtlcc_keras.runs.history import Epoch
from mtlcc_keras.training.callbacks import is_among_best
from tuning.files import BEST_FILE, PLOT_FILE, TRIALS_FILE
from tuning.ranges import get_setting_value
from tuning.spaces import has_effect
from tuning.state import Outcome, Scores, Search, Trial

_SUMMARY_TRIAL_COUNT = 5


def make_trial_table(search: Search) -> pd.DataFrame:
    """Return one row per trial, in start order. A setting that has no effect in a trial is NaN in its row."""
    names = _list_searched_settings(search)
    ranks = {trial.number: rank for rank, (trial, _) in enumerate(search.ranking, 1)}
    rows = []
    for trial in search.trials:
        recipe, outcome = search.get_recipe(trial), trial.outcome or Outcome()
        rows.append(
            {"trial": trial.number, "status": trial.status, "rank": ranks.get(trial.number), **dict(trial.scores or {})}
            | {name: get_setting_value(recipe, name) for name in names if has_effect(name, recipe)}
            | {
                "origin": _describe_origin(trial),
                "worker": trial.worker,
                "seconds": outcome.seconds,
                "error": outcome.error,
            }
        )
    columns = ["trial", "status", "rank", *Scores.model_fields, *names, "origin", "worker", "seconds", "error"]
    return pd.DataFrame(rows, columns=columns).astype({"rank": "Int64", "kept_epoch": "Int64"}).round({"seconds": 1})


def _list_searched_settings(search: Search) -> list[str]:
    return [*(["epochs"] if search.setup.method == "hyperband" else []), *search.setup.space]


def _describe_origin(trial: Trial) -> str:
    if trial.parent is not None:
        return f"trial {trial.parent}"
    return "search" if trial.number else "recipe"


def make_best_arguments(search: Search) -> dict[str, Any]:
    """Return the best trial as arguments of `train`. All settings are explicit, so recipe changes do not alter them."""
    recipe = search.get_recipe(search.ranking[0][0])
    settings = recipe.settings.model_dump(mode="json", exclude_none=True)
    ordered_settings = {name: settings[name] for name in search.setup.space if name in settings} | settings
    return {"model": recipe.model, "recipe": recipe.name, "seed": search.setup.seed, "settings": ordered_settings}


def format_best_toml(search: Search) -> str:
    trial, scores = search.ranking[0]
    return (
        f"# Trial {trial.number} of `mtlcc tune`, with a validation kappa of {scores.validation_kappa:.4f}.\n"
        f"# mtlcc train DATASET{_format_data_flags(search)} --config {BEST_FILE} --out RUN\n"
    ) + tomli_w.dumps(make_best_arguments(search))


def _format_data_flags(search: Search) -> str:
    """Return the `train` flags that describe the search's data, and are therefore not in `best.toml`."""
    setup = search.setup
    return (" --init RUN" if setup.init else "") + "".join(f" --hold-out {name}" for name in setup.held_out)


@dataclasses.dataclass(frozen=True, repr=False)
class SearchResult:
    """A finished search. `mtlcc_keras.train(dataset, out, **result.best)` reproduces its best trial.

    Attributes:
        folder: The search directory.
        search: The content of `search.json`.
        validation_labels: The number of labeled pixels or parcels on which trials were scored.
        simulated: Whether the data are simulated.

    Example:
        ```python
        result = tuning.tune("dataset", "search")
        print(result.kappa, result.trials.sort_values("rank").head())
        ```
    """

    folder: Path
    search: Search
    validation_labels: int
    simulated: bool

    @property
    def trials(self) -> pd.DataFrame:
        """The content of `trials.csv`."""
        return make_trial_table(self.search)

    @property
    def best(self) -> dict[str, Any]:
        """The content of `best.toml`."""
        return make_best_arguments(self.search)

    @property
    def kappa(self) -> float:
        """The validation kappa of the best trial."""
        return self.search.ranking[0][1].validation_kappa

    def __repr__(self) -> str:
        setup, trials = self.search.setup, self.trials
        failed_trials = trials[trials.status == "failed"]
        top_trials = trials[trials["rank"].le(_SUMMARY_TRIAL_COUNT).fillna(False) | trials.trial.eq(0)].sort_values(
            "rank"
        )
        names = _list_searched_settings(self.search)
        rows = [
            [row["trial"] or "0 (recipe)", row["validation_kappa"], *(_format_value(row[name]) for name in names)]
            for row in top_trials.to_dict("records")
        ]
        lines = [
            f"{self.folder}: {setup.method} search of {setup.recipe.model} ({setup.recipe.name} recipe), "
            f"{len(trials)} trials{' on simulated data' if self.simulated else ''}",
            format_text_table(["trial", "kappa", *names], rows),
            self._describe_improvement(),
            *(
                [f"{len(failed_trials)} failed. Trial {failed_trials.trial.iloc[0]}: {failed_trials.error.iloc[0]}"]
                if len(failed_trials)
                else []
            ),
            f"See {TRIALS_FILE} and {PLOT_FILE}. Next: mtlcc train DATASET{_format_data_flags(self.search)} "
            f"--config {self.folder / BEST_FILE} --out RUN",
        ]
        return "\n".join(lines)

    def _describe_improvement(self) -> str:
        (trial, best), baseline = self.search.ranking[0], self.search.trials[0].scores
        if baseline is None:
            return "Trial 0, the unmodified recipe, failed, so there is no baseline."
        gain = best.validation_kappa - baseline.validation_kappa
        if round(gain, 3) <= 0:
            tie_note = f" Trial {trial.number} ties with it." if trial.number else ""
            return f"No trial beats the recipe's validation kappa.{tie_note}"
        is_within_noise = is_among_best(_convert_to_epoch(baseline), [_convert_to_epoch(best)], self.validation_labels)
        noise_note = (
            f", which is not significant on {self.validation_labels:,} validation labels" if is_within_noise else ""
        )
        return f"Trial {trial.number} beats the recipe's validation kappa by {gain:.3f}{noise_note}."


def _convert_to_epoch(scores: Scores) -> Epoch:
    validation = scores.model_dump(exclude={"kept_epoch"})
    return Epoch(scores.kept_epoch, examples=0, seconds=0, loss=0, learning_rate=0, **validation)


def _format_value(value: object) -> str:
    return "-" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)
