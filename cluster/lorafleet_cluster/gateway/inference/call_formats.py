"""The formats in which model families write tool calls, which parsers and grammars both follow."""

# ruff: noqa: RUF001  (DeepSeek's tags have full-width bars)

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet_cluster.gateway.inference.call_arguments import (
    GEMMA_QUOTE,
    ArgumentReader,
    Tagged,
    gemma_object,
    json_object,
    keywords,
)
from lorafleet_deployments.protocol import CallSyntax


@dataclass(frozen=True)
class CallFormat:
    """`opening`, `before`, one call or several, and `closing`.

    A call is `head`, the arguments, `tail` and `end_tag`. In all these but `opening`, a space
    stands for any amount of space. In `head`, NAME is the tool's, and a `*` after it passes over
    a few words.
    """

    sign: str  # a pattern in what a template of this format makes of the sample chat
    opening: str  # empty: calls can only begin the answer
    head: str = ""  # empty: a call is a JSON object with `keys`
    keys: tuple[str, str] = ("name", "arguments")
    arguments: ArgumentReader = json_object
    tail: str = ""
    end_tag: str = ""  # which models leave out at the end of an answer
    before: str = ""
    between: str | None = None  # None: each call has an opening of its own
    closing: str = ""
    framing: tuple[str, ...] = ()  # marks that are dropped from the text around calls
    other_tags: tuple[str, ...] = ()  # within calls

    @property
    def markers(self) -> tuple[str, ...]:
        """All its fixed text, any of which may be special tokens."""
        phrases = (self.opening, self.head, self.tail, self.end_tag, self.closing)
        return (*filter(None, phrases), *self.framing, *self.other_tags)

    @property
    def object_head(self) -> str:
        return ' {{ "{}" : "NAME" , "{}" : '.format(*self.keys)

    def syntax(self, names: Sequence[str]) -> CallSyntax:
        """Returns the form of calls whose arguments an engine holds to schemas, and so to JSON."""
        head, tail = (self.head, self.tail) if self.head else (self.object_head, " }")
        return CallSyntax(
            self.opening,
            heads=tuple(head.replace("NAME", name) for name in names),
            tail=tail + self.end_tag,
            before=self.before,
            between=self.between,
            closing=self.closing,
        )


HERMES = CallFormat(
    r'<tool_call>\s*\{[^{}]{0,200}"arguments":', "<tool_call>", end_tag=" </tool_call>"
)
LLAMA = CallFormat(
    # The call is the whole message, so only a header can come before it.
    r'[>\n]\{"name": ?"sample_tool", ?"parameters": ?\{"city"',
    "",
    keys=("name", "parameters"),
    between=" ;",
)
QWEN_XML = CallFormat(
    r"<function=sample_tool>\s*<parameter=city>",
    "<tool_call>",
    head=" <function=NAME> ",
    arguments=Tagged("<parameter=", ">", "</parameter>", padding="\n"),
    tail=" </function>",
    end_tag=" </tool_call>",
    other_tags=("<parameter=", "</parameter>"),
)
GLM = CallFormat(
    r"<tool_call>sample_tool\s*<arg_key>",
    "<tool_call>",
    head=" NAME ",
    arguments=Tagged("<arg_key>", "</arg_key> <arg_value>", "</arg_value>"),
    tail=" </tool_call>",
    other_tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GEMMA = CallFormat(
    r"<\|tool_call>call:sample_tool",
    "<|tool_call>",
    head="call:NAME",
    arguments=gemma_object,
    end_tag=" <tool_call|>",
    other_tags=(GEMMA_QUOTE,),
)
HARMONY = CallFormat(
    r"to=functions\.sample_tool",
    "to=functions.",
    head="NAME*<|message|> ",
    framing=(
        *(f"<|channel|>{name}" for name in ("analysis", "commentary", "final")),
        *("<|start|>assistant", "<|message|>", "<|end|>", "<|call|>"),
    ),
    other_tags=("<|constrain|>",),
)
MISTRAL = CallFormat(
    r"\[TOOL_CALLS\]sample_tool", "[TOOL_CALLS]", head=" NAME*[ARGS] ", other_tags=("[CALL_ID]",)
)
MISTRAL_LIST = CallFormat(
    r"\[TOOL_CALLS\] ?\[", "[TOOL_CALLS]", before=" [", between=",", closing="]"
)
DEEPSEEK_V3 = CallFormat(
    "function<｜tool▁sep｜>sample_tool",
    "<｜tool▁calls▁begin｜>",
    head=" <｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME ```json ",
    end_tag=" ``` <｜tool▁call▁end｜>",
    between="",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3_1 = CallFormat(
    "sample_tool<｜tool▁sep｜>",
    "<｜tool▁calls▁begin｜>",
    head=" <｜tool▁call▁begin｜>NAME<｜tool▁sep｜> ",
    end_tag=" <｜tool▁call▁end｜>",
    between="",
    closing="<｜tool▁calls▁end｜>",
)
LFM2 = CallFormat(
    r"<\|tool_call_start\|>\[sample_tool|<\|tool_list_start\|>",
    "<|tool_call_start|>",
    head=" NAME(",
    arguments=keywords,
    tail=" )",
    before=" [",
    between=",",
    closing="] <|tool_call_end|>",
)
OLMO = CallFormat(
    r"<function_calls>sample_tool\(",
    "<function_calls>",
    head=" NAME(",
    arguments=keywords,
    tail=" )",
    between="",
    closing="</function_calls>",
)
COHERE = CallFormat(
    r"<\|START_ACTION\|>",
    "<|START_ACTION|>",
    keys=("tool_name", "parameters"),
    before=" [",
    between=",",
    closing="] <|END_ACTION|>",
    framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
)
NEMOTRON = CallFormat(
    r"<TOOLCALL>\[", "<TOOLCALL>", before=" [", between=",", closing="] </TOOLCALL>"
)
GRANITE = CallFormat(r"<\|tool_call\|>", "<|tool_call|>", before=" [", between=",", closing="]")

FORMATS = (
    *(QWEN_XML, GLM, HERMES, LLAMA, GEMMA, HARMONY, MISTRAL, MISTRAL_LIST),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, LFM2, OLMO, COHERE, NEMOTRON, GRANITE),
)


def format_shown_in(sample: str) -> CallFormat | None:
    return next((each for each in FORMATS if re.search(each.sign, sample)), None)


def format_that_frames(template: str) -> CallFormat | None:
    """Returns the template's format if that also has marks around plain answers."""
    return next((f for f in FORMATS if f.framing and f.framing[0] in template), None)
