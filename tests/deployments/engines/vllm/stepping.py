"""vLLM's own scheduler and KV cache, stepped as its core does, with no model behind them."""

import itertools
from collections import defaultdict, deque
from dataclasses import replace
from types import SimpleNamespace

import torch

from lorafleet_deployments.engines.vllm import translation
from lorafleet_deployments.engines.vllm.scheduler import fair_scheduler_class
from tests.deployments.engines.harness import make_request
from tests.models import VOCAB_SIZE

BLOCK = 16
BUDGET = 512  # tokens in a step
CONTEXT = 16384
PLACES = 64
WINDOW = 64
_firsts = itertools.count()


def make_config(base, is_async, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(
        model=str(base),
        config_format="hf",
        hf_overrides={"max_position_embeddings": CONTEXT},
        skip_tokenizer_init=True,
        dtype="float32",
        max_model_len=CONTEXT,
        max_num_seqs=PLACES,
        max_num_batched_tokens=BUDGET,
        block_size=BLOCK,
        async_scheduling=is_async,
        **arguments,
    ).create_engine_config()


def make_cache(num_blocks, has_window):
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
    kinds = [FullAttentionManager.config()]
    if has_window:
        kinds.append(SlidingWindowManager.config(sliding_window=WINDOW))
    groups = [KVCacheGroup({f"layer-{n}": spec}, kind, BLOCK) for n, kind in enumerate(kinds)]
    return KVCacheConfig(num_blocks, [], groups)


def new_prompt(length):
    """It shares no block with an earlier one."""
    return [*divmod(next(_firsts), VOCAB_SIZE), *[1] * (length - 2)]


class Stepper:
    def __init__(self, config, cache, stats=None):
        """Without stats, the scheduler is vLLM's unchanged."""
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(BLOCK, sha256)
        self._depth = 2 if config.scheduler_config.async_scheduling else 1
        self._in_flight = deque()
        config.cache_config.num_gpu_blocks = cache.num_blocks
        own = config.scheduler_config.get_scheduler_cls()
        self.scheduler = (fair_scheduler_class(own, stats) if stats else own)(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=SimpleNamespace(accept_tokens=lambda *_: True),
            block_size=BLOCK,
        )
        self.steps = []  # the tokens that each gave to each request
        self.made_in = defaultdict(list)  # by request, the step of each token

    def add(
        self, tenant, prompt, max_tokens, weight=1, grammar=None, is_background=False, **sampling
    ):
        """`prompt` is its ids or its length, and `grammar` a future."""
        from vllm.sampling_params import StructuredOutputsParams
        from vllm.v1.request import Request

        prompt = new_prompt(prompt) if isinstance(prompt, int) else prompt
        ours = make_request(None, prompt, max_tokens, weight=weight, is_background=is_background)
        ours = replace(ours, tenant=tenant, sampling=replace(ours.sampling, **sampling))
        schema = grammar and StructuredOutputsParams(json="{}")
        params = translation.to_sampling_params(ours, VOCAB_SIZE, schema)
        request = Request(
            ours.id, prompt, params, None, cache_salt=tenant, block_hasher=self._hasher
        )
        if grammar:
            request.structured_output_request.grammar = grammar
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        from vllm.v1.request import RequestStatus

        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self, times=1):
        from vllm.v1.outputs import ModelRunnerOutput

        for _ in range(times):
            step = self.scheduler.schedule()
            requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
            self.steps.append(dict(zip(requests, step.num_scheduled_tokens.values(), strict=True)))
            for request in requests:
                if not request.is_prefill_chunk:
                    self.made_in[request].append(len(self.steps))
            output = ModelRunnerOutput(
                req_ids=[*step.num_scheduled_tokens],
                sampled_token_ids=[[] if r.is_prefill_chunk else [7] for r in requests],
            )
            self._in_flight.append((step, output))
            if len(self._in_flight) == self._depth:
                self.scheduler.update_from_output(*self._in_flight.popleft())

    def finish(self, *requests, within=5000):
        for _ in range(within):
            if all(request.is_finished() for request in requests):
                return
            self.step()
        raise AssertionError(f"They have not finished in {within} steps.")

    def missed(self, request):
        """Runs a new request to its end, and returns the steps in which it made no token."""
        start = len(self.steps)
        self.finish(request)
        return self.made_in[request][-1] - start - request.max_tokens
