import gc
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import settings

from mtlcc_keras.cli.main import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Threads decide how sums are rounded, so subprocesses need the same count. The test workers already use every core.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Subprocesses iterate over sets in a fixed order.
os.environ.setdefault("PYTHONHASHSEED", "0")
# Tracing graphs allocates millions of objects, which each full collection would traverse.
gc.set_threshold(200_000, 30, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--reference-dir",
        type=Path,
        default=Path(__file__).parent / "reference",
        help="Directory with the originals' recorded outputs: checkpoints/, ijgi18/ and parcels/.",
    )


def pytest_collection_modifyitems(items):
    """Run the slow directories first, so that the workers end together."""
    slow_directories = ("integration", "models", "training", "tuning")
    items.sort(key=lambda item: item.path.parent.name not in slow_directories)


def seed_generators():
    """Seed Python, NumPy and, if it is loaded, Keras. Importing Keras here would load TensorFlow for every test."""
    random.seed(0)  # Keras draws its default seeds from this generator, also if it is imported later.
    np.random.seed(0)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def seed_test():
    seed_generators()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seed module and session fixtures too, which are set up before `seed_test`."""
    seed_generators()


@pytest.fixture(scope="session")
def reference_dir(request):
    return request.config.getoption("--reference-dir")


@pytest.fixture(scope="session")
def real_data():
    """Other people's data beside the checkout. MTLCC_REQUIRE_DATA turns the skip into a failure."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("MTLCC_REQUIRE_DATA") else pytest.skip)(f"{directory} is missing")
    return directory


@pytest.fixture(scope="session")
def mtlcc():
    """Run the command line in this process and return its output. With `fails=True`, expect a clean refusal."""

    def run_command(*arguments, fails=False):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code in ((1, 2) if fails else (0,)), result.output
        return result.output

    return run_command
