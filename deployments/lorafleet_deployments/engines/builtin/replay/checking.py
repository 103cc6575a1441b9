"""Trusts a recording only once it has agreed with the model on other tokens than its own."""

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import Span
from lorafleet_deployments.engines.builtin.layers.layer import Context
from lorafleet_deployments.engines.builtin.replay.player import Player
from lorafleet_deployments.engines.builtin.replay.recorder import record

PROBE = [1, 0, 2, 1, 3]
# Of a row's size, and well above rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def checked_player(decoder: nn.Module, context: Context) -> Player | None:
    """It overwrites the cache's first page."""
    with context.step([None], [Span(0, 1, [0])]):
        recording = record(decoder, context)
    if not recording:
        return None
    player, positions = Player(recording, context), list(range(len(PROBE)))
    with torch.inference_mode(), context.step([None] * len(PROBE), [Span(0, len(PROBE), [0])]):
        expected = decode(decoder, context, PROBE, positions)
        errors = (player.run(PROBE, positions) - expected).float().norm(dim=-1)
    allowed = TOLERANCE[expected.dtype] * expected.float().norm(dim=-1)
    return player if (errors <= allowed).all() else None


def decode(decoder: nn.Module, context: Context, ids: list[int], positions: list[int]) -> Tensor:
    """The hidden states, by the model's own code."""
    inputs = {"input_ids": context.ids([ids]), "position_ids": context.ids([positions])}
    hidden: Tensor = decoder(**inputs, use_cache=False, attend=context.attend).last_hidden_state
    return hidden[0]
