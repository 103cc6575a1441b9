"""What a chat template does with tools, found by having it render a sample."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import Chat, Json
from lorafleet_cluster.gateway.text.codec import Codec
from lorafleet_cluster.gateway.tools.calls import new_call_id

Style = Literal["hermes", "llama"]

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": ["city"],
}
_TOOL = {"name": "sample_tool", "description": "sample_purpose", "parameters": _PARAMETERS}
_CALL = {"name": "sample_tool", "arguments": {"city": "sample_argument"}}
_ID = new_call_id()
SAMPLE = Chat(
    messages=[
        {"role": "user", "content": "Hello"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "id": _ID, "function": _CALL}],
        },
        {"role": "tool", "content": "sample_result", "tool_call_id": _ID, "name": "sample_tool"},
    ],
    tools=[{"type": "function", "function": _TOOL}],
)
STYLES: dict[Style, re.Pattern[str]] = {
    "hermes": re.compile(r'<tool_call>\s*\{[^{}]{0,200}"arguments":'),
    # The call is the whole message, so only a header can come before it.
    "llama": re.compile(r'[>\n]\{"name": ?"sample_tool", ?"parameters": ?\{"city"'),
}


@dataclass(frozen=True)
class Dialect:
    shows_tools: bool = False
    shows_calls: bool = False  # earlier ones, and their results
    style: Style | None = None  # in which the model writes a call. None: one that we cannot read


async def dialect_of(codec: Codec, variables: Json, has_tools: bool) -> Dialect:
    """A template may show earlier calls only in a chat that has tools."""
    sample = replace(SAMPLE, variables=variables, tools=SAMPLE.tools if has_tools else None)
    try:
        text = await codec.render(sample)
    except InvalidRequestError:
        return Dialect()
    return Dialect(
        shows_tools="sample_purpose" in text,
        shows_calls="sample_argument" in text and "sample_result" in text,
        style=next((style for style, pattern in STYLES.items() if pattern.search(text)), None),
    )
