"""Keeps what a real fleet writes in the current format: `python -m tests.released.make`.

Run it once for each new format. A released format's folder is never made again or edited.
"""

import asyncio
import json
import shutil
import tempfile
from contextlib import chdir
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import FORMAT_VERSION, open_unchecked
from tests import models
from tests.fleet import Fleet, wait_until

KEPT = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
ADMIN_KEY = "lf-for-tests-only"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
REQUESTS = ["support@1", "support@2", "blend", "tiny"]


async def archive(fleet):
    """Moves all so far to the blob store, so that the records are in both places."""
    async with open_unchecked(fleet.redis_url) as store:
        archiver = Archiver(store, BlobStore(str(fleet.data_dir / "blobs")))
        await archiver.archive(datetime(2999, 1, 1, tzinfo=UTC))


def fill(fleet, adapters):
    """Returns what its API said of all that it holds."""
    operator = fleet.client()
    acme = operator.tenant("acme")
    quotas = {"adapters": 10, "stored_bytes": 10**9}
    acme.create(weight=2, sources=["s3://acme/trained"], quotas=quotas)
    until = datetime(2999, 1, 1, tzinfo=UTC)
    keys = [acme.create_key(), acme.create_key(["infer"], adapter="support", expires=until)]
    revoked = acme.create_key(label="revoked")
    acme.revoke_key(revoked.key.id)

    with fleet.client(api_key=keys[0].secret) as client:
        for folder in adapters[:2]:
            client.model("support").push(folder)
        client.model("support").split({1: 90, 2: 10})
        client.model("support@canary").promote(2)
        client.model("blend").merge([{"name": f"support@{n}", "scale": 0.5} for n in (1, 2)])
        deleted = client.model("deleted").push(adapters[2])
        client.model("deleted").delete()
        for name in REQUESTS:
            if name == "blend":
                wait_until(lambda: len(list(operator.usage())) == 2)
                asyncio.run(archive(fleet))
            client.model(name).complete([5, 6], max_tokens=4, ignore_eos=True)
        versions = [v for name in ("blend", "support") for v in client.model(name).get().versions]
    operator.keep_warm("support", tenant="acme")
    operator.tenant("suspended").create()
    operator.tenant("suspended").suspend()
    operator.tenant("gone").create()
    operator.tenant("gone").delete()

    wait_until(lambda: not (fleet.data_dir / "blobs/tenants/acme" / deleted.digest).exists(), 120)
    wait_until(lambda: len(list(operator.usage())) == len(REQUESTS))
    return {
        "keys": {ADMIN_KEY: "admin", revoked.secret: None} | {k.secret: k.key.id for k in keys},
        "stored_bytes": acme.get().stored_bytes,
        "versions": {f"{version.name}@{version.number}": version.digest for version in versions},
        "usage": [asdict(row) for row in operator.usage()],
        "audit": [asdict(event) for event in operator.audit()],
    }


def main(scratch):
    KEPT.mkdir()
    base = models.make_base(KEPT / "tiny", **SHAPE)
    with chdir(KEPT):  # PEFT records the base's path
        adapters = [models.make_adapter("tiny", scratch / str(n), n, rank=2) for n in range(3)]
    fleet = Fleet(scratch / "fleet", env={"LORAFLEET_ADMIN_KEY": ADMIN_KEY})
    with fleet.serving("--model", base):
        expected = fill(fleet, adapters)
        for name in ("backup.jsonl", "backups"):
            fleet.cli("backup", KEPT / name, "--data-dir", fleet.data_dir).check_returncode()
    left_out = shutil.ignore_patterns("cache", "lock", "redis.log")
    shutil.copytree(fleet.data_dir, KEPT / "data", ignore=left_out)
    (KEPT / "expected.json").write_text(json.dumps(expected, indent=1, default=str) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
