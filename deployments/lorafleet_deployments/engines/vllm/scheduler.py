"""Makes the scheduler in vLLM's core process share steps and the KV cache by tenants' weights.

`FairSchedulerMixin` extends vLLM's scheduler to follow `VllmFairBatch`, which applies the same
rules as the built-in engine. vLLM's own controls cannot express them. Its priorities are fixed when
a request arrives, and never preempt for one that waits. Its limit on a prompt's part of a step is
the same for every prompt.
"""

import math
import mmap
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lorafleet_deployments.engines.vllm.structured_output import FairGrammarExecutor
from lorafleet_deployments.engines.vllm.translation import (
    pop_earlier_output,
    read_share,
    withhold_only_own_stops,
)
from lorafleet_deployments.fairness.batch import PREFILL_STEP_TOKENS, FairBatch
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS, Allocation, Share, most_over_share

if TYPE_CHECKING:
    VllmScheduler = Any
else:
    VllmScheduler = object


class SchedulerStats:
    """Counters that vLLM's core writes and the replica reads, in a file that both have mapped.

    vLLM's own statistics cost time at every step, and come only with a step that has output.
    """

    NAMES = ("steps", "computed_tokens", "preemptions", "draft_tokens", "accepted_draft_tokens")

    def __init__(self, file: Path) -> None:
        """Map the file, which may be removed once both processes have done so."""
        with file.open("a+b") as opened:
            opened.truncate(8 * len(self.NAMES))
            self._counts = memoryview(mmap.mmap(opened.fileno(), 0)).cast("Q")

    def add(self, name: str, count: int) -> None:
        self._counts[self.NAMES.index(name)] += count

    def counters(self) -> dict[str, int]:
        return dict(zip(self.NAMES, self._counts, strict=True))


def install_fair_scheduler(stats_file: Path) -> None:
    """Make vLLM extend whichever scheduler class it picks. Call it in the core process.

    The option `scheduler_cls` cannot do this, since only the core knows its platform's class.
    """
    from vllm.config import SchedulerConfig

    choose, stats = SchedulerConfig.get_scheduler_cls, SchedulerStats(stats_file)
    SchedulerConfig.get_scheduler_cls = lambda config: fair_scheduler_class(choose(config), stats)


def fair_scheduler_class(scheduler_class: type, stats: SchedulerStats) -> type:
    """Return a subclass of one of vLLM's schedulers that shares by weight."""
    return type("FairScheduler", (FairSchedulerMixin, scheduler_class), {"_shared_stats": stats})


