"""The fork server of intake's workers. It imports all that an ordinary push needs."""

import importlib

from lorafleet_deployments.intake.worker import handle
from lorafleet_deployments.runtime.fork_server import fork_workers
from lorafleet_deployments.runtime.subprocess import serve

# Not torch or transformers, which few pushes need, and which would keep hundreds of megabytes.
PRELOADED = ("lorafleet_deployments.intake.archives", "lorafleet_deployments.intake.convert")

if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    fork_workers()
    serve(handle)
