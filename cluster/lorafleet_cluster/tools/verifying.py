"""Holds what a fleet answers to what PEFT and transformers make of the pushed files."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer

from lorafleet import Base, Client, GenerationOptions, Model, PoolLimits, Version
from lorafleet.errors import ConfigurationError, InvalidRequestError, NotFoundError
from lorafleet_cluster.tools import answers
from lorafleet_cluster.tools.oracle import Oracle, Sample, largest_gap
from lorafleet_cluster.tools.pulled import Pulled
from lorafleet_cluster.tools.text_files import TextFiles
from lorafleet_cluster.tools.text_oracle import TextOracle
from lorafleet_cluster.tools.verdict import Gaps, Verdict
from lorafleet_store.base_files import locate

PROMPTS = (
    "The three most important things to know about the sea are",
    "Dear customer,\n\nThank you for your message of 12 March.",
    "def median(values):\n",
)
NUM_TOKENS = 16
NUM_ALTERNATIVES = 4
FLOAT32_TOLERANCE = 1e-3
# A push may set these over its files, so a difference between the two proves nothing.
TAKEN_ON_TRUST = ("system_prompt", "chat_template_kwargs", "repetition_penalty")
# Whatever the version's defaults are.
PLAIN = GenerationOptions(temperature=0, min_p=0, repetition_penalty=1, ignore_eos=True)


def verify(
    client: Client,
    name: str,
    base_model: str | None,
    prompts: Sequence[str],
    trainers_folder: Path | None = None,
) -> Verdict:
    """`trainers_folder` may hold what the fleet does not store, such as ms-swift's args.json."""
    # First, so that a push meanwhile cannot change the version.
    label = client.model(name).complete([0], **PLAIN | {"max_tokens": 1}).model
    if label == name and "@" not in name:
        raise InvalidRequestError(f"{name} is a base model. Name an adapter.")
    model = client.model(label)
    versions = client.model(label.partition("@")[0]).get().versions
    (version,) = [each for each in versions if f"{each.name}@{each.number}" == label]
    (base,) = [each for each in client.bases() if each.id == version.base]
    try:
        folder, commit = locate(base_model or base.id, base.commit or None)
    except ConfigurationError as error:
        raise NotFoundError(f"{error} Say where it is with --base.") from None

    with tempfile.TemporaryDirectory(prefix="lorafleet-verify-") as scratch:
        pulled = Pulled(model, Path(scratch))
        oracle = Oracle.of(pulled, folder)
        stored = pulled.original or [pulled.export]
        files = TextFiles([trainers_folder, *stored] if trainers_folder else stored)
        text, tokenizer = _text_oracle(model, files, folder, version, prompts)
        gaps, pools = _gaps(model, oracle, [text.encode(prompt) for prompt in prompts], base)
        # Each of two tokens may be off by the tolerance.
        compared = answers.compare(model, oracle, text, prompts, tie=2 * gaps.tolerance)
    conditions = [
        _base_and_precision(base, None if commit else folder, pools),
        f"PEFT loaded {oracle.loaded_from}. The tokenizer is {tokenizer}.",
    ]
    if taken := [each for each in TAKEN_ON_TRUST if getattr(version.defaults, each)]:
        conditions.append(f"Both sides used the version's own {', '.join(taken)}.")
    if version.other_base:
        conditions.append(
            f"It was accepted though trained on another base ({version.other_base}). That one was "
            "not compared with, and its trainer's answers may differ from these."
        )
    return Verdict(label, conditions, gaps, compared)


def _text_oracle(
    model: Model, files: TextFiles, base: Path, version: Version, prompts: Sequence[str]
) -> tuple[TextOracle, str]:
    """And whose tokenizer it has."""
    rebuilt = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
    text = TextOracle(files, base, rebuilt, version.defaults)
    if files.has_vocabulary:
        return text, "the adapter's"
    # Only the fleet's ids tell whether its operator chose the base's file as it stands.
    texts = [*prompts, answers.AWKWARD]
    found = [
        answers.ask(model, each, **PLAIN | {"max_tokens": 1}).prompt_token_ids for each in texts
    ]
    if found != list(map(text.encode, texts)) and (base / "tokenizer.json").is_file():
        other = TextOracle(
            files, base, TextFiles([base]).tokenizer(rebuilt, base), version.defaults
        )
        if found == list(map(other.encode, texts)):
            return other, "the base's tokenizer.json as it stands, which is not transformers' own"
    return text, "the base's"


def _gaps(
    model: Model, oracle: Oracle, prompts: list[list[int]], base: Base
) -> tuple[Gaps, list[PoolLimits]]:
    """And the pools that answered."""
    asked = [_ask(model, prompt) for prompt in prompts]
    samples = [sample for sample, _ in asked]
    pools = [pool for pool in base.pools if pool.name in {name for _, name in asked}]
    expected = oracle.logprobs(samples)
    # In 16 bits, the fleet may be twice as far from float32 as PEFT itself then is.
    dtypes = {pool.dtype for pool in pools}
    own_errors = [largest_gap(oracle.logprobs(samples, dtype), expected) for dtype in dtypes]
    gaps = Gaps(
        num_compared=len(expected),
        error=largest_gap([p for s in samples for top in s.top for p in top.values()], expected),
        tolerance=max(FLOAT32_TOLERANCE, 2 * max(own_errors)),
        base_error=largest_gap(oracle.base_logprobs(samples), expected),
    )
    return gaps, pools


def _ask(model: Model, prompt: list[int]) -> tuple[Sample, str]:
    """The fleet's answer, and the pool that gave it."""
    answer = model.complete(
        prompt, **PLAIN | {"max_tokens": NUM_TOKENS, "logprobs": NUM_ALTERNATIVES}
    )
    top = [{each.token_id: each.logprob for each in token.top} for token in answer.logprobs]
    return Sample(prompt, answer.token_ids, top), answer.served.pool if answer.served else ""


def _base_and_precision(base: Base, folder: Path | None, pools: list[PoolLimits]) -> str:
    commit = f" at commit {base.commit}" if base.commit else ""
    source = f", as read from {folder}," if folder else ""
    precisions = {
        f"{p.dtype}, quantized to {p.quantization}" if p.quantization else p.dtype for p in pools
    }
    return (
        f"It was compared on {base.id}{commit}{source} in float32. "
        f"The fleet ran it in {' and '.join(sorted(precisions))}."
    )
