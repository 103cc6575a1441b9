"""Makes vLLM's scheduler follow `batch`, in its core process.

vLLM's own controls cannot do that. Priorities are fixed when a request arrives, and never make
room for one that waits. The limit on a prompt's part of a step is the same for every prompt.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorafleet_deployments.engines.vllm import notes
from lorafleet_deployments.engines.vllm.batch import VllmBatch
from lorafleet_deployments.engines.vllm.schema_threads import SchemaThreads
from lorafleet_deployments.engines.vllm.tally import Tally

if TYPE_CHECKING:
    VllmScheduler = Any
else:
    VllmScheduler = object


def install(tally_file: Path) -> None:
    """Not through `scheduler_cls`, since only the core knows which class its platform uses."""
    from vllm.config import SchedulerConfig

    choose, tally = SchedulerConfig.get_scheduler_cls, Tally(tally_file)
    SchedulerConfig.get_scheduler_cls = lambda config: shared_by_weight(choose(config), tally)


def shared_by_weight(scheduler_class: type, tally: Tally) -> type:
    return type("FairScheduler", (_Sharing, scheduler_class), {"_tally": tally})


class _Sharing(VllmScheduler):  # type: ignore[misc]
    _tally: Tally
    waiting: Any
    need_mamba_block_aligned_split: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from vllm.v1.core.sched.request_queue import FCFSRequestQueue

        super().__init__(*args, **kwargs)
        self._batch = VllmBatch(self)
        self._parts: dict[Any, int] = {}
        self._offered = FCFSRequestQueue()
        self.structured_output_manager.executor = SchemaThreads()
        # The one place where vLLM asks how much of a step a given request may have.
        self._aligns_for_mamba = self.need_mamba_block_aligned_split
        self.need_mamba_block_aligned_split = True

    def add_request(self, request: Any) -> None:
        if output := notes.take_output(request):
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
