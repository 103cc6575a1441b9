"""Prompt-lookup speculation: when vLLM drafts, and a check of drafts that changes no token.

vLLM's rejection sampling keeps an answer's distribution, but draws other tokens than its sampler
would from the same seed. They would then depend on the batch, and on where the answer was paused.
"""

from typing import TYPE_CHECKING, Any

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.protocol import EngineSettings

if TYPE_CHECKING:
    from torch import Tensor

# A GPU reads its weights in about the time that it takes to multiply this many rows by them. In a
# fuller step, drafts would slow every answer down.
FREE_STEP_TOKENS = 256
LEAST_STEP_TOKENS = 2048  # vLLM's max_num_batched_tokens, on the devices where it is lowest
SHORTEST_MATCH, LONGEST_MATCH = 2, 4  # of an answer's last tokens, with those that came before


def check_speculation(settings: EngineSettings) -> None:
    """Reject a `speculative_tokens` with which vLLM would not start, or not use our check."""
    if not settings.speculative_tokens:
        return
    if settings.device == "hpu":
        raise ConfigurationError("Pools on Gaudi do not speculate. Remove speculative_tokens.")
    if (needed := settings.max_requests * (1 + settings.speculative_tokens)) > _step(settings):
        raise ConfigurationError(
            "vLLM needs room in a step for every request's drafts. Lower speculative_tokens or "
            f"max_requests, or set the option max_num_batched_tokens to {needed} or more."
        )


def speculative_config(settings: EngineSettings) -> dict[str, Any] | None:
    """Return vLLM's configuration for a pool's `speculative_tokens`."""
    if not (count := settings.speculative_tokens):
        return None
    step_tokens = min(FREE_STEP_TOKENS, _step(settings) // 2)  # prompts keep the other half
    largest_batch = max(step_tokens // (1 + count), 1)
    return {
        "method": "ngram",
        "num_speculative_tokens": count,
        "prompt_lookup_min": SHORTEST_MATCH,
        "prompt_lookup_max": LONGEST_MATCH,
        # Ranges of batch sizes, of which the last goes on without end.
        "num_speculative_tokens_per_batch_size": [
            (1, largest_batch, count),
            (largest_batch + 1, largest_batch + 1, 0),
        ],
    }


def _step(settings: EngineSettings) -> int:
    """Return how many tokens a step is sure to hold."""
    return int(settings.number("max_num_batched_tokens", LEAST_STEP_TOKENS))


def install_verification() -> None:
    """Make vLLM accept only the drafts that its sampler draws too. Call it in a worker."""
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    RejectionSampler._verify = _verify


def _verify(
    self: Any,
    logits: "Tensor",
    draft_logits: None,
    inputs: "Tensor",
    positions: "Tensor",
    row_bounds: "Tensor",
    requests: "Tensor",
    requests_on_host: Any,
    request_of_row: "Tensor",
    place_of_row: "Tensor",
    lengths_on_host: Any,
) -> tuple["Tensor", "Tensor", "Tensor"]:
    """Sample every row as in an ordinary step. A draft is accepted as often as by rejection."""
    drawn, processed = self.sampler.sample(
        logits,
        request_of_row,
        requests,
        requests_on_host,
        positions,
        inputs,
        place_of_row,
        lengths_on_host,
    )
    return processed, *accept_matching(drawn, inputs, row_bounds, self.num_speculative_steps)


def accept_matching(
    drawn: "Tensor", inputs: "Tensor", row_bounds: "Tensor", max_drafts: int
) -> tuple["Tensor", "Tensor"]:
    """Return each request's drawn tokens, padded to one width, and how many of them stand.

    A request has a row for its last token and one for each draft, between two of `row_bounds`. A
    row's token stands if every draft that it was given is what the row before drew.
    """
    import torch

    starts, ends = row_bounds[:-1, None], row_bounds[1:, None]
    rows = starts + torch.arange(1 + max_drafts, device=drawn.device)
    has_row, rows = rows < ends, rows.minimum(ends - 1)
    tokens = drawn[rows]
    matches = has_row[:, 1:] & (inputs[rows[:, 1:]] == tokens[:, :-1])
    return tokens, 1 + matches.cumprod(1).sum(1, dtype=torch.int32)
