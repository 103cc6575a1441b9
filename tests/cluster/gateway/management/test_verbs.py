"""Management verbs as plain functions, and how gRPC mounts them."""

from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from inspect import signature
from unittest.mock import Mock

import grpc
import pytest

from lorafleet.errors import PermissionDeniedError
from lorafleet.v1 import adapters_pb2, batches_pb2, tenants_pb2
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet.v1.tenants_pb2_grpc import TenantServiceStub
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.api.grpc.convert import request_fields, snake_case
from lorafleet_cluster.gateway.api.grpc.management import SERVICE_MODULES
from lorafleet_cluster.gateway.management import adapters, tenants
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.management.verbs import Verb
from lorafleet_store.tenants.api_keys import SCOPES, Grant
from tests.catalog import add_version
from tests.cluster.gateway.scripted import KEY, running_gateway

RPCS = {
    rpc.name: (rpc, getattr(module, snake_case(rpc.name)))
    for service, module in SERVICE_MODULES
    for rpc in service.methods
}


def caller(scopes, tenant="t", **fields):
    return Caller(Grant(tenant=tenant, scopes=scopes, **fields), nullcontext, 1)


def test_every_verb_has_an_rpc():
    defined = {v for _, m in SERVICE_MODULES for v in vars(m).values() if isinstance(v, Verb)}
    assert defined == {verb for _, verb in RPCS.values()}


@pytest.mark.parametrize("name", RPCS)
def test_a_verbs_parameters_are_its_requests_fields(name):
    rpc, verb = RPCS[name]
    if name == "PushAdapter":
        message, parameters = adapters_pb2.PushHeader.DESCRIPTOR, PushRequest.model_fields
    elif name == "UploadFile":
        message = batches_pb2.FileHeader.DESCRIPTOR
        parameters = signature(verb._function).parameters.keys() - {"context", "caller", "chunks"}
    else:
        message, parameters = rpc.input_type, verb.arguments_model.model_fields
    assert set(parameters) == set(message.fields_by_name)


@pytest.mark.parametrize("name", RPCS)
def test_a_verb_checks_the_scope_with_no_transport(name):
    _, verb = RPCS[name]
    with pytest.raises(PermissionDeniedError, match="needs"):
        verb(Mock(), caller(set(SCOPES) - set(verb.scopes)))


async def test_a_verb_takes_and_returns_plain_values(store):
    context = Mock(database=store)
    for digest in "12":
        await add_version(store, "a", digest)
    arguments = adapters.roll_back_alias.parse_arguments(
        {"alias": "a", "expected": {"weights": {"2": 5}}}
    )
    alias = await adapters.roll_back_alias(context, caller({"manage"}), **arguments)
    assert (alias.name, alias.weights, alias.previous) == ("a", {1: 1}, 0)
    with pytest.raises(PermissionDeniedError, match="only for the adapter"):
        await adapters.get_adapter(context, caller({"infer"}, adapter="b"), "a")
    with pytest.raises(PermissionDeniedError, match="may name another"):
        await tenants.get_tenant(context, caller({"admin"}), "other")


def test_unset_and_zero_are_told_apart_where_protobuf_can():
    bare = {"name": "", "dry_run": False}
    assert request_fields(adapters_pb2.PruneVersionsRequest()) == bare
    zeros = adapters_pb2.PruneVersionsRequest(keep_last=0, older_than={})
    assert request_fields(zeros) == bare | {"keep_last": 0, "older_than": timedelta()}
    early = tenants_pb2.ListUsageRequest(start_time={"seconds": -5})
    arguments = tenants.list_usage.parse_arguments(request_fields(early))
    assert arguments["start_time"] == datetime.fromtimestamp(0, UTC)


@pytest.mark.slow
async def test_what_only_a_raw_client_can_send_is_refused(store, tmp_path):
    merge, pull = adapters_pb2.MergeAdaptersRequest, adapters_pb2.PullAdapterRequest
    async with (
        running_gateway(store, tmp_path) as gateway,
        grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel,
    ):
        stub, keys = AdapterServiceStub(channel), TenantServiceStub(channel)
        key = tenants_pb2.CreateKeyRequest
        for rpc, request, said in [
            (keys.CreateKey, key(scopes=[0]), "The scopes are infer, manage, admin."),
            (keys.CreateKey, key(scopes=[1, 99]), "The scopes are infer, manage, admin."),
            (keys.CreateKey, key(expire_time={"seconds": 2**60}), "expire_time is out of range"),
            (stub.MergeAdapters, merge(name="m", method=99), "method: Input should be 'sum'"),
            (stub.MergeAdapters, merge(name="m", rank=4), "The method sum takes no rank"),
            (
                stub.MergeAdapters,
                merge(name="m", adapters=[{"name": "a", "scale": 101}]),
                "adapters.0.scale: ",
            ),
            (stub.PullAdapter, pull(model="a", format=99), "This fleet does not know that format"),
        ]:
            call = rpc(request, metadata=[("authorization", f"Bearer {KEY}")])
            assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert (await call.details()).startswith(said)


@pytest.mark.slow
async def test_the_console_rolls_back_only_the_alias_that_it_saw(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.http() as http:
        for digest in "12":
            await add_version(store, "a", digest, tenant="default")
        (listed,) = (await http.get("/console/api/adapters")).json()["adapters"]
        assert listed["aliases"] == [{"name": "a", "weights": {"2": 1}, "previous": 1}]
        seen = '{"name": "a", "weights": {"2": 1}, "previous": 1}'
        statuses = [
            (await http.post("/console/api/rollback/a", params={"expected": each})).status_code
            for each in ("{", seen, seen)
        ]
        assert statuses == [400, 200, 409]
        for path in ("/docs", "/redoc"):
            assert (await http.get(path)).json()["error"]["code"] == "not_found"
