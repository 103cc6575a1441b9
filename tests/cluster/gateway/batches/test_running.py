"""Jobs through whole gateways, before scripted replicas."""

import asyncio
import json
import secrets
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial, reduce
from itertools import groupby
from operator import getitem
from unittest.mock import AsyncMock, Mock

import pytest
import redis

from lorafleet.errors import InvalidRequestError, NotFoundError, QuotaExceededError
from lorafleet_cluster.gateway.batches import answering, chunk_run, runner, sorting
from lorafleet_cluster.gateway.management import batches as verbs
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.backup.snapshot import take_snapshot
from lorafleet_store.batches import jobs
from lorafleet_store.batches.files import FILES, Files
from lorafleet_store.blobs.disk import FreeSpaceError
from lorafleet_store.blobs.garbage_collection import REFERENCES, BlobLeases
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.aliases import Aliases
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import iter_pages
from lorafleet_store.inventory import take_inventory
from lorafleet_store.names import Reference
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Quotas, Tenants
from tests.catalog import ACTOR, add_tenant, add_version
from tests.cluster.gateway.scripted import KEY, running_gateway, until

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 16}


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(runner, "POLL_S", 0.05)
    monkeypatch.setattr(chunk_run, "TICK_S", 0.05)
    monkeypatch.setattr(answering, "RETRY_S", 0.01)
    monkeypatch.setattr(jobs, "LEASE_S", 1)
    monkeypatch.setattr(sorting, "CHUNK_ROWS", 16)


def row(custom_id, model="b", prompt="hi", **body):
    body = {"model": model, "prompt": prompt, "max_tokens": 4} | body
    return {"custom_id": str(custom_id), "method": "POST", "url": "/v1/completions", "body": body}


