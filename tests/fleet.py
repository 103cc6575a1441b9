"""Runs `lorafleet serve` as a user would, and watches what it starts."""

import ipaddress
import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

import lorafleet
from tests.certificates import make_certificate
from tests.processes import those

LORAFLEET = Path(sys.executable).with_name("lorafleet")
MARK = "LORAFLEET_TEST_FLEET"


def free_ports(count):
    """Above Ray's ports and below the system's, so that nobody takes one before the fleet does."""
    ports = set()
    while len(ports) < count:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def wait_until(condition, seconds=60):
    """A costly condition is checked less often, which leaves the cores to what it waits for."""
    deadline = time.monotonic() + seconds
    while True:
        cpu_before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(min(0.05 + 10 * (time.thread_time() - cpu_before), 0.5))


class Fleet:
    """`program` runs `serve`, and `cli_program` all other commands."""

    def __init__(self, folder, config=None, env=None, program=(LORAFLEET,), cli_program=LORAFLEET):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.data_dir = folder / "data"
        self.log = folder / "serve.log"
        self.grpc_port, self.http_port, self.metrics_port = free_ports(3)
        self.address = f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.program, self.cli_program = program, cli_program
        self.certificate = None
        self.flags = ["--data-dir", self.data_dir]
        self.flags += ["--grpc-port", self.grpc_port, "--http-port", self.http_port]
        if config:
            self.configure(config)
            self.flags += ["--config", folder / "fleet.yaml"]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LORAFLEET_")}
        self.env = inherited | {
            "XDG_DATA_HOME": str(folder / "share"),
            "LORAFLEET_ADDRESS": self.address,
            "SPT_NOENV": "1",  # or renaming a process wipes the mark from its environment
            MARK: str(folder),
            **(env or {}),
        }

    def configure(self, config):
        (self.folder / "fleet.yaml").write_text(yaml.safe_dump(config))

    def use_tls(self):
        self.certificate, key = make_certificate(self.folder)
        self.flags += ["--tls-cert", self.certificate, "--tls-key", key]
        self.url = self.url.replace("http:", "https:")
        self.env["LORAFLEET_TLS"] = str(self.certificate)

    @contextmanager
    def serving(self, *flags):
        with self.started(*flags):
            self.wait_until_ready()
            yield self

    @contextmanager
    def started(self, *flags):
        command = [str(word) for word in (*self.program, "serve", *self.flags, *flags)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self.env, cwd=self.folder, stdout=log, stderr=log, process_group=0
            )
        try:
            yield self
        finally:
            try:
                self.stop_at_once()
            finally:
                for process in self.processes():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                print(self.log.read_text())  # pytest shows it if the test failed

    def wait_until_ready(self):
        wait_until(lambda: "Ready." in self.log.read_text() or self.has_exited(), 400)
        assert not self.has_exited(), self.log.read_text()

    def has_exited(self):
        return self.process.poll() is not None

    def press_ctrl_c(self):
        if not self.has_exited():
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)

    def stop_at_once(self):
        """Two presses may arrive as one, so it presses until the fleet has gone."""

        def press():
            if not self.has_exited():
                os.killpg(self.process.pid, signal.SIGINT)
            return self.has_exited()

        wait_until(press, 90)
        return self.process.returncode

    def interrupt_another_thread(self):
        """Linux may hand a process's signal to any thread, and prefers the one that is named."""
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                is_willing = f"SigBlk:\t{0:016}" in (thread / "status").read_text()
                if is_willing and int(thread.name) != self.process.pid:
                    os.kill(int(thread.name), signal.SIGINT)
                    return self.process.wait(90)
        raise AssertionError("No other thread takes signals.")

    def processes(self):
        """All that this fleet started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # Redis overwrites its environment, but it works in the data folder.
                if process.environ().get(MARK) == str(self.folder) or (
                    Path(process.cwd()).is_relative_to(self.folder)
                ):
                    found.append(process)
        return found

    def named(self, name):
        return those(self.processes(), lambda process: process.name() == name)

    def gateways(self):
        def listens(process):
            sockets = process.net_connections()
            return any(not each.raddr and each.laddr.port == self.grpc_port for each in sockets)

        return those(self.processes(), listens)

    def readiness(self):
        """The status of /readyz, or None if nothing listens."""
        with suppress(httpx.TransportError), self.http() as http:
            return http.get("/readyz").status_code

    def blobs(self, *areas):
        """The store removes emptied folders at any moment, which Path.glob does not survive."""
        walks = (os.walk(self.data_dir / "blobs" / area) for area in areas)
        return {Path(top, name) for walk in walks for top, _, names in walk for name in names}

    def sockets(self):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [each.laddr for each in process.net_connections() if not each.raddr]
        return found

    def exposed_sockets(self):
        return [address for address in self.sockets() if not is_loopback(address.ip)]

    @property
    def key(self):
        return (
            self.env.get("LORAFLEET_ADMIN_KEY") or (self.data_dir / "admin.key").read_text().strip()
        )

    @property
    def redis_url(self):
        (server,) = self.named("redis-server")
        return "unix://" + next(c.laddr for c in server.net_connections("unix") if c.laddr)

    def client(self, kind=lorafleet.Client, **options):
        return kind(self.address, **{"api_key": self.key, "tls": self.certificate} | options)

    def new_tenant(self, name, **settings):
        """A client with a key of its own."""
        with self.client() as operator:
            operator.tenant(name).create(**settings)
            return self.client(api_key=operator.tenant(name).create_key().secret)

    def http(self, key=None):
        key = self.key if key is None else key
        headers = {"authorization": f"Bearer {key}"} if key else {}
        trust = ssl.create_default_context(cafile=self.certificate) if self.certificate else False
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=trust
        )

    def cli(self, *arguments, key=None):
        env = self.env | ({"LORAFLEET_API_KEY": key} if key else {})
        command = [str(word) for word in (self.cli_program, *arguments)]
        return subprocess.run(
            command, env=env, cwd=self.folder, capture_output=True, text=True, timeout=400
        )

    def replicas(self):
        with self.client() as client:
            return [replica for pool in client.status().pools for replica in pool.replicas]

    def total(self, counter):
        return sum(replica.counters.get(counter, 0) for replica in self.replicas())

    def wait_until_idle(self):
        def idle():
            return not any(r.requests or r.counters["running_requests"] for r in self.replicas())

        wait_until(idle)
