"""The TensorFlow import at the start of a command."""

import os
import subprocess
import sys

SCRIPT = """
import gc
from mtlcc_keras.core.process import start_tensorflow

start_tensorflow()
frozen_count = gc.get_freeze_count()
new_objects = [[] for _ in range(100_000)]
start_tensorflow()
print(gc.isenabled(), frozen_count > 100_000, gc.get_freeze_count() <= frozen_count)
"""


def test_start_tensorflow_freezes_only_imported_objects_and_logs_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert (process.stdout, process.stderr) == ("True True True\n", "")
