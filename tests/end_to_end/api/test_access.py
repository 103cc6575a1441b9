"""Every RPC and route, with every kind of key that must not work. A new one needs a row here."""

import asyncio
import json
import re
from base64 import b64encode
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import Mock, patch

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import lorafleet
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.console.routes import file_routes
from lorafleet_cluster.gateway.app import assemble
from tests.fleet import wait_until

pytestmark = pytest.mark.slow

SCOPES = {"infer", "manage", "admin"}
OPEN = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
OPEN |= {
    "/health",
    "/healthz",
    "/readyz",
    "/openapi.json",
    *(route.path for route in file_routes()),
}
# What another tenant's key gets for naming the owner's things. Or its own, with none of those.
ABSENT, DENIED, ITS_OWN = "NOT_FOUND", "PERMISSION_DENIED", "OK"
HTTP_CODES = {200: "OK", 204: "OK", 401: "UNAUTHENTICATED", 403: DENIED, 404: ABSENT}


@dataclass(frozen=True)
class Call:
    needs: str  # any one of these scopes, or an operator's key
    for_a_rival: str
    request: dict | list[dict]  # several, for a stream
    in_path: str = "secret"  # a route's parameter


MODEL, NAME, OWNER = {"model": "secret"}, {"name": "secret"}, {"tenant": "owner"}
GENERATE = MODEL | {"prompts": [{"text": "Hi"}], "options": {"max_tokens": 1}}
CHAT = MODEL | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ROW = {"custom_id": "a", "url": "/v1/chat/completions", "body": CHAT}
UPLOAD = [{"header": {}}, {"chunk": b64encode(json.dumps(ROW).encode()).decode()}, {"end": {}}]
# Any key may have files and jobs of its own. These name those of the key `walker.uploader`.
BATCH_CALLS = {
    "UploadFile": Call("infer manage", ITS_OWN, UPLOAD),
    "POST /v1/files": Call("infer manage", ITS_OWN, ROW),
    "ListFiles": Call("infer manage", ITS_OWN, {}),
    "GET /v1/files": Call("infer manage", ITS_OWN, {}),
    "GetFile": Call("infer manage", ABSENT, {"id": "FILE_ID"}),
    "GET /v1/files/{id}": Call("infer manage", ABSENT, {}, "FILE_ID"),
    "DownloadFile": Call("infer manage", ABSENT, {"id": "FILE_ID"}),
    "GET /v1/files/{id}/content": Call("infer manage", ABSENT, {}, "FILE_ID"),
    "CreateBatch": Call("infer", ABSENT, {"input_file_id": "FILE_ID"}),
    "POST /v1/batches": Call("infer", ABSENT, {"input_file_id": "FILE_ID"}),
    "ListBatches": Call("infer manage", ITS_OWN, {}),
    "GET /v1/batches": Call("infer manage", ITS_OWN, {}),
    "GetBatch": Call("infer manage", ABSENT, {"id": "JOB_ID"}),
    "GET /v1/batches/{id}": Call("infer manage", ABSENT, {}, "JOB_ID"),
    "CancelBatch": Call("infer manage", ABSENT, {"id": "JOB_ID"}),
    "POST /v1/batches/{id}/cancel": Call("infer manage", ABSENT, {}, "JOB_ID"),
    "DeleteFile": Call("infer manage", ABSENT, {"id": "FILE_ID"}),
    "DELETE /v1/files/{id}": Call("infer manage", ABSENT, {}, "OTHER_FILE"),
}
# In an order in which each succeeds for the right key.
CALLS = BATCH_CALLS | {
    "Generate": Call("infer", ABSENT, GENERATE),
    "StreamGenerate": Call("infer", ABSENT, GENERATE),
    "POST /v1/completions": Call("infer", ABSENT, MODEL | {"prompt": "Hi", "max_tokens": 1}),
    "POST /v1/chat/completions": Call("infer", ABSENT, CHAT),
    "POST /v1/responses": Call("infer", ABSENT, MODEL | {"input": "Hi", "max_output_tokens": 1}),
    "POST /v1/messages": Call("infer", ABSENT, CHAT),
    "POST /v1/messages/count_tokens": Call("infer", ABSENT, CHAT),
    "POST /tokenize": Call("infer", ABSENT, MODEL | {"prompt": "Hi"}),
    "POST /detokenize": Call("infer", ABSENT, MODEL | {"tokens": [5]}),
    "GET /v1/models": Call("infer", ITS_OWN, {}),
    "GET /v1/models/{name:path}": Call("infer", ABSENT, {}),
    "ListBases": Call("infer manage admin", ITS_OWN, {}),
    "ListAdapters": Call("infer manage", ITS_OWN, {}),
    "GetAdapter": Call("infer manage", ABSENT, NAME),
    "GET /v1/bases": Call("infer manage admin", ITS_OWN, {}),
    "GET /v1/adapters": Call("infer manage", ITS_OWN, {}),
    "GET /v1/adapters/{name}": Call("infer manage", ABSENT, {}),
    "GET /console/api/key": Call("infer manage admin", ITS_OWN, {}),
    "GET /console/api/adapters": Call("infer manage", ITS_OWN, {}),
    "GET /console/api/adapters/{name:path}": Call("infer manage", ABSENT, {}),
    "GET /console/api/placement": Call("manage admin", ITS_OWN, {}),
    "GET /console/api/load": Call("manage admin", ITS_OWN, {}),
    "GET /console/api/requests": Call("manage admin", ITS_OWN, {}),
    "GET /console/api/usage": Call("manage admin", DENIED, OWNER),
    "GetPush": Call("manage", ABSENT, NAME),
    "PullAdapter": Call("manage", ABSENT, MODEL | {"format": "FORMAT_ORIGINAL"}),
    "WarmAdapter": Call("manage", ABSENT, MODEL),
    "GET /v1/adapters/{name}/push": Call("manage", ABSENT, {}),
    "GET /v1/adapters/{model}/files": Call("manage", ABSENT, {"format": "original"}),
    "POST /v1/adapters/{model}/warm": Call("manage", ABSENT, {}),
    "MergeAdapters": Call("manage", ABSENT, NAME | {"adapters": [NAME | {"scale": 2}]}),
    "RollBackAlias": Call("manage", ABSENT, {"alias": "secret"}),
    "SetAlias": Call("manage", ABSENT, {"alias": "secret", "weights": {"2": 1}}),
    "POST /console/api/rollback/{name:path}": Call("manage", ABSENT, {}),
    "PUT /v1/aliases/{alias}": Call("manage", ABSENT, {"weights": {"2": 1}}),
    "POST /v1/aliases/{alias}/rollback": Call("manage", ABSENT, {}),
    "DELETE /v1/aliases/{alias}": Call("manage", ABSENT, {}, "secret@beta"),
    "POST /v1/adapters/{name}/merge": Call("manage", ABSENT, {"adapters": [NAME | {"scale": 3}]}),
    "POST /v1/adapters/{name}/prune": Call("manage", ABSENT, {"keep_last": 9}),
    "SetRetention": Call("manage", ABSENT, NAME | {"keep_last": 9}),
    "PUT /v1/adapters/{name}/retention": Call("manage", ABSENT, {}),
    "DeleteAlias": Call("manage", ABSENT, {"alias": "secret@canary"}),
    "DeleteVersion": Call("manage", ABSENT, NAME | {"number": 1}),
    "DELETE /v1/adapters/{name}/versions/{number}": Call("manage", ABSENT, {}, "secret/versions/2"),
    "PruneVersions": Call("manage", ABSENT, NAME | {"keep_last": 0}),
    "GET /metrics": Call("operator", DENIED, {}),
    "GetFleetStatus": Call("operator", DENIED, {}),
    "KeepWarm": Call("operator", DENIED, OWNER | MODEL | {"copies": 1}),
    "CordonReplica": Call("operator", DENIED, {"replica": "REPLICA", "undo": True}),
    "GET /v1/status": Call("operator", DENIED, {}),
    "PUT /v1/adapters/{model}/keep-warm": Call("operator", DENIED, OWNER | {"copies": 0}),
    "POST /v1/replicas/{replica}/cordon": Call("operator", DENIED, {"undo": True}, "REPLICA"),
    "DeleteAdapter": Call("manage", ABSENT, NAME),
    "PushAdapter": Call("manage", ITS_OWN, {"header": NAME | {"uri": "hf://acme/support"}}),
    "DELETE /v1/adapters/{name}": Call("manage", ABSENT, {}),
    "POST /v1/adapters/{name}/versions": Call("manage", ITS_OWN, {"uri": "hf://acme/support"}),
    "GetTenant": Call("manage admin", DENIED, {"name": "owner"}),
    "ListUsage": Call("manage admin", DENIED, OWNER),
    "ListAuditEvents": Call("manage admin", DENIED, OWNER),
    "CreateKey": Call("admin", DENIED, OWNER),
    "ListKeys": Call("admin", DENIED, OWNER),
    "RevokeKey": Call("admin", DENIED, OWNER | {"id": "KEY_ID"}),
    "CreateTenant": Call("operator", DENIED, {"name": "newcomer"}),
    "ListTenants": Call("operator", DENIED, {}),
    "UpdateTenant": Call("operator", DENIED, {"name": "owner", "settings": {"weight": 9}}),
    "GET /v1/tenants/{name}": Call("manage admin", DENIED, {}, "owner"),
    "GET /v1/usage": Call("manage admin", DENIED, OWNER),
    "GET /v1/audit": Call("manage admin", DENIED, OWNER),
    "POST /v1/keys": Call("admin", DENIED, OWNER),
    "GET /v1/keys": Call("admin", DENIED, OWNER),
    "DELETE /v1/keys/{id}": Call("admin", DENIED, OWNER, "OTHER_KEY"),
    "POST /v1/tenants": Call("operator", DENIED, {"name": "passer-by"}),
    "GET /v1/tenants": Call("operator", DENIED, {}),
    "PATCH /v1/tenants/{name}": Call("operator", DENIED, {"settings": {"weight": 8}}, "owner"),
    "DELETE /v1/tenants/{name}": Call("operator", DENIED, {}, "passer-by"),
    "DeleteTenant": Call("operator", DENIED, {"name": "owner"}),
}
PUSHES = ("PushAdapter", "POST /v1/adapters/{name}/versions")