class User:
    """Calls the verbs with one key."""

    def __init__(self, gateway, key):
        self.gateway, self.key = gateway, key

    async def call(self, verb, *arguments, **named):
        context = self.gateway.parts.services.management
        caller = await verb.authenticate(context, f"Bearer {self.key}")
        result = verb(context, caller, *arguments, **named)
        return [each async for each in result] if hasattr(result, "__aiter__") else await result

    async def upload(self, rows):
        async def chunks():
            for each in rows:
                yield each if isinstance(each, bytes) else json.dumps(each).encode() + b"\n"

        return await self.call(verbs.upload_file, "rows.jsonl", chunks())

    async def submit(self, rows):
        return await self.call(verbs.create_batch, (await self.upload(rows)).id)

    async def wait(self, job, condition=lambda job: job.end_time):
        async with asyncio.timeout(60):
            while not condition(job := await self.call(verbs.get_batch, job.id)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return job

    async def lines(self, file_id):
        content = b"".join(await self.call(verbs.download_file, file_id)) if file_id else b""
        return list(map(json.loads, content.splitlines()))

    async def results(self, job):
        job = await self.wait(job)
        return job, await self.lines(job.output_file_id), await self.lines(job.error_file_id)


async def new_key(store, tenant="t", scopes=("infer",), **fields):
    await add_tenant(store, tenant)
    grant = Grant(tenant=tenant, scopes=frozenset(scopes), **fields)
    return await ApiKeys(store).create(grant, ACTOR)


@pytest.fixture
def connect(store, tmp_path):
    """Starts a gateway. Leaving the block ends it as a kill would."""

    @asynccontextmanager
    async def connect(key=None):
        async with running_gateway(store, tmp_path, places=4) as gateway:
            yield User(gateway, key or await new_key(store))

    return connect


@pytest.fixture
async def user(connect):
    async with connect() as user:
        yield user


async def push(store, name):
    digest = secrets.token_hex(32)
    await BlobLeases(store).reserve("t", [digest])
    return await add_version(store, name, digest, blobs={digest: 100})


async def set_tenant(store, user, **changes):
    await Tenants(store).update("t", lambda tenant: tenant.model_copy(update=changes), ACTOR)
    user.gateway.parts.services.management.auth.invalidate()


async def assert_exact(store, job, answers, errors, num_rows):
    """Each row has one result, and the ledger has what the answers say, marked as batch."""
    assert sorted(int(each["custom_id"]) for each in answers + errors) == list(range(num_rows))
    assert (job.completed_rows, job.failed_rows) == (len(answers), len(errors))
    expected, billed = Counter(), Counter()
    for each in answers:
        body = each["response"]["body"]
        expected[body["model"], "requests"] += 1
        expected[body["model"], "prompt_tokens"] += body["usage"]["prompt_tokens"]
        expected[body["model"], "output_tokens"] += body["usage"]["completion_tokens"]
    async for key, counts in iter_pages(partial(UsageArchive(store, None).page, None, None, None)):
        model = f"{key.adapter}@{key.version}" if key.adapter else key.base
        assert key.is_batch
        billed.update({(model, name): count for name, count in counts.items()})
    assert billed == expected
    assert job.output_tokens == sum(n for (_, name), n in billed.items() if name == "output_tokens")


async def test_rows_run_as_background_work_by_adapter_and_prefix_and_are_billed_once(store, user):
    names = {(await push(store, name)).content.digest: name for name in "xyz"}
    rows = [row(n, "xyz"[n % 3], "pq"[n % 2] * 40 + str(n)) for n in range(90)]
    job, answers, errors = await user.results(await user.submit(rows))
    await user.gateway.parts.meter.flush()

    assert (job.status, errors) == ("completed", [])
    assert {each["response"]["body"]["choices"][0]["text"] for each in answers} == {"abcd"}
    await assert_exact(store, job, answers, errors, 90)
    sent = [request for _, request in user.gateway.replicas.attempts]
    assert all(request.is_background for request in sent)
    runs = [group for group, _ in groupby((names[r.digest], r.prompt[0]) for r in sent)]
    assert len(set(runs)) == 6
    assert len(runs) < 20  # 90 in the file's order


async def test_a_bad_row_fails_alone_and_names_its_line(store, user):
    good = json.dumps(row("good")).encode()
    lines = [
        b"\xef\xbb\xbf" + good + b"\r\n\r\n",
        b'{"custom_id": "cut\n',
        row("good"),
        row("unknown", model="nobody"),
        row("hot", temperature=-1),
        row("streams", stream=True),
        row("route") | {"url": "/v1/embeddings"},
        good.replace(b"good", b"caf\xe9") + b"\n",
        good.replace(b"good", b"last"),
    ]
    job, answers, errors = await user.results(await user.submit(lines))

    assert job.status == "completed"
    assert {each["custom_id"] for each in answers} == {"good", "last"}
    found = {each["error"]["line"]: each for each in errors}
    causes = [
        "not valid JSON",
        "Line 1 has this",
        "nobody",
        "temperature",
        "stream",
        "embed",
        "UTF",
    ]
    assert sorted(found) == list(range(3, 10))
    for line, cause in enumerate(causes, 3):
        assert cause in found[line]["error"]["message"]
    assert found[5]["response"]["status_code"] == 404
    assert found[6]["response"]["body"]["error"]["param"] == "temperature"


async def test_versions_are_fixed_at_creation_and_outlive_their_deletion(store, user):
    first = await push(store, "x")
    user.gateway.replicas.go.clear()
    file = await user.upload([row(n, "x") for n in range(40)] + [row(40, "later")])
    job = await user.call(verbs.create_batch, file.id)
    await push(store, "x")
    await push(store, "later")
    await Versions(store).delete_adapter("t", "x", ACTOR)
    await user.call(verbs.delete_file, file.id)
    assert await store.hget(REFERENCES, f"t/{first.content.digest}") == "1"
    user.gateway.replicas.go.set()

    job, answers, errors = await user.results(job)
    assert {each["response"]["body"]["model"] for each in answers} == {"x@1"}
    assert [each["custom_id"] for each in errors] == ["40"]
    assert not await store.hexists(REFERENCES, f"t/{first.content.digest}")


async def test_a_job_outlives_its_gateway(store, connect):
    async with connect() as first:
        job = await first.submit([row(n) for n in range(400)])
        await until(lambda: len(first.gateway.replicas.attempts) > 100)
        first.gateway.replicas.go.clear()
        await first.wait(job, lambda job: job.completed_rows)
    async with connect(first.key) as second:
        await assert_exact(store, *await second.results(job), 400)
        assert 0 < len(second.gateway.replicas.attempts) < 400


async def test_gateways_that_run_the_same_rows_count_each_once(store, connect, monkeypatch):
    monkeypatch.setattr(jobs, "LEASE_S", 0)  # so each claims what the other is doing
    async with connect() as first, connect(first.key) as second:
        both = (first.gateway.replicas, second.gateway.replicas)
        for replicas in both:
            replicas.go.clear()
        job = await first.submit([row(n) for n in range(16)])
        await until(lambda: all(replicas.attempts for replicas in both))
        for replicas in both:
            replicas.go.set()
        await assert_exact(store, *await first.results(job), 16)


async def test_a_commit_whose_reply_is_lost_counts_once(store, user, monkeypatch):
    commit, losses = jobs.Batches.commit, [True, False, True]

    async def unreliable(*arguments):
        is_accepted = await commit(*arguments)
        if losses and losses.pop():
            raise redis.ConnectionError
        return is_accepted

    monkeypatch.setattr(jobs.Batches, "commit", unreliable)
    job = await user.submit([row(n) for n in range(80)])
    await assert_exact(store, *await user.results(job), 80)
    assert not losses


async def test_a_stopping_gateway_commits_its_answers_and_frees_its_tasks(store, user, monkeypatch):
    monkeypatch.setattr(jobs, "LEASE_S", 600)
    monkeypatch.setattr(chunk_run, "COMMIT_SHARE_OF_AGE", 1e6)
    user.gateway.replicas.faults = ["hangs"]
    job = await user.submit([row(n) for n in range(10)])
    await user.gateway.scrape_after(9)
    await user.gateway.parts.services.management.batch_runner.close()

    assert (await user.call(verbs.get_batch, job.id)).completed_rows == 9
    assert await jobs.Batches(store).claim(jobs.JobId("t", job.id)) == 1


async def test_rows_outlive_replicas_but_one_that_keeps_killing_them_fails(store, user):
    replicas = user.gateway.replicas
    replicas.unwell = type("Recovered", (set,), {"add": lambda *_: None})()
    replicas.faults = ["dies"] * 3
    job, answers, errors = await user.results(await user.submit([row(0)]))
    await assert_exact(store, job, answers, errors, 1)
    assert answers

    replicas.faults = ["dies at once"] * 100
    _, _, (error,) = await user.results(await user.submit([row(0)]))
    assert error["error"]["code"] == "unavailable"
    assert len(replicas.faults) == 100 - 2 * answering.MAX_FAULTS


@pytest.mark.parametrize("reason", ["cancelled", "expired"])
async def test_a_stopped_job_keeps_its_answers_and_lists_the_rest(store, user, reason):
    job = await user.submit([row(n) for n in range(300)])
    await until(lambda: len(user.gateway.replicas.attempts) > 50)
    user.gateway.replicas.go.clear()
    if reason == "cancelled":
        assert (await user.call(verbs.cancel_batch, job.id)).status == "cancelling"
    else:
        await jobs.Batches(store).expire(datetime.now(UTC) + timedelta(hours=25))

    job, answers, errors = await user.results(job)
    assert (job.status, bool(answers)) == (reason, True)
    assert {each["error"]["code"] for each in errors} == {f"batch_{reason}"}
    await assert_exact(store, job, answers, errors, 300)
    await until(lambda: not user.gateway.replicas.num_running)


async def test_a_suspended_tenants_job_waits(store, user):
    replicas = user.gateway.replicas
    replicas.go.clear()
    job = await user.submit([row(n) for n in range(40)])
    await until(lambda: replicas.num_running)
    await set_tenant(store, user, state="suspended")
    await until(lambda: not replicas.num_running)
    replicas.go.set()
    await set_tenant(store, user, state="active")
    await assert_exact(store, *await user.results(job), 40)


async def test_rows_keep_to_rate_limits_that_are_counted_apart(store, user):
    await set_tenant(store, user, quotas=Quotas(concurrent_requests=2))
    replicas = user.gateway.replicas
    replicas.go.clear()
    job = await user.submit([row(n) for n in range(20)])
    await until(lambda: replicas.num_running == 2)
    async with user.gateway.client(user.key) as client:
        interactive = asyncio.create_task(client.model("b").complete("hi", max_tokens=2))
        await until(lambda: any(not each.is_background for _, each in replicas.attempts))
        assert len(replicas.attempts) == 3
        replicas.go.set()
        assert (await interactive).text == "ab"
    assert (await user.wait(job)).completed_rows == 20


async def test_files_and_answers_count_against_the_storage_quota(store, user):
    await set_tenant(store, user, quotas=Quotas(stored_bytes=60_000))
    with pytest.raises(QuotaExceededError, match="stored_bytes"):
        await user.upload([row(n) for n in range(600)])

    job, answers, errors = await user.results(await user.submit([row(n) for n in range(300)]))
    assert (job.status, bool(answers), bool(errors)) == ("failed", True, True)
    assert "stored_bytes" in job.error
    await assert_exact(store, job, answers, errors, 300)
    await user.call(verbs.delete_file, job.input_file_id)  # whose summary counts too
    files = (await user.call(verbs.list_files)).items
    (usage,) = await Tenants(store).storage_usage(["t"])
    assert usage.stored_bytes == sum(file.size_bytes for file in files)


async def test_a_key_sees_only_its_own_files_and_jobs_unless_it_manages_the_tenant(store, user):
    await push(store, "x")
    job = await user.wait(await user.submit([row(0)]))
    strangers = [{}, {"scopes": ["manage"], "adapter": "x"}, {"tenant": "u", "scopes": ["manage"]}]
    for fields in strangers:
        other = User(user.gateway, await new_key(store, **fields))
        assert not (await other.call(verbs.list_files)).items
        assert not (await other.call(verbs.list_batches)).items
        for verb, name in [(verbs.cancel_batch, job.id), (verbs.download_file, job.output_file_id)]:
            with pytest.raises(NotFoundError):
                await other.call(verb, name)
    manager = User(user.gateway, await new_key(store, scopes=["manage"]))
    assert len(await manager.lines(job.output_file_id)) == 1

    restricted = User(user.gateway, await new_key(store, adapter="x"))
    _, (answer,), (error,) = await restricted.results(
        await restricted.submit([row(0), row(1, "x")])
    )
    assert (answer["custom_id"], error["response"]["status_code"]) == ("1", 403)


@pytest.mark.parametrize("ending", ["time", "the tenant"])
async def test_nothing_of_files_and_jobs_is_left_after(store, user, ending, tmp_path):
    await user.wait(await user.submit([row(0), row(1, "nobody")]))
    user.gateway.replicas.go.clear()
    running = await user.submit([row(n) for n in range(40)])
    await until(lambda: user.gateway.replicas.num_running)
    inventory = await take_inventory(store, BlobStore(str(tmp_path / "blobs")))
    assert inventory.unreferenced.keys().isdisjoint(await store.hkeys(REFERENCES))
    backed_up = [entry.key for entry in (await take_snapshot(store)).entries]
    assert not [key for key in backed_up if "batch" in key or "file" in key or "stored" in key]

    if ending == "time":
        await jobs.Batches(store).expire(datetime.now(UTC) + timedelta(days=2))
        await user.wait(running)
        await jobs.Batches(store).expire(later := datetime.now(UTC) + timedelta(days=31))
        await Files(store).expire(later)
    else:
        await delete_tenant(store, "t", ACTOR)
    await until(lambda: not user.gateway.replicas.num_running)
    assert await store.keys("*batches*") + await store.keys("*files*") == []
    assert not await store.hgetall(REFERENCES)
    assert (await Tenants(store).storage_usage(["t"]))[0].stored_bytes == 0


async def test_a_job_whose_file_is_lost_fails_with_the_cause(store, user, tmp_path):
    file = await user.upload([row(0)])
    (digest,) = await Files(store).parts("t", file.id)
    (tmp_path / "blobs/tenants/t" / digest).unlink()
    job = await user.wait(await user.call(verbs.create_batch, file.id))
    assert job.status == "failed"
    assert "missing from the store" in job.error
    with pytest.raises(InvalidRequestError, match="completion_window"):
        await user.call(verbs.create_batch, file.id, completion_window="8d")


def dispatcher_of(gateway):
    return gateway.parts.services.inference._pipeline.dispatcher


async def test_a_job_fills_no_queue_and_is_in_no_figure_of_latency(store, tmp_path):
    async with running_gateway(store, tmp_path, gateway={"max_queued": 1}, places=1) as gateway:
        user, dispatcher = User(gateway, KEY), dispatcher_of(gateway)
        gateway.replicas.go.clear()
        job = await user.submit([row(number) for number in range(30)])
        await until(lambda: dispatcher.queued(is_background=True))
        async with gateway.client() as client:
            chat = asyncio.create_task(client.model("b").complete("Hi", max_tokens=2))
            await until(lambda: not all(r.is_background for _, r in gateway.replicas.attempts))
            gateway.replicas.go.set()
            await chat
        await user.wait(job)
        scrape = await gateway.scrape_after(31)
    assert scrape.total("background_requests_total", outcome="ok") == 30
    for name in ("requests_total", "request_seconds_count", "first_token_seconds_count"):
        assert scrape.total(name) == 1


async def test_a_job_wakes_a_pool_at_zero_and_reports_no_load(store, tmp_path):
    async with running_gateway(store, tmp_path, {"min_replicas": 0, "max_replicas": 2}) as gateway:
        user, replicas, calls = User(gateway, KEY), gateway.replicas, []
        names, replicas.names, replicas.notify = (
            replicas.names,
            [],
            lambda *call: calls.append(call),
        )
        await until(lambda: not dispatcher_of(gateway).views["p"].replicas)
        job = await user.submit([row(number) for number in range(5)])
        await until(lambda: calls)
        replicas.names = names
        await user.wait(job)
    assert {(method, load.requests) for method, _, _, load in calls} == {("report_queue", 0)}
    assert len(replicas.attempts) == 5


async def test_mixes_and_split_aliases_keep_the_versions_that_they_had(store, user):
    for name in "xxy":
        await push(store, name)
    await Aliases(store).set("t", Reference("x", "canary"), {1: 0.5, 2: 0.5}, ACTOR)
    x, y = {"name": "x@2"}, {"name": "y", "scale": 0.5}
    mixes = [("b", [{"name": "y"}]), ("", [y, x]), ("y", [x]), ("", [{"name": "x@canary"}])]
    rows = [row(n, model, adapters=adapters) for n, (model, adapters) in enumerate(mixes)]
    user.gateway.replicas.go.clear()
    job = await user.submit(rows + [row(n, "x@canary") for n in range(4, 64)])
    for name in "xy":
        await Versions(store).delete_adapter("t", name, ACTOR)
    user.gateway.replicas.go.set()

    _, answers, errors = await user.results(job)
    assert errors == []
    models = {int(each["custom_id"]): each["response"]["body"]["model"] for each in answers}
    assert models[0] == "y@1"
    assert all("x@2" in models[n] and "y@1" in models[n] for n in (1, 2))
    assert {models[n] for n in range(3, 64)} == {"x@1", "x@2"}


async def test_a_job_that_is_cancelled_before_it_is_sorted_lists_its_rows(store, user, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jobs.Batches, "claim", AsyncMock(return_value=None))
        job = await user.submit([row(n) for n in range(40)])
        await user.call(verbs.cancel_batch, job.id)
    job, answers, errors = await user.results(job)
    assert (job.status, user.gateway.replicas.attempts) == ("cancelled", [])
    await assert_exact(store, job, answers, errors, 40)


async def test_a_job_that_finds_no_room_to_be_sorted_says_so_once_it_stops(user, monkeypatch):
    monkeypatch.setattr(sorting, "check_free_space", refusing := Mock(side_effect=FreeSpaceError))
    job = await user.submit([row(0)])
    await until(lambda: refusing.called)
    await user.call(verbs.cancel_batch, job.id)
    job = await user.wait(job)
    assert job.status == "failed"
    assert "no room on disk" in job.error


async def test_a_job_waits_while_its_answers_cannot_be_stored(store, user, monkeypatch):
    with monkeypatch.context() as patch:
        refusing = AsyncMock(side_effect=redis.OutOfMemoryError)
        patch.setattr(jobs.Batches, "commit", refusing)
        job = await user.submit([row(n) for n in range(320)])
        await until(lambda: refusing.call_count > 60)
        assert len(user.gateway.replicas.attempts) <= 160  # whose answers are all in memory
    await assert_exact(store, *await user.results(job), 320)


async def test_a_tenant_past_its_storage_quota_starts_no_job(store, user):
    await set_tenant(store, user, quotas=Quotas(stored_bytes=3000))
    file = await user.upload([row(n) for n in range(16)])
    job = await user.wait(await user.call(verbs.create_batch, file.id))
    with pytest.raises(QuotaExceededError, match="stored_bytes"):
        await user.call(verbs.create_batch, file.id)
    await user.call(verbs.delete_file, job.output_file_id)
    await user.call(verbs.create_batch, file.id)


async def test_jobs_that_wait_for_their_rate_limits_hold_up_no_other_tenant(
    store, user, monkeypatch
):
    monkeypatch.setattr(runner, "MAX_WAITING", 2)
    await set_tenant(store, user, quotas=Quotas(requests_per_minute=1))
    for _ in range(2):
        await user.wait(await user.submit([row(n) for n in range(16)]), lambda job: job.start_time)
    other = User(user.gateway, await new_key(store, "u"))
    assert (await other.wait(await other.submit([row(0)]))).completed_rows == 1


async def test_tenants_take_turns_to_sort(store, user, monkeypatch):
    sort, go, order = sorting.RowSorter.sort, asyncio.Event(), []

    async def slow(sorter, batch):
        order.append(batch.tenant)
        await go.wait()
        await sort(sorter, batch)

    monkeypatch.setattr(sorting.RowSorter, "sort", slow)
    for _ in range(3):
        await user.submit([row(0)])
    other = User(user.gateway, await new_key(store, "u"))
    job = await other.submit([row(0)])
    await until(lambda: len(order) == 2)
    go.set()
    await other.wait(job)
    assert order[:2] == ["t", "u"]


async def test_a_row_whose_call_is_cancelled_from_below_is_run_again(store, user, monkeypatch):
    attempt, faults = answering.RowAnswerer._attempt, [asyncio.CancelledError]

    async def unreliable(*arguments):
        if faults:
            raise faults.pop()
        return await attempt(*arguments)

    monkeypatch.setattr(answering.RowAnswerer, "_attempt", unreliable)
    await assert_exact(store, *await user.results(await user.submit([row(0), row(1)])), 2)


async def test_rows_that_are_paused_for_their_tenants_debt_hold_up_no_other_tenant(store, user):
    await set_tenant(store, user, quotas=Quotas(tokens_per_minute=200))
    replicas = user.gateway.replicas
    replicas.faults = ["hangs"]  # the oldest answer, which alone may run
    await user.submit([row(n, max_tokens=90_000) for n in range(64)])
    await until(lambda: len(replicas.attempts) > 1 and replicas.num_running == 1)
    other = User(user.gateway, await new_key(store, "u"))
    assert (await other.wait(await other.submit([row(0)]))).completed_rows == 1


async def test_what_redis_holds_of_a_file_does_not_grow_with_it(store, user):
    file = await user.upload([row(n, model=f"{n:0500}") for n in range(1000)])
    assert await store.memory_usage(FILES.key("t", file.id), samples=0) < 5000


@pytest.mark.parametrize(
    ("url", "body", "text_at"),
    [
        ("/v1/chat/completions", CHAT, ["choices", 0, "message", "content"]),
        ("/v1/messages", CHAT, ["content", 0, "text"]),
        (
            "/v1/responses",
            {"input": "hi", "max_output_tokens": 16},
            ["output", 0, "content", 0, "text"],
        ),
    ],
)
async def test_each_route_answers_and_refuses_in_its_own_form(store, tmp_path, url, body, text_at):
    bodies = [body | {"model": model} for model in ("b", "nobody")]
    rows = [{"custom_id": each["model"], "url": url, "body": each} for each in bodies]
    async with running_gateway(store, tmp_path, template="{{ messages[0].content }}") as gateway:
        user = User(gateway, KEY)
        job, (answer,), (error,) = await user.results(await user.submit(rows))
        async with gateway.http() as http:
            reply, refusal = [(await http.post(url, json=each)).json() for each in bodies]
    assert reduce(getitem, text_at, answer["response"]["body"]) == "abcdefghijklmnop"
    assert answer["response"]["body"]["usage"] == reply["usage"]
    assert error["response"]["body"]["error"]["type"] == refusal["error"]["type"]
    assert job.output_tokens == 16
