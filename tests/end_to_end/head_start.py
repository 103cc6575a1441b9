"""Begins the tests marked `head_start` early, one at a time, on a thread beside the others.

It suits a test that spends its time waiting for a fleet of its own to start and stop. Such a test
takes just `samples` and `tmp_path`, and uses no torch, whose seed all threads share.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

BEGUN = pytest.StashKey()


def waiting_tests(session):
    return [
        test
        for test in session.items
        if test.get_closest_marker("head_start")
        and not any(mark.args[0] for mark in test.iter_markers("skipif"))
    ]


@contextmanager
def running(tests, samples, tmp_path_factory):
    thread = ThreadPoolExecutor(1)
    for test in tests:
        folder = tmp_path_factory.mktemp("head-start")
        test.stash[BEGUN] = thread.submit(test.function, samples=samples, tmp_path=folder), folder
    try:
        yield
    finally:
        thread.shutdown(cancel_futures=True)


def finish(test):
    """Raises whatever the test did."""
    outcome, folder = test.stash[BEGUN]
    try:
        outcome.result()
    finally:
        for log in folder.glob("*/serve.log"):
            print(log.read_text())  # pytest shows it if the test failed
