"""`lorafleet backup`, `restore` and `blobs`, on data folders and on a `redis_url`."""

import asyncio
import shutil
from pathlib import Path

import pytest
import redis

from lorafleet_cluster.config import load_config
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.serve import preflight
from lorafleet_deployments.pinning import open_base
from lorafleet_store import database
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import Catalog
from tests.fleet import free_ports
from tests.stored import World

pytestmark = pytest.mark.slow

KEPT = Path(__file__).parents[2] / f"released/format-{database.FORMAT_VERSION}"
BACKUP = KEPT / "backup.jsonl"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(KEPT / "data", tmp_path / "data")


def config_of(data):
    return load_config(None, str(KEPT / "tiny"), {}, {"data_dir": data})


def in_folder(data, work):
    async def connected(storage):
        async with await database.connect(storage.redis_url) as store:
            return await work(store, storage)

    with DataFolder(config_of(data)).attached() as storage:
        return asyncio.run(connected(storage))


def every_byte(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def entries(backup):
    """Without those that expire, as the kept folder's have."""
    return [line for line in backup.read_text().splitlines()[1:-1] if "usage:sender:" not in line]


def test_a_data_folder_is_backed_up_whether_or_not_its_fleet_runs(cli, data, tmp_path):
    cli("backup", tmp_path / "stopped.jsonl", "--data-dir", data)
    folder = DataFolder(config_of(data))
    with folder.locked():
        assert "once it has started" in cli("backup", tmp_path / "x", "--data-dir", data, status=1)
        with folder.opened():
            cli("backup", tmp_path / "running.jsonl", "--data-dir", data)
            assert "not empty" in cli("restore", BACKUP, "--data-dir", data, status=1)
    assert (
        entries(tmp_path / "stopped.jsonl")
        == entries(tmp_path / "running.jsonl")
        == entries(BACKUP)
    )


def test_a_restore_to_a_redis_url_names_the_versions_without_blobs(cli, data, redis_url, tmp_path):
    config = tmp_path / "fleet.yaml"
    config.write_text(f"{{redis_url: '{redis_url}?db=2', blob_store: {data}/blobs}}")
    merged = max((data / "blobs/tenants/acme").iterdir(), key=lambda blob: blob.stat().st_size)
    merged.rename(tmp_path / "aside")
    with redis.Redis.from_url(f"{redis_url}?db=2") as target:
        try:
            said = cli("restore", BACKUP, "--config", config)
            assert "2 of 3 versions have all their blobs" in said
            assert "acme/blend@1" in said
            (tmp_path / "aside").rename(merged)
            assert "restored from a backup" in cli("blobs", "--config", config, status=1)
            assert "3 of 3" in cli("blobs", "--resume", "--config", config)
            cli("backup", tmp_path / "again", "--config", config)
        finally:
            target.flushdb()
    assert "belongs to the fleet" in cli("blobs", "--data-dir", data, status=1)


def test_blobs_that_no_version_names_go_only_when_asked(cli, data):
    async def collect(store, storage):
        await World(store, data).left_after(999)
        return set((data / "blobs/tenants/acme").iterdir())

    named = in_folder(data, collect)
    (orphan := data / "blobs/tenants/acme" / ("0" * 64)).write_text("pushed after the backup")
    (strangers := orphan.with_name("notes.txt")).touch()
    assert "no version names: 1," in cli("blobs", "--resume", "--data-dir", data)
    assert in_folder(data, collect) == {*named, orphan, strangers}
    cli("blobs", "--delete-unnamed", "--data-dir", data)
    assert in_folder(data, collect) == {*named, strangers}


def test_a_start_on_another_fleets_blobs_says_so(data):
    shutil.rmtree(data / "redis")
    said = []
    in_folder(
        data, lambda store, storage: preflight.check_blob_ownership(store, storage, said.append)
    )
    assert "restore a backup if Redis has been emptied" in said[0]


def test_a_replicas_start_mends_its_bases_tokenizer(data):
    (tokenizer,) = (data / "blobs/bases").iterdir()
    whole = tokenizer.read_bytes()
    tokenizer.write_bytes(whole[:-1])
    source, blobs = config_of(data).bases[0], BlobStore(str(data / "blobs"))
    in_folder(data, lambda store, _: open_base(source, None, Catalog(store), blobs))
    assert tokenizer.read_bytes() == whole


def test_a_newer_data_folder_is_left_byte_for_byte(cli, data, tmp_path):
    (data / "format").write_text("99\n")
    before = every_byte(data)
    ports = free_ports(2)
    serve = ["serve", "--model", KEPT / "tiny", "--grpc-port", ports[0], "--http-port", ports[1]]
    for command in (serve, ["backup", tmp_path / "backup"], ["restore", BACKUP], ["blobs"]):
        assert "format 99" in cli(*command, "--data-dir", data, status=1)
    assert every_byte(data) == before


def test_a_refusal_makes_no_data_folder(cli, tmp_path):
    (cut := tmp_path / "cut").write_bytes(BACKUP.read_bytes()[:-100])
    for command, cause in [
        (["restore", cut], "is truncated"),
        (["restore", tmp_path / "missing"], "No such file"),
        (["backup", tmp_path / "backup"], "holds no fleet"),
    ]:
        assert cause in cli(*command, "--data-dir", tmp_path / "new", status=1)
    assert list(tmp_path.iterdir()) == [cut]
