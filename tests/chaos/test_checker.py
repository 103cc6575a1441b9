"""A sound history passes, and each way of doctoring it is caught by the rule meant for it."""

import math
from dataclasses import replace

import pytest

from tests.chaos.checker import RULES, check
from tests.chaos.history import Audit, Call, Fault, History, Reference, Write

ANSWERS = {0: ([1, 2, 3, 4], "abcd"), 1: ([5, 6, 7, 8], "efgh")}  # by weights
PROMPT_TOKENS = 7
COUNTERS = ("requests", "prompt_tokens", "output_tokens")
UNAVAILABLE = "UnavailableError"


def call(began, number=2, length=4, **fields):
    """It takes a second. Version 1 has the weights 0, and version 2 the weights 1."""
    token_ids, text = ANSWERS[number - 1]
    values = {"tenant": "t", "name": "a", "case": "greedy", "is_streamed": True}
    values |= {"began": began, "ended": began + 1}
    if length:
        values |= {"gateway": "g1", "replicas": ["r2"], "number": number, "digest": f"d{number}"}
        values |= {"token_ids": token_ids[:length], "text": text[:length]}
    if length == 4:
        values |= {"finish_reason": "length", "usage": [PROMPT_TOKENS, 4]}
    return Call(**values | fields)


def write(began, verb, number=0, **fields):
    values = {"tenant": "t", "name": "a", "began": began, "ended": began + 1, "verb": verb}
    if number:
        values |= {"weights": number - 1, "number": number, "digest": f"d{number}"}
    return Write(**values | fields)


def lost_push(began):
    return write(began, "push", weights=0, error=UNAVAILABLE)


def bill(history, number, *amounts):
    for counter, amount in zip(COUNTERS, amounts, strict=True):
        row = next(row for row in history.audits[-1].ledger if row[2:4] == [number, counter])
        row[4] += amount


def serve(history, *calls):
    """Adds the calls, and bills exactly what they got."""
    history.calls += calls
    for each in calls:
        if each.token_ids:
            bill(history, each.number, 1, PROMPT_TOKENS, len(each.token_ids))


def sound():
    """A replica dies at 20, a push lands at 41, a gateway dies at 60, and Redis is off from 80."""
    versions = [["t", "a", 1, "d1", False], ["t", "a", 2, "d2", True]]
    ledger = [["t", "a", number, counter, 0] for number in (1, 2) for counter in COUNTERS]
    history = History(
        references=[Reference("greedy", n, PROMPT_TOKENS, *ANSWERS[n], "length") for n in ANSWERS],
        writes=[write(0, "push", 1), write(40, "push", 2)],
        faults=[
            Fault("kill_replica", "replica", "r1", 20, 20.1),
            Fault("kill_gateway", "gateway", "g0", 60, 60.1),
            Fault("restart_redis", "redis", "", 80, 90),
        ],
        audits=[Audit(200, versions, ledger, [], {"kv_pages_used": 0})],
    )
    history.writes.append(write(85, "promote", 2, error=UNAVAILABLE))
    serve(history, call(10, 1), call(19.5, 1, replicas=["r1", "r2"]))
    serve(history, call(59.5, length=2, gateway="g0", error=UNAVAILABLE), call(79.5))
    serve(history, *(call(83 + n / 2) for n in range(10)))
    return history


def change(events, index, **fields):
    events[index] = replace(events[index], **fields)


def fail(history, began, error=UNAVAILABLE, **fields):
    serve(history, call(began, length=0, error=error, **fields))


def rules_broken(history):
    return {finding.partition(":")[0] for finding in check(history)}


def met_both_gateways(history):
    serve(history, call(70), call(70, gateway="g2"))


def billed_again_later(history):
    serve(history, call(100, length=0, is_cancelled=True))  # its doubt must not carry over
    ledger = [row.copy() for row in history.audits[-1].ledger]
    history.add(replace(history.audits[-1], time=300, ledger=ledger))
    bill(history, 2, 0, 0, 1)


def second_replica_dies(history):
    history.add(Fault("kill_replica", "replica", "r3", 21, 21.1))
    serve(history, call(20.5, 1, replicas=["r3", "r2"]))
    fail(history, 19.9, ended=22)


def gateway_dies_without_redis(history):
    history.add(Fault("kill_gateway", "gateway", "g1", 89, 89.1))
    serve(history, call(88.5, length=1, error=UNAVAILABLE))
    bill(history, 2, -10, -10 * PROMPT_TOKENS, -40)


def unacknowledged_push_lands(history):
    history.add(lost_push(86))
    change(history.audits, 0, versions=[["t", "a", n, f"d{n}", n == 3] for n in (1, 2, 3)])


