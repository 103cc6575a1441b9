"""Lets each request in a vLLM worker have its own `logprobs_mode`.

vLLM has one mode for the whole engine, and its raw log-probabilities come after a schema's mask,
which it applies in place. So this puts it in the mode where it reports whatever logits its sampler
returns, and has the sampler return the right ones for each row.
"""

from typing import Any

import numpy as np
import torch
from vllm.utils import torch_utils

from lorafleet_deployments.engines.vllm.translation import reports_processed


class LogprobsModes:
    """Wraps a model runner's sampler. A step with no schema and one mode copies nothing."""

    def __init__(self, runner: Any) -> None:
        masker, sampler = runner.structured_outputs_worker, runner.sampler
        self._is_processed = np.zeros(runner.max_num_reqs, np.bool_)  # by a request's place
        self._unmasked: torch.Tensor | None = None  # this step's rows that are still to be sampled
        self._add_request, sampler.add_request = sampler.add_request, self._note_mode
        self._mask, masker.apply_grammar_bitmask = masker.apply_grammar_bitmask, self._save_and_mask
        self._sample, sampler.sample = sampler.sample, self._sample_and_choose
        sampler.logprobs_mode = "processed_logprobs"

    def _note_mode(self, place: int, params: Any) -> None:
        self._is_processed[place] = reports_processed(params)
        self._add_request(place, params)

    def _save_and_mask(self, logits: torch.Tensor, *args: Any) -> None:
        self._unmasked = logits.clone()
        self._mask(logits, *args)

    def _sample_and_choose(
        self,
        logits: torch.Tensor,
        place_of_row: torch.Tensor,
        places: torch.Tensor,
        places_on_host: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tokens that were drawn, and the logits to report."""
        raw = logits
        if self._unmasked is not None:  # a large step with drafts is sampled in parts
            raw, rest = self._unmasked[: len(logits)], self._unmasked[len(logits) :]
            self._unmasked = rest if len(rest) else None
        drawn, processed = self._sample(
            logits, place_of_row, places, places_on_host, *args, **kwargs
        )
        wanted = self._is_processed[places_on_host]
        if wanted.all() or not wanted.any():
            return drawn, processed if wanted.all() else raw
        is_processed = torch_utils.async_tensor_h2d(self._is_processed.copy(), logits.device)
        return drawn, torch.where(is_processed[place_of_row, None], processed, raw)
