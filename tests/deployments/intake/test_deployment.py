"""A gateway's pushes and pulls through a real intake, in one process, when things go wrong."""

import asyncio
import gc
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import numpy as np
import pytest
import redis
from safetensors.numpy import save_file

from lorafleet import errors
from lorafleet._files import Upload
from lorafleet.v1.adapters_pb2 import PushHeader
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.api.grpc.convert import request_fields
from lorafleet_cluster.gateway.management import upload
from lorafleet_cluster.gateway.management.pull import AdapterPuller
from lorafleet_cluster.gateway.management.push import AdapterPusher
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_deployments.config import BaseSource, Storage
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake import deployment, jobs
from lorafleet_deployments.intake.base_files import BaseFileCache
from lorafleet_deployments.intake.deployment import Intake
from lorafleet_deployments.intake.jobs import run_job
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.audit import AuditLog
from lorafleet_store.blobs.garbage_collection import GRACE_S
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.store import BASES
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota
from lorafleet_store.records import PushOptions
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Quotas, Tenants
from lorafleet_store.tensors.merge import MergeRecipe
from tests.catalog import ACTOR, staged
from tests.cluster.gateway.scripted import until
from tests.disk import ROOM_BYTES, SmallDisk, full_disk
from tests.hub import commit_of, point_clients_at, serve_hub
from tests.stored import World

pytestmark = pytest.mark.slow

WEIGHT = 7
ONE_FILE = PushRequest(name="a", files=[{"path": "adapter.gguf", "size_bytes": 2 * ROOM_BYTES}])


class Method:
    """As Serve gives it: the work goes on unless its response is cancelled."""

    def __init__(self, work):
        self.work, self.calls = work, []

    def remote(self, *arguments):
        self.calls.append(asyncio.create_task(self.work(*arguments)))
        return Response(self.calls[-1])


class Response:
    def __init__(self, task):
        self.task, self.cancel = task, task.cancel

    def __await__(self):
        return asyncio.shield(self.task).__await__()


class Gateway(World):
    async def start(self, base, storage, adapter):
        self.adapter, self.catalog, self.warmed = adapter, Catalog(self.store), []
        text = base.text.model_copy(update={"tokenizer": await self.put(BASES, "{}")})
        await self.catalog.pin(base.model_copy(update={"text": text}))
        self.grant = Grant(tenant="t", scopes={"manage"})
        await ApiKeys(self.store).create(self.grant, ACTOR)

        self.real_intake = object.__new__(Intake)
        with patch("lorafleet_deployments.runtime.identity.replica_id", str):
            await self.real_intake.__init__(storage, [])
        methods = ("can_take", "push", "merge", "export")
        self.intake = SimpleNamespace(**{m: Method(getattr(self.real_intake, m)) for m in methods})
        sources, monitor = (
            [BaseSource(model=base.id)],
            RedisMonitor(AuditLog(self.store), outage_s=0),
        )
        resolver = ModelResolver(sources, self.catalog, Tenants(self.store), monitor)
        self.sources = resolver.sources
        journal = AuditJournal(self.store, self.blobs)
        shared = (self.blobs, self.blob_leases, self.intake)
        self.pushes = AdapterPusher(self.store, resolver, self, journal, *shared)
        self.pulls = AdapterPuller(resolver, *shared)

    def caller(self):
        """It is never withdrawn, as when the news comes too late."""
        return Caller(self.grant, nullcontext, WEIGHT)

    async def warm_before_alias_move(self, tenant, alias, new):
        self.warmed += new

    async def pinned_versions(self, tenant, name):
        return set()

    async def upload(self, name="a", source=None, **options):
        upload = Upload(name, source or self.adapter, None, None, options=PushHeader(**options))
        first, *rest = upload.messages()
        request, chunks = PushRequest(**request_fields(first.header)), [each.chunk for each in rest]
        return await self.pushes.push(self.caller(), request, stream(chunks))

    async def merge(self, name, parts):
        return await self.pushes.merge(
            self.caller(), name, parts, MergeRecipe(), True, PushOptions()
        )

    def move_to_another_node(self):
        self.intake.can_take.work = AsyncMock(return_value=False)

    def while_in_intake(self, event):
        """In place of its work, which these tests have no need of."""

        async def push(to, source):
            await event()
            stored = await self.stage("aaa")
            return staged(stored.content.digest, stored.blobs, base=to.base.id)

        self.intake.push.work = push

    async def change_tenant(self, **fields):
        await Tenants(self.store).update("t", lambda old: old.model_copy(update=fields), ACTOR)

    async def uploads_after_a_grace(self):
        await self.collector.find_leftovers()
        await self.left_after(GRACE_S)
        return list(self.root.glob("uploads/*/*"))


