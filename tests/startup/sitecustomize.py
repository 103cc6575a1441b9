"""Makes imports cheaper in the hundreds of Python processes that the tests start.

`make test` puts this folder on `PYTHONPATH`. `test_install.py` runs a fleet without it.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder


class AfterImport:
    """Calls a function with a module once it is imported, which most processes never do."""

    def __init__(self, name, function):
        self._name, self._function = name, function

    def find_spec(self, name, path, target=None):
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module):
            execute(module)
            self._function(module)

        spec.loader.exec_module = execute_and_call
        return spec


def cache_import_structure(import_utils):
    """At each import, transformers reads all of its models' source files to list their names."""
    import hashlib
    import pickle
    from pathlib import Path

    define = import_utils.define_import_structure
    installed_at = Path(import_utils.__file__).stat().st_ctime_ns

    def define_once(path, prefix=None):
        key = hashlib.sha256(f"{path} {prefix} {installed_at}".encode()).hexdigest()
        file = Path(__file__).with_name("__pycache__") / f"transformers-{key[:16]}.pickle"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(define(path, prefix)))
            draft.replace(file)
        return pickle.loads(file.read_bytes())

    import_utils.define_import_structure = define_once


# Importing torch, Ray or vLLM makes a million objects that never become garbage. By default the
# collector goes through all of them several times as they come, and again at exit.
gc.set_threshold(50_000, 20, 10)
atexit.register(gc.freeze)

sys.meta_path.insert(0, AfterImport("transformers.utils.import_utils", cache_import_structure))

if "METRONOME_FILE" in os.environ:
    import metronome

    sys.meta_path[:0] = [AfterImport(name, metronome.pace_engine) for name in metronome.STEPS]
