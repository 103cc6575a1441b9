"""What a local fleet takes of memory, open files, disk and Redis."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import redis

MIB = 2**20
KINDS = {  # by a part of the command line
    "ServeReplica:lorafleet:gateway": "gateway",
    "ServeReplica:lorafleet:pool": "replica",
    "ServeReplica:lorafleet:intake": "intake",
    "intake.forked_worker": "intake",
    "ServeController": "Serve's controller",
    "redis-server": "Redis",
    "lorafleet serve": "lorafleet serve",
}

Sample = dict[tuple[str, str], float]  # by unit, and what was measured


def kind_of(process: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    return next((KINDS[part] for part in KINDS if part in command), "the rest of Ray")


class ResourceUsage:
    def __init__(self, pid: int, data_dir: Path) -> None:
        self._root = psutil.Process(pid)
        (server,) = [p for p in self._root.children(recursive=True) if p.name() == "redis-server"]
        socket = Path(next(str(c.laddr) for c in server.net_connections("unix") if c.laddr))
        self.redis_url = f"unix://{socket}"
        self._folders = {
            "replicas' caches": data_dir / "cache",
            "blobs": data_dir / "blobs",
            "Ray's logs": socket.parent / "ray" / "session_latest" / "logs",
        }

    def read(self) -> Sample:
        totals: Counter[tuple[str, str]] = Counter()
        for process in [self._root, *self._root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                kind = kind_of(process)
                totals["MiB of memory", kind] += process.memory_info().rss
                totals["open files", kind] += process.num_fds()
        for name, folder in self._folders.items():
            totals["MiB of disk", name] = _size(folder)
        with redis.Redis.from_url(self.redis_url) as store:
            keys: Any = store.dbsize()
            totals["keys", "Redis"] = keys
        return {row: n / MIB if "MiB" in row[0] else n for row, n in sorted(totals.items())}


def _size(folder: Path) -> int:
    total = 0
    for top, _, names in os.walk(folder):  # Path.rglob fails if a folder goes meanwhile
        for file in (Path(top, name) for name in names):
            with suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() else 0
    return total
