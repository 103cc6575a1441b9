"""Holds the fleet's whole answers to transformers': the prompt's ids, the text and the stop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, Unpack

from lorafleet import Generation, GenerationOptions, Model
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.tools.oracle import Oracle
from lorafleet_cluster.tools.text_oracle import Prompt, TextOracle

NUM_TOKENS = 24
NUM_FORCED = 4  # of the added tokens, and as many of the base's special ones
# Tokenizers that agree on prose differ on runs of spaces, digits and accents.
AWKWARD = "Mend this list:\n\n  1. café,  2024\n\t2. 3.14159 "
CONVERSATION: Prompt = [
    {"role": "system", "content": "Answer in a few words."},
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hello. How can I help?"},
    {"role": "user", "content": AWKWARD},
]


@dataclass(frozen=True)
class Difference:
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
class Comparison:
    num_texts: int
    num_chats: int
    num_forced: int
    num_ties: int  # where the fleet chose a token that was all but the likeliest
    differences: list[Difference]


def compare(
    model: Model, oracle: Oracle, text: TextOracle, texts: Sequence[str], tie: float
) -> Comparison:
    """Tokens whose log-probabilities are within `tie` of the best are as right as it is."""
    chats: list[Prompt] = [[{"role": "user", "content": each}] for each in texts]
    chats = [chat for chat in [*chats, CONVERSATION] if _renders(text, chat)]
    prompts: list[Prompt] = [*texts, AWKWARD, *chats]
    differences, num_ties = [], 0
    for prompt in prompts:
        subject = _name(prompt)
        try:
            found = ask(model, prompt, max_tokens=NUM_TOKENS)
        except InvalidRequestError as error:
            expected = repr(text.spell(text.encode(prompt)))
            differences.append(Difference("prompt ids", subject, f"refuses: {error}", expected))
            continue
        if difference := _in_prompt(text, prompt, found):
            differences.append(difference)
            continue
        ids, ties = oracle.generate(found, text.generation, text.tokenizer, NUM_TOKENS, tie)
        num_ties += ties
        differences += _in_answer(text, prompt, subject, found, ids, NUM_TOKENS)

    forced = list(_forced(model, text, prompts[-1], oracle.vocab_size))
    for token, found in forced:
        ids = [token] * (1 if token in text.stop_ids else 2)
        subject = f"the token {text.spell([token])!r} ({token})"
        differences += _in_answer(text, prompts[-1], subject, found, ids, 2)
    return Comparison(len(prompts) - len(chats), len(chats), len(forced), num_ties, differences)


def ask(model: Model, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
    """Greedy, and otherwise with the version's own defaults."""
    options |= {"temperature": 0, "return_prompt_token_ids": True}
    if isinstance(prompt, str):
        return model.complete(prompt, **options)
    return model.chat(prompt, **options)


def _renders(text: TextOracle, chat: Prompt) -> bool:
    try:
        return bool(text.template and text.encode(chat))
    except Exception:  # some templates take no system message, and they may raise anything
        return False


def _forced(
    model: Model, text: TextOracle, prompt: Prompt, vocab_size: int
) -> Iterator[tuple[int, Generation]]:
    """A short answer may reach no stop token and no added one, so a bias makes it say each."""
    tokens = {*text.stop_ids, *text.added_ids[:NUM_FORCED], *text.hidden_ids[:NUM_FORCED]}
    for token in sorted(each for each in tokens if each < vocab_size):
        try:
            yield token, ask(model, prompt, max_tokens=2, logit_bias={token: 100})
        except InvalidRequestError:  # some pools take no bias. Any other refusal is listed already
            return


def _in_prompt(text: TextOracle, prompt: Prompt, found: Generation) -> Difference | None:
    # The fleet may be in another time zone.
    if any(found.prompt_token_ids == text.encode(prompt, days) for days in (0, 1, -1)):
        return None
    shown = _from_where_they_part(text, found.prompt_token_ids, text.encode(prompt))
    return Difference("prompt ids", _name(prompt), *shown)


def _in_answer(
    text: TextOracle, prompt: Prompt, subject: str, found: Generation, ids: list[int], limit: int
) -> list[Difference]:
    shared = min(len(ids), len(found.token_ids))
    if found.token_ids[:shared] != ids[:shared]:
        return [Difference("text", subject, *_from_where_they_part(text, found.token_ids, ids))]
    reason = "stop" if ids[-1] in text.stop_ids or len(ids) < limit else "length"
    if (found.token_ids, found.finish_reason) != (ids, reason):
        ends = _end(text, found.token_ids, found.finish_reason), _end(text, ids, reason)
        return [Difference("stop", subject, *ends)]
    expected = text.read(found.prompt_token_ids, ids, is_chat=not isinstance(prompt, str))
    if (read := (found.reasoning_content, found.text)) != expected:
        return [Difference("text", subject, _reading(*read), _reading(*expected))]
    return []


def _from_where_they_part(text: TextOracle, found: list[int], expected: list[int]) -> list[str]:
    start = next(n for n, (one, other) in enumerate(zip_longest(found, expected)) if one != other)
    rests = (ids[start : start + 8] for ids in (found, expected))
    return [f"from token {start + 1}: {ids} {text.spell(ids)!r}" for ids in rests]


def _end(text: TextOracle, ids: list[int], reason: str | None) -> str:
    if reason == "length":
        return f"goes on to the limit of {len(ids)} tokens"
    return f"stops at token {len(ids)}, {text.spell(ids[-1:])!r}"


def _reading(reasoning: str, text: str) -> str:
    return f"{text!r}, after the reasoning {reasoning!r}" if reasoning else repr(text)


def _name(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return f"the text {prompt[:40]!r}"
    return f"the chat {prompt[-1]['content'][:40]!r}"
