"""The rules of sharing, over vLLM's requests and KV cache. It runs in vLLM's core process.

vLLM gives a request blocks only as it reads it. So one that is admitted here may still be waiting
there, and the blocks that it will need are kept free by counting. Sizes are in blocks.
"""

import time
from collections.abc import Iterable
from typing import Any

from lorafleet_deployments.engines.vllm import notes
from lorafleet_deployments.engines.vllm.blocks import Blocks, Need
from lorafleet_deployments.sharing.batch import READING_STEP, FairBatch
from lorafleet_deployments.sharing.shares import LEAST_RUN, Holding, Share, furthest_ahead


class VllmBatch(FairBatch[Any]):
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._blocks = Blocks(scheduler.kv_cache_manager)
        super().__init__(self._blocks.capacity)
        self._shares: dict[Any, Share] = {}
        self._compiling: dict[Any, None] = {}  # they join the queue once they have a grammar
        self._admitted_with: dict[Any, int] = {}  # output tokens
        self._needs: dict[Any, Need] = {}  # of those that read, or may need a block, in this step
        # Counting visits every block, so these stand until one comes or goes, or they are old.
        self._holdings: dict[Any, Holding[Any]] = {}
        self._is_settled = False  # no waiter can start until then
        self._refused: dict[Any, int] = {}  # in this step, with what each asked for
        self._num_steps = 0

    def add(self, sequence: Any) -> None:
        self._shares[sequence] = notes.read_share(sequence)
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
        if self._num_steps % (LEAST_RUN // READING_STEP if self._reading else LEAST_RUN) == 0:
            self._unsettle()
        self._scheduler.kv_cache_manager.new_step_starts()  # or the last step's blocks seem busy
        self._find_needs(self.running)
        while self._num_spare() < 0 and len(self.running) > 1:
            self.preempt_furthest_ahead()
        if not self._reading and (self._is_settled or not self.waiting):
            return {}
        self._is_settled = not self._reading
        self.admit(self._budget())
        self._refused.clear()
        parts = dict(self.divide(budget := self._budget()))
        if parts and self._blocks.num_free() < self._blocks.for_length(budget):
            self._put_furthest_ahead_last()
        return parts

    def follow(self, parts: Iterable[Any], preempted: Iterable[Any]) -> None:
        """Takes in what vLLM did, as a sliding window or a Mamba layer can make it do less."""
        for request in parts:
            if request.is_prefill_chunk or not _has_started(request):
                if request not in self._reading:  # put back in its place
                    self._reading = {
                        each: None
                        for each in self.running
                        if each is request or each in self._reading
                    }
            else:
                self._reading.pop(request, None)
        for request in preempted:
            if request in self.running:
                self._preempt(request)

    def share(self, sequence: Any) -> Share:
        return self._shares[sequence]

    def holding(self, sequence: Any) -> Holding[Any]:
        if sequence in self.running:
            return self._count()[sequence]
        size = self._refused.get(sequence) or self._blocks.for_length(sequence.num_tokens)
        return self._holding(sequence, size)

    def holdings(self) -> list[Holding[Any]]:
        return list(self._count().values())

    def num_unread(self, sequence: Any) -> int:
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
        self._holdings, self._is_settled = {}, False

    def _count(self) -> dict[Any, Holding[Any]]:
        if not self._holdings:
            sizes = self._blocks.held(self.running)
            for request, need in self._needs.items():
                sizes[request] += need.blocks
            self._holdings = {each: self._holding(each, size) for each, size in sizes.items()}
        return self._holdings

    def _find_needs(self, requests: Iterable[Any]) -> None:
        blocks, self._needs = self._blocks, {}
        for request in requests:
            if request in self._reading:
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

    def _holding(self, request: Any, size: int) -> Holding[Any]:
        num_made = request.num_output_tokens - self._admitted_with.get(request, 0)
        return Holding(request, self._shares[request], size, self.is_new(request, num_made))

    def _put_furthest_ahead_last(self) -> None:
        """A sliding window's need is an estimate. If it is short, vLLM preempts its last."""
        if started := [holding for holding in self.holdings() if _has_started(holding.item)]:
            self._scheduler.running.remove(last := furthest_ahead(started))
            self._scheduler.running.append(last)


def _has_started(request: Any) -> bool:
    return bool(request.num_computed_tokens)
