import warnings

import pytest
import tensorflow as tf


@pytest.fixture
def eager_execution():
    """Skip tracing, which dominates the run time for short series. The demo and some probe tests use graph mode."""
    tf.config.run_functions_eagerly(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Even though the `tf.config|Layer .* was passed an input with a mask")
        yield
    tf.config.run_functions_eagerly(False)
