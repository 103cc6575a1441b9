"""A local fleet's data folder, and the Redis that goes with it."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_deployments.config import Storage
from lorafleet_store import database
from lorafleet_store.blobs.disk import scratch_folder


class FolderInUseError(ConfigurationError):
    """A running fleet holds the data folder's lock."""


class DataFolder:
    """The folder that holds a local fleet's Redis files, blobs, cache and admin key."""

    def __init__(self, config: FleetConfig) -> None:
        self.path = config.data_dir.expanduser().resolve()
        self._config = config
        self._format = self.path / "format"
        self._lock = self.path / "lock"
        self._socket = self.path / "redis.sock"  # a link, for other commands to find Redis by

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and lock it, so that only one process runs its Redis."""
        # Redis rewrites its files when it starts, so asking it for the format would be too late.
        with suppress(OSError, ValueError):
            database.check_format(f"The data folder {self.path}", int(self._format.read_text()))
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = self._lock.open("w")
        except OSError as error:
            raise ConfigurationError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --data-dir."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUseError(
                    f"Another fleet is using {self.path}. Stop it, or choose another --data-dir."
                ) from None
            self._socket.unlink(missing_ok=True)  # a killed fleet's
            yield

    @contextmanager
    def opened(self, upgrades: bool = True) -> Iterator[tuple[Path, Storage]]:
        """Start Redis unless `redis_url` names one, and yield a scratch folder and the storage.

        The caller must hold the lock. `upgrades` marks an existing folder with the current format.
        """
        # Under /tmp whatever TMPDIR says, since a socket's path may be only about 100 bytes long.
        with scratch_folder(Path("/tmp")) as scratch:
            if self._config.redis_url:
                yield scratch, self._storage(self._config.redis_url)
                return
            program = find_redis()
            if upgrades or not self.has_data:
                self._format.write_text(f"{database.FORMAT_VERSION}\n")
            with running_redis(program, self.path / "redis", scratch / "redis.sock") as url:
                self._socket.symlink_to(scratch / "redis.sock")
                try:
                    yield scratch, self._storage(url)
                finally:
                    self._socket.unlink(missing_ok=True)

    @contextmanager
    def attached(self) -> Iterator[Storage]:
        """Yield the storage of the running fleet, or else start Redis for the block."""
        if self._config.redis_url:
            yield self._storage(self._config.redis_url)
            return
        with ExitStack() as stack:
            try:
                stack.enter_context(self.locked())
                _, storage = stack.enter_context(self.opened(upgrades=False))
            except FolderInUseError:
                if not self._socket.exists():
                    raise UnavailableError(
                        f"The fleet in {self.path} has no Redis of its own running. Give its "
                        "--config, or try again once it has started."
                    ) from None
                storage = self._storage(f"unix://{self._socket.readlink()}")
            yield storage

    @property
    def has_data(self) -> bool:
        return self._format.exists() or (self.path / "redis").exists()

    def _storage(self, redis_url: str) -> Storage:
        config = self._config
        blob_store = config.blob_store or str(self.path / "blobs")
        cache_dir = (config.cache_dir or self.path / "cache").expanduser().resolve()
        return Storage(redis_url, blob_store, config.blob_options, cache_dir)
