import pytest
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from grpc import StatusCode

import lorafleet
from lorafleet import _transport

DOWN = (StatusCode.UNAVAILABLE, "UNAVAILABLE", "restarting")
SAFE = {
    "get": lambda c: c.model("a").get(),
    "tenants": lambda c: c.tenants(),
    "update": lambda c: c.tenant("t").update(weight=2),
    "promote": lambda c: c.model("a").promote(1),
    "dry run": lambda c: c.model("a").prune(1, dry_run=True),
    "retain": lambda c: c.model("a").retain(1),
    "chat": lambda c: c.model("a").chat("Hi"),
    "stream": lambda c: c.model("a").stream_chat("Hi"),
}
UNSAFE = {
    "rollback": lambda c: c.model("a").rollback(),
    "delete": lambda c: c.model("a").delete(),
    "delete alias": lambda c: c.model("a@b").delete(),
    "delete version": lambda c: c.model("a@1").delete(),
    "prune": lambda c: c.model("a").prune(1),
    "push": lambda c: c.model("a").push("hf://a/b"),
    "merge": lambda c: c.model("a").merge([{"name": "b", "scale": 1}]),
    "create tenant": lambda c: c.tenant("t").create(),
    "delete tenant": lambda c: c.tenant("t").delete(),
    "create key": lambda c: c.tenant().create_key(),
    "revoke key": lambda c: c.tenant().revoke_key("k"),
}


def over_quota(seconds):
    info = ErrorInfo(reason="QUOTA_EXCEEDED", metadata={"quota": "adapters", "param": "name"})
    retry = (
        []
        if seconds is None
        else [RetryInfo(retry_delay={"nanos": int(seconds % 1 * 1e9), "seconds": int(seconds)})]
    )
    return (StatusCode.RESOURCE_EXHAUSTED, None, "too many", info, *retry)


@pytest.mark.parametrize("name", SAFE)
async def test_a_safe_call_is_retried(scripted, ask, name):
    scripted.refusal, scripted.refuses = DOWN, lambda _: len(scripted.requests) < 3
    await ask(SAFE[name])
    assert len(scripted.requests) == 3


@pytest.mark.parametrize("name", UNSAFE)
async def test_an_unsafe_call_is_sent_once(scripted, ask, name):
    scripted.refusal = DOWN
    with pytest.raises(lorafleet.UnavailableError):
        await ask(UNSAFE[name])
    assert len(scripted.requests) == 1


@pytest.mark.parametrize("retries", [0, 3])
async def test_retries_run_out(scripted, ask, retries):
    scripted.refusal = DOWN
    with pytest.raises(lorafleet.UnavailableError, match="restarting"):
        await ask(SAFE["stream"], max_retries=retries)
    assert len(scripted.requests) == 1 + retries


async def test_a_stream_is_not_retried_after_its_first_part(scripted, ask):
    scripted.parts.pop()
    with pytest.raises(lorafleet.UnavailableError):
        await ask(SAFE["stream"])
    assert len(scripted.requests) == 1


async def test_a_short_wait_for_a_quota_is_waited_out(scripted, ask):
    scripted.refusal, scripted.refuses = over_quota(0.01), lambda _: len(scripted.requests) < 2
    assert (await ask(SAFE["chat"])).text == "!"


@pytest.mark.parametrize(("seconds", "allowed"), [(None, 30), (10.5, 30), (9, 8)])
async def test_any_other_quota_is_raised_with_its_details(scripted, ask, seconds, allowed):
    scripted.refusal = over_quota(seconds)
    with pytest.raises(lorafleet.QuotaExceededError) as caught:
        await ask(SAFE["chat"], timeout=allowed)
    error = caught.value
    assert (error.quota, error.param, error.retry_after) == ("adapters", "name", seconds)
    assert len(scripted.requests) == 1


def test_pauses_grow_with_jitter_inside_one_deadline(monkeypatch):
    monkeypatch.setattr(_transport, "FIRST_BACKOFF", 1)
    monkeypatch.setattr(_transport, "time", clock := type("Clock", (), {"monotonic": lambda: 0}))
    down, attempts = lorafleet.UnavailableError(), _transport.Attempts(10, retries=5)
    assert len({_transport.Attempts(10, 1).pause_after(down) for _ in range(5)}) > 1
    assert 0.5 <= attempts.pause_after(down) <= 1 <= attempts.pause_after(down) <= 2
    clock.monotonic = lambda: 8
    assert attempts.seconds_left() == 2
    with pytest.raises(lorafleet.UnavailableError):
        attempts.pause_after(down)