async def gateways_routes():
    config = FleetConfig(bases=[{"model": "b", "pools": [{}]}])
    with patch.multiple("lorafleet_deployments.runtime.identity", cluster_id=str, replica_id=str):
        return assemble(config, Mock(), Mock(), None, {}).app.routes


class Walker:
    """Knows the RPCs from the running server, and the routes from its application."""

    def __init__(self, fleet, channel):
        self.fleet, self.channel, self.blanks = fleet, channel, {}
        reflection = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(reflection)
        services = map(pool.FindServiceByName, set(reflection.get_services()) - OPEN)
        self.rpcs = {method.name: method for service in services for method in service.methods}
        routes = [r for r in asyncio.run(gateways_routes()) if r.path not in OPEN]
        self.routes = {f"{verb} {r.path}" for r in routes for verb in r.methods - {"HEAD"}}

    def call(self, name, key):
        """Returns the status's name, and all that was said."""
        request = json.dumps(CALLS[name].request)
        for blank, value in self.blanks.items():
            request = request.replace(blank, value)
        return (self._http if name in self.routes else self._grpc)(name, request, key)

    def _http(self, name, request, key):
        in_path = CALLS[name].in_path
        verb, path = re.sub(r"\{.*\}", self.blanks.get(in_path, in_path), name).split()
        is_in_query = verb in ("GET", "DELETE")
        with self.fleet.http(key) as http:
            sent = {"params": json.loads(request)} if is_in_query else {"content": request}
            if name == "POST /v1/files":
                sent = {"files": {"file": request.encode()}, "data": {"purpose": "batch"}}
            reply = http.request(verb, path, **sent)
        return HTTP_CODES.get(reply.status_code), reply.text

    def _grpc(self, name, request, key):
        method = self.rpcs[name]
        new, parts = message_factory.GetMessageClass(method.input_type), json.loads(request)
        parts = parts if isinstance(parts, list) else [parts]
        messages = (json_format.ParseDict(part, new()).SerializeToString() for part in parts)
        # On the wire, every kind of RPC is a stream of messages each way.
        call = self.channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
        metadata = [("authorization", f"Bearer {key}")] if key else []
        try:
            return "OK", repr(list(call(messages, metadata=metadata)))
        except grpc.RpcError as error:
            return error.code().name, error.details()


