import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.deployments.intake.readers import producers


def missing(thing):
    stop = pytest.fail if os.getenv("CI") == "true" else pytest.skip
    stop(f"needs `scripts/setup.sh {thing}`")


def require_producers():
    if not (producers.INSTALLED / "pins.txt").exists():
        missing("producers")


@pytest.fixture(scope="session")
def produce():
    """Calls a function of `producers`."""
    require_producers()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, producers.prepare) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def llama_debug():
    if not shutil.which("llama-debug"):
        missing("llama.cpp")
    return "llama-debug"
