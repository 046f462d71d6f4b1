"""Progress on standard error: a bar in a terminal or a notebook with ipywidgets, plain lines elsewhere."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LOG_INTERVAL_SECONDS = 15


@contextlib.contextmanager
def track_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Report progress from `completed` to `total` steps, and yield the function `advance(steps=1, status=None)`."""
    console = rich.console.Console(stderr=True)
    is_interactive = bool(importlib.util.find_spec("ipywidgets")) if console.is_jupyter else console.is_terminal
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TextColumn("{task.fields[status]}"))
    bar = rich.progress.Progress(*columns, console=console, transient=True, disable=not is_interactive)
    task_id = bar.add_task(title, total=total, completed=completed, status="")
    last_log_time = time.monotonic()

    def advance(steps: int = 1, status: str | None = None) -> None:
        nonlocal last_log_time
        task = bar.tasks[0]
        bar.update(task_id, advance=steps, status=status or task.fields["status"])
        if not is_interactive and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            console.out(f"{title}: {task.completed:.0f}/{total} {task.fields['status']}".rstrip(), highlight=False)

    with bar if is_interactive else contextlib.nullcontext():
        yield advance