async def stream(messages, then=None):
    for message in messages:
        yield message
    if then:
        await then.wait()


@pytest.fixture
async def gateway(store, redis_url, job, save_adapter, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    gateway = await Gateway.new(store, tmp_path)
    storage = Storage(redis_url, str(gateway.root), {}, tmp_path / "cache")
    await gateway.start(job.base, storage, save_adapter(tmp_path / "adapter"))
    yield gateway
    gateway.real_intake._renewing.cancel()
    gateway.real_intake._fork_server.close()
    assert list((tmp_path / "scratch").iterdir()) == []


async def test_a_push_is_kept_for_intake_and_collected_if_intake_dies(gateway, caplog):
    async def die():
        has_begun.set()
        await may_die.wait()
        raise errors.UnavailableError("Intake died.")

    has_begun, may_die = asyncio.Event(), asyncio.Event()
    gateway.move_to_another_node()
    gateway.while_in_intake(die)
    caller = asyncio.create_task(gateway.upload())
    await has_begun.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert len(await gateway.uploads_after_a_grace()) == 2

    may_die.set()
    await asyncio.wait(gateway.pushes._tracker._running)
    assert await gateway.uploads_after_a_grace() == []
    assert (await gateway.catalog.pushes.last("t", "a")).error == "Intake died."
    del caller
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        AsyncMock(return_value=False),
        AsyncMock(side_effect=OSError),
        lambda _: asyncio.Event().wait(),
    ],
    ids=["is on another node", "is down", "is silent"],
)
async def test_the_files_go_by_the_store_only_if_intake(gateway, monkeypatch, answer):
    def stored():
        return {file.name: digest_of(file) for file in gateway.root.glob("tenants/t/*")}

    monkeypatch.setattr(upload, "ANSWER_WAIT_S", 60)
    monkeypatch.setattr(gateway.blobs, "adopt", puts := AsyncMock(wraps=gateway.blobs.adopt))
    version = await gateway.upload()
    whole = {digest: digest for digest in version.blobs}
    assert (puts.call_count, stored()) == (0, whole)

    shutil.rmtree(gateway.root / "tenants")
    monkeypatch.setattr(upload, "ANSWER_WAIT_S", 0.01)
    gateway.intake.can_take.work = answer
    assert await gateway.upload() == version
    assert (puts.call_count, stored()) == (2, whole)
    assert list(gateway.root.glob("uploads/*/*")) == []


async def test_an_intake_that_has_moved_since_it_answered(gateway, tmp_path):
    async def push_elsewhere(to, source):
        source.folder.rename(tmp_path / "out of sight")
        assert not await gateway.real_intake.can_take(source.folder)
        await gateway.real_intake.push(to, source)

    gateway.intake.push.work = push_elsewhere
    with pytest.raises(errors.UnavailableError, match="Push it again"):
        await gateway.upload()


async def test_a_member_that_is_named_as_its_archive_has_its_own_digest(gateway, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "tar", gateway.adapter)
    (tmp_path / "packed").mkdir()
    source = shutil.move(archive, tmp_path / "packed" / "adapter_model.safetensors")
    version = await gateway.upload(source=source)
    assert version.origin.files == {
        file.name: digest_of(file) for file in gateway.adapter.iterdir()
    }


@pytest.mark.parametrize("from_memory", [False, True])
async def test_only_what_will_be_stored_is_written_back(gateway, monkeypatch, from_memory):
    @contextmanager
    def noting(files):
        yield
        listed.update(map(digest_of, files()))

    listed = set()
    monkeypatch.setattr(deployment, "writing_back", noting)
    version = await gateway.upload(from_memory=from_memory)
    assert listed == version.blobs.keys()


