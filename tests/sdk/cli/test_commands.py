import json
import shlex
from importlib import metadata
from types import SimpleNamespace

import pytest

import lorafleet
from lorafleet.cli import GROUPS, VERBS
from tests.sdk.cli.hostile import HOSTILE


def test_an_added_verb_fails_like_the_others(run, monkeypatch):
    def extra(port: int = 0):
        raise lorafleet.ConfigurationError(f"Port {port} is taken.")

    entry = SimpleNamespace(name="extra", load=lambda: extra)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])
    assert run("extra", "--port", 9) == (1, "", "Error: Port 9 is taken.\n")
    assert run("--version") == (0, f"lorafleet {metadata.version('lorafleet')}\n", "")


COMMANDS = [
    "push a hf://a/b --no-promote",
    "push-all .",
    "merge a b=2 --no-promote",
    "pull a out",
    "chat a Hi",
    "adapters",
    "bases",
    "delete a@canary",
    "versions a",
    "promote a@1",
    "split a 1=9 2=1",
    "rollback a",
    "prune --all --keep-last 1",
    "retain a --keep-last 1",
    "batch run a.zip --detach",
    "batch run a.zip -o out.jsonl",
    "batch results j -o out.jsonl",
    "batch status j --wait",
    "batch list",
    "batch cancel j",
    "files list",
    "files delete f",
    "usage",
    "audit",
    "status",
    "warm a",
    "keep-warm a",
    "cordon r",
    "tenants create t",
    "tenants list",
    "tenants show",
    "tenants update t",
    "tenants suspend t",
    "tenants resume t",
    "tenants delete t --yes",
    "keys create",
    "keys list",
    "keys revoke k",
]


def test_every_command_is_listed_here():
    assert {command.split()[0] for command in COMMANDS} == {*VERBS, *GROUPS} - {"proxy"}  # a server


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_text_or_json(scripted, run, command, tmp_path, monkeypatch):
    scripted.replies |= {
        "PullAdapter": {"path": "file"},
        "CreateBatch": {"id": "j"},
        "GetBatch": {"status": "STATUS_COMPLETED", "end_time": {}, "error": HOSTILE},
        "ListBatches": {"batches": [{"metadata": {HOSTILE: HOSTILE}}]},
        "ListFiles": {"files": [{"filename": HOSTILE}]},
        "ListTenants": {"tenants": [{}]},
        "ListKeys": {"keys": [{"label": HOSTILE}]},
        "ListUsage": {"rows": [{"adapter": HOSTILE}]},
        "ListAuditEvents": {"events": [{"detail": HOSTILE}]},
    }
    scripted.names, scripted.warnings = ["a"], [HOSTILE]
    scripted.fleet_status.pools.add(name=HOSTILE)
    for name, flags in (("text", []), ("json", ["--json"])):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        (tmp_path / name / "a.zip").write_text("x")
        code, out, err = run(*command.split(), *flags)
        assert code == 0
        assert out
        assert (out + err).replace("\n", "").isprintable()
    json.loads(out)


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
