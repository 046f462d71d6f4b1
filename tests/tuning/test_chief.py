import socket
import threading

import pytest

from mtlcc_keras.core.errors import InputError
from tests.helpers.searches import make_outcome, make_search, run_search
from tuning.chief import LEASE_SECONDS, Chief
from tuning.cluster import ClusterRole, RemoteChief, serve_chief
from tuning.local_workers import make_worker_environments
from tuning.state import Outcome


def make_chief(max_trials=3, search=None, **kwargs):
    return Chief(search or make_search(), max_trials, lambda search: None, **kwargs)


def test_expired_lease_is_reassigned_and_late_report_is_ignored():
    now = [0]
    chief = make_chief(clock=lambda: now[0])
    assert [chief.assign_trial(worker).number for worker in "aab"] == [0, 0, 1]
    now[0] = LEASE_SECONDS + 1
    assert chief.renew_lease("b")
    chief.reclaim_trials()
    assert chief.assign_trial("c").number == 0
    assert not chief.renew_lease("a") and not chief.report_outcome("a", make_outcome(0.9))
    assert [(trial.worker, trial.status) for trial in chief.search.trials] == [("c", "running"), ("b", "running")]


def test_trial_fails_after_ten_kills_but_not_after_preemptions():
    chief = make_chief()
    for _ in range(30):
        assert chief.assign_trial("a").number == 0
        chief.report_outcome("a", None)
    for _ in range(10):
        assert chief.assign_trial("a").number == 0
        chief = make_chief(search=chief.search)
        chief.reclaim_trials(lambda worker: True)
    assert "killed 10 times" in chief.search.trials[0].outcome.error
    assert chief.assign_trial("a").number == 1


@pytest.mark.parametrize(("max_trials", "message"), [(9, "5 consecutive trials failed"), (2, "Every trial failed")])
def test_repeated_failures_abort_search_and_rerun_retries_trials(max_trials, message):
    chief = make_chief(max_trials)
    with pytest.raises(InputError, match=f"{message}. Last error: damaged record"):
        run_search(chief, lambda recipe: Outcome(error="damaged record"))
    assert len(run_search(make_chief(max_trials, chief.search)).ranking) == max_trials


def test_search_continues_when_retried_trials_fail_again():
    chief = make_chief(7)
    with pytest.raises(InputError):
        run_search(chief, lambda recipe: Outcome(error="too large"))
    failed_search = run_search(make_chief(7, chief.search), lambda recipe: Outcome(error="too large"), max_finished=5)
    assert [trial.status for trial in run_search(make_chief(7, failed_search)).trials] == ["failed"] * 5 + [
        "completed"
    ] * 2


def test_trial_is_not_assigned_when_save_fails():
    def raise_disk_full(search):
        raise OSError("No space left on device")

    chief = Chief(make_search(), 3, raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        chief.assign_trial("a")
    assert chief.search.trials == ()


@pytest.fixture
def role():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return ClusterRole("127.0.0.1", probe.getsockname()[1], "chief")


def test_worker_reconnects_after_chief_restart(role):
    first_chief = make_chief(1)
    remote = RemoteChief(role, "w", first_chief.search.setup, threading.Event())
    with serve_chief(first_chief, role):
        assert remote.assign_trial("w/0") == first_chief.search.trials[0]
        assert remote.get_result() is None
    report_thread = threading.Thread(target=remote.report_outcome, args=("w/0", make_outcome(0.123456789012)))
    report_thread.start()
    second_chief = make_chief(1, first_chief.search)
    with serve_chief(second_chief, role):
        report_thread.join(30)
        assert remote.get_result().ranking[0][1].validation_kappa == 0.123456789012


def test_worker_with_different_setup_is_rejected(role):
    chief = make_chief()
    remote = RemoteChief(role, "w", make_search(seed=4).setup, threading.Event())
    with serve_chief(chief, role), pytest.raises(InputError, match=r"different search \(seed 0 -> 4\)"):
        remote.assign_trial("w/0")
    assert chief.search.trials == ()


def test_port_in_use_error_names_address(role):
    raises_listen_error = pytest.raises(InputError, match=f"cannot listen on 127.0.0.1:{role.port}")
    with socket.create_server((role.host, role.port)), raises_listen_error, serve_chief(make_chief(), role):
        pass


def test_role_is_parsed_from_kerastuner_variables():
    variables = {"KERASTUNER_ORACLE_IP": "::1", "KERASTUNER_ORACLE_PORT": "8000", "KERASTUNER_TUNER_ID": "tuner0"}
    assert ClusterRole.from_environment({}) is None
    assert (ClusterRole.from_environment(variables).address, ClusterRole.from_environment(variables).is_chief) == (
        "[::1]:8000",
        False,
    )
    for name in variables:
        with pytest.raises(InputError, match="Set all three"):
            ClusterRole.from_environment(variables | {name: ""})


@pytest.mark.parametrize(
    ("worker_count", "expected"), [(1, ["4,5,6,7"]), (2, ["4,5", "6,7"]), (3, ["4", "5", "6"]), (5, list("45674"))]
)
def test_gpus_are_partitioned_among_workers(worker_count, expected):
    environments = make_worker_environments(worker_count, list("4567"), {"TF_CONFIG": "{}", "HOME": "/home"})
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected
    growth_variables = {"TF_FORCE_GPU_ALLOW_GROWTH"} if worker_count > 4 else set()
    assert set(environments[0]) == {"CUDA_VISIBLE_DEVICES", "HOME"} | growth_variables
