"""Two gateways and two replicas, on a Redis that is ours to kill, freeze and restart."""

import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from lorafleet_cluster.local.redis_server import find_redis
from lorafleet_store.tenants.usage import SPOOL
from tests.fleet import Fleet, wait_until

SIZE = 2  # of the gateways, and of the pool
DEPLOYMENTS = {"gateway": "gateway", "replica": "pool-tiny"}
POOL = {"name": "tiny", "dtype": "float32", "slots": 9, "stall_s": 5}


class RedisServer:
    def __init__(self, folder, socket):
        folder.mkdir()
        self.url = f"unix://{socket}"
        self._command = [find_redis(), "--port", "0", "--unixsocket", socket, "--dir", folder]
        self._command += ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self._command += ["--logfile", folder / "redis.log"]

    def start(self):
        self.process = subprocess.Popen(self._command)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True, retry=Retry(NoBackoff(), 0))

    def _answers(self):
        with self.client() as client, suppress(redis.ConnectionError):
            return client.ping()


@contextmanager
def running_redis(folder):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path must be short
        server = RedisServer(folder, Path(short, "redis.sock"))
        try:
            server.start()
            yield server
        finally:
            server.kill()


class ChaosFleet(Fleet):
    def __init__(self, folder, base, redis_server):
        self.redis, self._base = redis_server, base
        env = {"TMPDIR": str(folder)}  # for what killed processes leave behind
        super().__init__(folder, self._configuration(SIZE), env)
        self.blob_folder = self.data_dir / "blobs"

    @property
    def data_flags(self):
        return ["--config", self.folder / "fleet.yaml", "--data-dir", self.data_dir]

    def move(self, keep_the_store):
        """To an empty Redis and a new data folder, with the first key as it was."""
        self.env["LORAFLEET_ADMIN_KEY"] = self.key
        self.data_dir = self.folder / "restored"
        self.flags[self.flags.index("--data-dir") + 1] = self.data_dir
        config = self._configuration(size=1)  # which starts sooner
        if keep_the_store:
            config["blob_store"] = str(self.blob_folder)
        else:
            self.blob_folder = self.data_dir / "blobs"
        self.configure(config)
        with self.redis.client() as store:
            store.flushall()

    def spooled(self):
        """How many batches of usage wait in the blob store."""
        return sum(path.suffix == ".json" for path in self.blobs(self.blob_folder / SPOOL))

    def members(self, target):
        """The processes of the gateways or the replicas, by id. Serve names their logs for it."""
        log = re.compile(rf"/replica_lorafleet_{DEPLOYMENTS[target]}_(\w+)\.log$")
        found = {}
        for process in self.processes():
            with suppress(psutil.Error):
                for file in process.open_files():
                    if match := log.search(file.path):
                        found[match[1]] = process
        return found

    def listening_gateways(self):
        found = set()
        for gateway, process in self.members("gateway").items():
            with suppress(psutil.Error):
                listeners = [c for c in process.net_connections() if c.status == "LISTEN"]
                if self.grpc_port in [each.laddr.port for each in listeners]:
                    found.add(gateway)
        return found

    def scratch(self):
        """Where Ray keeps its logs. Only a fleet that stops in good order removes it."""
        process = next(iter(self.members("gateway").values()))
        return Path(process.environ()["RAY_AUTH_TOKEN_PATH"]).parent

    def kill_everything(self, processes, scratch):
        """Both are looked up beforehand, so that no time passes between the kills."""
        # A gateway would notice a dead Redis at once, and might still put its usage elsewhere.
        self.redis.process.send_signal(signal.SIGSTOP)
        while processes:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            processes = self.processes()
        self.redis.kill()
        shutil.rmtree(scratch)

    def _configuration(self, size):
        base = {"model": str(self._base), "id": "tiny", "pools": [POOL | {"replicas": size}]}
        return {"bases": [base], "gateway": {"replicas": size}, "redis_url": self.redis.url}
