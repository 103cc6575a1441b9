"""schemathesis finds no failure of ours, and no reply that the OpenAPI document does not allow.

The fleet is this module's own, since the fuzzer deletes and suspends what it finds. Its hub and
its S3 are on loopback, and the key that fuzzes pushes can name no bucket at all.
"""

import subprocess
import sys
from pathlib import Path

import obstore
import pytest

from lorafleet_cluster.gateway.api.rest.routes import ENDPOINTS
from tests import s3
from tests.fleet import Fleet

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance"
OF_TENANTS = {each.verb.name for each in ENDPOINTS if each.verb.scopes[-1] == "manage"}
OF_OPERATORS = {each.verb.name for each in ENDPOINTS} - OF_TENANTS
# Most calls get names that exist, or they would end at the first look-up.
SETTINGS = """
[dictionaries]
adapters = {{ values = ["support"] }}
tenants = {{ values = ["fuzzed"] }}
replicas = {{ values = ["{replica}"] }}
sources = {{ values = ["hf://acme/support", "hf://acme/support@v9", "s3://fleet/a"] }}

[parameters]
"path.name" = {{ dictionary = "{names}", probability = 0.7 }}
"path.model" = {{ dictionary = "adapters", probability = 0.7 }}
"path.alias" = {{ dictionary = "adapters", probability = 0.7 }}
"path.replica" = {{ dictionary = "replicas", probability = 0.7 }}
"query.tenant" = {{ dictionary = "tenants", probability = 0.7 }}
"body.tenant" = {{ dictionary = "tenants", probability = 0.7 }}
"body.adapters[*].name" = {{ dictionary = "adapters", probability = 0.7 }}
"body.uri" = {{ dictionary = "sources", probability = 0.5 }}
"""


@pytest.fixture(scope="module")
def fleet(base, hub, s3_options, tmp_path_factory):
    env = {f"AWS_{name.upper()}": value for name, value in s3_options.items()}
    # Any other address would lead to the hub's mock too, as its proxy.
    env |= {"HF_ENDPOINT": hub, "http_proxy": hub, "https_proxy": hub, "no_proxy": "127.0.0.1"}
    env |= {name.upper(): value for name, value in env.items()}
    config = {"bases": [{"model": str(base), "pools": [{"replicas": 1, "cpus": 1}]}]}
    program = [sys.executable, "-P", Path(__file__).with_name("without_ray.py")]
    fleet = Fleet(tmp_path_factory.mktemp("fuzzed"), config, env, program)
    with fleet.serving():
        yield fleet


def fuzz(fleet, key, operations, names, folder):
    settings = SETTINGS.format(names=names, replica=fleet.replicas()[0].id)
    (folder / "schemathesis.toml").write_text(settings)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fleet.url}/openapi.json"]
    command += ["--header", f"authorization: Bearer {key}", "--checks", CHECKS, "--seed", "1"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--max-redirects", "0"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"]
    command += [f"--include-operation-id={name}" for name in sorted(operations)]
    done = subprocess.run(command, cwd=folder, env=fleet.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {len(operations)}\n" in done.stdout


def test_a_push_from_a_bucket_needs_the_operators_leave(fleet, adapter, s3_options):
    for file in adapter.iterdir():
        obstore.put(s3.bucket(s3_options), f"over-rest/{file.name}", file)
    uri = f"s3://{s3.BUCKET}/over-rest"
    with fleet.http() as operator:
        operator.post("/v1/tenants", json={"name": "bucketed"}).raise_for_status()
        key = operator.post("/v1/keys", json={"tenant": "bucketed"}).json()["secret"]
        with fleet.http(key) as http:
            assert http.post("/v1/adapters/a/versions", json={"uri": uri}).status_code == 403
            settings = {"sources": {"prefixes": [uri]}}
            operator.patch("/v1/tenants/bucketed", json={"settings": settings}).raise_for_status()
            assert http.post("/v1/adapters/a/versions", json={"uri": uri}).json()["number"] == 1


def test_with_a_tenants_key(fleet, adapter, tmp_path):
    with fleet.client() as operator:
        operator.tenant("pusher").create()
        key = operator.tenant("pusher").create_key().secret
    with fleet.client(api_key=key) as client:
        client.model("support").push(adapter)
    last = {"delete_adapter"}  # or the others would have nothing to work on
    for operations in (OF_TENANTS - last, last):
        fuzz(fleet, key, operations, "adapters", tmp_path)


def test_with_the_operators_key(fleet, adapter, tmp_path):
    assert "push_adapter" not in OF_OPERATORS  # this key could grant itself any bucket
    with fleet.client() as operator:
        operator.tenant("fuzzed").create()
        operator.model("support").push(adapter)
        fuzz(fleet, fleet.key, OF_OPERATORS, "tenants", tmp_path)
        assert list(operator.tenants())  # gRPC can return whatever was stored
