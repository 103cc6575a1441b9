"""Releases and records from the command line, and what they refuse."""

import json
import math
import time
from datetime import UTC, datetime, timedelta

import pytest

import lorafleet
from tests import models

pytestmark = pytest.mark.slow

PROMPT = [9, 8, 7]


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for seed, name in enumerate(["first", "second"], start=700):
        models.make_adapter(base, folder / name, seed)
    (folder / "broken").mkdir()
    (folder / "broken/adapter_model.safetensors").write_bytes(b"not tensors")
    return folder


@pytest.fixture(scope="module")
def cli(fleet, folder):
    """As the tenant `shop`, which has pushed the folder. Gives what is printed, as JSON."""

    def cli(*arguments, status=0):
        done = fleet.cli(*arguments, "--json", key=cli.key)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    cli.key = fleet.key
    cli("tenants", "create", "shop", "--adapters", 2)
    cli.key = cli("keys", "create", "--tenant", "shop")["secret"]
    cli("push-all", folder, "--no-promote", status=1)
    return cli


@pytest.fixture
def shop(fleet, cli):
    with fleet.client(api_key=cli.key) as client:
        yield client


def answering(client, name):
    return client.model(name).complete(PROMPT, max_tokens=1).model


def test_a_release_from_the_command_line(cli, shop, folder, base, tmp_path):
    assert {a.name: a.current for a in shop.adapters()} == {"first": None, "second": None}
    with pytest.raises(lorafleet.NotFoundError, match="No version of first has been promoted"):
        answering(shop, "first")
    assert cli("promote", "first@1")["weights"] == {"1": 1}
    assert cli("push", "first", folder / "second", "--no-promote")["number"] == 2
    assert cli("split", "first@canary", "1=1", "2=3")["weights"] == {"1": 0.25, "2": 0.75}
    assert answering(shop, "first") == "first@1"
    assert {answering(shop, "first@canary") for _ in range(60)} == {"first@1", "first@2"}
    with pytest.raises(lorafleet.InvalidRequestError, match="is split between"):
        shop.model("first@canary").pull(folder / "out")

    assert shop.model("first").prune(keep_last=0) == []
    shop.model("first@canary").delete()
    assert shop.model("first").prune(keep_last=0) == []  # 2 is the newest
    shop.model("first").push(models.make_adapter(base, tmp_path, seed=702), promote=False)
    before = shop.tenant().get().stored_bytes
    assert [version.number for version in shop.model("first").prune(0, dry_run=True)] == [2]
    assert answering(shop, "first@2") == "first@2"
    assert [version["number"] for version in cli("prune", "first", "--keep-last", 0)] == [2]
    with pytest.raises(lorafleet.NotFoundError, match="no version or alias 2"):
        answering(shop, "first@2")
    # `second` has the same files, so they are still the tenant's.
    assert (shop.tenant().get().stored_bytes, answering(shop, "second@1")) == (before, "second@1")


def test_quotas_on_what_is_stored(client, shop, adapter):
    with pytest.raises(lorafleet.QuotaExceededError) as refusal:
        shop.model("third").push(adapter)
    assert (refusal.value.quota, refusal.value.retry_after) == ("adapters", None)

    stored = shop.tenant().get().stored_bytes
    client.tenant("shop").update(quotas={"adapters": None, "stored_bytes": stored + 1000})
    with pytest.raises(lorafleet.QuotaExceededError, match="`stored_bytes`"):
        shop.model("third").push(adapter)
    assert "`stored_bytes`" in shop.model("third").last_push().error
    assert (shop.tenant().get().adapters, shop.tenant().get().stored_bytes) == (2, stored)


