"""The chief assigns trials, records their outcomes, and is the only writer of the search's files."""

import threading
import time
from collections.abc import Callable, Sequence

from mtlcc_keras.core.errors import InputError
from tuning.oracles import propose_trial
from tuning.state import Outcome, Search, Trial

LEASE_SECONDS = 120
"""A trial is reassigned if its worker sends no heartbeat for this long."""

_MAX_TRIAL_STARTS = 10
_MAX_CONSECUTIVE_FAILURES = 5


class Chief:
    """A thread-safe trial scheduler, which remote workers call through `tuning.cluster`. Every call can be retried.

    Args:
        search: The state to resume from.
        max_trials: The number of trials at which the search ends.
        save_search: Persists a state. The chief adopts a state only after this function returns.
        clock: Returns a monotonic time in seconds.
    """

    def __init__(
        self,
        search: Search,
        max_trials: int,
        save_search: Callable[[Search], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.search = search
        self.error: Exception | None = None
        self._max_trials = max_trials
        self._save_search = save_search
        self._clock = clock
        self._lock = threading.RLock()
        self._last_heartbeats = {trial.worker: clock() for trial in search.unfinished_trials if trial.worker}
        self._consecutive_failures: list[int] = []
        self._exhausted_search: Search | None = None

    def assign_trial(self, worker: str) -> Trial | None:
        """Lease a trial to `worker` and return it, or return None if no trial is available."""
        with self._lock:
            self._last_heartbeats[worker] = self._clock()
            if leased_trial := self._get_leased_trial(worker):
                return leased_trial
            trial = None if self.error else self._get_next_trial()
            if trial is None:
                return None
            self._commit(self.search.with_trial(trial, worker=worker, starts=trial.starts + 1))
            return self._get_leased_trial(worker)

    def renew_lease(self, worker: str) -> bool:
        """Record a heartbeat, and return whether `worker` should continue its trial."""
        with self._lock:
            self._last_heartbeats[worker] = self._clock()
            return not self.error and self._get_leased_trial(worker) is not None

    def report_outcome(self, worker: str, outcome: Outcome | None) -> bool:
        """Finish the trial of `worker`, or requeue it if `outcome` is None. Return whether `worker` held a lease."""
        with self._lock:
            if not (trial := self._get_leased_trial(worker)):
                return False
            if outcome is None:
                self._commit(self.search.with_trial(trial, worker=None, starts=trial.starts - 1))
                return True
            self._commit(self.search.with_trial(trial, outcome=outcome))
            if outcome.scores:
                self._consecutive_failures = []
            elif trial.starts == 1:
                self._consecutive_failures.append(trial.number)
            if len(self._consecutive_failures) == _MAX_CONSECUTIVE_FAILURES:
                self._abort_search(self._consecutive_failures, f"{_MAX_CONSECUTIVE_FAILURES} consecutive trials failed")
            return True

    def reclaim_trials(self, is_dead: Callable[[str], bool] = lambda worker: False) -> None:
        """Requeue the trials whose lease has expired, or whose worker satisfies `is_dead`."""
        with self._lock:
            for trial in self.search.unfinished_trials:
                worker = trial.worker
                if not worker or not (is_dead(worker) or self._clock() - self._last_heartbeats[worker] > LEASE_SECONDS):
                    continue
                if trial.starts < _MAX_TRIAL_STARTS:
                    self._commit(self.search.with_trial(trial, worker=None))
                else:
                    error = f"The job was killed {trial.starts} times during this trial, possibly out of memory."
                    self.report_outcome(worker, Outcome(error=error))

    def get_result(self) -> Search | None:
        """Return the finished search, or None while it runs. Raises `self.error` if the search was aborted."""
        with self._lock:
            is_finished = not self.error and not self.search.unfinished_trials and self._get_next_trial() is None
            if is_finished and not self.search.ranking:
                self._abort_search(range(len(self.search.trials)), "Every trial failed")
            if self.error:
                raise self.error
            return self.search if is_finished else None

    def _get_leased_trial(self, worker: str) -> Trial | None:
        return next((trial for trial in self.search.unfinished_trials if trial.worker == worker), None)

    def _get_next_trial(self) -> Trial | None:
        if waiting_trials := [trial for trial in self.search.unfinished_trials if not trial.worker]:
            return waiting_trials[0]
        extended_search = (
            None if self.search is self._exhausted_search else propose_trial(self.search, self._max_trials)
        )
        if extended_search is None:
            self._exhausted_search = self.search
            return None
        self._commit(extended_search)
        return extended_search.trials[-1]

    def _abort_search(self, trial_numbers: Sequence[int], reason: str) -> None:
        """Abort, because the settings are unlikely to cause these failures.

        The trials are requeued. A rerun retries them, and continues the search if they fail again.
        """
        last_outcome = self.search.trials[trial_numbers[-1]].outcome
        search = self.search
        for number in trial_numbers:
            search = search.with_trial(search.trials[number], worker=None, outcome=None)
        self._commit(search)
        self.error = InputError(
            f"{reason}. Last error: {last_outcome.error if last_outcome else ''}\n"
            "The logs are in logs/ in `out`. Fix the cause and repeat the command to retry these trials."
        )

    def _commit(self, search: Search) -> None:
        self._save_search(search)
        self.search = search
