"""Sampling the next trial from KerasTuner's oracles.

The oracle is rebuilt from the search state for each sample, and writes no files. A resumed search therefore samples the
same trials as an uninterrupted one.
"""

import copy
import math
import statistics
import warnings

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial as OracleTrial
from sklearn.exceptions import ConvergenceWarning

from mtlcc_keras.core.errors import InputError
from tuning.ranges import get_setting_value
from tuning.spaces import select_effective_values
from tuning.state import Search, Trial

_REDUCTION_FACTOR = 3
_MAX_HALVINGS = 2
_BRACKET_STATE_KEYS = ("max_epochs", "brackets", "current_bracket", "current_iteration")
_MAX_SAMPLE_ATTEMPTS = 200
_GAUSSIAN_PROCESS_OPTIONS = {"alpha": 0.05, "beta": 1.0}
"""`alpha` models the noise in the scores. KerasTuner's default `beta` spends a few dozen trials on boundary values."""


def propose_trial(search: Search, max_trials: int) -> Search | None:
    """Return `search` with one more trial.

    Returns None if `max_trials` is reached, if the space is exhausted, or if running trials must finish first.
    """
    trial_number, setup = len(search.trials), search.setup
    if trial_number >= max_trials:
        return None
    if trial_number == 0:
        return search.with_trial(Trial(number=0))
    previous_recipes = [search.get_recipe(trial) for trial in search.trials]
    for attempt in range(_MAX_SAMPLE_ATTEMPTS):
        oracle = _make_oracle(search, max_trials, attempt)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            sampled = oracle.populate_space(str(trial_number))["values"]
        parent = int(sampled["tuner/trial_id"]) if "tuner/trial_id" in sampled else None
        if parent is None:
            values = {name: value_range.decode(sampled[name]) for name, value_range in setup.space.items()}
        else:
            values = dict(search.trials[parent].values)
        brackets = {}
        if setup.method == "hyperband":
            brackets = {key: oracle.get_state()[key] for key in _BRACKET_STATE_KEYS}
            values["epochs"] = math.ceil(setup.epochs * sampled["tuner/epochs"] / oracle.max_epochs)
            pending_count = _count_pending_promotions(brackets["brackets"][:-1])
            if parent is None and search.unfinished_trials and max_trials - trial_number <= pending_count:
                return None
        try:
            trial = Trial(number=trial_number, values=select_effective_values(values, setup.recipe), parent=parent)
        except InputError:
            continue  # Incompatible values, such as `heads` greater than a fixed `width`.
        if parent is not None or search.get_recipe(trial) not in previous_recipes:
            return search.with_trial(trial).model_copy(update={"brackets": brackets})
    return None


def _make_oracle(search: Search, max_trials: int, attempt: int) -> keras_tuner.Oracle:
    setup = search.setup
    space = keras_tuner.HyperParameters()
    for name, value_range in setup.space.items():
        value_range.declare(name, space)
    oracle_options = {
        "objective": keras_tuner.Objective("validation_kappa", "max"),
        "hyperparameters": space,
        "seed": int(np.random.default_rng([setup.seed, len(search.trials), attempt]).integers(1, 2**31)),
    }
    if setup.method == "hyperband":
        # The oracle's "epoch" is one shortest trial. A real epoch is uninformative and dominated by start-up time.
        max_epochs = search.brackets.get("max_epochs") or _choose_max_resource(setup.epochs or 1, max_trials)
        oracle = keras_tuner.oracles.HyperbandOracle(
            max_epochs=max_epochs, factor=_REDUCTION_FACTOR, hyperband_iterations=None, **oracle_options
        )
        oracle.set_state(oracle.get_state() | copy.deepcopy(search.brackets))
    elif setup.method == "bayesian" and attempt == 0 and len(search.ranking) > 1:
        initial_point_count = max(3, min(3 * len(setup.space), max_trials // 3))
        oracle = keras_tuner.oracles.BayesianOptimizationOracle(
            num_initial_points=initial_point_count, **_GAUSSIAN_PROCESS_OPTIONS, **oracle_options
        )
    else:
        return keras_tuner.oracles.RandomSearchOracle(**oracle_options)
    oracle.trials = _make_oracle_trials(search, space)
    return oracle


def _choose_max_resource(epochs: int, max_trials: int) -> int:
    """Return the largest full-to-shortest trial length ratio whose first bracket and trial 0 fit in `max_trials`."""
    lengths = [_REDUCTION_FACTOR**halvings for halvings in range(_MAX_HALVINGS + 1)]
    return max(length for end, length in enumerate(lengths, 1) if length <= epochs and sum(lengths[:end]) < max_trials)


def _count_pending_promotions(brackets: list[dict]) -> int:
    """Return the number of trials that `brackets` still need. They are reserved, so that no new bracket uses them."""
    return sum(
        math.ceil(len(bracket["rounds"][0]) / _REDUCTION_FACTOR**round_index) - len(trials)
        for bracket in brackets
        for round_index, trials in enumerate(bracket["rounds"])
    )


def _make_oracle_trials(search: Search, space: keras_tuner.HyperParameters) -> dict[str, OracleTrial]:
    """Convert `search.trials` to KerasTuner trials, keyed by trial ID.

    A failed trial gets the lowest score. KerasTuner would ignore it, so Bayesian search would resample its values and
    its Hyperband bracket would never fill. In Bayesian search a running trial gets the mean score, so that other
    workers do not sample similar values.
    """
    objectives = [scores.objective for _, scores in search.ranking] or [0.0]
    oracle_trials = {}
    for trial in search.trials:
        recipe = search.get_recipe(trial)
        values = {
            name: value_range.encode(get_setting_value(recipe, name))
            for name, value_range in search.setup.space.items()
        }
        if search.setup.method == "bayesian" and None in values.values():
            continue
        is_completed = trial.outcome or search.setup.method == "bayesian"
        oracle_trial = OracleTrial(space.copy(), str(trial.number), "COMPLETED" if is_completed else "RUNNING")
        oracle_trial.hyperparameters.values = values
        imputed_score = min(objectives) - 0.01 if trial.outcome else statistics.mean(objectives)
        oracle_trial.score = trial.scores.objective if trial.scores else imputed_score
        oracle_trials[oracle_trial.trial_id] = oracle_trial
    return oracle_trials
