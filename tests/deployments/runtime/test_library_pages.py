"""Each case has a process of its own, which a wrongly released page would crash."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it does nothing elsewhere")

PRELUDE = """
import numpy, psutil
from lorafleet_deployments.runtime.library_pages import release_library_pages

def resident():
    mappings = psutil.Process().memory_maps(grouped=False)
    return sum(m.rss for m in mappings if "_multiarray_umath" in m.path and "x" in m.perms)

assert (before := resident())
"""
STILL_COMPUTES = "assert numpy.linalg.det(2 * numpy.eye(3)).round() == 8"


def run(code):
    subprocess.run([sys.executable, "-c", "\n".join([PRELUDE, code, STILL_COMPUTES])], check=True)


def test_a_librarys_code_is_released_and_comes_back():
    run("release_library_pages(); assert resident() == 0")


def test_nothing_is_released_where_the_kernel_hides_changed_pages():
    run("""
truly = psutil.Process.memory_maps
psutil.Process.memory_maps = lambda *args, **options: [
    each._replace(anonymous=0, swap=0) for each in truly(*args, **options)
]
release_library_pages()
assert resident() >= before
""")
