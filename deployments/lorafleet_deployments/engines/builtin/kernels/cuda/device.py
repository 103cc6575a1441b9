"""What differs between a GPU and Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")


def upload(words: Any) -> Tensor:
    """Copy integers to the device."""
    return torch.tensor(words, dtype=torch.int64, device=DEVICE)


def free_bytes() -> int | None:
    """Return the free memory, less a tenth of the device for activations, graphs and waste."""
    if IS_INTERPRETED:
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return free - total // 10


class GraphPool:
    """Captures CUDA graphs, which run one at a time and so share their scratch memory."""

    def __init__(self) -> None:
        self._pool = None if IS_INTERPRETED else torch.cuda.graph_pool_handle()
        # On torch's shared one, another engine's end would free the workspace that cuBLAS uses.
        self._stream = None if IS_INTERPRETED else torch.cuda.Stream()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats those launches, which must have been made once before."""
        if IS_INTERPRETED:
            return launch
        graph = torch.cuda.CUDAGraph()
        # Another thread may be copying an adapter to the device meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # it would multiply bfloat16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
