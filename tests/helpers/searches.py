"""Searches whose trials are scored by a formula, without training."""

import math

from mtlcc_keras.models.registry import Recipe
from tuning.spaces import search_space
from tuning.state import Outcome, Scores, Search, Setup


def make_search(method="random", model="tempcnn", recipe="default", space=None, seed=0, **settings):
    settings = settings if model == "random-forest" else {"epochs": 18} | settings
    space = space or {name: values for name, values in search_space(model, recipe).items() if name not in settings}
    base_recipe = Recipe.named(model, recipe, settings)
    return Search(setup=Setup(recipe=base_recipe, method=method, space=space, seed=seed, datasets=("abc",)))


def make_outcome(kappa, loss=1.0):
    scores = Scores(validation_kappa=kappa, validation_accuracy=kappa, validation_loss=loss, kept_epoch=1)
    return Outcome(scores=scores, seconds=1.0)


def score_by_formula(recipe):
    """Return an outcome whose kappa is maximal at `learning_rate=0.002`."""
    return make_outcome(0.9 - 0.2 * math.log10(recipe.settings.learning_rate / 0.002) ** 2)


def run_search(chief, score_recipe=score_by_formula, workers=("a",), max_finished=math.inf):
    """Assign trials to all `workers` and finish the oldest, until the search ends or `max_finished` trials have."""
    while not chief.get_result() and len(chief.search.trials) - len(chief.search.unfinished_trials) < max_finished:
        leased_trials = [trial for worker in workers if (trial := chief.assign_trial(worker))]
        oldest_trial = min(leased_trials, key=lambda trial: trial.number)
        chief.report_outcome(oldest_trial.worker, score_recipe(chief.search.get_recipe(oldest_trial)))
    return chief.search
