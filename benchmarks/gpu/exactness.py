"""A mixed batch against PEFT, by the rule for 16 bits."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.engine_loop import Request, answer
from benchmarks.gpu.models import BASE
from lorafleet_deployments.engines.builtin.lora_batch import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.protocol import SamplingParams, Token

LARGEST_RATIO = 2  # of the engine's error to PEFT's own at that precision
CHECKED_TOKENS, ALTERNATIVES = 6, 20


def check_mixed_batch(
    model: ModelRunner, adapters: dict[str, PreparedAdapter], peft: Any, prompt_tokens: int
) -> None:
    """Answer with the base and each adapter at once, and compare our error with PEFT's own."""
    names = [BASE, *adapters]
    prompts = torch.randint(model.vocab_size, (len(names), prompt_tokens)).tolist()
    requests = map(Request, prompts, map(adapters.get, names))
    answers = answer(model, requests, CHECKED_TOKENS, SamplingParams(logprobs=ALTERNATIVES)).answers
    found = torch.tensor([[p for token in each for _, p in token.top] for each in answers])

    rounded = _teacher_forced(peft, names, prompts, answers)
    expected = _teacher_forced(peft.float(), names, prompts, answers)
    unadapted = _teacher_forced(peft, [BASE] * len(names), prompts, answers)

    pefts_error = (rounded - expected).norm(dim=1)
    ratios = (found - expected).norm(dim=1) / pefts_error
    mistaken = ((unadapted - expected).norm(dim=1) / pefts_error)[1:]
    print(
        f"Our error against float32 PEFT is {ratios.min():.2f} to {ratios.max():.2f} times PEFT's "
        f"own, and may be {LARGEST_RATIO}. Leaving the adapter out gives at least "
        f"{mistaken.min():.1f}, and must give more than {LARGEST_RATIO}."
    )
    assert ratios.max() <= LARGEST_RATIO < mistaken.min()


@torch.no_grad()
def _teacher_forced(
    peft: Any, names: list[str], prompts: list[list[int]], answers: list[list[Token]]
) -> Tensor:
    """Return PEFT's log-probabilities of our alternatives: [answers, tokens * alternatives]."""
    pairs = zip(prompts, answers, strict=True)
    ids = torch.tensor([prompt + [token.id for token in each[:-1]] for prompt, each in pairs])
    top = torch.tensor([[[i for i, _ in token.top] for token in each] for each in answers])
    output = peft(ids.to(peft.device), adapter_names=names, logits_to_keep=CHECKED_TOKENS)
    logits: Tensor = output.logits
    return logits.float().log_softmax(-1).cpu().gather(2, top).flatten(1)
