"""Makes the scheduler in vLLM's core process share steps and the KV cache by weight."""

import math
import mmap
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lorafleet_deployments.engines.vllm import translation
from lorafleet_deployments.engines.vllm.structured_output import FairGrammarExecutor
from lorafleet_deployments.fairness.batch import PREFILL_STEP_TOKENS, FairBatch
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS, Allocation, Share, most_over_share

if TYPE_CHECKING:
    VllmScheduler = Any
else:
    VllmScheduler = object


# Counts that vLLM's core keeps and the replica reads, in memory that both have mapped.
#
# vLLM's own statistics cost time at every step, and come only with a step that has output.


NAMES = ("steps", "preemptions")


class SchedulerStats:
    def __init__(self, file: Path) -> None:
        """The file may be removed once both processes have opened it."""
        with file.open("a+b") as opened:
            opened.truncate(8 * len(NAMES))
            self._counts = memoryview(mmap.mmap(opened.fileno(), 0)).cast("Q")

    def add(self, name: str, count: int) -> None:
        self._counts[NAMES.index(name)] += count

    def counters(self) -> dict[str, int]:
        return dict(zip(NAMES, self._counts, strict=True))


# Questions to vLLM's KV cache, in its core process. None of them takes or frees a block.
#
# A model's layers may be of several kinds, such as those with a sliding window, and all draw on one
# pool. So room is counted in that pool's blocks, and vLLM does the arithmetic.


class Need(NamedTuple):
    tokens: int  # to read, before it can make one
    blocks: int  # to take from the free ones for that


class KVCacheView:
    def __init__(self, manager: Any) -> None:
        """Of vLLM's KVCacheManager."""
        self._manager = manager
        self._no_blocks = manager.empty_kv_cache_blocks
        self._for_any = cache(lambda length: self._to_take("", length, 0, self._no_blocks))
        self.capacity: int = manager.block_pool.get_num_free_blocks()
        # A sequence needs more only at multiples of this many tokens.
        self.stride = math.gcd(*(m.block_size for m in manager.coordinator.single_type_managers))

    def num_free(self) -> int:
        return int(self._manager.block_pool.get_num_free_blocks())

    def for_length(self, length: int) -> int:
        """What a sequence takes if it shares nothing."""
        return self._for_any(math.ceil(length / self.stride) * self.stride)

    def need_to_read(self, request: Any) -> Need:
        found, start = self._no_blocks, request.num_computed_tokens
        if not start:
            found, start, _ = self._manager.get_computed_blocks(request)
        length = request.num_tokens
        return Need(length - start, self._to_take(request.request_id, length, start, found))

    def need_to_decode(self, request: Any) -> Need:
        start = request.num_computed_tokens
        blocks = self._to_take(request.request_id, start + 1, start, self._no_blocks, False)
        return Need(0, blocks)

    def held(self, requests: Iterable[Any]) -> dict[Any, int]:
        """A block that several hold counts for the first."""
        seen: set[int] = set()
        held = {}
        for request in requests:
            before = len(seen)
            for blocks in self._manager.get_blocks(request.request_id).blocks:
                seen.update(map(id, blocks))
            held[request] = len(seen) - before
        return held

    def _to_take(self, name: str, length: int, start: int, found: Any, at_peak: bool = True) -> int:
        """`at_peak` allows for a sliding window's giving blocks back as a prompt is read."""
        length = min(length, self._manager.max_model_len)
        blocks: int = self._manager.coordinator.get_num_blocks_to_allocate(
            request_id=name,
            num_tokens=length,
            new_computed_blocks=found.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=start,
            num_local_computed_tokens=start,
            num_tokens_main_model=length,
            apply_admission_cap=at_peak,
        )
        return blocks


# The rules of sharing, over vLLM's requests and KV cache. It runs in vLLM's core process.
#
# vLLM gives a request blocks only as it reads it. So one that is admitted here may still be waiting
# there, and the blocks that it will need are kept free by counting. Sizes are in blocks.


