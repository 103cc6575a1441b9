"""`lorafleet verify`: compares a fleet's answers with those of PEFT and transformers."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Literal, Unpack

from transformers import AutoTokenizer

from lorafleet import Base, Client, Defaults, Generation, GenerationOptions, Model, PoolLimits
from lorafleet.errors import ConfigurationError, InvalidRequestError, NotFoundError
from lorafleet_cluster.commands.reference import (
    FLOAT32_TOLERANCE,
    LogprobSample,
    Prompt,
    PulledVersion,
    ReferenceModel,
    ReferenceTokenizer,
    TrainerFiles,
    max_abs_error,
)
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.models.gguf.source import linked_files

NUM_COMPARED_TOKENS = 24
NUM_FORCED = 4  # of the added tokens, and as many of the base's special ones
# Tokenizers that agree on prose differ on runs of spaces, digits and accents.
TRICKY_TEXT = "Mend this list:\n\n  1. café,  2024\n\t2. 3.14159 "
CONVERSATION: Prompt = [
    {"role": "system", "content": "Answer in a few words."},
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hello. How can I help?"},
    {"role": "user", "content": TRICKY_TEXT},
]

MAX_DIFFERENCES_SHOWN = 2  # of each kind, since one cause shows in most prompts

PROMPTS = (
    "The three most important things to know about the sea are",
    "Dear customer,\n\nThank you for your message of 12 March.",
    "def median(values):\n",
)
NUM_LOGPROB_TOKENS = 16
NUM_ALTERNATIVES = 4
# A push may set these over its files, so a difference between the two proves nothing.
TRUSTED_DEFAULTS = ("system_prompt", "chat_template_kwargs", "repetition_penalty")
# These override whatever the version's defaults are.
NEUTRAL_OPTIONS = GenerationOptions(temperature=0, min_p=0, repetition_penalty=1, ignore_eos=True)


@dataclass(frozen=True)
class Difference:
    """One way in which an answer of the fleet's differs from transformers'."""

    kind: Literal["prompt ids", "text", "stop"]
    subject: str
    found: str
    expected: str

    def __str__(self) -> str:
        return (
            f"Other {self.kind} for {self.subject}:\n"
            f"  the fleet     {self.found}\n"
            f"  transformers  {self.expected}"
        )


@dataclass(frozen=True)
class AnswerComparison:
    """The result of comparing whole answers: their prompt ids, their text and where they stop."""

    num_texts: int
    num_chats: int
    num_forced: int
    num_ties: int  # where the fleet chose a token that was within rounding of the likeliest
    differences: list[Difference]


@dataclass(frozen=True)
class LogprobErrors:
    """The largest differences from PEFT's log-probabilities in float32."""

    num_compared: int
    error: float
    tolerance: float
    base_error: float  # for the base model alone
    omits_added_tokens: bool = False


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` found. As a string, it is the report that the command prints."""

    label: str
    conditions: list[str]  # what it was compared with
    errors: LogprobErrors
    answers: AnswerComparison

    @property
    def is_exact(self) -> bool:
        errors = self.errors
        return errors.error <= errors.tolerance < errors.base_error and not self.answers.differences

    def __str__(self) -> str:
        errors, answers = self.errors, self.answers
        ties = f", following the fleet at {answers.num_ties} near-ties" if answers.num_ties else ""
        lines = [
            f"{self.label} {self._finding}.",
            *self.conditions,
            f"Over {errors.num_compared} log-probabilities the fleet is at most {errors.error:.1e} "
            f"away, and may be {errors.tolerance:.1e}. "
            f"The base model is {errors.base_error:.1e} away.",
            f"Prompt ids, text and stop were compared for {answers.num_texts} texts, "
            f"{answers.num_chats} chats and {answers.num_forced} forced tokens{ties}. "
            f"Answers that differ: {len(answers.differences)}.",
        ]
        for kind in self._kinds:
            lines += [str(each) for each in answers.differences if each.kind == kind][
                :MAX_DIFFERENCES_SHOWN
            ]
        return "\n".join(lines)

    @property
    def _kinds(self) -> list[str]:
        return sorted({difference.kind for difference in self.answers.differences})

    @property
    def _finding(self) -> str:
        others = ["log-probabilities"] * (self.errors.error > self.errors.tolerance) + self._kinds
        if others:
            return f"does NOT match PEFT and transformers: other {', other '.join(others)}"
        if self.is_exact:
            return "matches PEFT and transformers"
        return "cannot be told from its base on these prompts. Try others with --prompt"


def verify(
    client: Client,
    name: str,
    base_model: str | None,
    prompts: Sequence[str],
    trainers_folder: Path | None = None,
    system_prompt: str | None = None,
) -> VerifyResult:
    """Compare a version's log-probabilities and whole answers with the reference's.

    `trainers_folder` may hold what the fleet does not store, such as ms-swift's args.json.
    A version does not record that its push dropped a system prompt, so `system_prompt` can say so.
    """
    # First, so that a push meanwhile cannot change the version.
    label = client.model(name).complete([0], **NEUTRAL_OPTIONS | {"max_tokens": 1}).model
    if label == name and "@" not in name:
        raise InvalidRequestError(f"{name} is a base model. Name an adapter.")
    model = client.model(label)
    versions = client.model(label.partition("@")[0]).get().versions
    (version,) = [each for each in versions if f"{each.name}@{each.number}" == label]
    (base,) = [each for each in client.bases() if each.id == version.base]
    try:
        folder, commit = locate_model(base_model or base.id, base.commit or None)
    except ConfigurationError as error:
        raise NotFoundError(f"{error} Say where it is with --base.") from None

    defaults = version.defaults
    if system_prompt is not None:
        defaults = replace(defaults, system_prompt=system_prompt)

    with tempfile.TemporaryDirectory(prefix="lorafleet-verify-") as scratch:
        pulled = PulledVersion(model, Path(scratch))
        reference = ReferenceModel.of(pulled, folder)
        stored = pulled.original or [pulled.export]
        files = TrainerFiles([trainers_folder, *stored] if trainers_folder else stored)
        text, tokenizer = _load_tokenizer(model, files, folder, defaults, prompts)
        errors, pools = _compare_logprobs(
            model, reference, [text.encode(prompt) for prompt in prompts], base
        )
        tie = 2 * errors.tolerance  # each of two tokens may be off by the tolerance
        compare = partial(_compare_answers, model, reference, text, prompts, tie)
        compared, has_other_penalty = compare(), False
        if compared.differences and text.inherits_penalty:
            # The API does not show an operator's default penalty, but a request can override it.
            overridden = compare(repetition_penalty=text.penalty)
            has_other_penalty = len(overridden.differences) < len(compared.differences)
            compared = overridden if has_other_penalty else compared
    source = next((file.readlink() for file in linked_files(folder)), folder)
    conditions = [
        _describe_setup(base, None if commit else source, pools),
        f"PEFT loaded {reference.loaded_from}. The tokenizer is {tokenizer}.",
    ]
    if errors.omits_added_tokens:
        conditions.append(
            "The fleet leaves the adapter's added tokens out of its log-probabilities, as vLLM "
            "does with unused ones. So PEFT's were taken over the other tokens too."
        )
    if taken := [each for each in TRUSTED_DEFAULTS if getattr(version.defaults, each)]:
        conditions.append(f"Both sides used the version's own {', '.join(taken)}.")
    if compared.differences and text.system_prompt and defaults.system_prompt is None:
        conditions.append(
            "The files have a system prompt, and the version has none. If it was pushed with "
            "--system '', give that here too."
        )
    if has_other_penalty:
        conditions.append(
            f"The fleet's default repetition_penalty for {base.id} is not the {text.penalty:g} of "
            f"its files, so both sides used {text.penalty:g}."
        )
    if version.other_base:
        conditions.append(
            f"It was accepted though trained on another base ({version.other_base}). That one was "
            "not compared with, and its trainer's answers may differ from these."
        )
    return VerifyResult(label, conditions, errors, compared)


def _load_tokenizer(
    model: Model, files: TrainerFiles, base: Path, defaults: Defaults, prompts: Sequence[str]
) -> tuple[ReferenceTokenizer, str]:
    """Return the reference tokenizer, and words for whose tokenizer it is."""
    rebuilt = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
    text = ReferenceTokenizer(files, base, rebuilt, defaults)
    if files.has_vocabulary:
        return text, "the adapter's"
    # Only the fleet's ids tell whether its operator chose the base's file as it stands.
    texts = [*prompts, TRICKY_TEXT]
    found = [
        _generate(model, each, **NEUTRAL_OPTIONS | {"max_tokens": 1}).prompt_token_ids
        for each in texts
    ]
    if found != list(map(text.encode, texts)) and (base / "tokenizer.json").is_file():
        other = ReferenceTokenizer(
            files, base, TrainerFiles([base]).tokenizer(rebuilt, base), defaults
        )
        if found == list(map(other.encode, texts)):
            return other, "the base's tokenizer.json as it stands, which is not transformers' own"
    return text, "the base's"


def _compare_logprobs(
    model: Model, reference: ReferenceModel, prompts: list[list[int]], base: Base
) -> tuple[LogprobErrors, list[PoolLimits]]:
    """Return the fleet's errors against float32 PEFT, and the pools that answered."""
    asked = [_sample_logprobs(model, prompt) for prompt in prompts]
    samples = [reference.without_added_tokens(sample) for sample, _ in asked]
    pools = [pool for pool in base.pools if pool.name in {name for _, name in asked}]
    expected = reference.logprobs(samples)
    # In 16 bits, the fleet may be twice as far from float32 as PEFT itself then is.
    dtypes = {pool.dtype for pool in pools}
    own_errors = [max_abs_error(reference.logprobs(samples, dtype), expected) for dtype in dtypes]
    errors = LogprobErrors(
        num_compared=len(expected),
        error=max_abs_error([p for sample in samples for p in sample.logprobs], expected),
        tolerance=max(FLOAT32_TOLERANCE, 2 * max(own_errors)),
        base_error=max_abs_error(reference.base_logprobs(samples), expected),
        omits_added_tokens=any(sample.vocab_size for sample in samples),
    )
    return errors, pools


def _sample_logprobs(model: Model, prompt: list[int]) -> tuple[LogprobSample, str]:
    """Return the fleet's answer with its log-probabilities, and the pool that gave it."""
    answer = model.complete(
        prompt, **NEUTRAL_OPTIONS | {"max_tokens": NUM_LOGPROB_TOKENS, "logprobs": NUM_ALTERNATIVES}
    )
    top = [{each.token_id: each.logprob for each in token.top} for token in answer.logprobs]
    return LogprobSample(prompt, answer.token_ids, top), answer.served.pool if answer.served else ""


def _compare_answers(
    model: Model,
    reference: ReferenceModel,
    text: ReferenceTokenizer,
    texts: Sequence[str],
    tie: float,
    **options: Unpack[GenerationOptions],
) -> AnswerComparison:
    """Compare greedy answers to texts and chats. `options` go to the fleet.

    A token whose log-probability is within `tie` of the best counts as equally right.
    """
    chats: list[Prompt] = [[{"role": "user", "content": each}] for each in texts]
    chats = [chat for chat in [*chats, CONVERSATION] if _renders(text, chat)]
    prompts: list[Prompt] = [*texts, TRICKY_TEXT, *chats]
    differences, num_ties = [], 0
    for prompt in prompts:
        subject = _show_prompt(prompt)
        try:
            found = _generate(model, prompt, **options | {"max_tokens": NUM_COMPARED_TOKENS})
        except InvalidRequestError as error:
            expected = repr(text.decode(text.encode(prompt)))
            differences.append(Difference("prompt ids", subject, f"refuses: {error}", expected))
            continue
        if difference := _compare_prompt(text, prompt, found):
            differences.append(difference)
            continue
        ids, ties = reference.generate(
            found, text.generation, text.tokenizer, NUM_COMPARED_TOKENS, tie
        )
        num_ties += ties
        differences += _compare_answer(text, prompt, subject, found, ids, NUM_COMPARED_TOKENS)

    forced = list(_force_tokens(model, text, prompts[-1], reference.vocab_size))
    for token, found in forced:
        ids = [token] * (1 if token in text.stop_ids else 2)
        subject = f"the token {text.decode([token])!r} ({token})"
        differences += _compare_answer(text, prompts[-1], subject, found, ids, 2)
    return AnswerComparison(
        len(prompts) - len(chats), len(chats), len(forced), num_ties, differences
    )


def _generate(model: Model, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
    """Ask the fleet for a greedy answer, and otherwise with the version's own defaults."""
    options |= {"temperature": 0, "return_prompt_token_ids": True}
    if isinstance(prompt, str):
        return model.complete(prompt, **options)
    return model.chat(prompt, **options)


def _renders(text: ReferenceTokenizer, chat: Prompt) -> bool:
    try:
        return bool(text.template and text.encode(chat))
    except Exception:  # some templates take no system message, and they may raise anything
        return False


def _force_tokens(
    model: Model, text: ReferenceTokenizer, prompt: Prompt, vocab_size: int
) -> Iterator[tuple[int, Generation]]:
    """Force each stop token and some added ones by a bias, as a short answer may reach none."""
    tokens = {*text.stop_ids, *text.added_ids[:NUM_FORCED], *text.hidden_ids[:NUM_FORCED]}
    for token in sorted(each for each in tokens if each < vocab_size):
        try:
            yield token, _generate(model, prompt, max_tokens=2, logit_bias={token: 100})
        except InvalidRequestError:  # some pools take no bias. Any other refusal is listed already
            return


def _compare_prompt(
    text: ReferenceTokenizer, prompt: Prompt, found: Generation
) -> Difference | None:
    # The fleet may be in another time zone.
    if any(found.prompt_token_ids == text.encode(prompt, days) for days in (0, 1, -1)):
        return None
    shown = _show_divergence(text, found.prompt_token_ids, text.encode(prompt))
    return Difference("prompt ids", _show_prompt(prompt), *shown)


def _compare_answer(
    text: ReferenceTokenizer,
    prompt: Prompt,
    subject: str,
    found: Generation,
    ids: list[int],
    limit: int,
) -> list[Difference]:
    shared = min(len(ids), len(found.token_ids))
    if found.token_ids[:shared] != ids[:shared]:
        return [Difference("text", subject, *_show_divergence(text, found.token_ids, ids))]
    reason = "stop" if ids[-1] in text.stop_ids or len(ids) < limit else "length"
    if (found.token_ids, found.finish_reason) != (ids, reason):
        ends = _show_stop(text, found.token_ids, found.finish_reason), _show_stop(text, ids, reason)
        return [Difference("stop", subject, *ends)]
    expected = text.split_answer(found.prompt_token_ids, ids, is_chat=not isinstance(prompt, str))
    if (read := (found.reasoning_content, found.text)) != expected:
        return [Difference("text", subject, _show_text(*read), _show_text(*expected))]
    return []


def _show_divergence(text: ReferenceTokenizer, found: list[int], expected: list[int]) -> list[str]:
    start = next(n for n, (one, other) in enumerate(zip_longest(found, expected)) if one != other)
    rests = (ids[start : start + 8] for ids in (found, expected))
    return [f"from token {start + 1}: {ids} {text.decode(ids)!r}" for ids in rests]


def _show_stop(text: ReferenceTokenizer, ids: list[int], reason: str | None) -> str:
    if reason == "length":
        return f"goes on to the limit of {len(ids)} tokens"
    return f"stops at token {len(ids)}, {text.decode(ids[-1:])!r}"


def _show_text(reasoning: str, text: str) -> str:
    return f"{text!r}, after the reasoning {reasoning!r}" if reasoning else repr(text)


def _show_prompt(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return f"the text {prompt[:40]!r}"
    return f"the chat {prompt[-1]['content'][:40]!r}"


def _describe_setup(base: Base, folder: Path | None, pools: list[PoolLimits]) -> str:
    commit = f" at commit {base.commit}" if base.commit else ""
    source = f", as read from {folder}," if folder else ""
    precisions = {
        f"{p.dtype}, quantized to {p.quantization}" if p.quantization else p.dtype for p in pools
    }
    return (
        f"It was compared on {base.id}{commit}{source} in float32. "
        f"The fleet ran it in {' and '.join(sorted(precisions))}."
    )
