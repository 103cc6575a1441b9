import io
import json
import shlex

import pytest
from grpc import StatusCode

from lorafleet.v1 import adapters_pb2, tenants_pb2


def test_quota_flags(scripted, run):
    flags = ["--requests-per-minute=600", "--stored-bytes=1.5GB", "--adapters=unlimited"]
    assert run("tenants", "create", "t", *flags)[0] == run("tenants", "update", "t", *flags)[0] == 0
    quotas = {"requests_per_minute": 600, "stored_bytes": 1_500_000_000}
    settings = {"quotas": quotas, "unlimited": ["adapters"]}
    assert scripted.requests == [
        tenants_pb2.CreateTenantRequest(name="t", settings=settings),
        tenants_pb2.UpdateTenantRequest(name="t", settings=settings),
    ]


@pytest.mark.parametrize(("answer", "calls"), [("y\n", 1), ("\n", 0), ("", 0)])
def test_deleting_a_tenant_asks_first(scripted, run, monkeypatch, answer, calls):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    code, out, _ = run("tenants", "delete", "t")
    assert (code, out, len(scripted.requests)) == (1 - calls, "Deleted t.\n" * calls, calls)


def test_a_new_secret_is_alone_on_stdout(scripted, run):
    scripted.replies["CreateKey"] = {"secret": "hush"}
    _, out, err = run("keys", "create", "--scope", "infer", "--expires", "1970-01-02")
    assert (out, "hush" in err) == ("hush\n", False)
    expected = tenants_pb2.CreateKeyRequest(scopes=["SCOPE_INFER"], expire_time={"seconds": 86400})
    assert scripted.requests == [expected]


def test_versions_show_their_aliases(scripted, run):
    run("promote", "a@3", "--alias", "canary")
    assert scripted.requests == [adapters_pb2.SetAliasRequest(alias="a@canary", weights={3: 1})]
    aliases = [{"name": "a", "weights": {2: 0.9, 3: 0.1}}, {"name": "a@canary", "weights": {3: 1}}]
    scripted.replies["GetAdapter"]["aliases"] = aliases
    assert run("versions", "a")[1].endswith("a (10%), a@canary\n")


def test_adapters_show_their_splits(scripted, run):
    scripted.names = ["a", "b"]
    scripted.aliases = [{"name": "a", "weights": {2: 0.9, 3: 0.1}}]
    _, split, unpromoted = run("adapters")[1].splitlines()
    assert ("2 (90%), 3 (10%)" in split, unpromoted.split()[:2]) == (True, ["b", "-"])


def test_push_all_fails_if_any_did(scripted, run, tmp_path):
    for name in ("a.zip", "b.zip"):
        (tmp_path / name).write_text("x")
    scripted.refusal = (StatusCode.INVALID_ARGUMENT, "ADAPTER_REFUSED", "damaged")
    scripted.refuses = lambda header: header.name == "a"
    code, out, _ = run("push-all", tmp_path, "--json")
    errors = [each["error"] for each in json.loads(out)]
    assert (code, errors) == (1, [{"reason": "ADAPTER_REFUSED", "message": "damaged"}, None])


@pytest.mark.parametrize(
    ("by", "tokens"), [("hour", [1] * 4), ("day", [2, 1, 1]), ("month", [3, 1]), ("total", [4])]
)
def test_usage_is_summed_by_period(scripted, run, by, tokens):
    rows = [{"hour": {"seconds": 3600 * hour}, "output_tokens": 1} for hour in (0, 23, 24, 744)]
    scripted.replies["ListUsage"] = [{"rows": [row]} for row in rows]
    lines = json.loads(run("usage", "--by", by, "--json")[1])
    assert [line["output_tokens"] for line in lines] == tokens


@pytest.mark.parametrize("name", ["007", "1e5", "2026-01-02", "TRUE", "=1+1", "plain"])
def test_names_in_csv_stay_text(scripted, run, name):
    scripted.replies["ListUsage"] = {"rows": [{"tenant": name, "base": name, "requests": 2}]}
    assert run("usage", "--csv")[1].splitlines()[1] == f"total,'{name},'{name},,0,2,0,0"


def test_audit_reads_no_further_than_its_limit(scripted, run):
    scripted.replies["ListAuditEvents"] = [{"events": [{}, {}]}] * 3
    assert len(json.loads(run("audit", "--limit", 3, "--json")[1])) == 3
    assert len(scripted.requests) == 2


@pytest.mark.parametrize(
    "command",
    [
        "tenants update t --stored-bytes 10XB",
        "tenants update t --adapters many",
        "keys create --expires 30",
        "keys create --scope root",
        "keys create --tenant '' --scope admin",
        "keys list --tenant ''",
        "keys revoke k --tenant ''",
        "tenants update '' --weight 2",
        "tenants show ''",
        "tenants delete '' --yes",
        "usage --tenant ''",
        "audit --tenant ''",
        "keep-warm a --tenant ''",
        "promote a",
        "split a 2",
        "split a 2=1 2=3",
        "prune a",
        "prune --keep-last 1",
        "prune a --all --keep-last 1",
        "prune a --older-than 30",
        "usage --since 99999999w",
        "usage --since 2026-02-01 --until 2026-02-01",
        "usage --json --csv",
    ],
)
def test_a_slip_is_explained_and_sends_nothing(scripted, run, command):
    code, out, err = run(*shlex.split(command))
    assert (code, out, scripted.requests) == (1, "", [])
    assert err.startswith("Error: ")
