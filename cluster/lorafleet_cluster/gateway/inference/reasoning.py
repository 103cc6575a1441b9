"""Thinking models: switches their reasoning on or off, and parses it out of their answers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference.detokenizer import unmatched_length
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.request import Chat, Json
from lorafleet_deployments.protocol import ReasoningTags

TAGS = {  # by what a template with such reasoning names
    ("<think>", "</think>"): ReasoningTags("<think>", "</think>"),
    ("[THINK]", "[/THINK]"): ReasoningTags("[THINK]", "[/THINK]"),
    ("<|channel>",): ReasoningTags("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>",): ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis",): ReasoningTags(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer_opening="<|start|>assistant<|channel|>final<|message|>",
    ),
}
TAG = re.compile(r"<[^<> ]+>|\[[A-Z_/]+\]")
SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thinking on
TAIL_TOKENS = 16  # enough for a tag that is spelt a byte at a time, and the space after it


def effort_variables(effort: str, template: str) -> Json:
    """Returns the chat template's variables that carry a `reasoning_effort`."""
    if not effort:
        return {}
    variables = _variables_for(effort)
    if effort != "none" and not (_tags_in(template) or any(name in template for name in variables)):
        raise InvalidRequestError(
            "This model's chat template has no reasoning. Leave out reasoning_effort.",
            param="reasoning_effort",
        )
    return variables


def is_switched_off(chat: Chat) -> bool:
    """Whether the effort is `none`, and no variable that the request set by name overrules it."""
    is_on = any(map(chat.variables.get, SWITCHES))
    return chat.variables.get("reasoning_effort") == "none" and not is_on


def switched_on(chat: Chat) -> Chat:
    return replace(chat, variables=chat.variables | _variables_for("high"))


def tags_after(tokenizer: ModelTokenizer, prompt: Sequence[int]) -> ReasoningTags | None:
    """Returns the tags that may follow a prompt: None if it has just closed them, or has none."""
    if not (tags := _tags_in(tokenizer.text.chat_template or "")):
        return None
    end = tokenizer.decode(prompt[-TAIL_TOKENS:]).rstrip()
    return None if end.endswith(tags.closing) else replace(tags, is_open=end.endswith(tags.opening))


def tags_in_progress(chat: Chat, tags: ReasoningTags) -> ReasoningTags | None:
    """Returns the tags of a thought that a chat with no generation prompt has left open."""
    text = chat.messages[-1]["content"] if chat.continue_final_message else ""
    is_open = tags.is_open or text.rfind(tags.opening) > text.rfind(tags.closing)
    return replace(tags, is_open=True) if is_open else None


def empty_thought(reasoning: ReasoningTags) -> str:
    """Returns what must follow a prompt to turn thinking off, if its template has no switch."""
    opening = "" if reasoning.is_open else f"{reasoning.opening}\n"
    return f"{opening}\n{reasoning.closing}" + (reasoning.answer_opening or "\n\n")


async def with_tag_tokens(tokenizer: ModelTokenizer, reasoning: ReasoningTags) -> ReasoningTags:
    return replace(reasoning, tokens=await tag_tokens(tokenizer, reasoning.markers))


async def tag_tokens(
    tokenizer: ModelTokenizer, phrases: Iterable[str]
) -> tuple[tuple[int, str], ...]:
    """Returns the ids of these phrases' tags that are one token each, which a grammar needs."""
    tags = sorted({tag for phrase in phrases for tag in TAG.findall(phrase)})
    found = [(await tokenizer.token_id_of(tag), tag) for tag in tags]
    return tuple((i, tag) for i, tag in found if i is not None)


class ReasoningParser:
    """Sorts text into reasoning and the rest, as it comes. The space around the tags is dropped."""

    def __init__(self, reasoning: ReasoningTags) -> None:
        self._tags = reasoning
        self._read = self._inside if reasoning.is_open else self._before
        self._is_after_a_tag = reasoning.is_open
        self._unsent = ""
        self._more_space: list[str] = []  # apart, or a long run would be copied for each piece

    @property
    def is_thinking(self) -> bool:
        return self._read == self._inside

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer's text that are now certain."""
        if self._unsent[-1:].isspace() and not (text.strip() or is_last):
            self._more_space.append(text)
            return "", ""
        text = "".join([self._unsent, *self._more_space, text])
        self._unsent, self._more_space = "", []
        if self._is_after_a_tag:
            text = text.lstrip()
            self._is_after_a_tag = not text
        thought, answer = self._read(text)
        if is_last and self.is_thinking:
            return thought + self._unsent.rstrip(), ""
        return thought, answer + self._unsent if is_last else answer

    def _before(self, text: str) -> tuple[str, str]:
        start, opening = text.lstrip(), self._tags.opening
        if start.startswith(opening):
            self._read, self._is_after_a_tag = self._inside, True
            return self.add(start.removeprefix(opening))
        if opening.startswith(start):
            self._unsent = text
            return "", ""
        self._read = self._after
        return "", text

    def _inside(self, text: str) -> tuple[str, str]:
        thought, closing, answer = text.partition(self._tags.closing)
        if closing:
            self._read, self._is_after_a_tag = self._between, True
            return thought.rstrip(), self.add(answer)[1]
        safe = len(text[: unmatched_length(text, self._tags.closing)].rstrip())
        self._unsent = text[safe:]
        return text[:safe], ""

    def _between(self, text: str) -> tuple[str, str]:
        opening = self._tags.answer_opening
        if opening.startswith(text) and text != opening:
            self._unsent = text
            return "", ""
        self._read = self._after
        return "", text.removeprefix(opening)

    def _after(self, text: str) -> tuple[str, str]:
        return "", text


def _variables_for(effort: str) -> Json:
    return dict.fromkeys(SWITCHES, effort != "none") | {"reasoning_effort": effort}


def _tags_in(template: str) -> ReasoningTags | None:
    return next((t for signs, t in TAGS.items() if any(s in template for s in signs)), None)
