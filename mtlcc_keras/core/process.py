"""Process setup: CPU count, the TensorFlow import and SIGTERM handling."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_INTRA_OP_THREADS_VARIABLE = "TF_NUM_INTRAOP_THREADS"
_CGROUP_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def count_usable_cores() -> int:
    """Return the number of CPU cores within this process's affinity mask and cgroup quota."""
    import joblib  # Imported here, so that `mtlcc --help` stays fast.

    return joblib.cpu_count()


def limit_intra_op_threads() -> None:
    """Use one intra-op thread if there are at most two cores. The setting is process-wide, so only commands call this.

    Two concurrent operations saturate both cores, and avoid the synchronization overhead of the intra-op thread pool.
    """
    if count_usable_cores() <= 2:
        os.environ.setdefault(_INTRA_OP_THREADS_VARIABLE, "1")


def is_intra_op_single_threaded() -> bool:
    return os.environ.get(_INTRA_OP_THREADS_VARIABLE) == "1"


def start_tensorflow(limit_threads: bool = False) -> None:
    """Import TensorFlow. Set TF_CPP_MIN_LOG_LEVEL to 0, 1 or 2 to see its log messages.

    Args:
        limit_threads: Whether to call `limit_intra_op_threads`, for commands that mostly run small operations.
    """
    if limit_threads:
        limit_intra_op_threads()
    with contextlib.ExitStack() as stack:
        if "tensorflow" not in sys.modules:
            stack.enter_context(_freeze_gc())
        if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
            stack.enter_context(_suppress_stderr())
        import tensorflow as tf

        tf.config.list_physical_devices()


@contextlib.contextmanager
def _freeze_gc() -> Iterator[None]:
    """Exclude objects created in the block from garbage collection. Traversing TensorFlow's objects takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect standard error to the null device, because TensorFlow's startup messages ignore the log level."""
    stderr_descriptor = os.dup(2)
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, 2)
    try:
        yield
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)
        os.close(null_descriptor)
    for name in ("absl", "tensorflow"):
        logging.getLogger(name).setLevel(logging.ERROR)


class Terminated(SystemExit):
    """A graceful shutdown after SIGTERM. The exit status is 143, as for the default signal handler."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def handle_sigterm(callback: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `callback` on SIGTERM instead of exiting. This has no effect outside the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: callback())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


@contextlib.contextmanager
def record_sigterm() -> Iterator[threading.Event]:
    """Yield an event that is set when the process receives SIGTERM."""
    sigterm_received = threading.Event()
    with handle_sigterm(sigterm_received.set):
        yield sigterm_received


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the container's memory limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