class VllmBatch(FairBatch[Any]):
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._blocks = KVCacheView(scheduler.kv_cache_manager)
        super().__init__(self._blocks.capacity)
        self._shares: dict[Any, Share] = {}
        self._compiling: dict[Any, None] = {}  # they join the queue once they have a grammar
        self._admitted_with: dict[Any, int] = {}  # output tokens
        self._needs: dict[Any, Need] = {}  # of those that read, or may need a block, in this step
        # Counting visits every block, so these stand until one comes or goes, or they are old.
        self._allocations: dict[Any, Allocation[Any]] = {}
        self._is_settled = False  # no waiter can start until then
        self._refused: dict[Any, int] = {}  # in this step, with what each asked for
        self._num_steps = 0

    def add(self, sequence: Any) -> None:
        self._shares[sequence] = translation.read_share(sequence)
        if sequence.use_structured_output:
            self._compiling[sequence] = None
        else:
            self._enqueue(sequence)

    def remove(self, sequence: Any) -> None:
        super().remove(sequence)
        for each in (self._shares, self._compiling, self._admitted_with):
            each.pop(sequence, None)
        self._unsettle()

    def plan(self) -> dict[Any, int]:
        """Makes room for the next step, and returns how much of each prompt it reads."""
        for request in [r for r in self._compiling if r.structured_output_request.is_grammar_ready]:
            del self._compiling[request]
            self._enqueue(request)
        self._num_steps += 1
        if (
            self._num_steps
            % (MIN_RUN_TOKENS // PREFILL_STEP_TOKENS if self._prefilling else MIN_RUN_TOKENS)
            == 0
        ):
            self._unsettle()
        self._scheduler.kv_cache_manager.new_step_starts()  # or the last step's blocks seem busy
        self._find_needs(self.running)
        while self._num_spare() < 0 and len(self.running) > 1:
            self.preempt_most_over_share()
        if not self._prefilling and (self._is_settled or not self.waiting):
            return {}
        self._is_settled = not self._prefilling
        self.admit(self._budget())
        self._refused.clear()
        parts = dict(self.schedule_prefill(budget := self._budget()))
        if parts and self._blocks.num_free() < self._blocks.for_length(budget):
            self._put_furthest_ahead_last()
        return parts

    def follow(self, parts: Iterable[Any], preempted: Iterable[Any]) -> None:
        """Takes in what vLLM did, as a sliding window or a Mamba layer can make it do less."""
        for request in parts:
            if request.is_prefill_chunk or not _has_started(request):
                if request not in self._prefilling:  # put back in its place
                    self._prefilling = {
                        each: None
                        for each in self.running
                        if each is request or each in self._prefilling
                    }
            else:
                self._prefilling.pop(request, None)
        for request in preempted:
            if request in self.running:
                self._preempt(request)

    def share(self, sequence: Any) -> Share:
        return self._shares[sequence]

    def allocation(self, sequence: Any) -> Allocation[Any]:
        if sequence in self.running:
            return self._count()[sequence]
        size = self._refused.get(sequence) or self._blocks.for_length(sequence.num_tokens)
        return self._holding(sequence, size)

    def allocations(self) -> list[Allocation[Any]]:
        return list(self._count().values())

    def num_to_prefill(self, sequence: Any) -> int:
        return self._needs[sequence].tokens

    def allocate(self, sequence: Any) -> int | None:
        if (
            len(self.running) >= self._scheduler.max_num_running_reqs
            # vLLM's workers must hear of a preemption, and return its last token, before it ends.
            or sequence.num_in_flight_tokens
            or sequence.request_id in self._scheduler.reset_preempted_req_ids
        ):
            self._is_settled = False
            return None
        need = self._blocks.need_to_read(sequence)
        if (lacking := need.blocks - self._num_spare()) > 0:
            self._refused[sequence] = need.blocks
            return lacking
        self._needs[sequence] = need
        self._admitted_with[sequence] = sequence.num_output_tokens
        self._unsettle()
        return 0

    def evict(self, sequence: Any) -> None:
        if _has_started(sequence):
            self._scheduler.running.remove(sequence)
            self._scheduler._preempt_request(sequence, time.monotonic())
        # Another may have counted on sharing its blocks.
        self._find_needs(each for each in self.running if each is not sequence)
        self._unsettle()

    def _enqueue(self, request: Any) -> None:
        super().add(request)
        self._is_settled = False

    def _unsettle(self) -> None:
        self._allocations, self._is_settled = {}, False

    def _count(self) -> dict[Any, Allocation[Any]]:
        if not self._allocations:
            sizes = self._blocks.held(self.running)
            for request, need in self._needs.items():
                sizes[request] += need.blocks
            self._allocations = {each: self._holding(each, size) for each, size in sizes.items()}
        return self._allocations

    def _find_needs(self, requests: Iterable[Any]) -> None:
        blocks, self._needs = self._blocks, {}
        for request in requests:
            if request in self._prefilling:
                self._needs[request] = blocks.need_to_read(request)
            elif request.num_computed_tokens % blocks.stride == 0:
                self._needs[request] = blocks.need_to_decode(request)

    def _num_spare(self) -> int:
        return self._blocks.num_free() - sum(need.blocks for need in self._needs.values())

    def _budget(self) -> int:
        """For prompts, once every answer has its next token."""
        num_decoding = sum(  # less those whose last token is on its way
            each.num_output_tokens + each.num_output_placeholders < each.max_tokens
            for each in self.decoding()
        )
        return int(self._scheduler.max_num_scheduled_tokens) - num_decoding

    def _holding(self, request: Any, size: int) -> Allocation[Any]:
        num_made = request.num_output_tokens - self._admitted_with.get(request, 0)
        return Allocation(
            request, self._shares[request], size, self.is_protected(request, num_made)
        )

    def _put_furthest_ahead_last(self) -> None:
        """A sliding window's need is an estimate. If it is short, vLLM preempts its last."""
        if started := [
            allocation for allocation in self.allocations() if _has_started(allocation.item)
        ]:
            self._scheduler.running.remove(last := most_over_share(started))
            self._scheduler.running.append(last)


def _has_started(request: Any) -> bool:
    return bool(request.num_computed_tokens)


# Makes vLLM's scheduler follow `batch`, in its core process.
#
# vLLM's own controls cannot do that. Priorities are fixed when a request arrives, and never make
# room for one that waits. The limit on a prompt's part of a step is the same for every prompt.


def install(tally_file: Path) -> None:
    """Not through `scheduler_cls`, since only the core knows which class its platform uses."""
    from vllm.config import SchedulerConfig

    choose, tally = SchedulerConfig.get_scheduler_cls, SchedulerStats(tally_file)
    SchedulerConfig.get_scheduler_cls = lambda config: shared_by_weight(choose(config), tally)


def shared_by_weight(scheduler_class: type, tally: SchedulerStats) -> type:
    return type("FairScheduler", (_Sharing, scheduler_class), {"_tally": tally})


class _Sharing(VllmScheduler):  # type: ignore[misc]
    _tally: SchedulerStats
    waiting: Any
    need_mamba_block_aligned_split: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from vllm.v1.core.sched.request_queue import FCFSRequestQueue

        super().__init__(*args, **kwargs)
        self._batch = VllmBatch(self)
        self._parts: dict[Any, int] = {}
        self._offered = FCFSRequestQueue()
        self.structured_output_manager.executor = FairGrammarExecutor()
        # The one place where vLLM asks how much of a step a given request may have.
        self._aligns_for_mamba = self.need_mamba_block_aligned_split
        self.need_mamba_block_aligned_split = True

    def add_request(self, request: Any) -> None:
        if output := translation.take_output(request):
            # It is now like one that vLLM preempted, so its penalties count these tokens.
            request.append_output_token_ids(output)
            request.prefill_stats = None  # they assert that only a prompt is found in the cache
        super().add_request(request)
        self._batch.add(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM sees only those of its waiting requests that start in this step."""
        self._parts = self._batch.plan()
        queue, self.waiting = self.waiting, self._offered
        if starting := [request for request in self._parts if not request.num_computed_tokens]:
            queue.remove_requests(starting)
            self._offered.extend(starting)
        step = super().schedule(*args, **kwargs)
        queue.prepend_requests(self._offered)
        self._offered.clear()
        self.waiting = queue
        preempted = [self.requests[name] for name in step.preempted_req_ids]
        self._batch.follow(self._parts, preempted)
        self._tally.add("preemptions", len(preempted))
        return step

    def update_from_output(self, step: Any, *args: Any) -> Any:
        self._tally.add("steps", step.total_num_scheduled_tokens > 0)
        return super().update_from_output(step, *args)

    def _mamba_block_aligned_split(self, request: Any, count: int, *args: Any) -> int:
        # vLLM turns chunking off for a few models, and then starts only prompts that fit whole.
        if self.scheduler_config.enable_chunked_prefill:
            count = min(count, self._parts.get(request, 0 if request.is_prefill_chunk else 1))
        if count and self._aligns_for_mamba:
            count = super()._mamba_block_aligned_split(request, count, *args)
        return count

    def _enqueue_waiting_request(self, request: Any) -> None:
        self.waiting.add_request(request)  # vLLM 0.26 has a second queue, which would go first

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch.remove(request)
        return super()._free_request(request, *args, **kwargs)