async def test_an_export_is_kept_while_it_is_read_and_no_longer(gateway):
    async def export_and_die(*arguments):
        await gateway.real_intake.export(*arguments)
        raise errors.UnavailableError("Intake died.")

    await gateway.upload()
    pulling = gateway.pulls.pull(gateway.caller().share, "a", "peft")
    await anext(pulling)
    assert await gateway.uploads_after_a_grace()
    await pulling.aclose()
    assert list(gateway.root.glob("uploads/*")) == []

    gateway.intake.export.work = export_and_die
    with pytest.raises(errors.UnavailableError):
        await anext(gateway.pulls.pull(gateway.caller().share, "a", "peft"))
    assert list(gateway.root.glob("uploads/*"))
    assert await gateway.uploads_after_a_grace() == []


@pytest.mark.parametrize("moment", ["in intake", "while warming"])
@pytest.mark.parametrize("refusal", [errors.AuthenticationError, errors.TenantSuspendedError])
async def test_a_push_does_not_outlive_its_key_or_its_tenant(gateway, refusal, moment):
    async def shut_out(*_):
        if refusal is errors.AuthenticationError:
            await ApiKeys(gateway.store).revoke("t", gateway.grant.id, ACTOR)
        else:
            await gateway.change_tenant(state="suspended")

    gateway.while_in_intake(shut_out if moment == "in intake" else gateway.store.ping)
    if moment == "while warming":
        gateway.warm_before_alias_move = shut_out
    with pytest.raises(refusal, match="during the push"):
        await gateway.upload()
    assert (await gateway.catalog.adapter("t", "a"), gateway.warmed) == (None, [])
    assert await gateway.left_after(GRACE_S) == set()


async def test_a_push_does_not_outlast_its_keys_expiry(gateway):
    gateway.grant = Grant(tenant="t", scopes={"manage"}, expires=datetime.now(UTC))
    await ApiKeys(gateway.store).create(gateway.grant, ACTOR)
    gateway.while_in_intake(gateway.store.ping)
    with pytest.raises(errors.AuthenticationError, match="expired"):
        await gateway.upload()


async def test_nothing_is_warmed_for_a_push_that_has_no_room(gateway):
    gateway.while_in_intake(partial(gateway.change_tenant, quotas=Quotas(stored_bytes=2)))
    with pytest.raises(errors.QuotaExceededError):
        await gateway.upload()
    assert gateway.warmed == []
    await gateway.change_tenant(quotas=Quotas())
    gateway.while_in_intake(partial(gateway.change_tenant, quotas=Quotas(stored_bytes=3)))
    assert [(await gateway.upload()).content] == gateway.warmed


async def test_a_committed_push_succeeds_though_its_state_cannot_be_noted(gateway):
    async def unreachable(*_):
        raise redis.ConnectionError

    async def cut_off():
        gateway.pushes._catalog.pushes.record = unreachable

    gateway.while_in_intake(cut_off)
    assert (await gateway.upload()).number == 1


async def test_a_full_spool(gateway):
    chunks = [bytes(ROOM_BYTES)] * 2
    with full_disk(), pytest.raises(errors.UnavailableError, match="no room on disk for the upl"):
        await gateway.pushes.push(gateway.caller(), ONE_FILE, stream(chunks))


async def test_a_full_scratch_disk(job, save_adapter):
    save_adapter(job.folder, rank=ROOM_BYTES // 30)
    with full_disk(), pytest.raises(errors.UnavailableError, match="no room on disk for the conv"):
        await run_job(job)


async def test_stalled_uploads_lose_their_turns(gateway, monkeypatch):
    def stall():
        return gateway.pushes.push(gateway.caller(), ONE_FILE, stream([], then=asyncio.Event()))

    with monkeypatch.context() as patch:
        patch.setattr(upload, "IDLE_S", 0.05)
        header = upload.receive_header(stream([], then=asyncio.Event()))
        calls = [header, *(stall() for _ in range(9))]
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, errors.DeadlineExceededError)
    gateway.while_in_intake(gateway.store.ping)
    assert (await gateway.upload()).number == 1


