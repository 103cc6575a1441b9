"""A real S3 server on loopback: SeaweedFS."""

import json
import subprocess
from contextlib import contextmanager, suppress

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.fleet import free_ports, wait_until

BUCKET = "fleet"
PORTS = ["master", "volume", "filer", "s3"]


@contextmanager
def running_s3(folder):
    """Gives the `blob_options` that reach it."""
    credentials = {"accessKey": "tester", "secretKey": "for-tests-only"}
    identity = {"name": "tester", "credentials": [credentials], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for kind in ("", ".grpc") for part in PORTS]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-s3", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=20", "-master.telemetry=false"]
    command += [f"{name}={port}" for name, port in ports.items()]
    options = {
        "endpoint": f"http://127.0.0.1:{ports['-s3.port']}",
        "access_key_id": credentials["accessKey"],
        "secret_access_key": credentials["secretKey"],
    }

    def takes_a_file():
        with suppress(BaseError, OSError):
            return obstore.put(bucket(options), "probe", bytes(1 << 20))  # makes bucket and volumes

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or takes_a_file(), 120)
            assert server.poll() is None, (folder / "log").read_text()
            yield options
        finally:
            server.kill()


def bucket(options):
    return S3Store(BUCKET, config=options, client_options={"allow_http": True})


def object_names(options, prefix):
    return {meta["path"] for meta in obstore.list(bucket(options), prefix).collect()}
