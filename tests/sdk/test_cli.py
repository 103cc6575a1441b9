import io
from importlib import metadata
from types import SimpleNamespace

import pytest
from grpc import StatusCode

import lorafleet
from lorafleet.cli import main
from lorafleet.v1 import inference_pb2

HOSTILE = "[bold]x[/nothing] \x1b[2J\x9b"
SHOWN = r"[bold]x[/nothing] \x1b[2J\x9b"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(each) for each in arguments])
        return exited.value.code, *capsys.readouterr()

    return run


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