class FairSchedulerMixin(VllmScheduler):  # type: ignore[misc]
    """Overrides the methods by which vLLM admits requests and sizes their prefill chunks."""

    _shared_stats: SchedulerStats
    waiting: Any
    need_mamba_block_aligned_split: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from vllm.v1.core.sched.request_queue import FCFSRequestQueue

        super().__init__(*args, **kwargs)
        self._batch = VllmFairBatch(self)
        self._chunk_sizes: dict[Any, int] = {}  # of the prompts that this step prefills
        self._offered = FCFSRequestQueue()
        self.structured_output_manager.executor = FairGrammarExecutor()
        # Turn on the one hook by which vLLM asks how much of a step a given request may have.
        self._aligns_for_mamba = self.need_mamba_block_aligned_split
        self.need_mamba_block_aligned_split = True

    def add_request(self, request: Any) -> None:
        withhold_only_own_stops(request)
        if output := pop_earlier_output(request):
            # It is now like one that vLLM preempted, so its penalties count these tokens.
            request.append_output_token_ids(output)
            request.prefill_stats = None  # they assert that only a prompt is found in the cache
        super().add_request(request)
        self._batch.add(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Let vLLM schedule a step, showing it only the waiting requests that should start."""
        self._chunk_sizes = self._batch.schedule()
        queue, self.waiting = self.waiting, self._offered
        if starting := [each for each in self._chunk_sizes if not each.num_computed_tokens]:
            queue.remove_requests(starting)
            self._offered.extend(starting)
        step = super().schedule(*args, **kwargs)
        queue.prepend_requests(self._offered)
        self._offered.clear()
        self.waiting = queue
        preempted = [self.requests[name] for name in step.preempted_req_ids]
        self._batch.reconcile(self._chunk_sizes, preempted)
        self._shared_stats.add("preemptions", len(preempted))
        return step

    def update_from_output(self, step: Any, *args: Any) -> Any:
        self._shared_stats.add("steps", step.total_num_scheduled_tokens > 0)
        self._shared_stats.add("computed_tokens", step.total_num_scheduled_tokens)
        return super().update_from_output(step, *args)

    def make_spec_decoding_stats(self, *args: Any, **counts: int) -> Any:
        self._shared_stats.add("draft_tokens", counts["num_draft_tokens"])
        self._shared_stats.add("accepted_draft_tokens", counts["num_accepted_tokens"])
        return super().make_spec_decoding_stats(*args, **counts)

    def _mamba_block_aligned_split(self, request: Any, count: int, *args: Any) -> int:
        """Limit a request's tokens in this step to what the batch gave it."""
        if request in self._batch.left_out:
            return 0
        # vLLM turns chunking off for a few models, and then starts only prompts that fit whole.
        if self.scheduler_config.enable_chunked_prefill:
            otherwise = 0 if request.is_prefill_chunk else _num_to_decode(request)
            count = min(count, self._chunk_sizes.get(request, otherwise))
        if count and self._aligns_for_mamba:
            count = super()._mamba_block_aligned_split(request, count, *args)
        return count

    def _enqueue_waiting_request(self, request: Any) -> None:
        self.waiting.add_request(request)  # vLLM 0.26 has a second queue, which would go first

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch.remove(request)
        return super()._free_request(request, *args, **kwargs)


class BlockDemand(NamedTuple):
    """What a request needs before it can sample its next token."""

    tokens: int  # to prefill
    blocks: int  # to take from the free ones


class KVCacheView:
    """Read-only questions to vLLM's KVCacheManager. None of them takes or frees a block.

    A model's layers may be of several kinds, such as those with a sliding window, and all draw on
    one pool. So room is counted in that pool's blocks, and vLLM does the arithmetic.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._no_blocks = manager.empty_kv_cache_blocks
        self._unshared = cache(lambda length: self._to_allocate("", length, 0, self._no_blocks))
        self.capacity: int = manager.block_pool.get_num_free_blocks()
        # A sequence needs more blocks only at multiples of this many tokens.
        self.stride = math.gcd(*(m.block_size for m in manager.coordinator.single_type_managers))

    def num_free_blocks(self) -> int:
        return int(self._manager.block_pool.get_num_free_blocks())

    def blocks_for_length(self, length: int) -> int:
        """Return the blocks that a sequence takes if it shares none."""
        return self._unshared(math.ceil(length / self.stride) * self.stride)

    def prefill_demand(self, request: Any) -> BlockDemand:
        """Return what the rest of a prompt needs, after any hit in the prefix cache."""
        hits, start = self._no_blocks, request.num_computed_tokens
        if not start:
            hits, start, _ = self._manager.get_computed_blocks(request)
        length = request.num_tokens
        blocks = self._to_allocate(request.request_id, length, start, hits)
        return BlockDemand(length - start, blocks)

    def decode_demand(self, request: Any) -> BlockDemand:
        """Return what one more token and its drafts need."""
        start = request.num_computed_tokens
        end = start + _num_to_decode(request)
        blocks = self._to_allocate(request.request_id, end, start, self._no_blocks, False)
        return BlockDemand(0, blocks)

    def blocks_held(self, requests: Iterable[Any]) -> dict[Any, int]:
        """Return how many blocks each request holds. A shared block counts for the first only."""
        seen: set[int] = set()
        held = {}
        for request in requests:
            before = len(seen)
            for blocks in self._manager.get_blocks(request.request_id).blocks:
                seen.update(map(id, blocks))
            held[request] = len(seen) - before
        return held

    def _to_allocate(
        self, request_id: str, length: int, start: int, hits: Any, at_peak: bool = True
    ) -> int:
        """Count new blocks. `at_peak` allows for those that a sliding window frees in a prefill."""
        length = min(length, self._manager.max_model_len)
        blocks: int = self._manager.coordinator.get_num_blocks_to_allocate(
            request_id=request_id,
            num_tokens=length,
            new_computed_blocks=hits.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=start,
            num_local_computed_tokens=start,
            num_tokens_main_model=length,
            apply_admission_cap=at_peak,
        )
        return blocks


class VllmFairBatch(FairBatch[Any]):
    """Applies `FairBatch` to vLLM's requests and KV cache. Its allocations are measured in blocks.

    vLLM gives a request blocks only as it prefills it. So one that is admitted here may still be
    waiting there, and the blocks that it will need are kept free by counting them.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._kv_cache = KVCacheView(scheduler.kv_cache_manager)
        super().__init__(self._kv_cache.capacity)
        self.left_out: set[Any] = set()  # background requests that have no part in this step
        self._shares: dict[Any, Share] = {}
        self._awaiting_grammar: dict[Any, None] = {}  # they join the queue once it has compiled
        self._num_output_at_admission: dict[Any, int] = {}
        # Of those that prefill, or may need a block, in this step.
        self._demands: dict[Any, BlockDemand] = {}
        # Counting visits every block, so this is kept until a request comes or goes, or it is old.
        self._cached_allocations: dict[Any, Allocation[Any]] = {}
        self._can_skip_admission = False  # no waiting request can start until then
        self._rejected_sizes: dict[Any, int] = {}  # of those that did not fit in this step
        self._num_steps = 0

    def add(self, sequence: Any) -> None:
        self._shares[sequence] = read_share(sequence)
        if sequence.use_structured_output:
            self._awaiting_grammar[sequence] = None
        else:
            self._enqueue(sequence)

    def remove(self, sequence: Any) -> None:
        super().remove(sequence)
        for each in (self._shares, self._awaiting_grammar, self._num_output_at_admission):
            each.pop(sequence, None)
        self._invalidate()

    def schedule(self) -> dict[Any, int]:
        """Preempt and admit for the next step, and return how much of each prompt it prefills."""
        compiling = self._awaiting_grammar
        for request in [r for r in compiling if r.structured_output_request.is_grammar_ready]:
            del compiling[request]
            self._enqueue(request)
        self._num_steps += 1
        max_age = MIN_RUN_TOKENS // PREFILL_STEP_TOKENS if self._prefilling else MIN_RUN_TOKENS
        if self._num_steps % max_age == 0:
            self._invalidate()
        self._scheduler.kv_cache_manager.new_step_starts()  # or the last step's blocks seem busy
        self._update_demands(self.running)
        while self._num_spare_blocks() < 0 and len(self.running) > 1:
            self.preempt_most_over_share()
        decoding, prompts = list[Any](), self._schedule_interactive_prompts()
        if not prompts:
            decoding, prompts = self.schedule_background(self._scheduler.max_num_scheduled_tokens)
        self._rejected_sizes.clear()
        chunks, kv_cache = dict(prompts), self._kv_cache
        self.left_out = self.background.keys() - decoding - chunks.keys()
        if chunks and kv_cache.num_free_blocks() < kv_cache.blocks_for_length(
            self._prefill_budget()
        ):
            self._put_most_over_share_last()
        return chunks

    def reconcile(self, scheduled: Iterable[Any], preempted: Iterable[Any]) -> None:
        """Catch up with what vLLM did. A sliding window or a Mamba layer can make it do less."""
        for request in scheduled:
            if request.is_prefill_chunk or not _has_started(request):
                self.resume_prefill(request)
            else:
                self._prefilling.pop(request, None)
        for request in preempted:
            if request in self.running:
                self._preempt(request)

    # What `FairBatch` asks of an engine.

    def share(self, sequence: Any) -> Share:
        return self._shares[sequence]

    def allocation(self, sequence: Any) -> Allocation[Any]:
        if sequence in self.running:
            return self._running_allocations()[sequence]
        size = self._rejected_sizes.get(sequence)
        size = size or self._kv_cache.blocks_for_length(sequence.num_tokens)
        return self._allocation_of(sequence, size)

    def allocations(self) -> list[Allocation[Any]]:
        return list(self._running_allocations().values())

    def num_to_prefill(self, sequence: Any) -> int:
        return self._demands[sequence].tokens

    def allocate(self, sequence: Any) -> int | None:
        if (
            len(self.running) >= self._scheduler.max_num_running_reqs
            # vLLM's workers must hear of a preemption, and return its last token, before it ends.
            or sequence.num_in_flight_tokens
            or sequence.request_id in self._scheduler.reset_preempted_req_ids
        ):
            self._can_skip_admission = False
            return None
        demand = self._kv_cache.prefill_demand(sequence)
        if (shortfall := demand.blocks - self._num_spare_blocks()) > 0:
            self._rejected_sizes[sequence] = demand.blocks
            return shortfall
        self._demands[sequence] = demand
        self._num_output_at_admission[sequence] = sequence.num_output_tokens
        self._invalidate()
        return 0

    def evict(self, sequence: Any) -> None:
        if _has_started(sequence):
            self._scheduler.running.remove(sequence)
            self._scheduler._preempt_request(sequence, time.monotonic())
        # Another may have counted on sharing its blocks.
        self._update_demands(each for each in self.running if each is not sequence)
        self._invalidate()

    def _schedule_interactive_prompts(self) -> list[tuple[Any, int]]:
        if not self._prefilling and (self._can_skip_admission or not self.waiting):
            return []
        self._can_skip_admission = not self._prefilling
        self.admit(self._prefill_budget())
        return self.schedule_prefill(self._prefill_budget())

    def _enqueue(self, request: Any) -> None:
        super().add(request)
        self._can_skip_admission = False

    def _invalidate(self) -> None:
        """Count the blocks again when they are next needed, and try admission again."""
        self._cached_allocations, self._can_skip_admission = {}, False

    def _running_allocations(self) -> dict[Any, Allocation[Any]]:
        """Return the blocks that each running request holds or has been promised."""
        if not self._cached_allocations:
            sizes = self._kv_cache.blocks_held(self.running)
            for request, demand in self._demands.items():
                sizes[request] += demand.blocks
            self._cached_allocations = {r: self._allocation_of(r, n) for r, n in sizes.items()}
        return self._cached_allocations

    def _update_demands(self, requests: Iterable[Any]) -> None:
        kv_cache, self._demands = self._kv_cache, {}
        for request in requests:
            if request in self._prefilling:
                self._demands[request] = kv_cache.prefill_demand(request)
            elif -request.num_computed_tokens % kv_cache.stride < _num_to_decode(request):
                self._demands[request] = kv_cache.decode_demand(request)

    def _num_spare_blocks(self) -> int:
        promised = sum(demand.blocks for demand in self._demands.values())
        return self._kv_cache.num_free_blocks() - promised

    def _prefill_budget(self) -> int:
        """Return the step's tokens that are left once every interactive answer has its own."""
        num_decoding = sum(
            _num_to_decode(each)
            for each in self.decoding()
            # Less those whose last token is on its way. With drafts, that is not yet known.
            if each.spec_token_ids
            or each.num_output_tokens + each.num_output_placeholders < each.max_tokens
        )
        return int(self._scheduler.max_num_scheduled_tokens) - num_decoding

    def _allocation_of(self, request: Any, size: int) -> Allocation[Any]:
        num_generated = request.num_output_tokens - self._num_output_at_admission.get(request, 0)
        is_protected = self.is_protected(request, num_generated)
        return Allocation(request, self._shares[request], size, is_protected)

    def _put_most_over_share_last(self) -> None:
        """Choose vLLM's victim in case it runs out of blocks, when it preempts its last request.

        That can happen because the demand of a sliding window is an estimate.
        """
        if started := [each for each in self.allocations() if _has_started(each.item)]:
            self._scheduler.running.remove(last := most_over_share(started))
            self._scheduler.running.append(last)


def _num_to_decode(request: Any) -> int:
    """Return the tokens that a decoding request takes of the next step: its last, and drafts."""
    return 1 + len(request.spec_token_ids)


def _has_started(request: Any) -> bool:
    return bool(request.num_computed_tokens)
