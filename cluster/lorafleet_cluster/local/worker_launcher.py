"""The script that a local fleet's raylet runs to start each worker.

It does what Ray's `setup_worker.py` does for a runtime environment that only sets variables, and
has `fork_server.py` start the worker. Where a fork would not do, it becomes the worker itself.
Ray's own imports all of Ray first. Import nothing here but the standard library.
"""

import argparse
import json
import os
import re
import socket
import sys

FORK_SERVER_VARIABLE = "LORAFLEET_FORK_SERVER"  # the path of its socket
# Any other variable may be meant for the loader, for Python or for a library that a fork inherits.
READ_AFTER_A_FORK = re.compile(r"HOME|(__RAY_WORKER|CUDA|HABANA|VLLM)_\w+")


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    flags, arguments = parser.parse_known_args()
    inherited = dict(os.environ)
    for name, value in (json.loads(flags.context or "{}").get("env_vars") or {}).items():
        # As in Ray, ${NAME} expands, and to nothing if it is not set.
        os.environ[name] = re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))
    changed = [name for name, _ in os.environ.items() - inherited.items()]
    has_python_flags = arguments[0].startswith("-")
    may_fork = all(map(READ_AFTER_A_FORK.fullmatch, changed)) and not has_python_flags
    if not (may_fork and _ask_for_fork(arguments)):
        os.execv(sys.executable, [sys.executable, *arguments])


def _ask_for_fork(arguments: list[str]) -> bool:
    """Send the fork server a request. Return False if none is listening."""
    request = json.dumps({"arguments": arguments, "environment": dict(os.environ)})
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(os.environ[FORK_SERVER_VARIABLE]):
            return False
        server.sendall(f"{request}\n".encode())
    return True


if __name__ == "__main__":
    main()
