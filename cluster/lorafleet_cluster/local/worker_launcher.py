"""The script that a local fleet's raylet runs to start each worker.

It does what Ray's `setup_worker.py` does for a runtime environment that only sets variables: it
sets them, and becomes the worker. Ray's own imports all of Ray first, and so every worker would
import Ray twice. Import nothing here but the standard library.
"""

import argparse
import json
import os
import re
import sys


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    flags, worker_arguments = parser.parse_known_args()
    for name, value in (json.loads(flags.context or "{}").get("env_vars") or {}).items():
        # As in Ray, ${NAME} expands, and to nothing if it is not set.
        os.environ[name] = re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))
    os.execv(sys.executable, [sys.executable, *worker_arguments])


if __name__ == "__main__":
    main()
