"""Runs in vLLM's workers, and keeps a schema out of the log-probabilities that they report.

vLLM masks the logits in place, draws from them, and then reports them as the model's own. So they
are put back between the last two. A step with no schema in it copies nothing.
"""

from typing import Any

from torch import Tensor


def install(runner: Any) -> None:
    masker, sampler = runner.structured_outputs_worker, runner.sampler
    mask, draw = masker.apply_grammar_bitmask, sampler.sample
    if draw.__module__ == __name__:  # two requests asked at once
        return
    saved: list[Tensor] = []

    def save_and_mask(logits: Tensor, *args: Any) -> None:
        saved.append(logits.clone())
        mask(logits, *args)

    def draw_and_restore(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        drawn = draw(logits, *args, **kwargs)
        if saved:
            logits.copy_(saved.pop())
        return drawn

    masker.apply_grammar_bitmask, sampler.sample = save_and_mask, draw_and_restore
