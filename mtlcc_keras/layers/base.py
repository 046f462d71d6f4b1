"""Types and registration for all layers, and the context that selects their CPU implementations.

Some layers have a second, numerically equivalent implementation for TensorFlow's CPU kernels. The default one suits XLA
and runs on every backend.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Literal

import keras

Tensor = Any
"""A tensor of the active Keras backend."""
Shape = tuple[int | None, ...]

register = keras.saving.register_keras_serializable(package="mtlcc")
"""Registers a layer class for deserialization. Keras records the constructor arguments as its configuration."""

Purpose = Literal["outputs", "gradients"]
_PURPOSE: contextvars.ContextVar[Purpose | None] = contextvars.ContextVar("purpose", default=None)


@contextlib.contextmanager
def use_cpu_routes(purpose: Purpose | None) -> Iterator[None]:
    """Select the CPU implementations for the layers that are called in this context.

    Args:
        purpose: `"outputs"` for inference, `"gradients"` for training, or None for the default implementations. Unless
            it is None, the traced graph must not be compiled with XLA.
    """
    token = _PURPOSE.set(purpose)
    try:
        yield
    finally:
        _PURPOSE.reset(token)


def get_cpu_purpose() -> Purpose | None:
    """Return the `purpose` of the enclosing `use_cpu_routes` context, or None."""
    return _PURPOSE.get()