DOCTORED = {
    "wrong_answers": {
        "a changed token": lambda h: change(h.calls, 1, token_ids=[1, 2, 9, 4]),
        "a repeated token": lambda h: change(h.calls, 1, token_ids=[1, 2, 2, 3]),
        "changed text": lambda h: change(h.calls, 1, text="abd"),
        "another version's answer": lambda h: change(h.calls, 1, token_ids=[5, 6, 7, 8]),
        "a part that is no prefix": lambda h: change(h.calls, 2, token_ids=[5, 7]),
        "a wrong finish reason": lambda h: change(h.calls, 1, finish_reason="stop"),
        "a wrong usage": lambda h: change(h.calls, 1, usage=[PROMPT_TOKENS + 2, 4]),
        "a digest never pushed": lambda h: change(h.calls, 0, digest="d9"),
        "an early finish": lambda h: serve(h, call(100, length=2, finish_reason="length")),
    },
    "short_successes": {"a stream just ends": lambda h: serve(h, call(100, length=2))},
    "hangs": {
        "a call never ends": lambda h: fail(h, 100, ended=math.inf),
        "a call times out": lambda h: fail(h, 85, "DeadlineExceededError"),
        "a write times out": lambda h: change(h.writes, 2, error="DeadlineExceededError"),
    },
    "unexplained_errors": {
        "with no fault": lambda h: fail(h, 120),
        "as one replica dies": lambda h: fail(h, 19.9),
        "at the gateway that lived": lambda h: fail(h, 59.9, gateway="g1"),
        "not retryable": lambda h: fail(h, 59.9, "LorafleetError"),
        "a known name without Redis": lambda h: (met_both_gateways(h), fail(h, 85)),
        "not found, and not deleted": lambda h: fail(h, 120, "NotFoundError"),
        "a write with no fault": lambda h: h.add(lost_push(120)),
    },
    "stale_versions": {
        "long after a push": lambda h: serve(h, call(44, 1)),
        "before its push": lambda h: serve(h, call(30, 2)),
        "an old one without Redis": lambda h: serve(h, call(85, 1)),
    },
    "lost_writes": {
        "a version is gone": lambda h: h.audits[0].versions.pop(0),
        "a promotion is undone": lambda h: h.add(write(100, "promote", 1)),
        "a delete is undone": lambda h: h.add(write(100, "delete")),
        "a version from nowhere": lambda h: h.audits[0].versions.append(["t", "b", 1, "d", False]),
        "a blob is damaged": lambda h: h.audits[0].damaged_blobs.append("d1"),
    },
    "overbilling": {
        "one token": lambda h: bill(h, 2, 0, 0, 3),  # two were on their way from a dead gateway
        "a resumed prompt twice": lambda h: bill(h, 1, 0, PROMPT_TOKENS, 0),
        "a refused call": lambda h: (fail(h, 85), bill(h, 2, 1, 0, 0)),
        "after an audit": billed_again_later,
    },
    "underbilling": {
        "one token": lambda h: bill(h, 1, 0, 0, -1),
        "long before a gateway died": lambda h: h.calls.append(call(10, 1, gateway="g0")),
        "at the gateway that lived": lambda h: h.calls.append(call(30, 1, ended=60)),
        "held without Redis": lambda h: bill(h, 2, -10, -10 * PROMPT_TOKENS, -40),
    },
    "leftovers": {"a page": lambda h: h.audits[0].leftovers.update(kv_pages_used=1)},
    "vacuity": {
        "nothing resumed": lambda h: change(h.calls, 1, replicas=["r2"]),
        "a case never resumed": lambda h: h.add(replace(h.references[0], case="schema")),
        "nothing in flight": lambda h: change(h.calls, 3, began=70, ended=71),
        "nothing cut off": lambda h: change(h.calls, 2, error="", is_cancelled=True),
        "nothing served without Redis": lambda h: change(h.faults, 2, ended=86.5),
        "no write refused": lambda h: h.writes.pop(),
        "no audit": lambda h: h.audits.clear(),
    },
}
ALLOWED = {
    "nothing more": lambda h: None,
    "the old version just after a push": lambda h: serve(h, call(42, 1)),
    "a cancel billed in full": lambda h: (
        serve(h, call(100, length=1, is_cancelled=True)),
        bill(h, 2, 0, 0, 3),
    ),
    "a dead gateway's last second unbilled": lambda h: h.calls.append(call(58.5, gateway="g0")),
    "what it held without Redis unbilled": gateway_dies_without_redis,
    "an unknown name refused without Redis": lambda h: fail(h, 85),
    "a call failed by two deaths": second_replica_dies,
    "an unacknowledged push lost": lambda h: h.add(lost_push(86)),
    "an unacknowledged push kept": unacknowledged_push_lands,
    "not found after a delete": lambda h: (
        h.add(write(100, "delete")),
        h.audits[0].versions.clear(),
        fail(h, 102, "NotFoundError"),
    ),
}


@pytest.mark.parametrize(("rule", "how"), [(r, how) for r in DOCTORED for how in DOCTORED[r]])
def test_a_doctored_history_breaks_just_its_rule(rule, how):
    DOCTORED[rule][how](history := sound())
    assert rules_broken(history) == {rule}


@pytest.mark.parametrize("how", ALLOWED)
def test_what_is_not_promised_is_allowed(how):
    ALLOWED[how](history := sound())
    assert check(history) == []


def test_every_rule_is_shown_to_fail():
    assert set(DOCTORED) == {rule.__name__ for rule in RULES}


def test_a_saved_history_reads_back(tmp_path):
    fail(history := sound(), 100, ended=math.inf)
    history.save(tmp_path / "history.jsonl")
    assert History.load(tmp_path / "history.jsonl") == history