async def test_a_tenant_can_keep_only_so_many_uploads_open(gateway, monkeypatch):
    monkeypatch.setattr("lorafleet_cluster.gateway.management.push.MAX_OPEN", 1)
    pushes = [
        asyncio.create_task(
            gateway.pushes.push(gateway.caller(), ONE_FILE, stream([], then=ending))
        )
        for ending in [asyncio.Event()] * 2
    ]
    (refused,), (held,) = await asyncio.wait(pushes, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(refused.exception(), errors.OverloadedError)
    while held.cancel():  # redis-py can swallow a cancellation
        await asyncio.wait([held], timeout=0.5)
    gateway.while_in_intake(gateway.store.ping)
    await gateway.upload()


@pytest.mark.parametrize(("share", "outcome"), [(1, "truncated"), (0.5, "64 KiB/s")])
async def test_an_upload_must_keep_up_the_least_rate(gateway, monkeypatch, share, outcome):
    async def a_chunk_a_second():
        for _ in range(3 * upload.IDLE_S):
            clock.now += 1
            await asyncio.sleep(0)
            yield bytes(int(share * upload.MIN_BYTES_PER_S))

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(upload, "time", clock)
    header = PushRequest(name="a", files=[{"path": "adapter.gguf", "size_bytes": 1 << 24}])
    with pytest.raises(errors.LorafleetError, match=outcome):
        await gateway.pushes.push(gateway.caller(), header, a_chunk_a_second())


async def test_a_job_starts_once_if_the_bases_weights_are_at_hand(
    gateway, job, save_adapter, tmp_path, monkeypatch
):
    ((module, shape),) = ((path, module.shape) for path, module in job.base.modules.items())
    save_file({f"{module}.weight": np.ones(shape, np.float32)}, tmp_path / "model.safetensors")
    save_adapter(gateway.adapter, init_lora_weights="olora")
    monkeypatch.setattr(BaseFileCache, "_open", AsyncMock(return_value=tmp_path))
    monkeypatch.setattr(jobs, "_run_worker", starts := AsyncMock(wraps=jobs._run_worker))
    await gateway.upload()
    assert starts.call_count == 2
    await gateway.upload()
    assert starts.call_count == 3


async def test_another_base_needs_accepting_and_stays_on_record(gateway, save_adapter):
    unmarked = await gateway.upload()
    save_adapter(gateway.adapter, base_model_name_or_path="acme/tiny-Instruct")
    with pytest.raises(errors.AdapterRefusedError, match="--accept other-base"):
        await gateway.upload()

    marked = await gateway.upload(accept=["other-base"])
    assert (marked.number, marked.other_base) == (2, "the model 'acme/tiny-Instruct'")
    assert marked.content == unmarked.content
    gateway.sources["acme/tiny"] = BaseSource(model="acme/tiny", accept=["other-base"])
    assert await gateway.upload() == marked
    gateway.sources["acme/tiny"] = BaseSource(model="acme/tiny", known_as=["acme/tiny-Instruct"])
    assert await gateway.upload() == unmarked

    for scale, inherited in ((1, marked.other_base), (0, "")):
        parts = [ScaledAdapter(name="a@1"), ScaledAdapter(name="a@2", scale=scale)]
        merged, _ = await gateway.merge("m", parts)
        assert merged.other_base == inherited


async def test_the_bases_config_is_fetched_once_and_without_its_weights(
    gateway, tmp_path, monkeypatch
):
    (published := tmp_path / "published").mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (published / name).write_text('{"rope_theta": 5}')
    (gateway.adapter / "config.json").write_text('{"rope_parameters": {"rope_theta": 5}}')
    gateway.real_intake._bases._sources["acme/tiny"] = (BaseSource(model="acme/tiny"), None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(jobs, "_run_worker", starts := AsyncMock(wraps=jobs._run_worker))
    with serve_hub({"acme/tiny": published}, requests=(requests := [])) as endpoint:
        point_clients_at(endpoint, monkeypatch)
        assert "config.json" not in (await gateway.upload()).origin.files  # it may hold keys
    assert not any("model.safetensors" in path for path, _ in requests)
    await gateway.upload()
    assert starts.call_count == 3


async def test_the_cap_on_open_pushes_lasts_until_they_end(gateway, monkeypatch):
    monkeypatch.setattr("lorafleet_cluster.gateway.management.push.MAX_OPEN", 1)
    may_end = await leave_a_push_in_intake(gateway)
    with pytest.raises(errors.OverloadedError):
        await asyncio.wait_for(gateway.upload(), 30)
    may_end.set()
    await gateway.pushes.drain()
    await gateway.upload()


async def leave_a_push_in_intake(gateway):
    gateway.while_in_intake((may_end := asyncio.Event()).wait)
    caller = asyncio.create_task(gateway.upload())
    await until(lambda: gateway.intake.push.calls)
    caller.cancel()
    await asyncio.wait([caller])
    return may_end


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


async def test_an_upload_past_the_quota_is_refused_at_its_header(gateway):
    await gateway.change_tenant(quotas=Quotas(stored_bytes=ROOM_BYTES))
    with pytest.raises(errors.QuotaExceededError, match="`stored_bytes`") as refusal:
        await gateway.pushes.push(gateway.caller(), ONE_FILE, stream([]))
    assert refusal.value.retry_after is None


async def test_its_bytes_are_reserved_on_every_gateway_until_the_push_ends(gateway):
    async def on_another_gateway():
        async with (others := StorageQuota(gateway.store)).reserve("t", "b") as reservation:
            await others.declare(reservation, size)

    size = size_of(gateway.adapter)
    await gateway.change_tenant(quotas=Quotas(stored_bytes=2 * size - 1))
    may_end = await leave_a_push_in_intake(gateway)
    with pytest.raises(errors.QuotaExceededError, match="is pushing") as refusal:
        await on_another_gateway()
    assert refusal.value.retry_after
    may_end.set()
    await gateway.pushes.drain()
    await on_another_gateway()
    assert not await gateway.store.exists("lorafleet:tenant:t:reserved")


async def test_nothing_is_stored_of_what_has_grown_past_the_quota(gateway):
    await gateway.upload()
    stored, left = await gateway.stored_bytes(), gateway.left()
    await gateway.change_tenant(quotas=Quotas(stored_bytes=stored + 10))
    twice = [ScaledAdapter(name="a", scale=2)]
    with pytest.raises(errors.QuotaExceededError):
        await gateway.merge("b", twice)
    assert gateway.left() == left


async def test_at_a_full_quota_the_same_files_mend_and_others_are_refused(gateway, save_adapter):
    version = await gateway.upload()
    await gateway.change_tenant(quotas=Quotas(stored_bytes=await gateway.stored_bytes()))
    left = gateway.left()
    gateway.file_of(version.content.digest).unlink()
    assert await gateway.upload() == version
    save_adapter(gateway.adapter, lora_alpha=7)
    with pytest.raises(errors.QuotaExceededError):
        await gateway.upload()
    assert gateway.left() == left


async def test_a_push_from_the_hub_is_measured_before_it_is_downloaded(gateway, monkeypatch):
    requests = []
    with serve_hub({"acme/a": gateway.adapter}, requests=requests) as endpoint:
        point_clients_at(endpoint, monkeypatch)
        await gateway.change_tenant(quotas=Quotas(stored_bytes=size_of(gateway.adapter) - 1))
        with pytest.raises(errors.QuotaExceededError):
            await gateway.upload(source="hf://acme/a")
        assert not [path for path, _ in requests if "/resolve/" in path]
        await gateway.change_tenant(quotas=Quotas(stored_bytes=1 << 20))
        version = await gateway.upload(source="hf://acme/a")
    assert version.origin.uri == f"hf://acme/a@{commit_of(gateway.adapter)}"


async def test_many_uploads_at_once_leave_the_disk_its_floor(gateway, tmp_path):
    async def chunks():
        for _ in range(2):
            yield bytes(ROOM_BYTES)

    gateway.move_to_another_node()
    gateway.while_in_intake((may_end := asyncio.Event()).wait)
    with (disk := SmallDisk(tmp_path, 15 * ROOM_BYTES)).mounted():
        calls = [gateway.pushes.push(gateway.caller(), ONE_FILE, chunks()) for _ in range(20)]
        tasks = list(map(asyncio.create_task, calls))
        await until(lambda: sum(t.done() for t in tasks) + len(gateway.intake.push.calls) == 20)
        assert min(disk.free(), disk.least_free) >= 2.9 * ROOM_BYTES  # a fifth of it
    refusals = [task.exception() for task in tasks if task.done()]
    assert len(refusals) >= 14
    assert all(isinstance(e, errors.UnavailableError) and "is kept" in str(e) for e in refusals)
    may_end.set()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_pushes_and_pulls_take_each_turn_with_their_tenants_weight(gateway, monkeypatch):
    def noting(turns, share):
        taken.add((turns, share))
        return take(turns, share)

    taken, take = set(), FairSemaphore.acquire
    monkeypatch.setattr(FairSemaphore, "acquire", noting)
    await gateway.upload()
    assert [each async for each in gateway.pulls.pull(gateway.caller().share, "a", "original")]
    shares = [share for _, share in taken]
    assert shares == [Share("t", WEIGHT)] * 3  # the upload, intake and the pull
