import statistics
from collections import Counter

import pytest

from tests.helpers.searches import make_outcome, make_search, run_search, score_by_formula
from tuning.chief import Chief
from tuning.ranges import Between, Choices
from tuning.state import Outcome, Search

LEARNING_RATE_SPACE = {"learning_rate": Between(low=1e-5, high=0.1, log=True)}


def run_new_chief(search, max_trials, **kwargs):
    return run_search(Chief(search, max_trials, lambda search: None), **kwargs)


def count_trials_by_epochs(search):
    return Counter(search.get_recipe(trial).settings.epochs for trial in search.trials)


def test_hyperband_promotes_best_trials_with_triple_epochs():
    search = run_new_chief(make_search("hyperband"), 24)
    assert search.trials[0].values == {}
    assert count_trials_by_epochs(search) == {2: 9, 6: 3 + 5, 18: 1 + 1 + 2 + 3}
    first_round = [trial.number for trial, _ in search.ranking if 1 <= trial.number <= 9]
    assert [trial.parent for trial in search.trials[10:13]] == first_round[:3]
    assert search.trials[13].values == search.trials[first_round[0]].values | {"epochs": 18}


@pytest.mark.parametrize(
    ("max_trials", "epochs", "workers", "expected"),
    [
        (5, 18, "a", {6: 3, 18: 2}),
        (3, 18, "a", {18: 3}),
        (4, 2, "a", {2: 4}),
        (14, 18, "abcd", {2: 9, 6: 3, 18: 2}),
    ],
)
def test_hyperband_reaches_full_epochs_within_max_trials(max_trials, epochs, workers, expected):
    assert (
        count_trials_by_epochs(run_new_chief(make_search("hyperband", epochs=epochs), max_trials, workers=workers))
        == expected
    )


def test_failed_trials_do_not_block_bracket_and_are_not_promoted():
    def score_recipe(recipe):
        return Outcome(error="Out of memory") if recipe.settings.dropout > 0.3 else score_by_formula(recipe)

    search = run_new_chief(make_search("hyperband"), 14, score_recipe=score_recipe)
    assert any(trial.status == "failed" for trial in search.trials[1:10])
    assert [search.trials[trial.parent].status for trial in search.trials[10:]] == ["completed"] * 4


def test_bayesian_search_has_lower_regret_than_random_search():
    def compute_median_regret(method):
        search = run_new_chief(make_search(method, space=LEARNING_RATE_SPACE), 12, workers="ab")
        return statistics.median(0.9 - trial.scores.validation_kappa for trial in search.trials[4:])

    assert compute_median_regret("bayesian") < compute_median_regret("random") / 3


@pytest.mark.parametrize(("method", "max_trials"), [("hyperband", 15), ("bayesian", 5), ("random", 5)])
def test_resumed_search_samples_same_trials(method, max_trials):
    initial_search = make_search(method, space=LEARNING_RATE_SPACE)
    resumed = initial_search
    for max_finished in range(1, max_trials + 1):
        resumed = run_new_chief(
            Search.model_validate_json(resumed.model_dump_json()), max_trials, max_finished=max_finished
        )
    assert resumed == run_new_chief(initial_search, max_trials)
    other_seed = run_new_chief(make_search(method, space=LEARNING_RATE_SPACE, seed=1), max_trials, max_finished=2)
    assert other_seed.trials[1].values != resumed.trials[1].values


@pytest.mark.parametrize("method", ["bayesian", "random"])
def test_search_ends_without_duplicates_when_space_is_exhausted(method):
    search = make_search(method, "random-forest", space={"trees": Choices(values=(100, 200, 500, 900))})
    search = run_new_chief(search, 9, score_recipe=lambda recipe: make_outcome(recipe.settings.trees / 1000))
    assert sorted(search.get_recipe(trial).settings.trees for trial in search.trials) == [100, 200, 500, 900]


def test_incompatible_and_ineffective_values_are_not_sampled():
    search = run_new_chief(make_search(model="transformer", width=4), 12)
    assert {trial.values["heads"] for trial in search.trials[1:]} == {1, 2, 4}
    search = run_new_chief(make_search(model="lstm"), 12)
    pairs = {(trial.values["layers"] > 1, "dropout" in trial.values) for trial in search.trials[1:]}
    assert pairs == {(True, True), (False, False)}


def test_equal_kappas_are_ranked_by_loss():
    search = run_new_chief(
        make_search(), 6, score_recipe=lambda recipe: make_outcome(0.5, loss=recipe.settings.learning_rate)
    )
    losses = [scores.validation_loss for _, scores in search.ranking]
    assert losses == sorted(losses) and search.ranking[0][0].number != 0
