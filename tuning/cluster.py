"""A chief and workers on several machines, configured by KerasTuner's environment variables.

The protocol is XML-RPC. KerasTuner's own server has no timeout for a dead worker's trial, drops error messages, and
cannot verify that a worker has the chief's datasets.
"""

import contextlib
import dataclasses
import http.client
import socket
import socketserver
import threading
import time
import warnings
import xmlrpc.client
import xmlrpc.server
from collections.abc import Iterator, Mapping
from typing import Any, Self

from mtlcc_keras.core.errors import InputError, format_list
from tuning.chief import Chief
from tuning.state import Outcome, Search, Setup, Trial

_ENV_VARIABLES = ("KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID")
_CONNECT_TIMEOUT_SECONDS = 600
_CALL_TIMEOUT_SECONDS = 60
_SHUTDOWN_GRACE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class ClusterRole:
    """The chief's address, and the tuner ID of this process as `name`."""

    host: str
    port: int
    name: str

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """Parse KerasTuner's variables in `environment`. Return None if none is set."""
        host, port, name = values = [environment.get(variable, "").strip() for variable in _ENV_VARIABLES]
        if not any(values):
            return None
        if not all(values) or not port.isdecimal() or not 0 < int(port) < 2**16:
            actual = ", ".join(f"{variable}={value}" for variable, value in zip(_ENV_VARIABLES, values, strict=True))
            raise InputError(
                f"Expected the chief's address, a port number and a tuner ID, but found {actual}. "
                "Set all three, or none for a search on one machine."
            )
        return cls(host.strip("[]"), int(port), name)

    @property
    def is_chief(self) -> bool:
        return "chief" in self.name

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _ChiefServer(socketserver.ThreadingMixIn, xmlrpc.server.SimpleXMLRPCServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, role: ClusterRole, chief: Chief) -> None:
        self.address_family = socket.AF_INET6 if ":" in role.host else socket.AF_INET
        super().__init__((role.host, role.port), logRequests=False, allow_none=True)
        self.chief = chief
        self.machines_to_notify: set[str] = set()

    def _dispatch(self, method: str, params: Any) -> Any:
        machine, setup, *arguments = params
        if differences := self.chief.search.setup.list_differences(Setup.model_validate_json(setup)):
            advice = "Give the chief and every worker the same command and data."
            raise xmlrpc.client.Fault(1, f"It runs a different search ({format_list(differences, 5)}). {advice}")
        self.machines_to_notify.add(machine)
        try:
            response = self._call(method, *arguments)
        except (InputError, OSError) as error:
            self.chief.error = error
            self.machines_to_notify.discard(machine)
            raise xmlrpc.client.Fault(1, f"The search was aborted. {error}") from error
        if isinstance(response, Search):
            self.machines_to_notify.discard(machine)
        return response.model_dump_json() if isinstance(response, Trial | Search) else response

    def _call(self, method: str, worker: str = "", outcome: str | None = None) -> Trial | Search | bool | None:
        if method == "report_outcome":
            return self.chief.report_outcome(worker, Outcome.model_validate_json(outcome) if outcome else None)
        if method == "get_result":
            return self.chief.get_result()
        return self.chief.assign_trial(worker) if method == "assign_trial" else self.chief.renew_lease(worker)


@contextlib.contextmanager
def serve_chief(chief: Chief, role: ClusterRole) -> Iterator[None]:
    """Serve `chief` on `role.address` only. After the search, wait until the workers have fetched its result."""
    try:
        server = _ChiefServer(role, chief)
    except OSError as error:
        raise InputError(
            f"The chief cannot listen on {role.address}: {error.strerror}. "
            f"Set {_ENV_VARIABLES[0]} to an address of this machine, and {_ENV_VARIABLES[1]} to a free port."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            is_finished = chief.error or not chief.search.unfinished_trials
            deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
            while is_finished and server.machines_to_notify and time.monotonic() < deadline:
                time.sleep(0.1)
            server.shutdown()


class _TimeoutTransport(xmlrpc.client.Transport):
    def make_connection(self, host: Any) -> http.client.HTTPConnection:
        connection = super().make_connection(host)
        connection.timeout = _CALL_TIMEOUT_SECONDS
        return connection


class RemoteChief:
    """An XML-RPC client with the interface of `Chief`. Calls are retried while the chief starts or restarts.

    Once `stop_event` is set, a failed call is not retried and returns None or False.
    """

    def __init__(self, role: ClusterRole, machine: str, setup: Setup, stop_event: threading.Event) -> None:
        self._role = role
        self._common_arguments = (machine, setup.model_dump_json())
        self._stop_event = stop_event

    def assign_trial(self, worker: str) -> Trial | None:
        response = self._call("assign_trial", worker)
        return Trial.model_validate_json(response) if response else None

    def renew_lease(self, worker: str) -> bool:
        return bool(self._call("renew_lease", worker))

    def report_outcome(self, worker: str, outcome: Outcome | None) -> bool:
        return bool(self._call("report_outcome", worker, outcome.model_dump_json() if outcome else None))

    def get_result(self) -> Search | None:
        response = self._call("get_result")
        return Search.model_validate_json(response) if response else None

    def _call(self, method: str, *arguments: str | None) -> Any:
        address, start_time, timeout_minutes = self._role.address, time.monotonic(), _CONNECT_TIMEOUT_SECONDS // 60
        while True:
            try:
                with xmlrpc.client.ServerProxy(f"http://{address}", _TimeoutTransport(), allow_none=True) as proxy:
                    return getattr(proxy, method)(*self._common_arguments, *arguments)
            except xmlrpc.client.Fault as fault:
                raise InputError(f"The chief at {address} rejected the request. {fault.faultString}") from fault
            except (OSError, http.client.HTTPException, xmlrpc.client.Error) as error:
                if (elapsed_seconds := time.monotonic() - start_time) > _CONNECT_TIMEOUT_SECONDS:
                    raise InputError(
                        f"Connecting to the chief at {address} timed out after {timeout_minutes} minutes ({error}). "
                        f"Start the same command there with {_ENV_VARIABLES[2]}=chief, then rerun this one."
                    ) from error
                if elapsed_seconds > _CALL_TIMEOUT_SECONDS:
                    message = f"The chief at {address} is unreachable. Retrying for up to {timeout_minutes} minutes."
                    warnings.warn(message, stacklevel=1)
                if self._stop_event.wait(1):
                    return None