def test_a_reply_accounts_for_its_time(client, base, tmp_path):
    version = client.model("timed").push(models.make_adapter(base, tmp_path, seed=710))
    start = time.monotonic()
    cold = client.model("timed").complete(PROMPT, max_tokens=20, ignore_eos=True)
    elapsed = time.monotonic() - start
    assert (cold.model, cold.served.digest, cold.served.tier) == (
        "timed@1",
        version.digest,
        "store",
    )
    stages = vars(cold.served.timings).values()
    assert min(stages) > 0
    assert sum(stages) < elapsed
    plain = client.model("tiny").complete(PROMPT, max_tokens=1).served.timings
    assert plain.prefill_seconds > 0 == plain.fetch_seconds == plain.load_seconds


def test_many_answers_mixes_and_bases_are_billed_as_their_replies_say(fleet, adapter):
    options = {"max_tokens": 5, "ignore_eos": True}
    with fleet.new_tenant("counted") as tenant:
        tenant.model("a").push(adapter)
        answers = tenant.model("a").complete_many([PROMPT, [1, 2]], n=3, **options)
        assert sum(answer.usage.prompt_tokens for answer in answers) == 5
        mix = tenant.model("tiny").complete(PROMPT, adapters=[{"name": "a", "scale": 2}], **options)
        tenant.model("tiny").complete(PROMPT, max_tokens=0, echo=True)
        with pytest.raises(lorafleet.ContextLengthError):
            tenant.model("a").complete(PROMPT, max_tokens=10**6)
        rows = list(tenant.usage())
        assert list(tenant.usage(start=datetime.now(UTC) + timedelta(hours=1))) == []
    assert {
        (row.adapter, row.version): (row.requests, row.prompt_tokens, row.output_tokens)
        for row in rows
    } == {("a", 1): (1, 5, 30), (mix.model, 0): (1, 3, 5), ("", 0): (1, 3, 0)}


def test_refusals_name_their_cause(client, cli):
    support, shop = client.model("support"), client.tenant("shop")
    invalid, absent = lorafleet.InvalidRequestError, lorafleet.NotFoundError
    for call, error, cause in [
        (lambda: support.promote(99), absent, "no version or alias 99"),
        (lambda: support.split({1: 0}), invalid, "at least one more than 0"),
        (lambda: support.split({1: math.nan}), invalid, "weight of 0 or more"),
        (lambda: support.split({1: 2, 2: -1}), invalid, "weight of 0 or more"),
        (support.rollback, invalid, "no earlier version"),
        (lambda: support.rollback(99), lorafleet.AliasMovedError, "has moved"),
        (lambda: support.rollback({}), invalid, "at least one more than 0"),
        (support.prune, invalid, "keep_last"),
        (lambda: support.prune(keep_last=-1), invalid, "0 or more"),
        (lambda: client.model("support@7").promote(1), invalid, "alias"),
        (client.model("support@nothing").rollback, absent, "points at no version"),
        (shop.create, lorafleet.AlreadyExistsError, "already a tenant shop"),
        (client.tenant("a:b").create, invalid, "tenant's name"),
        (client.tenant("nobody").create_key, absent, "no tenant nobody"),
        (lambda: list(client.usage("nobody")), absent, "no tenant nobody"),
        (client.tenant("default").suspend, invalid, "operator's keys"),
        (lambda: shop.update(quotas={"adapters": -1}), invalid, "adapters"),
        (lambda: shop.update(weight=math.nan), invalid, "weight"),
        (lambda: client.tenant().create_key(["admin"]), invalid, "name the tenant `default`"),
        (lambda: client.tenant().update(weight=2), invalid, "needs a tenant's name"),
        (client.tenant().delete, invalid, "needs a tenant's name"),
        (lambda: shop.create_key(["admin"], adapter="a"), invalid, "cannot be limited"),
        (lambda: shop.create_key(expires=timedelta(-1)), invalid, "expired already"),
        (lambda: shop.create_key(label="x" * 129), invalid, "label"),
        (lambda: shop.revoke_key("admin"), absent, "no key with the id"),
    ]:
        with pytest.raises(error, match=cause):
            call()
