"""Holds what a fleet answers to what PEFT computes for the same tokens."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adapter_store.base_files import locate
from cluster.tools.oracle import Oracle, Sample, largest_gap
from lorafleet import Client, Model
from lorafleet.errors import ConfigurationError, InvalidRequestError, NotFoundError

PROMPTS = (
    "The three most important things to know about the sea are",
    "Dear customer,\n\nThank you for your message of 12 March.",
    "def median(values):\n",
)
NUM_TOKENS = 16
NUM_ALTERNATIVES = 4
FLOAT32_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Verdict:
    label: str
    loaded_from: str
    num_compared: int
    error: float  # the largest difference from PEFT in float32
    tolerance: float
    base_error: float  # the same, for the base model alone

    @property
    def is_exact(self) -> bool:
        return self.error <= self.tolerance < self.base_error

    def __str__(self) -> str:
        if self.error > self.tolerance:
            finding = "does NOT match PEFT"
        elif self.is_exact:
            finding = "matches PEFT"
        else:
            finding = "cannot be told from its base on these prompts. Try others with --prompt"
        return (
            f"{self.label} {finding}.\n"
            f"PEFT loaded {self.loaded_from}.\n"
            f"Over {self.num_compared} log-probabilities the fleet is at most {self.error:.1e} "
            f"away, and may be {self.tolerance:.1e}. The base model is {self.base_error:.1e} away."
        )


def verify(client: Client, name: str, base_model: str | None, prompts: Sequence[str]) -> Verdict:
    # First, so that a push meanwhile cannot change the version.
    label = client.model(name).complete([0], max_tokens=1).model
    if label == name and "@" not in name:
        raise InvalidRequestError(f"{name} is a base model. Name an adapter.")
    model = client.model(label)
    versions = client.model(label.partition("@")[0]).get().versions
    (version,) = [each for each in versions if f"{each.name}@{each.number}" == label]
    (base,) = [each for each in client.bases() if each.id == version.base]
    try:
        folder, _ = locate(base_model or base.id, base.commit or None)
    except ConfigurationError as error:
        raise NotFoundError(f"{error} Say where it is with --base.") from None

    with tempfile.TemporaryDirectory(prefix="lorafleet-verify-") as scratch:
        oracle = Oracle.of(model, folder, Path(scratch))
        asked = [_ask(model, oracle.encode(prompt)) for prompt in prompts]
        samples = [sample for sample, _ in asked]
        expected = oracle.logprobs(samples)
        # In 16 bits, the fleet may be twice as far from float32 as PEFT itself then is.
        dtypes = {pool.dtype for pool in base.pools if pool.name in {p for _, p in asked}}
        own_errors = [largest_gap(oracle.logprobs(samples, d), expected) for d in dtypes]
        return Verdict(
            label=label,
            loaded_from=oracle.loaded_from,
            num_compared=len(expected),
            error=largest_gap(
                [p for s in samples for top in s.top for p in top.values()], expected
            ),
            tolerance=max(FLOAT32_TOLERANCE, 2 * max(own_errors)),
            base_error=largest_gap(oracle.base_logprobs(samples), expected),
        )


def _ask(model: Model, prompt: list[int]) -> tuple[Sample, str]:
    """The fleet's answer, and the pool that gave it."""
    answer = model.complete(
        prompt, max_tokens=NUM_TOKENS, temperature=0, logprobs=NUM_ALTERNATIVES, ignore_eos=True
    )
    top = [{each.token_id: each.logprob for each in token.top} for token in answer.logprobs]
    return Sample(prompt, answer.token_ids, top), answer.served.pool if answer.served else ""