@pytest.fixture(scope="module")
def operator(fleet):
    with fleet.client() as client:
        yield client


@pytest.fixture(scope="module")
def owner(operator):
    operator.tenant("owner").create()
    return operator.tenant("owner")


@pytest.fixture(scope="module")
def walker(fleet, owner, adapter):
    with fleet.client(api_key=owner.create_key().secret) as client:
        client.model("secret").push(adapter)
        client.model("secret").complete("Hi", max_tokens=1)  # which makes it hot
        client.model("secret@canary").promote(1)
        client.model("secret@beta").promote(1)
    with grpc.insecure_channel(fleet.address) as channel:
        walker = Walker(fleet, channel)
        walker.blanks = {"REPLICA": fleet.replicas()[0].id, "KEY_ID": owner.create_key().key.id}
        walker.blanks["OTHER_KEY"] = owner.create_key().key.id
        walker.uploader = owner.create_key(["infer"]).secret
        with fleet.client(api_key=walker.uploader) as client:
            file, other = (client.upload_file([ROW], filename="secret") for _ in range(2))
            job = client.batch(file, metadata={"note": "secret"}).wait()
        walker.blanks |= {"FILE_ID": file.id, "OTHER_FILE": other.id, "JOB_ID": job.id}
        yield walker


def codes(walker, key, names=CALLS):
    return {name: walker.call(name, key)[0] for name in names}


