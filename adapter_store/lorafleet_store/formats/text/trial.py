"""Tries a template or a tokenizer in the sandbox, so that a hopeless one is refused at push."""

from pathlib import Path

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text import turn_end
from lorafleet_store.formats.text.tokenizer_files import SAVE_AGAIN
from lorafleet_store.formats.text.tokenizer_json import Json
from lorafleet_store.records import TextFormat
from lorafleet_store.sandbox.process import (
    MAX_TEMPLATE_BYTES,
    Limits,
    OverLimitError,
    Sandbox,
    SandboxError,
)

TRIAL_LIMITS = Limits(memory_bytes=Limits.memory_bytes // 2)  # what a request can count on
PROBE = "Hello, World! It's 2048.5 km\tto the cafe\u0301 \ufb01ve_times().\r\n\n  indented 你好 🙂 "
QUESTION = {"role": "user", "content": PROBE}


def try_template(sandbox: Sandbox, template: str, variables: Json) -> None:
    if (size := len(template.encode())) > MAX_TEMPLATE_BYTES:
        raise AdapterRefusedError(
            f"The chat template has {size:,} bytes, and the limit is {MAX_TEMPLATE_BYTES:,}. "
            "Send long instructions as a system message."
        )
    try:
        sandbox.check(template)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"The chat template does not compile: it {error}. Mend it, and try it with "
            "transformers' apply_chat_template()."
        ) from error
    _render(sandbox, template, variables, [QUESTION])  # it may insist on a system message, say


def try_defaults(sandbox: Sandbox, text: TextFormat) -> list[str]:
    """Refuses a system prompt or variables that would fail every chat. Returns warnings."""
    template, prompt = text.chat_template or "", text.system_prompt
    if not (prompt or text.template_variables):
        return []
    if not template:
        return ["There is no chat template, so its system prompt and variables have no effect."]
    chat = [{"role": "system", "content": prompt}, QUESTION] if prompt else [QUESTION]
    rendered = _render(sandbox, template, _variables(text), chat)
    if isinstance(rendered, SandboxError):
        if isinstance(_render(sandbox, template, text.special_tokens, chat), str):
            raise AdapterRefusedError(
                f"With these variables, the chat template {rendered}. Correct them."
            )
        if prompt and isinstance(_render(sandbox, template, text.special_tokens, [QUESTION]), str):
            raise AdapterRefusedError(
                f"With the system prompt, the chat template {rendered}. Add a chat_template.jinja "
                "that takes a system message, or push with --system ''."
            )
    warnings = []
    if unread := sorted(name for name in text.template_variables if name not in template):
        warnings.append(f"The chat template never reads the variables {quoted(unread)}.")
    if prompt and rendered == _render(sandbox, template, _variables(text), [QUESTION]):
        warnings.append("The chat template leaves the system prompt out.")
    return warnings


def turn_ending(sandbox: Sandbox, text: TextFormat) -> str:
    """As in training, since some templates end only the last answer as the model does."""
    template = "{% set add_generation_prompt = false %}" + (text.chat_template or "")

    def render(chat: list[Json]) -> str | None:
        rendered = _render(sandbox, template, _variables(text), chat)
        return rendered if isinstance(rendered, str) else None

    return turn_end.ending(render)


def try_encoding(sandbox: Sandbox, tokenizer: Path) -> None:
    sandbox.make_room()
    try:
        sandbox.encode(tokenizer, PROBE, add_special_tokens=True)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"The tokenizer is damaged or too costly: on one short line, it {error}. {SAVE_AGAIN}"
        ) from error


def try_decoding(sandbox: Sandbox, tokenizer: Path) -> None:
    try:
        sandbox.spelling(tokenizer)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"Answers cannot be streamed with this tokenizer: its check {error}. Keep to the "
            "base's decoder, and to tokens of an ordinary length and number."
        ) from error


def _variables(text: TextFormat) -> Json:
    return text.special_tokens | text.template_variables


def _render(
    sandbox: Sandbox, template: str, variables: Json, chat: list[Json]
) -> str | SandboxError:
    """A template has the right to refuse a chat, so its own error is a result."""
    try:
        return sandbox.render(template, variables, chat)
    except OverLimitError as error:
        raise AdapterRefusedError(
            f"The chat template {error} on a short chat. Simplify it."
        ) from error
    except SandboxError as error:
        return error
