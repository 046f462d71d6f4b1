"""The options and the subprocess launcher that all rows of a benchmark run share."""

import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.speed import usage
from benchmarks.speed.table import Measurement

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class BenchmarkSession:
    """The options of a benchmark run. `work_directory` is temporary."""

    work_directory: Path
    row_pattern: str = ""
    seconds: float = 2.0
    quick: bool = False
    originals: Path | None = None

    def is_selected(self, row_name: str, baseline: str = "") -> bool:
        return bool(re.search(self.row_pattern, f"{row_name}, {baseline}" if baseline else row_name))

    def run_timer(self, module: str, case: Mapping[str, Any], *variables: str) -> dict[str, Measurement]:
        """Run a module of `timers` in a new process, with the `NAME=value` `variables` added to its environment."""
        response = self._run_program(
            ["env", *variables, sys.executable, "-m", f"benchmarks.speed.timers.{module}"], case
        )
        return {name: Measurement(**fields) for name, fields in response.items()}

    def run_original(self, case: Mapping[str, Any]) -> dict[str, Measurement]:
        return {name: Measurement(rate) for name, rate in self._run_program([self.originals], case).items()}

    def _run_program(self, command: list[Any], case: Mapping[str, Any]) -> dict[str, Any]:
        request = json.dumps({**case, "seconds": self.seconds}, default=str)
        return json.loads(usage.run_command(*command, request).last_line)


def cache_outcome(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Memoize `function` like `functools.cache`, including its exceptions."""

    @functools.cache
    def get_outcome(*arguments: Any) -> _Result | Exception:
        try:
            return function(*arguments)
        except Exception as error:
            return error

    def call_cached(*arguments: Any) -> _Result:
        if isinstance(outcome := get_outcome(*arguments), Exception):
            raise outcome
        return outcome

    return call_cached
