"""The one chat template that a tokenizer's files amount to."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from lorafleet.adapter_files import MORE_TEMPLATES
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text.tokenizer_files import TextFiles
from lorafleet_store.formats.upload import Upload

DEFAULT, TOOL_USE = "default", "tool_use"  # the names that transformers picks by itself
JINJA_FILES = {"chat_template.jinja": DEFAULT, f"{MORE_TEMPLATES}/{TOOL_USE}.jinja": TOOL_USE}
JSON_FILES = ("tokenizer_config.json", "chat_template.json")  # the last is a processor's


def read_template(upload: Upload, folder: PurePosixPath, of_base: str | None) -> str | None:
    """The base's, if the adapter has none or a copy of it."""
    files = TextFiles(upload, folder, (*JINJA_FILES, *JSON_FILES))
    named = {name: files.text(file) for file, name in JINJA_FILES.items() if file in files.found}
    in_json = (files.json(name).get("chat_template") for name in JSON_FILES)
    saved: Any = named or next(filter(None, in_json), None)
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    if isinstance(saved, dict) and DEFAULT not in saved:
        raise AdapterRefusedError(
            f"The chat templates are named {quoted(list(saved))}, and requests use the "
            "one named default. Give that name to one of them."
        )
    template = as_one(saved)
    if not template or _as_jinja_reads(template) == _as_jinja_reads(of_base or ""):
        return of_base
    return _with_unix_newlines(template)


def as_one(saved: str | Mapping[str, str] | None) -> str | None:
    """Of named templates, transformers takes `tool_use` for a chat with tools."""
    if not isinstance(saved, Mapping):
        return saved
    if not (DEFAULT in saved and TOOL_USE in saved):
        return saved.get(DEFAULT)
    # Jinja drops the newline after each of our tags, and + keeps the spaces before one.
    for_tools, usual = _as_jinja_reads(saved[TOOL_USE]), _as_jinja_reads(saved[DEFAULT])
    return "{% if tools %}\n" + for_tools + "{%+ else %}\n" + usual + "{%+ endif %}"


def named_in(template: str | None, special_tokens: dict[str, str]) -> dict[str, str]:
    """Trainers routinely change pad_token, which matters only to a template that prints it."""
    return {name: t for name, t in sorted(special_tokens.items()) if name in (template or "")}


def _as_jinja_reads(template: str) -> str:
    return _with_unix_newlines(template).removesuffix("\n")


def _with_unix_newlines(template: str) -> str:
    return re.sub(r"\r\n?", "\n", template)
