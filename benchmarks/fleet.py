"""A local fleet for a benchmark's duration."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorafleet_store.tenants.api_keys import new_key

LORAFLEET = (str(Path(sys.executable).with_name("lorafleet")),)
# For a pool. Answers to random prompts tend to loop, so speculation would flatter its rates.
NO_DRAFTS = {"speculative_tokens": 0}


@dataclass(frozen=True)
class Fleet:
    address: str
    key: str
    pid: int
    url: str  # of the HTTP API


@contextmanager
def serving(
    data_dir: Path, flags: list[str], program: Sequence[str] = LORAFLEET
) -> Iterator[Fleet]:
    host, key = "127.0.0.1", new_key()
    with socket.create_server((host, 0)) as first, socket.create_server((host, 0)) as second:
        grpc_port, http_port = (str(each.getsockname()[1]) for each in (first, second))
    command = [*program, "serve", *flags]
    command += ["--data-dir", str(data_dir), "--grpc-port", grpc_port, "--http-port", http_port]
    env = os.environ | {"LORAFLEET_ADMIN_KEY": key}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any(line.startswith("Ready.") for line in server.stdout or ()):
                sys.exit("The fleet did not start.")
            yield Fleet(f"{host}:{grpc_port}", key, server.pid, f"http://{host}:{http_port}/v1")
        finally:
            server.terminate()
            server.communicate()
