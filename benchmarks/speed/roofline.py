"""The arithmetic and the memory traffic that a run needs of a server that computes in float32."""

import math
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.speed.assets import FULL, AdapterShape, Assets
from lorafleet_cluster.bench.workloads import BenchRequest
from lorafleet_deployments.models.files import weight_files


def work_per_token(
    assets: Assets, kind: AdapterShape, requests: Sequence[BenchRequest], concurrency: int
) -> dict[str, float]:
    """Return the FLOPs and the bytes read for each output token.

    A step reads the checkpoint and each of its adapters once, and its requests' keys and values.
    Caches are taken to hold none of those. Norms, activations and sampling count as free.
    """
    layers = {path: module.shape for path, module in assets.modules(FULL).items()}
    weights = sum(map(math.prod, layers.values()))
    head = next(math.prod(m.shape) for m in assets.base.modules.values() if m.kind == "head")
    factors = kind.rank * sum(sum(module.shape) for module in assets.modules(kind).values())
    queries = sum(shape[0] for path, shape in layers.items() if path.endswith("q_proj"))
    keys = sum(shape[0] for path, shape in layers.items() if path.endswith("k_proj"))
    stored = sum((assets.model / name).stat().st_size for name in weight_files(assets.model))
    parameters = sum(math.prod(module.shape) for module in assets.base.modules.values())
    step_bytes = stored * (weights + head) / (parameters - head * assets.base.is_tied)

    def steps(some: Sequence[BenchRequest]) -> float:
        lengths = [request.new_tokens for request in some]
        return max(max(lengths), sum(lengths) / concurrency)

    flops, traffic, by_adapter = 0, steps(requests) * step_bytes, defaultdict(list)
    for request in requests:
        length = len(request.prompt) + request.new_tokens - 1
        flops += 2 * length * (weights + factors * (request.adapter is not None))
        flops += 2 * request.new_tokens * head + 2 * queries * length * (length + 1)
        traffic += 2 * 4 * keys * sum(range(len(request.prompt), length + 1))
        if request.adapter is not None:
            by_adapter[request.adapter].append(request)
    traffic += kind.item_bytes * factors * sum(map(steps, by_adapter.values()))
    tokens = sum(request.new_tokens for request in requests)
    return {"flops": flops / tokens, "bytes": traffic / tokens}