def test_the_table_has_every_rpc_and_route(walker):
    assert set(CALLS) == set(walker.rpcs) | walker.routes


def test_no_key_an_unknown_one_a_revoked_one_and_an_expired_one(walker, operator):
    revoked = operator.tenant("default").create_key(sorted(SCOPES))
    expired = operator.tenant("default").create_key(sorted(SCOPES), expires=timedelta(seconds=2))
    assert walker.call("ListTenants", revoked.secret)[0] == "OK"
    operator.tenant().revoke_key(revoked.key.id)
    wait_until(lambda: "expired" in walker.call("ListBases", expired.secret)[1])
    for key in ("", "lf-unknown", revoked.secret, expired.secret):
        assert codes(walker, key) == dict.fromkeys(CALLS, "UNAUTHENTICATED")


def test_a_key_with_every_scope_but_the_right_ones(walker, operator, owner):
    for name, call in CALLS.items():
        keys = []
        if call.needs == "operator":
            keys.append(owner.create_key(sorted(SCOPES)))
            keys.append(operator.tenant().create_key(["infer", "manage"]))
        elif others := SCOPES - set(call.needs.split()):
            keys.append(owner.create_key(sorted(others)))
        for key in keys:
            assert walker.call(name, key.secret)[0] == DENIED, name


def test_a_key_for_another_adapter(walker, owner):
    key = owner.create_key(adapter="public").secret
    lists = {"ListBases", "ListAdapters", "GET /v1/models"}
    lists |= {"GET /v1/bases", "GET /v1/adapters"}
    lists |= {"GET /console/api/key", "GET /console/api/adapters"}
    expected = {name: "OK" if name in lists else DENIED for name in CALLS}
    expected |= {name: call.for_a_rival for name, call in BATCH_CALLS.items()}
    assert codes(walker, key) == expected
    lists |= BATCH_CALLS.keys()
    assert not any("secret" in walker.call(name, key)[1] for name in lists)


def test_a_key_for_one_adapter_cannot_reach_another_or_the_base_through_a_mix(fleet, walker, owner):
    secret, other = ({"name": name, "scale": 1} for name in ("secret", "other"))
    with fleet.client(api_key=owner.create_key(adapter="secret").secret) as client:
        assert [adapter.name for adapter in client.adapters()] == ["secret"]
        assert client.model("secret").complete("Hi", adapters=[secret], max_tokens=1).token_ids
        for refused in (
            lambda: client.model("tiny").complete("Hi"),
            lambda: client.model("secret").complete("Hi", adapters=[other]),
            lambda: client.model("secret").complete("Hi", adapters=[secret | {"scale": 0}]),
            lambda: client.model("secret").merge([other]),
            lambda: client.model("other").merge([secret]),
        ):
            with pytest.raises(lorafleet.PermissionDeniedError, match="only for the adapter"):
                refused()


def test_a_suspended_tenants_key(walker, owner):
    key = owner.create_key(sorted(SCOPES)).secret
    owner.suspend()
    replies = [walker.call(name, key) for name in CALLS]
    owner.resume()
    assert {(code, "is suspended" in said) for code, said in replies} == {(DENIED, True)}


def test_another_tenants_key_and_then_the_right_one(fleet, walker, operator, owner):
    rival = operator.tenant("onlooker")
    rival.create()
    key, before = rival.create_key(sorted(SCOPES)).secret, list(operator.audit("owner"))
    replies = {name: walker.call(name, key) for name in CALLS if name not in PUSHES}
    with fleet.client(api_key=key) as client:
        assert {each.tenant for each in [*client.usage(), *client.audit()]} == {"onlooker"}
    assert codes(walker, key, PUSHES) == dict.fromkeys(PUSHES, ITS_OWN)
    assert {name: code for name, (code, _) in replies.items()} == {
        name: CALLS[name].for_a_rival for name in replies
    }
    assert not any("secret" in said for code, said in replies.values() if code == ITS_OWN)
    assert list(operator.audit("owner")) == before

    # The refusals above were not for a wrong request.
    for name, call in CALLS.items():
        is_operators = call.needs == "operator"
        right = fleet.key if is_operators else owner.create_key(call.needs.split()[:1]).secret
        code, said = walker.call(name, walker.uploader if name in BATCH_CALLS else right)
        assert code == "OK", (name, said)

    # Now that the owner has gone, a rival hears the very same.
    operator.tenant("latecomer").create()
    key = operator.tenant("latecomer").create_key(sorted(SCOPES)).secret
    for name, (code, said) in replies.items():
        if code != ITS_OWN:
            assert walker.call(name, key) == (code, said.replace("onlooker", "latecomer"))
