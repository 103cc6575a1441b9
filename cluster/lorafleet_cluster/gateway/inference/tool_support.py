"""Finds what a chat template does with tools, by having it render a sample."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference.call_formats import HERMES, CallFormat, format_shown_in
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import new_call_id
from lorafleet_cluster.gateway.request import Chat, Json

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


@dataclass(frozen=True)
class ToolSupport:
    shows_tools: bool = False
    shows_calls: bool = False  # earlier ones, and their results
    form: CallFormat | None = None  # in which the model writes calls. None: one that we cannot read
    rewrite: Callable[[Json], Json] | None = None  # what a message with calls needs, to be shown

    def with_calls_shown(self, chat: Chat) -> Chat:
        if not (rewrite := self.rewrite):
            return chat
        return replace(
            chat, messages=[rewrite(m) if "tool_calls" in m else m for m in chat.messages]
        )


NO_SUPPORT = ToolSupport()


async def probe_tool_support(
    tokenizer: ModelTokenizer, variables: Json, has_tools: bool
) -> ToolSupport:
    """A template may show earlier calls only in a chat that has tools."""
    sample = replace(SAMPLE, variables=variables, tools=SAMPLE.tools if has_tools else None)

    async def probe(rewrite: Callable[[Json], Json] | None) -> ToolSupport | None:
        try:
            text = await tokenizer.render(ToolSupport(rewrite=rewrite).with_calls_shown(sample))
        except InvalidRequestError:
            return None
        shows_calls = "sample_argument" in text and "sample_result" in text
        return ToolSupport("sample_purpose" in text, shows_calls, format_shown_in(text), rewrite)

    support = await probe(None) or await probe(_with_arguments_as_text) or NO_SUPPORT
    if support.form is HERMES and not support.shows_calls:
        return await probe(_with_calls_as_content) or support
    return support


def _with_arguments_as_text(message: Json) -> Json:
    """DeepSeek's templates join the arguments to other text."""

    def as_text(function: Json) -> Json:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _with_calls_as_content(message: Json) -> Json:
    """SmolLM3's template asks for calls in Hermes' format, but shows only a message's content."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}
