"""Parses tool calls out of an answer's text, as it comes.

What may yet become a call is kept back. If it does not, it is given as text.
"""

import json
import random
import re
import string
from collections.abc import Collection, Container, Mapping
from typing import NoReturn

from pydantic_core import from_json

from lorafleet_cluster.gateway.events import CompletionOutput, ToolCall
from lorafleet_cluster.gateway.inference.detokenizer import unmatched_length

OPEN, CLOSE = "<tool_call>", "</tool_call>"
BEGINNINGS = [f'{a}{{"{b}"' for a in ("", "[") for b in ("name", "type", "parameters")]
BEFORE_A_CALL = re.compile(r"[\s,;\[]*")


class ToolParser:
    """Passes all text on, for an answer that cannot call tools. Subclasses find calls."""

    markers: Collection[str] = ()  # text that it must see, even if that is a special token

    def __init__(self, names: Collection[str] = (), is_parallel: bool = True) -> None:
        self.num_calls = 0
        self._names = names
        self._is_parallel = is_parallel
        self._unsent = ""

    @property
    def is_done(self) -> bool:
        return bool(self.num_calls) and not self._is_parallel

    def read(self, text: str, part: CompletionOutput) -> None:
        part.add_text(text)

    def finish(self, part: CompletionOutput) -> None:
        if not self.is_done and (self._unsent.strip() or not self.num_calls):
            part.add_text(self._unsent)

    def _add_call(self, call: ToolCall, part: CompletionOutput) -> None:
        part.content.append(call)
        self.num_calls += 1


class HermesToolParser(ToolParser):
    """Hermes' style: calls in tags, anywhere in the text. The space around them is dropped."""

    markers = (OPEN, CLOSE)

    def read(self, text: str, part: CompletionOutput) -> None:
        self._unsent += text
        while not self.is_done and self._read_a_tag(part):
            pass

    def finish(self, part: CompletionOutput) -> None:
        if not self.is_done and OPEN in self._unsent:  # models leave out the last closing tag
            self._take_call(self._unsent.index(OPEN) + len(OPEN), "", part)
        super().finish(part)

    def _read_a_tag(self, part: CompletionOutput) -> bool:
        """Reads up to the end of the next tag. Returns False if that cannot be judged yet."""
        before, tag, after = self._unsent.partition(OPEN)
        safe = len(before) if tag else unmatched_length(before, OPEN)
        self._send(len(before[:safe].rstrip()), part)
        if not tag:
            return False
        start = len(self._unsent) - len(after)
        if after.lstrip()[:1] in ("", "{"):
            if CLOSE not in after:
                return False
            if self._take_call(start, CLOSE, part):
                return True
            if _ends_in_a_string(after[: after.rindex(CLOSE)]):  # an argument quotes the tag
                return False
        self._send(start, part)
        return True

    def _take_call(self, start: int, closing: str, part: CompletionOutput) -> bool:
        if found := read_call(self._unsent, start, self._names):
            call, end = found
            if (rest := self._unsent[end:].lstrip()).startswith(closing):
                self._add_call(call, part)
                self._unsent = rest.removeprefix(closing)
                return True
        return False

    def _send(self, length: int, part: CompletionOutput) -> None:
        part.add_text(self._unsent[:length])
        self._unsent = self._unsent[length:]


class LlamaToolParser(ToolParser):
    """Llama's style: the answer begins with one call or several."""

    _is_content = False

    def read(self, text: str, part: CompletionOutput) -> None:
        self._unsent += text
        if not (self._is_content or self.num_calls):
            head = "".join(self._unsent[:200].split())
            self._is_content = not any(b.startswith(head[: len(b)]) for b in BEGINNINGS)
        if self._is_content:
            part.add_text(self._unsent)
            self._unsent = ""
        elif "}" in text:
            while not self.is_done and self._take_call(part):
                pass

    def finish(self, part: CompletionOutput) -> None:
        if self.num_calls and not self._unsent.strip("],; \t\r\n"):
            return
        super().finish(part)

    def _take_call(self, part: CompletionOutput) -> bool:
        gap = BEFORE_A_CALL.match(self._unsent)
        if gap and (found := read_call(self._unsent, gap.end(), self._names)):
            call, end = found
            if self._is_call(members_of(self._unsent, gap.end())[0]):
                self._add_call(call, part)
                self._unsent = self._unsent[end:]
                return True
        return False

    def _is_call(self, members: Mapping[str, str]) -> bool:
        """With no tag around it, a name alone is only data."""
        return "arguments" in members or "parameters" in members


class ForcedToolParser(LlamaToolParser):
    """Parses an answer that a schema holds to calls."""

    def finish(self, part: CompletionOutput) -> None:
        """Drops what is left, which is the schema's punctuation or a call cut short."""


class CallOrValueParser(LlamaToolParser):
    """Parses one call or one JSON value. Only the very form that the schema gives is a call."""

    def __init__(self, names: Collection[str], is_parallel: bool, *, key: str) -> None:
        super().__init__(names, is_parallel)
        self._key = key

    def _is_call(self, members: Mapping[str, str]) -> bool:
        has_the_keys = self._unsent.startswith("{") and list(members) == ["name", self._key]
        return has_the_keys and members[self._key].startswith("{")


def _ends_in_a_string(json_text: str) -> bool:
    return re.sub(r"\\.", "", json_text).count('"') % 2 == 1


# One call's JSON


OPENING = re.compile(r"\s*\{")
KEY = re.compile(r'\s*"(\w+)"\s*:\s*')
SEPARATOR = re.compile(r"\s*([,}])")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=str, parse_constant=_refuse)  # `int` limits its digits


def read_call(text: str, start: int, names: Container[str]) -> tuple[ToolCall, int] | None:
    """Returns the call at `start` and its end, if it is whole and names one of `names`.

    The arguments stay as the model wrote them, since parsing would round their numbers.
    """
    try:
        members, end = members_of(text, start)
        arguments = members.pop("arguments" if "arguments" in members else "parameters", "{}")
        if arguments.startswith('"'):  # Granite quotes them, as OpenAI's API does
            arguments = from_json(arguments).strip()
            _DECODER.decode(arguments)
    except (ValueError, RecursionError):
        return None
    members.pop("type", None)  # Llama sometimes adds "function"
    name = members.pop("name", "")[1:-1]
    if members or name not in names or not arguments.startswith("{"):
        return None
    return ToolCall(id=new_call_id(), name=name, arguments=arguments), end


def new_call_id() -> str:
    """Returns nine letters and digits, which Mistral's templates insist on in the next chat."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


def members_of(text: str, start: int) -> tuple[dict[str, str], int]:
    """Returns the values of the JSON object at `start` as text, and where it ends."""
    members, last = {}, _expect(OPENING, text, start)
    while not last[0].endswith("}"):
        key = _expect(KEY, text, last.end())
        _, end = _DECODER.raw_decode(text, key.end())
        members[key[1]] = text[key.end() : end]
        last = _expect(SEPARATOR, text, end)
    return members, last.end()


def _expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise ValueError(f"Expected {pattern.pattern}")
