"""The script that forks a local fleet's workers, when `worker_launcher.py` asks it to.

Serve's controller, the gateway, intake and each replica import the same libraries. Imported once
here, they share their memory, and a worker starts without waiting for them. The raylet runs this
as one of its agents, so it ends when the raylet does. If it is killed, its forks go on, and later
workers get new interpreters. It must start no thread, which a fork would lose.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# With what they import: numpy, gRPC, FastAPI, pydantic, OpenTelemetry and the client of Redis.
SHARED_MODULES = ("ray.serve", "ray.serve._private.replica", "lorafleet_store.database")
FIRST_TO_BE_KILLED = "1000"  # when memory runs out, as the raylet sets for its own children


def main() -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(sys.argv[1])
        listener.listen()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts one for each core
        for name in SHARED_MODULES:
            importlib.import_module(name)
        gc.freeze()  # or a worker's collector would write to every page, and so copy it
        request = _fork_on_request(listener)
    _become_worker(request["arguments"], request["environment"])


def _fork_on_request(listener: socket.socket) -> Any:
    """Fork for each request, and return it in the child. Exit when the raylet has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as launcher, launcher.makefile() as text:
            request = text.readline()
        if request.endswith("\n") and not os.fork():  # or the launcher was killed as it wrote
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(request)
    sys.exit()


def _become_worker(arguments: list[str], environment: dict[str, str]) -> None:
    """Run Ray's worker, in the state in which the raylet would have started it."""
    os.setpgid(0, 0)  # the raylet ends a worker's children through its group
    with suppress(OSError):  # a sandbox may not have it
        Path("/proc/self/oom_score_adj").write_text(FIRST_TO_BE_KILLED)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
