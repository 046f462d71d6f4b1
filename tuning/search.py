"""`tune`, the entry point of a hyperparameter search."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.paths import is_remote
from mtlcc_keras.runs.run import Run
from mtlcc_keras.training.plan import Datasets, plan_run
from tuning import local_workers, search_directory
from tuning.cluster import ClusterRole
from tuning.files import RUNS_DIRECTORY
from tuning.planning import Ranges, count_validation_labels, plan_search
from tuning.results import SearchResult
from tuning.state import Method, Setup, Trial
from tuning.trial import Job


def tune(
    dataset: Datasets,
    out: Path | str,
    *,
    model: str | None = None,
    recipe: str = "default",
    trials: int = 24,
    method: Method | None = None,
    settings: Mapping[str, object] | None = None,
    ranges: Ranges | None = None,
    seed: int = 0,
    init: Run | Path | str | None = None,
    hold_out: str | Sequence[str] = (),
    any_level: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
) -> SearchResult:
    """Search for the settings with the highest validation kappa. Repeat the call to resume the search.

    With KerasTuner's environment variables set, this process is the chief or a worker of a search across machines.

    Args:
        dataset: A directory from `prepare`, or several. No trial is trained or scored on a test split.
        out: The directory for `trials.csv`, `trials.png` and `best.toml`.
        model: As for `mtlcc_keras.train`.
        recipe: As for `mtlcc_keras.train`.
        trials: The total number of trials. The first uses the unmodified recipe. Raise it to continue a search.
        method: `hyperband` (the default for networks), `bayesian` (for the forest) or `random`.
        settings: Fixed values for all trials, which are not searched. `epochs` is the length of a full trial.
        ranges: Ranges that replace or extend the built-in ranges, such as
            `{"width": [32, 64], "learning_rate": "1e-4:1e-2:log"}`.
        seed: The random seed of the search and of every trial.
        init: As for `mtlcc_keras.train`.
        hold_out: As for `mtlcc_keras.train`.
        any_level: As for `mtlcc_keras.train`.
        workers: The number of concurrent trials on this machine. Defaults to one per GPU, or 1 without a GPU.
        overwrite: Whether to replace a different search in `out`.

    Returns:
        The finished search, with its trial table and its best settings.

    Raises:
        InputError: If an argument is invalid, if `out` is locked or contains a different search, or if all trials or
            five consecutive trials fail.

    Example:
        ```python
        result = tuning.tune("dataset", "search", model="transformer", trials=40)
        run = mtlcc_keras.train("dataset", "run", **result.best)
        ```
    """
    if is_remote(out):
        raise InputError(f"`out` must be a local or mounted directory, but is the URL {out}.")
    if trials < 1 or (workers is not None and workers < 1):
        raise InputError(f"Expected at least one trial and one worker, but got trials={trials}, workers={workers}.")
    out, role = Path(out), ClusterRole.from_environment(os.environ)
    train_arguments: dict[str, Any] = {"recipe": recipe, "seed": seed, "any_level": any_level}
    plan = plan_run(dataset, model=model, settings=settings, init=init, hold_out=hold_out, **train_arguments)
    setup = plan_search(plan, method, settings or {}, ranges or {})
    label_count = count_validation_labels(plan)
    train_arguments |= {
        "dataset": [str(path.resolve()) for path in plan.datasets],
        "init": str(plan.init.folder.resolve()) if plan.init else None,
    }
    make_job = functools.partial(_make_job, setup, out.resolve(), train_arguments)
    if role and not role.is_chief:
        search = search_directory.read_finished_search(out, setup, trials)
        search = search or local_workers.run_worker(setup, role, workers, make_job)
        return SearchResult(out, search, label_count, plan.info.simulated)
    with search_directory.open_search(setup, out, overwrite) as search:
        search = local_workers.run_chief(search, trials, out, role, workers, make_job)
        result = SearchResult(out, search, label_count, plan.info.simulated)
        search_directory.finalize_search(result)
    return result


def _make_job(setup: Setup, output_directory: Path, train_arguments: Mapping[str, Any], trial: Trial) -> Job:
    recipe = setup.recipe.changed(trial.values)
    # The digest prevents resuming a run that a different search left in a remote worker's directory.
    digest = hashlib.sha256((setup.model_dump_json() + recipe.model_dump_json()).encode()).hexdigest()[:8]
    arguments = {
        "out": str(output_directory / RUNS_DIRECTORY / f"trial-{trial.number}-{digest}"),
        "model": recipe.model,
        "settings": recipe.settings.model_dump(mode="json"),
        "hold_out": setup.held_out,
    }
    return Job(
        arguments={**train_arguments, **arguments},
        fingerprints=setup.datasets,
        log=search_directory.get_log_path(output_directory, trial.number),
    )
