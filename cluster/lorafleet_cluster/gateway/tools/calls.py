"""Reads one call from a model's text."""

import json
import random
import re
import string
from collections.abc import Container
from typing import NoReturn

from pydantic_core import from_json

from lorafleet.v1 import inference_pb2 as pb

OPENING = re.compile(r"\s*\{")
KEY = re.compile(r'\s*"(\w+)"\s*:\s*')
SEPARATOR = re.compile(r"\s*([,}])")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=str, parse_constant=_refuse)  # `int` limits its digits


def read_call(text: str, start: int, names: Container[str]) -> tuple[pb.ToolCall, int] | None:
    """The call at `start`, and where it ends. None unless it is whole, and names one of `names`.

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
    return pb.ToolCall(id=new_call_id(), name=name, arguments=arguments), end


def new_call_id() -> str:
    """It comes back in the next chat, where Mistral's templates insist on nine of these."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


def members_of(text: str, start: int) -> tuple[dict[str, str], int]:
    """A JSON object's values, as text."""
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
