import os
import sys

import pytest

from lorafleet.v1 import adapters_pb2
from tests.sdk.cli.hostile import HOSTILE, SHOWN


def test_adapters_have_one_whole_line_each(scripted, run):
    scripted.names = ["a" * 64, f"{HOSTILE}\nmore", "gone"]
    assert run("delete", "gone")[0] == 0
    _, long, hostile = run("adapters")[1].splitlines()
    assert long.startswith("a" * 64)
    assert hostile.startswith(f"{SHOWN} more")


def test_versions_show_their_aliases(scripted, run):
    run("promote", "a@3", "--alias", "canary")
    assert scripted.requests == [adapters_pb2.SetAliasRequest(alias="a@canary", weights={3: 1})]
    aliases = [{"name": "a", "weights": {2: 0.9, 3: 0.1}}, {"name": "a@canary", "weights": {3: 1}}]
    scripted.replies["GetAdapter"]["aliases"] = aliases
    assert run("versions", "a")[1].endswith("a (10%), a@canary  -     -\n")


def test_versions_show_their_origins_and_labels_and_the_rule(scripted, run):
    reply = scripted.replies["GetAdapter"]
    reply["versions"][0] |= {
        "labels": {"step": "7", "note": f"{HOSTILE}\nmore"},
        "origin": {"kind": "KIND_MEMORY", "actor": "acme/k"},
    }
    reply["retention"] = {"keep_last": 5, "keep_for": {"seconds": 3600}}
    _, row, rule = run("versions", "a")[1].splitlines()
    assert row.endswith(f"memory by acme/k  note='{SHOWN} more' step=7")
    assert "the newest 5, those younger than 1:00:00, and any in use" in rule
    assert '"keep_for": "PT3600S"' in run("versions", "a", "--json")[1]


def test_adapters_show_their_splits(scripted, run):
    scripted.names = ["a", "b"]
    scripted.aliases = [{"name": "a", "weights": {2: 0.9, 3: 0.1}}]
    _, split, unpromoted = run("adapters")[1].splitlines()
    assert ("2 (90%), 3 (10%)" in split, unpromoted.split()[:2]) == (True, ["b", "-"])


@pytest.fixture
def keyboard(monkeypatch):
    """Makes stdin a terminal, and returns its other end."""
    ours, theirs = os.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keyboard, os.fdopen(theirs) as terminal:
        monkeypatch.setattr("sys.stdin", terminal)
        yield keyboard


@pytest.mark.parametrize(
    ("words", "typed", "question", "calls"),
    [
        (["a"], b"y\n", "Delete a with all its versions", 1),
        (["a"], b"\n", "Delete a with all its versions", 0),
        (["a@canary"], b"n\n", "Delete the alias a@canary", 0),
        (["a@3"], b"n\n", "Delete the version a@3", 0),
        (["a", "--yes"], b"n\n", "", 1),
    ],
)
def test_deleting_asks_first_on_a_terminal(
    scripted, run, keyboard, monkeypatch, words, typed, question, calls
):
    scripted.names = ["a"]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    keyboard.write(typed)
    code, _, asked = run("delete", *words)
    assert (code, asked.partition(",")[0], len(scripted.requests)) == (1 - calls, question, calls)


def test_a_script_that_captures_the_question_is_not_left_waiting(scripted, run, keyboard):
    keyboard.write(b"n\n")
    assert run("delete", "a@canary") == (0, "Deleted a@canary.\n", "")
