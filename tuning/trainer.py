"""Training in a child process, so that a trial can neither crash the search nor leak memory into it."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tuning.state import Outcome
from tuning.trial import Job

_MAX_REUSE_AGE_SECONDS = 60
"""A process is reused up to this age, so that short trials share TensorFlow's start-up time."""

_COMMAND = (sys.executable, "-P", "-m", "tuning.trial")
_MAX_ATTEMPTS = 2
_POLL_INTERVAL_SECONDS = 0.2
_CHECKPOINT_TIMEOUT_SECONDS = 25


class Trainer:
    """Runs one job at a time, in a process that it replaces as needed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._reader = concurrent.futures.ThreadPoolExecutor(1)
        self._process_start_time = 0.0
        self.process: subprocess.Popen[str] | None = None

    def run(self, job: Job, should_continue: Callable[[], bool]) -> Outcome | None:
        """Run `job` and return its outcome, or None once `should_continue` returns False.

        If the process dies, a new one resumes the run, because a concurrent trial may have exhausted the memory.
        """
        for _ in range(_MAX_ATTEMPTS):
            process, response = self._send_job(job)
            while concurrent.futures.wait([response], _POLL_INTERVAL_SECONDS).not_done:
                if not should_continue():
                    process.terminate()
                    self.close(_CHECKPOINT_TIMEOUT_SECONDS)
                    return None
            if response.result().endswith("\n"):
                outcome = Outcome.model_validate_json(response.result())
                if outcome.error or time.monotonic() - self._process_start_time > _MAX_REUSE_AGE_SECONDS:
                    self.close()
                return outcome
            exit_status = self.close(_CHECKPOINT_TIMEOUT_SECONDS)
            if not should_continue():
                return None
        return Outcome(error=_describe_exit_status(exit_status))

    def close(self, timeout: float = 0) -> int:
        """Wait up to `timeout` seconds for the process, then kill it. Return its exit status, or 0 without one."""
        process, self.process = self.process, None
        if process is None:
            return 0
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:
            pass  # `Popen.__exit__` closes the pipes.
        return process.wait()

    def _send_job(self, job: Job) -> tuple[subprocess.Popen[str], concurrent.futures.Future[str]]:
        if self.process is None:
            self.process, self._process_start_time = self._start_process(), time.monotonic()
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(job.model_dump_json(), file=self.process.stdin, flush=True)
        return self.process, self._reader.submit(self.process.stdout.readline)

    def _start_process(self) -> subprocess.Popen[str]:
        # In a new session the child does not receive Ctrl-C, so `run` can terminate it gracefully.
        process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            encoding="utf-8",
            start_new_session=True,
        )
        with contextlib.suppress(OSError):
            # Make the Linux OOM killer prefer a trial to the chief.
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        return process


def _describe_exit_status(exit_status: int) -> str:
    if exit_status >= 0:
        return f"The trial process exited with status {exit_status}."
    if -exit_status == signal.SIGKILL:
        return "The trial process was killed (SIGKILL), most likely out of memory."
    return f"The trial process was terminated by a signal: {signal.strsignal(-exit_status)}."
