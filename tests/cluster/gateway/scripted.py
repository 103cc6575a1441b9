"""A whole gateway in this process, on real sockets and a real Redis, before scripted replicas."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from unittest.mock import AsyncMock, patch

import httpx
from ray.exceptions import RayActorError

import lorafleet
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.grpc.server import serve_grpc
from lorafleet_cluster.gateway.api.http import serve_http
from lorafleet_cluster.gateway.app import assemble
from lorafleet_deployments.protocol import EngineOutput, Token
from lorafleet_deployments.replica.requests import ReplicaOutput
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.blobs.store import BASES, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import iter_pages
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.placement import PlacementLease, ReplicaStats
from lorafleet_store.records import Base
from lorafleet_store.tenants.api_keys import ApiKeys, hash_key
from tests.cluster.gateway.inference.test_postprocess import byte_level
from tests.fleet import free_ports
from tests.scraping import Scrape

KEY = "the-operators-key"
CONTEXT = 100_000
CODEC = byte_level()
LETTERS = CODEC.tokenizer.encode("abcdefghijklmnopqrstuvwxyz").ids


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (it may be any condition)
            await asyncio.sleep(0.01)


class Replicas:
    """Each answers with the alphabet. `faults` befall the attempts in turn, after three tokens.

    While there are `texts`, each attempt takes the first and answers with that instead.
    """

    def __init__(self, names):
        self.names = names
        self.faults = []
        self.texts = []
        self.cached_tokens = 0
        self.quantization = ""
        self.unwell = set()
        self.attempts = []  # (replica, request)
        self.num_running = 0
        self.go = asyncio.Event()
        self.go.set()

    def replicas(self):
        return self.names

    async def generate(self, request, content, gateway, target):
        self.attempts.append((target, request))
        fault = self.faults.pop(0) if self.faults else None
        first = len(request.generated)
        script = [*CODEC.tokenizer.encode(self.texts.pop(0)).ids, 0] if self.texts else None
        self.num_running += 1
        try:
            yield None
            await self.go.wait()
            for place in range(first, request.max_tokens):
                if isinstance(fault, Exception):
                    raise fault
                if fault and place == first + (0 if fault == "dies at once" else 3):
                    self.unwell.add(target)
                    if fault == "hangs":
                        await asyncio.Future()
                    if fault == "ends":
                        return
                    raise RayActorError
                output = _output(request, place, script, self.cached_tokens)
                seconds = {"queued": 1, "fetch": 4}
                yield ReplicaOutput(target, None, output, seconds, self.quantization)
                if output.finish_reason == "stop":
                    return
                await asyncio.sleep(0)
        finally:
            self.num_running -= 1

    async def call(self, method, target):
        if target in self.unwell:
            raise RayActorError
        return target

    def notify(self, *_):
        pass


def _output(request, place, script, cached_tokens):
    wanted = request.sampling.logprobs
    top = tuple((each, -1.0) for each in LETTERS[: wanted or 0])
    token = Token(
        script[place] if script else LETTERS[place % 26], None if wanted is None else -1.0, top
    )
    is_scored = request.sampling.prompt_logprobs is not None and place == len(request.generated)
    prompt = tuple(Token(each, -2.0) for each in request.prompt) if is_scored else ()
    ending = "length" if place + 1 == request.max_tokens else None
    cached = 0 if place else cached_tokens
    return EngineOutput((token,), "stop" if token.id == 0 else ending, prompt, cached)


class Gateway:
    def __init__(self, store, parts, replicas, ports):
        self.store, self.parts, self.replicas = store, parts, replicas
        self.grpc_port, self.http_port = ports

    def client(self, key=KEY):
        return lorafleet.AsyncClient(f"127.0.0.1:{self.grpc_port}", key, 60, max_retries=0)

    def http(self):
        url, headers = f"http://127.0.0.1:{self.http_port}", {"authorization": f"Bearer {KEY}"}
        return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60)

    async def scrape_after(self, num_requests):
        """A request is counted just after its caller has the answer."""
        async with self.http() as http, asyncio.timeout(60):
            while True:
                scrape = Scrape((await http.get("/metrics")).text)
                ended = scrape.total("requests_total") + scrape.total("background_requests_total")
                if ended >= num_requests:
                    return scrape

    async def bill(self):
        await self.parts.meter.flush()
        rows = iter_pages(partial(UsageArchive(self.store, None).page, None, None, None))
        return sum([counts async for _, counts in rows], Counter())


@asynccontextmanager
async def running_gateway(
    store, folder, pool=None, gateway=None, quantization=None, places=64, template=None
):
    """Its base is `b`, with the replicas r1 and r2, which run `places` requests each."""
    bases = [{"model": "b", "pools": [{"name": "p"} | (pool or {})]}]
    config = FleetConfig(bases=bases, gateway=gateway or {})
    blobs, replicas = BlobStore(str(folder / "blobs")), Replicas(["r1", "r2"])
    CODEC.tokenizer.save(str(folder / "tokenizer.json"))
    digest = await blobs.put(BASES, folder / "tokenizer.json")
    text = CODEC.text.model_copy(
        update={"tokenizer": digest, "stop_token_ids": (0,), "chat_template": template}
    )
    shape = {"context_length": CONTEXT, "vocab_size": 256, "modules": {}, "text": text}
    names = {"id": "b", "commit": None, "fingerprint": "", "architecture": ""}
    await Catalog(store).pin(base := Base(quantization=quantization, **names, **shape))
    replicas.quantization = config.bases[0].pools[0].quantization_for(base)
    await ApiKeys(store).set_admin_key(hash_key(KEY))
    for name in replicas.names:
        await PlacementLease(store, "c", name).renew(
            {}, ReplicaStats(ReplicaLimits(8, places, 10 * CONTEXT))
        )
    with patch.multiple(
        "lorafleet_deployments.runtime.identity", cluster_id=lambda: "c", replica_id=lambda: "g"
    ):
        parts = assemble(config, store, blobs, None, {"p": replicas})

    running = Gateway(store, parts, replicas, free_ports(2))
    async with AsyncExitStack() as stack:
        loops = [asyncio.create_task(loop()) for loop in parts.loops]
        stack.push_async_callback(_end, loops)
        for api in ("grpc.server", "http"):  # so that it stops at once
            leave = AsyncMock(return_value=0)
            stack.enter_context(patch(f"lorafleet_cluster.gateway.api.{api}.drain_port", leave))
        ports = {"grpc_port": running.grpc_port, "http_port": running.http_port}
        config = config.model_copy(update=ports)
        await stack.enter_async_context(serve_grpc(config, parts.services, False))
        await stack.enter_async_context(serve_http(config, parts.app, False))
        async with running.http() as http, asyncio.timeout(60):
            while (await http.get("/readyz")).is_error:
                pass
        yield running


async def _end(loops):
    assert not any(loop.done() for loop in loops)
    while [loop for loop in loops if loop.cancel()]:  # redis-py can swallow a cancellation
        await asyncio.wait(loops, timeout=0.1)
