"""Masks, in a vLLM worker, the tokens that adapters' trainers cut off the vocabulary.

Logit biases would not do: vLLM takes only 1,024, and leaves them out of log-probabilities.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.utils import torch_utils

from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS


class CutTokenMask:
    """Wraps the calls in which a model runner makes logits, to know whose each row is."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._sizes: dict[int, int] = {}  # of the shortened vocabularies, by adapter id
        self._row_sizes: NDArray[np.int64] | None = None  # for the logits that are still to come
        model, scorer = runner.get_model(), runner.prompt_logprobs_worker
        self._compute_logits, model.compute_logits = model.compute_logits, self._masked_logits
        self._sample, runner.sample = runner.sample, self._masked_sample
        self._score = scorer.compute_prompt_logprobs
        scorer.compute_prompt_logprobs = self._masked_score

    def add(self, lora_id: int, vocab_size: int) -> None:
        """Mask an adapter's tokens from `vocab_size` on, and forget adapters that have gone."""
        loaded = self._runner.lora_manager.list_adapters()
        self._sizes = {i: size for i, size in self._sizes.items() if i in loaded}
        self._sizes[lora_id] = vocab_size

    def _masked_sample(self, hidden_states: torch.Tensor, batch: Any, *args: Any) -> Any:
        with self._rows_of(batch, batch.cu_num_logits_np):
            return self._sample(hidden_states, batch, *args)

    def _masked_score(
        self, to_logits: Callable[..., Any], hidden_states: torch.Tensor, batch: Any, *args: Any
    ) -> Any:
        with self._rows_of(batch, batch.query_start_loc_np):
            return self._score(to_logits, hidden_states, batch, *args)

    @contextmanager
    def _rows_of(self, batch: Any, row_bounds: NDArray[np.int32]) -> Iterator[None]:
        """Announce logits, of which each request has the rows between two of `row_bounds`."""
        lora_ids = self._runner.lora_state.lora_ids[batch.idx_mapping_np].tolist()
        if not self._sizes.keys().isdisjoint(lora_ids):
            sizes = [self._sizes.get(i, self._runner.vocab_size) for i in lora_ids]
            self._row_sizes = np.repeat(sizes, np.diff(row_bounds[: len(sizes) + 1]))
        try:
            yield
        finally:
            self._row_sizes = None

    def _masked_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._compute_logits(hidden_states)
        if self._row_sizes is not None:
            # A prompt's logits come in several parts, in order.
            sizes, self._row_sizes = np.split(self._row_sizes, [len(logits)])
            first = int(sizes.min())
            tokens = torch.arange(first, logits.shape[1], device=logits.device)
            is_cut = tokens >= torch_utils.async_tensor_h2d(sizes, logits.device)[:, None]
            logits[:, first:] += is_cut * MASKED_LOGIT_BIAS
        return logits
