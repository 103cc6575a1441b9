"""Pushes, merges and pulls under way, when their key or tenant is ended through another gateway."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from lorafleet.v1 import adapters_pb2 as pb
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from tests.catalog import ACTOR, add_tenant, add_version
from tests.cluster.gateway.access.test_revocation import delete, ended, revoke, suspend
from tests.cluster.gateway.scripted import running_gateway, until
from tests.deployments.intake.test_deployment import Method, stream

pytestmark = pytest.mark.slow

NO_KEY, SUSPENDED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED
UPLOADS = 6  # two more than a tenant may run at once


def header(name, **fields):
    return pb.PushAdapterRequest(header=pb.PushHeader(name=name, **fields))


@pytest.mark.parametrize(
    ("end", "code"), [(suspend, SUSPENDED), (delete, NO_KEY), (revoke, NO_KEY)]
)
async def test_they_stop_wherever_they_are(store, tmp_path, end, code):
    await add_tenant(store, "t", quotas={"stored_bytes": 1000})
    await add_version(store, "a", "digest")
    key = await ApiKeys(store).create(Grant(id="key", tenant="t", scopes={"manage"}), ACTOR)
    never, metadata = asyncio.Event(), [("authorization", f"Bearer {key}")]
    work, files = Method(lambda *_: never.wait()), [{"path": "adapter.gguf", "size_bytes": 9}]
    async with (
        running_gateway(store, tmp_path) as gateway,
        grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel,
    ):
        management, stub = gateway.parts.services.management, AdapterServiceStub(channel)
        intake = SimpleNamespace(push=work, merge=work, export=work)
        management.pusher._intake = management.puller._intake = intake
        left, stayed = (
            stub.PushAdapter(stream([header(name, uri="hf://acme/a")]), metadata=metadata)
            for name in ("left", "stayed")
        )
        merge = pb.MergeAdaptersRequest(name="merged", adapters=[{"name": "a", "scale": 2}])
        calls = [
            stayed,
            stub.MergeAdapters(merge, metadata=metadata),
            stub.PullAdapter(pb.PullAdapterRequest(model="a"), metadata=metadata),
            *(
                stub.PushAdapter(stream([header("c", files=files)], never), metadata=metadata)
                for _ in range(UPLOADS)
            ),
        ]
        await until(lambda: len(work.calls) == 4)
        async with asyncio.timeout(30):
            while await store.hlen("lorafleet:tenant:t:reserved") < 3 + UPLOADS:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        left.cancel()

        await end(store)
        assert set(await ended(*(call.code() for call in calls))) == {code}
        await ended(management.pusher.drain())
        await until(lambda: all(call.cancelled() for call in work.calls))
    assert not await store.exists("lorafleet:tenant:t:reserved")
    push = await Catalog(store).pushes.last("t", "left")
    assert push is None if end is delete else push.state == "failed"
