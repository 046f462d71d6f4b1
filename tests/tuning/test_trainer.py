"""`Trainer` with real child processes, in which a stub replaces training."""

import contextlib
import os
import sys

import pytest

from tuning import trainer as trainer_module
from tuning.trainer import Trainer
from tuning.trial import Job

STUB_SCRIPT = """
import os, pathlib, signal, time, types, tuning.trial

def run_job(job):
    directory = job.log.parent
    print("log line")
    if job.arguments["kill_count"] > len(list(directory.glob("killed-*"))):
        (directory / f"killed-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if job.arguments["blocks"]:
        signal.signal(signal.SIGTERM, lambda *_: ((directory / "checkpoint").touch(), exit(143)))
        (directory / "started").touch()
        time.sleep(600)
    return types.SimpleNamespace(model_dump_json=lambda: f'{{"seconds": {os.getpid()}}}')

tuning.trial.run_job = run_job
tuning.trial.main()
"""


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(trainer_module, "_COMMAND", (sys.executable, "-c", STUB_SCRIPT))
    with contextlib.closing(Trainer({**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"})) as trainer:
        yield trainer


def make_job(directory, kill_count=0, blocks=False):
    return Job(arguments={"kill_count": kill_count, "blocks": blocks}, fingerprints=(), log=directory / "trial.log")


def test_killed_trial_is_retried_once_and_does_not_affect_next_job(trainer, tmp_path):
    assert trainer.run(make_job(tmp_path, kill_count=1), lambda: True).error is None
    assert "SIGKILL), most likely out of memory" in trainer.run(make_job(tmp_path, kill_count=3), lambda: True).error
    assert trainer.run(make_job(tmp_path), lambda: True).error is None


def test_process_is_reused_up_to_max_age(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "_MAX_REUSE_AGE_SECONDS", float("inf"))
    first = trainer.run(make_job(tmp_path), lambda: True).seconds
    monkeypatch.setattr(trainer_module, "_MAX_REUSE_AGE_SECONDS", 0)
    second, third = (trainer.run(make_job(tmp_path), lambda: True).seconds for _ in range(2))
    assert first == second != third
    assert (tmp_path / "trial.log").read_text() == "log line\n" * 3


def test_canceled_trial_can_write_checkpoint(trainer, tmp_path):
    assert trainer.run(make_job(tmp_path, blocks=True), lambda: not (tmp_path / "started").exists()) is None
    assert (tmp_path / "checkpoint").exists() and trainer.process is None


def test_trial_process_exits_when_stdin_closes(trainer, tmp_path):
    exit_statuses = []

    def close_stdin_after_start():
        if (tmp_path / "started").exists() and not exit_statuses:
            trainer.process.stdin.close()
            exit_statuses.append(trainer.process.wait(60))
        return not exit_statuses

    trainer.run(make_job(tmp_path, blocks=True), close_stdin_after_start)
    assert exit_statuses == [0]
