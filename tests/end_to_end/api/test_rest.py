"""Management over REST gives what gRPC gives, and takes archives as people make them."""

import io
import json
import subprocess
import zipfile

import pytest
from pydantic_core import to_jsonable_python

pytestmark = pytest.mark.slow

# Each is run beside the folder `output`, with `push` for a curl that has the address and the key.
WAYS_TO_PUSH = {
    "a tar from a pipe": "tar -cz -C output . | push -X POST -T -",
    "a zip of the folder": "python3 -m zipfile -c a.zip output && push --data-binary @a.zip",
    "JSON labelled as a form": """push -d '{"uri": "hf://acme/support"}'""",
}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def archive(adapter):
    return subprocess.check_output(["tar", "-c", "-C", adapter, "."])


@pytest.fixture(scope="module")
def tenant(new_tenant):
    return new_tenant("restful", scopes=["infer", "manage", "admin"])


@pytest.fixture
def own(fleet, tenant):
    with fleet.http(tenant.key) as http:
        yield http


@pytest.fixture(scope="module")
def version(tenant, adapter):
    return tenant.client.model("by-grpc").push(adapter)


@pytest.mark.parametrize("way", WAYS_TO_PUSH)
def test_one_curl_pushes_what_the_sdk_would(fleet, tenant, version, adapter, tmp_path, way):
    name = way.replace(" ", "-")
    subprocess.run(["cp", "-r", adapter, tmp_path / "output"], check=True)
    curl = f"curl -sS --noproxy '*' {fleet.url}/v1/adapters/{name}/versions"
    script = f"""push() {{ {curl} -H 'authorization: Bearer {tenant.key}' "$@"; }}\n"""
    said = subprocess.check_output(["bash", "-ec", script + WAYS_TO_PUSH[way]], cwd=tmp_path)
    assert json.loads(said).get("digest") == version.digest, said
    assert tenant.client.model(name).complete("Hi", max_tokens=1).served.digest == version.digest


def test_a_pull_is_a_zip_that_can_be_pushed_with_options(own, version, adapter):
    pulled = own.get("/v1/adapters/by-grpc@1/files", params={"format": "original"}).content
    with zipfile.ZipFile(io.BytesIO(pulled)) as files:
        assert {name: files.read(name) for name in files.namelist()} == {
            name: (adapter / name).read_bytes()
            for name in ("adapter_config.json", "adapter_model.safetensors")
        }
    defaults = {"temperature": 0, "chat_template_kwargs": {"a": None}, "system_prompt": "Be brief."}
    options = {"no_promote": True, "accept": "other-base", "defaults": json.dumps(defaults)}
    pushed = own.post("/v1/adapters/copy/versions", params=options, content=pulled).json()
    assert {name: pushed["defaults"][name] for name in defaults} == defaults
    assert own.get("/v1/adapters/copy").json()["current"] is None


def test_replies_hold_what_grpcs_do(own, tenant, version):
    client = tenant.client
    client.model("by-grpc").complete("Hi", max_tokens=2)
    for path, records in {
        "adapters": client.adapters(),
        "bases": client.bases(),
        "keys": client.tenant().keys(),
        "usage": client.usage(),
        "audit": client.audit(),
    }.items():
        assert own.get(f"/v1/{path}").json()["items"] == to_jsonable_python(list(records)) != []

    first = own.get("/v1/audit?page_size=1").json()
    second = own.get("/v1/audit", params={"page_size": 1, "page_token": first["next_page_token"]})
    assert first["items"] + second.json()["items"] == own.get("/v1/audit").json()["items"][:2]


def test_an_alias_is_sent_back_as_it_came(own, version):
    alias = own.put("/v1/aliases/by-grpc@beta", json={"weights": {"1": 5}}).json()
    assert alias == {"name": "by-grpc@beta", "weights": {"1": 1}, "previous": 0}
    moved = alias | {"weights": {"7": 1}}
    reply = own.post("/v1/aliases/by-grpc@beta/rollback", json={"expected": moved})
    assert reply.json()["error"]["code"] == "alias_moved"
    assert own.delete("/v1/aliases/by-grpc@beta").status_code == 204


@pytest.mark.parametrize(
    ("call", "body", "said"),
    [
        ("POST /v1/adapters/a/prune", '{"keep_last": 1, "dryrun": true}', "dryrun: Not supported"),
        ("POST /v1/adapters/a/prune?dry_run=1", '{"keep_last": 1}', "dry_run in the JSON body"),
        ("POST /v1/adapters/a/prune", '{"keep_last": false}', "keep_last: Input should be"),
        ("POST /v1/adapters/a/prune", '{"name": "b", "keep_last": 1}', "name: Not supported"),
        ("DELETE /v1/keys/a", '{"tenant": "restful"}', "tenant: Not supported"),
        ("GET /v1/usage?tenant=a&tenant=b", "", "'tenant' twice"),
        ("GET /v1/usage?start_time=2027-01-01T00:00:00", "", "timezone"),
        ("POST /v1/tenants", '{"name": "a", "settings": {"quota": {}}}', "quota: Not supported"),
        ("POST /v1/tenants", '{"name": "a", "settings": {"quotas": {"b": 1}}}', "stored_bytes"),
        # gRPC could not list a tenant that had this.
        ("POST /v1/tenants", '{"name": "a", "settings": {"max_mixes": 2147483648}}', "less than"),
        ("POST /v1/keys", '{"label": "\\ud800"}', "Invalid JSON"),
        ("POST /v1/keys", " " * 600_000, "The body is over"),
        ("POST /v1/adapters/a/versions", "", "--data-binary"),
        ("POST /v1/adapters/a/versions", '{"url": "hf://acme/support"}', "url: Not supported"),
        ("POST /v1/adapters/a/versions", "{uri: hf://acme/support}", "Invalid JSON"),
        ("POST /v1/adapters/a/versions?base=a", '{"uri": "hf://a/b", "base": "b"}', "not both"),
        ("POST /v1/adapters/a/versions?filename=../a", "weights", "Cannot take the file"),
        ('POST /v1/adapters/a/versions?defaults={"top_p":2}', "weights", "top_p: Input should"),
        ('POST /v1/adapters/a/versions?defaults={"topp":1}', "weights", "topp: Not supported"),
    ],
    ids=lambda value: value[:50],
)
def test_a_mistake_is_named(http, call, body, said):
    status, message = refusal(http.request(*call.split(), content=body))
    assert status == 400
    assert said in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_is_read_as_windows_saves_it(own, encoding):
    reply = own.post("/v1/keys", content='{"label": "Café"}\r\n'.encode(encoding))
    assert reply.json()["key"]["label"] == "Café"


def test_a_form_is_refused_with_the_remedy(own, archive):
    assert "--data-binary" in refusal(own.post("/v1/adapters/a/versions", files={"f": archive}))[1]


def test_times_at_the_ends_of_the_calendar_are_taken(own):
    earliest, latest = "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"
    for start, end in [(earliest, earliest), (latest, latest)]:
        reply = own.get("/v1/usage", params={"start_time": start, "end_time": end})
        assert reply.json()["items"] == []


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_is_held_to_the_quota(fleet, new_tenant, archive, is_chunked):
    small = new_tenant(f"small-{is_chunked}")
    small.tenant.update(quotas={"stored_bytes": len(archive) - 1})
    with fleet.http(small.key) as http:
        reply = http.post("/v1/adapters/a/versions", content=[archive] if is_chunked else archive)
        assert (reply.status_code, reply.json()["error"]["quota"]) == (429, "stored_bytes")
        assert f"{len(archive):,} more" in http.get("/v1/adapters/a/push").json()["error"]
