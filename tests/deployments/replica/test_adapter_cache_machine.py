"""The cache under any order of requests, warmings, removals, preemptions, failures and aborts."""

import asyncio
import math
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.replica.adapter_cache import AdapterCache
from lorafleet_deployments.replica.allocator import NO_BACKOFF, Backoff, preemptible
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.records import Content
from tests.stepping import PICKS, TURNS, SteppedLoop, pick, repeatable

pytestmark = pytest.mark.slow

SIZES = {"a": 1, "b": 1, "c": 1, "d": 2, "e": 3}
OWNERS = {"a": "x", "b": "x", "c": "y", "d": "x", "e": "z"}
DISK = 4
CONTENTS = st.sampled_from(
    [Content(tenant=OWNERS[d], base="b", digest=d, size_bytes=n, rank=1) for d, n in SIZES.items()]
)


class PlantedError(Exception):
    pass


class Machinery:
    """The blob store and the engine. Room is taken as a move starts, and freed as one ends."""

    def __init__(self, loop, slots):
        self.limits = ReplicaLimits(slots, requests=99, kv_tokens=99)
        self.slots, self.in_use = {}, Counter()  # a slot is None unless it can be used
        self.violations = []  # an exception would be logged, or taken for a failed move
        self._loop = loop

    async def fetch(self, area, digest, file):
        file.touch(exist_ok=False)
        await self._loop.gate(PlantedError())

    async def prepare(self, digest, file):
        await self._loop.gate(PlantedError())
        self._expect(file.exists(), "the file is there to prepare")
        return file

    async def load(self, digest, file):
        self._expect(digest not in self.slots, "an adapter is loaded once")
        self.slots[digest] = None
        try:
            await self._loop.gate(PlantedError())
        except PlantedError:
            del self.slots[digest]
            raise
        self.slots[digest] = file

    async def unload(self, digest):
        file, self.slots[digest] = self.slots[digest], None
        await self._loop.gate()
        self._expect(file.exists(), "the file outlives the slot")
        del self.slots[digest]

    def _expect(self, condition, rule):
        if not condition:
            self.violations.append(rule)


class AdapterCacheMachine(RuleBasedStateMachine):
    @initialize(slots=st.integers(1, 3), host=st.sampled_from([3, None]))
    def start(self, slots, host):
        self.loop, self.scratch = SteppedLoop(), tempfile.TemporaryDirectory()
        self.folder, self.engine = Path(self.scratch.name), Machinery(self.loop, slots)
        self.cache = AdapterCache(
            self.engine, self.engine, self.folder, host_bytes=host, disk_bytes=DISK, on_change=list
        )
        self.tasks, self.endings = [], []

    def run(self, work, turns):
        async def unless_it_fails():
            with suppress(PlantedError):
                await work()

        self.tasks.append(self.loop.create_task(unless_it_fails()))
        self.loop.turn(turns)

    @rule(
        content=CONTENTS,
        turns=TURNS,
        is_quick=st.booleans(),
        ends_protection=st.booleans(),
        is_background=st.booleans(),
    )
    def request(self, content, turns, is_quick, ends_protection, is_background):
        ending, share = asyncio.Event(), Share(content.tenant, is_background=is_background)

        async def generate():
            backoff = NO_BACKOFF
            while not ending.is_set():
                async with (
                    preemptible(share, backoff) as requester,
                    self.cache.hold(content, requester=requester),
                ):
                    self.endings.append(ending)
                    self.engine.in_use[content.digest] += 1
                    try:
                        if ends_protection:
                            self.cache.end_protection(content.digest)
                        await ending.wait()
                    finally:
                        self.engine.in_use[content.digest] -= 1
                        self.endings.remove(ending)
                backoff = Backoff(is_resumed=True, delay_s=math.inf)

        self.run(generate, turns)
        if is_quick:
            self.loop.open_all()

    @precondition(lambda self: self.endings)
    @rule(which=PICKS, turns=TURNS)
    def end_a_request(self, which, turns):
        pick(self.endings, which).set()
        self.loop.turn(turns)

    @rule(content=CONTENTS, turns=TURNS, only_if_free=st.booleans(), is_kept=st.booleans())
    def warm(self, content, turns, only_if_free, is_kept):
        self.cache.scores.kept = frozenset([content.digest] * is_kept)
        warm = self.cache.warm_if_free if only_if_free else self.cache.warm
        self.run(lambda: warm(content), turns)

    @rule(content=CONTENTS, turns=TURNS)
    def remove(self, content, turns):
        self.run(lambda: self.cache.remove(content.digest), turns)

    @precondition(lambda self: self.loop.gates)
    @rule(which=PICKS, turns=TURNS, fails=st.sampled_from([False, False, True]))
    def end_a_move(self, which, turns, fails):
        self.loop.open(pick(self.loop.gates, which), fails)
        self.loop.turn(turns)

    @precondition(lambda self: not all(task.done() for task in self.tasks))
    @rule(which=PICKS, turns=TURNS)
    def cancel(self, which, turns):
        pick((task for task in self.tasks if not task.done()), which).cancel()
        self.loop.turn(turns)

    @invariant()
    def no_tier_is_over_its_limit(self):
        assert len(self.engine.slots) <= self.engine.limits.slots
        assert sum(SIZES[folder.name] for folder in self.folder.iterdir()) <= DISK
        for name, tier in self.cache.tiers.items():
            sizes = [1 if name == "slot" else SIZES[digest] for digest in tier.allocator.held]
            assert sum(sizes) == tier.allocator.used <= tier.allocator.capacity
            assert tier.loaded.keys() <= tier.allocator.held.keys()

    @invariant()
    def nothing_in_use_is_evicted(self):
        for digest in +self.engine.in_use:
            assert self.engine.slots[digest].exists()
            assert all(digest in tier.loaded for tier in self.cache.tiers.values())
        assert self.engine.violations == []

    @invariant()
    def nobody_waits_for_nothing(self):
        if self.loop.is_still and not self.loop.gates and not self.endings:
            assert all(task.done() for task in self.tasks)

    @invariant()
    def background_work_holds_no_room_that_another_waits_for(self):
        if self.loop.is_still and not self.loop.gates:
            for allocator in (tier.allocator for tier in self.cache.tiers.values()):
                if not all(each.is_background for each in allocator.waiting.values()):
                    assert not any(e.ref_count and e.is_background for e in allocator.held.values())

    def teardown(self):
        if hasattr(self, "loop"):
            with self.scratch:
                try:
                    self.everything_returns_to_zero()
                finally:
                    self.loop.close()

    def everything_returns_to_zero(self):
        self.loop.open_all()
        while self.endings:
            self.endings[0].set()
            self.loop.open_all()
        assert not any(task.exception() for task in self.tasks if not task.cancelled())
        assert self.engine.slots.keys() == self.cache.tiers["slot"].loaded.keys()
        for digest in SIZES:
            removing = self.loop.create_task(self.cache.remove(digest))
            self.loop.open_all()
            assert removing.result()
        for tier in self.cache.tiers.values():
            assert not any([tier.allocator.used, tier.allocator.waiting, tier.loaded])
        assert not any([self.engine.slots, self.cache.contents, *self.folder.iterdir()])
        assert self.engine.violations == self.loop.errors == []
        assert not asyncio.all_tasks(self.loop)


TestAdapterCache = AdapterCacheMachine.TestCase
TestAdapterCache.settings = repeatable(examples=100, steps=50)
