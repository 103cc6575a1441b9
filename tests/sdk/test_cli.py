import io
import json
from importlib import metadata
from types import SimpleNamespace

import pytest
from grpc import StatusCode

import lorafleet
from lorafleet.cli import GROUPS, VERBS
from lorafleet.v1 import inference_pb2

HOSTILE = "[bold]x[/nothing] \x1b[2J\x9b"
SHOWN = r"[bold]x[/nothing] \x1b[2J\x9b"


def test_chat_prints_a_models_text_as_text(scripted, run):
    scripted.parts[:1] = [inference_pb2.Generation(text=character) for character in HOSTILE]
    assert run("chat", "a", "Hi") == (0, f"{SHOWN}!\n", "")


def test_a_conversation_carries_its_history(scripted, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    assert run("chat", "a", "--system", "Be brief", "--max-tokens", 5)[:2] == (0, "Ahoy!\nAhoy!\n")
    last = scripted.requests[-1]
    assert last.options.max_tokens == 5
    assert [(each.role, each.content) for each in last.prompts[0].chat.messages] == [
        ("system", "Be brief"),
        ("user", "One"),
        ("assistant", "Ahoy!"),
        ("user", "Two"),
    ]


def test_push_prints_warnings(scripted, run, folder):
    scripted.warnings = [HOSTILE]
    code, out, err = run("push", "a", folder)
    assert (code, err) == (0, f"Warning: {SHOWN}\n")
    assert out.startswith("a@1 is ready")


def test_a_refused_push_prints_its_reason_and_fails(scripted, run, folder):
    scripted.refusal = (StatusCode.INVALID_ARGUMENT, "ADAPTER_REFUSED", HOSTILE)
    assert run("push", "a", folder) == (1, "", f"Error: {SHOWN}\n")


def test_adapters_have_one_whole_line_each(scripted, run):
    scripted.names = ["a" * 64, f"{HOSTILE}\nmore", "gone"]
    assert run("delete", "gone")[0] == 0
    _, long, hostile = run("adapters")[1].splitlines()
    assert long.startswith("a" * 64)
    assert hostile.startswith(f"{SHOWN} more")


def test_status_shows_what_each_tier_holds(scripted, run):
    held = [{"model": "a@1", "tier": "TIER_SLOT"}, {"digest": "f" * 64, "tier": "TIER_DISK"}]
    scripted.fleet_status.pools.add(replicas=[{"id": "r1", "requests": 2, "adapters": held}])
    assert run("status")[1].splitlines()[-1].split() == ["r1", "2", "0", "a@1", "-", "f" * 12]


def test_an_added_verb_fails_like_the_others(run, monkeypatch):
    def extra(port: int = 0):
        raise lorafleet.ConfigurationError(f"Port {port} is taken.")

    entry = SimpleNamespace(name="extra", load=lambda: extra)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])
    assert run("extra", "--port", 9) == (1, "", "Error: Port 9 is taken.\n")
    assert run("--version") == (0, f"lorafleet {metadata.version('lorafleet')}\n", "")


def test_explain_shows_the_timings(scripted, run):
    scripted.parts[-1].served.timings.slot_wait_seconds = 0.25
    _, out, err = run("chat", "a", "Hi", "--explain", "--user", "u")
    assert (out, scripted.requests[0].options.user) == ("Ahoy!\n", "u")
    assert "slot wait 0.250" in err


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
    assert {command.split()[0] for command in COMMANDS} == {*VERBS, *GROUPS}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_text_or_json(scripted, run, command, tmp_path, monkeypatch):
    scripted.replies |= {
        "PullAdapter": {"path": "file"},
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
