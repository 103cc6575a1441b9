"""Finds how large each linear layer's inputs are, so that 4-bit weights spend their digits well.

A few inputs are always far larger than the rest, and multiply their weights' errors. Quantizing
those weights scaled up, and dividing the inputs to match, removes most of the error. Which inputs
they are depends little on the text, so one short run on random tokens finds them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.cache_layout import CacheLayout
from lorafleet_deployments.engines.builtin.kernels.interface import Weight, read_rows
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.layers.swap import trace_model
from lorafleet_deployments.engines.builtin.lora_batch import LoraBatch
from lorafleet_deployments.engines.builtin.replay import Replayer
from lorafleet_deployments.models.quantized import CHUNK_VALUES

NUM_TOKENS = 96
FLOOR = 0.25  # of the median input: text may bring to life an input that random tokens leave still
POWER = 0.5


@dataclass(frozen=True)
class _Unread:
    """A weight that stays in its file, or one expert of it."""

    weight: Weight
    expert: int = 0

    def __getitem__(self, expert: int) -> "_Unread":
        return _Unread(self.weight, expert)


@dataclass
class _Observer(ReferenceKernels):
    """Widens a few of a weight's rows at a time, and adds up the squares of its inputs."""

    squares: dict[int, Tensor] = field(default_factory=dict)  # by module; experts' are pooled
    step_tokens = NUM_TOKENS

    def pack_weight(self, weight: Weight) -> Any:
        return _Unread(weight)

    def embed(self, ids: Tensor, weight: Any) -> Tensor:
        return torch.cat([read_rows(weight.weight, range(i, i + 1)) for i in ids.tolist()])

    def lora_linear(self, x: Tensor, weight: Any, module: int, segments: Any) -> Tensor:
        first_module, (*_, width, depth) = module - weight.expert, weight.weight.shape
        self.squares[first_module] = x.square().sum(0) + self.squares.get(first_module, 0)
        rows, size = (
            range(width * weight.expert, width * (weight.expert + 1)),
            CHUNK_VALUES // depth,
        )
        chunks = (rows[first : first + size] for first in range(0, width, size))
        return torch.cat([x @ read_rows(weight.weight, chunk).T for chunk in chunks], 1)


def find_input_scales(model: Any, context_length: int) -> dict[int, Tensor]:
    """Return, by each layer's index, what to multiply its weight's columns by. Spoils the model."""
    kernels, length = _Observer(), min(NUM_TOKENS, context_length)
    config = model.config.get_text_config()
    trace = trace_model(model, kernels).trace
    layout = CacheLayout(trace, length, length)
    spec, span = layout.spec, layout.spec.first_tokens(length)
    num_blocks = len(spec.windows) * spec.pages_for(length) + spec.state_blocks
    blocks = layout.allocate(max(num_blocks, 1), kernels)
    replayer = Replayer(layout.bind(blocks, kernels), kernels)
    ids = random_tokens(config.vocab_size)[:length]
    with torch.inference_mode():
        replayer.run(ids, torch.arange(length), LoraBatch(kernels, [None] * length), [span])
    return {index: _scales(squares.sqrt()) for index, squares in kernels.squares.items()}


def random_tokens(vocab_size: int) -> Tensor:
    """Return tokens about as frequent as in text, since tokenizers number the commonest first."""
    exponents = torch.rand(NUM_TOKENS, generator=torch.Generator().manual_seed(0))
    return torch.pow(vocab_size, exponents).long()


def _scales(sizes: Tensor) -> Tensor:
    return (sizes / sizes.median()).nan_to_num(1, 1).clamp(min=FLOOR) ** POWER
