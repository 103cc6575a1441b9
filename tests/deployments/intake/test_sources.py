import obstore
import pytest

from lorafleet.errors import (
    AdapterRefusedError,
    InvalidRequestError,
    PermissionDeniedError,
    QuotaExceededError,
    UnavailableError,
)
from lorafleet_deployments.intake import sources
from lorafleet_deployments.intake.sources import BucketReader, BucketUri
from tests.s3 import bucket, proxied

BLOB_STORE = "s3://fleet/store"
ALLOWED = ["s3://fleet/trained/acme"]
OBJECTS = [
    "trained/acme/run 1/checkpoint-9/adapter_model.safetensors",
    "trained/acme/run 1/checkpoint-10/adapter_config.json",
    "trained/acme/run 1/checkpoint-10/adapter_model.safetensors",
    "trained/acme/run 1/checkpoint-10/optimizer.pt",
    "trained/acme/one.gguf",
    "trained/acme/one.gguf.old",
]


@pytest.fixture(scope="module")
def buckets(s3_options):
    for name in OBJECTS:
        obstore.put(bucket(s3_options), name, name.encode())
    return BucketReader(BLOB_STORE, s3_options)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.slow
async def test_a_folder_gives_its_last_checkpoint(buckets, tmp_path):
    uri = await buckets.download("s3://fleet/trained/acme/run 1/", ALLOWED, tmp_path)
    assert uri == "s3://fleet/trained/acme/run 1"
    assert contents(tmp_path) == {name.partition("run 1/")[2]: name for name in OBJECTS[1:3]}


@pytest.mark.slow
async def test_a_single_object(buckets, tmp_path):
    await buckets.download("s3://fleet/trained/acme/one.gguf", ALLOWED, tmp_path)
    assert contents(tmp_path) == {"one.gguf": "trained/acme/one.gguf"}


@pytest.mark.slow
async def test_nothing_there_and_too_much_there(buckets, tmp_path, monkeypatch):
    with pytest.raises(AdapterRefusedError, match="There is nothing at"):
        await buckets.download("s3://fleet/trained/acme/run", ALLOWED, tmp_path)
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    with pytest.raises(AdapterRefusedError, match="the limits are"):
        await buckets.download("s3://fleet/trained/acme/run 1", ALLOWED, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.slow
async def test_a_failure_does_not_show_the_endpoint(s3_options, tmp_path):
    locked_out = BucketReader(BLOB_STORE, s3_options | {"secret_access_key": "wrong"})
    with pytest.raises(UnavailableError, match="credentials were refused") as failed:
        await locked_out.download("s3://fleet/trained/acme/one.gguf", ALLOWED, tmp_path)
    assert "127.0.0.1" not in str(failed.value)


@pytest.mark.slow
@pytest.mark.parametrize("carried", [0, 1 << 16], ids=["listing", "copying"])
@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("lorafleet_store.blobs.store.STALL_TIMEOUT_S", "it stopped answering"),
        ("lorafleet_deployments.intake.sources.TIME_LIMIT_S", "it took over 0.5 s"),
    ],
)
async def test_the_time_limits(s3_options, tmp_path, monkeypatch, carried, limit, cause):
    obstore.put(bucket(s3_options), "trained/acme/large.gguf", bytes(1 << 20))
    monkeypatch.setattr(limit, 0.5)
    async with proxied(s3_options) as (proxy, options):
        proxy.limit, buckets = carried, BucketReader(BLOB_STORE, options)
        with pytest.raises(UnavailableError, match=cause):
            await buckets.download("s3://fleet/trained/acme/large.gguf", ALLOWED, tmp_path)
        proxy.mend()


@pytest.mark.parametrize(
    ("uri", "allowed"),
    [
        ("s3://fleet/trained/acme/run", []),
        ("s3://fleet/trained/acme-rival/run", ALLOWED),
        ("s3://fleet/trained", ALLOWED),
        ("gs://fleet/trained/acme/run", ALLOWED),
        ("s3://fleet-2/run", ["s3://fleet"]),
        ("s3://fleet/store/tenants/rival", ["s3://fleet"]),
        ("s3://fleet", ["s3://fleet"]),
    ],
)
def test_what_a_tenant_may_not_read(uri, allowed):
    with pytest.raises(PermissionDeniedError, match="may not push from"):
        BucketReader(BLOB_STORE, {}).check_access(BucketUri.parse(uri), allowed)


@pytest.mark.parametrize(
    "path",
    ["/../rival", "/./run", "//run", "/%2e%2e/rival", "/a\\..\\b", "/run?x", "/run#x", "/run\n"],
)
def test_a_path_that_could_lead_elsewhere(path):
    with pytest.raises(InvalidRequestError, match="is not s3://bucket/path"):
        BucketUri.parse(ALLOWED[0] + path)


@pytest.mark.slow
async def test_the_size_is_declared_before_anything_is_downloaded(buckets, tmp_path):
    async def refuse(size):
        raise QuotaExceededError(str(size))

    with pytest.raises(QuotaExceededError, match=f"^{len(OBJECTS[1] + OBJECTS[2])}$"):
        await buckets.download("s3://fleet/trained/acme/run 1", ALLOWED, tmp_path, refuse)
    assert contents(tmp_path) == {}
