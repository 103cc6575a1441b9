"""Finds and runs a private Redis server on a Unix socket."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import MIN_REDIS_VERSION
from lorafleet_cluster.local.processes import shielding_children

SBIN = "/usr/sbin"  # where openSUSE installs it, off a user's PATH
FROM_CONDA = "conda install -c conda-forge redis-server"
INSTALL_COMMANDS = {
    "apt-get": "{sudo}apt-get update && {sudo}apt-get install -y redis-server",
    "dnf": "{sudo}dnf install -y redis",
    "pacman": "{sudo}pacman -S --noconfirm redis",
    "apk": "{sudo}apk add redis",
    "zypper": "{sudo}zypper install -y redis",
    "brew": "brew install redis",
}

# Stops Redis when its standard input closes, which happens however this process ends.
# A shell may unblock signals for itself as it waits, so it ignores them too. In its first moments
# Redis would ignore SIGINT, as a shell's background jobs do.
WATCHDOG = (
    'trap "" TERM HUP; exec 3<&0; "$@" & server=$!; '
    "(sleep 0.1; read _ <&3; kill -INT $server) & wait $server"
)


def find_redis() -> str:
    """Return the path of a recent enough Redis or Valkey, or say how to install one."""
    programs = [
        program
        for folder in (*os.get_exec_path(), SBIN)
        for name in ("redis-server", "valkey-server")
        if (program := shutil.which(name, path=folder))
    ]
    for program in programs:
        if not _is_too_old(program):
            return program
    if programs:  # as on Ubuntu 22.04 and RHEL 9
        raise ConfigurationError(
            f"lorafleet needs Redis {MIN_REDIS_VERSION}.0 or newer, and {programs[0]} is older. "
            f"Put a newer one on PATH, from packages.redis.io or with:\n\n    {FROM_CONDA}\n"
        )
    commands = (command for tool, command in INSTALL_COMMANDS.items() if shutil.which(tool))
    command = next(commands, FROM_CONDA)
    raise ConfigurationError(
        "lorafleet keeps its catalog in Redis, and redis-server is not installed. Install it:\n\n"
        f"    {command.format(sudo='sudo ' if os.geteuid() else '')}\n"
    )


@contextmanager
def running_redis(program: str, folder: Path, socket: Path) -> Iterator[str]:
    """Run Redis with its data in `folder`, and yield its URL."""
    folder.mkdir(exist_ok=True)
    log = folder / "redis.log"
    settings = {
        "port": "0",
        "unixsocket": socket,
        "dir": folder,
        "appendonly": "yes",
        "appendfsync": "always",  # an acknowledged push is on disk
        "aof-use-rdb-preamble": "no",  # an older Redis, or Valkey, may not read a newer RDB
        "save": "",
        "shutdown-on-sigint": "force",  # or it stays if its disk fails, and we would wait for ever
    }
    options = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    with log.open("w") as output, shielding_children():
        server = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, "sh", program, *options],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"LC_ALL": "C"},  # from 7.2, it exits if the locale is not installed
            start_new_session=True,  # Ctrl-C must not stop it before the replicas
        )
    with server:
        while not _is_ready(socket):
            if server.poll() is not None:
                last_lines = "\n".join(log.read_text().splitlines()[-5:])
                raise ConfigurationError(f"Redis did not start. {log} ends:\n{last_lines}")
            time.sleep(0.02)
        yield f"unix://{socket}"


def _is_too_old(program: str) -> bool:
    """Check the program's version. One that reports none passes, as starting it will show why."""
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"v=(\d+)", output)
    return bool(version and int(version[1]) < MIN_REDIS_VERSION)


def _is_ready(socket: Path) -> bool:
    client = redis.Redis(unix_socket_path=str(socket), retry=Retry(NoBackoff(), 0))
    with client, suppress(redis.ConnectionError):
        return bool(client.ping())
    return False
