"""A real Redis that leaves nothing behind."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from lorafleet_cluster.local.redis_server import find_redis, running_redis


@contextmanager
def temporary_redis():
    """Gives its URL. It is in /tmp because a socket's path must be short."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        running_redis(find_redis(), Path(folder), Path(folder, "redis.sock")) as url,
    ):
        yield url
