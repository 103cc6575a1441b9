"""A worker process that echoes a request, or does what its first word says."""

import os
import sys
import time

from lorafleet_deployments.runtime.fork_server import fork_workers
from lorafleet_deployments.runtime.subprocess import serve

SEEN = []


def handle(request):
    command, _, argument = request.partition(b" ")
    SEEN.append(request)
    if command == b"recall":
        return b",".join(SEEN)
    if command == b"pid":
        return b"%d" % os.getpid()
    while command == b"spin":
        pass
    if command == b"sleep":
        time.sleep(60)
    if command == b"print":
        print(argument.decode(), file=sys.stderr, flush=True)
    if command == b"fail":
        raise ConnectionError("of the work's own")
    if command == b"zeros":
        try:
            return bytes(int(argument))
        except MemoryError:
            return b"no memory"
    return argument


if __name__ == "__main__":
    if "FORKS" in os.environ:
        fork_workers()
    serve(handle)
