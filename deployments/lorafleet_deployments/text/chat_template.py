"""Works on a chat template's source and output. Only the sandbox renders a tenant's template."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from lorafleet_deployments.text.tokenizer import Json

DEFAULT, TOOL_USE = "default", "tool_use"  # the named templates that transformers picks by itself

_ANSWER = "Quite so"
_CHAT = [{"role": "user", "content": "Is it so?"}, {"role": "assistant", "content": _ANSWER}]
# Some templates insist on a system message.
_SAMPLE_CHATS = (_CHAT, [{"role": "system", "content": "Be brief."}, *_CHAT])
MAX_ENDING_LENGTH = 200
_CUT = "LORAFLEET_ENDS_HERE"


def merge_named_templates(saved: str | Mapping[str, str] | None) -> str | None:
    """Returns one template that, like transformers, uses `tool_use` for a chat with tools."""
    if not isinstance(saved, Mapping):
        return saved
    if not (DEFAULT in saved and TOOL_USE in saved):
        return saved.get(DEFAULT)
    # Jinja drops the newline after each of our tags, and + keeps the spaces before one.
    for_tools, default = _as_jinja_reads(saved[TOOL_USE]), _as_jinja_reads(saved[DEFAULT])
    return "{% if tools %}\n" + for_tools + "{%+ else %}\n" + default + "{%+ endif %}"


def is_same_template(one: str, other: str) -> bool:
    """Returns whether the two differ only in newlines that Jinja ignores."""
    return _as_jinja_reads(one) == _as_jinja_reads(other)


def normalize_newlines(template: str) -> str:
    return re.sub(r"\r\n?", "\n", template)


def _as_jinja_reads(template: str) -> str:
    return normalize_newlines(template).removesuffix("\n")


def used_special_tokens(template: str | None, special_tokens: dict[str, str]) -> dict[str, str]:
    """Returns the special tokens that the template names.

    Trainers routinely change pad_token, which matters only to a template that prints it.
    """
    return {name: t for name, t in sorted(special_tokens.items()) if name in (template or "")}


def render_unfinished(render: Callable[[list[Json]], str], messages: list[Json]) -> str | None:
    """Renders a chat up to the end of its last message's content. None if that is not shown."""
    *earlier, last = messages
    text = render([*earlier, last | {"content": f"{last['content']}{_CUT} "}])
    before, cut, after = text.rpartition(_CUT)
    if not cut:
        return None
    return before if after.startswith(" ") else before.rstrip()  # the template trims content


def find_turn_ending(render: Callable[[list[Json]], str | None]) -> str:
    """Returns the text that a template writes after the assistant's last message.

    `render` must add no generation prompt, and return None if the template refuses a chat.
    """
    text = next(filter(None, map(render, _SAMPLE_CHATS)), "")
    return text.rpartition(_ANSWER)[2].strip()[:MAX_ENDING_LENGTH] if _ANSWER in text else ""


def end_of_turn_id(ending: str, added_tokens: Sequence[Json], stops: Collection[int]) -> int | None:
    """Returns the id of the added token in `ending` that ends a turn, preferring one of `stops`.

    A model learns to write that token, whether or not anyone listed it as a stop token. An
    ordinary token is never chosen, since it may occur within an answer.
    """
    found = [t for t in added_tokens if t["content"].strip() and t["content"] in ending]
    found.sort(key=lambda token: (ending.find(token["content"]), -len(token["content"])))
    in_order_of_preference = (
        *(token for token in found if token["id"] in stops),
        *(token for token in found if token["special"]),
        *(token for token in found if ending.endswith(token["content"])),
    )
    return next((token["id"] for token in in_order_of_preference), None)
