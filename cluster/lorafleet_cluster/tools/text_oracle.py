"""A version's prompts, stops and text as transformers has them, with none of the gateway's code.

Comments mark the rules by which the fleet departs from plain transformers on purpose.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from lorafleet import Defaults, Message
from lorafleet_cluster.tools.text_files import TextFiles

Prompt = str | list[Message]

GENERATION = "generation_config.json"
THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
LAST_WORD = "Goodbye"


class TextOracle:
    def __init__(self, files: TextFiles, base: Path, base_tokenizer: Any, own: Defaults) -> None:
        self._base_tokenizer = base_tokenizer
        self.tokenizer = files.tokenizer(base_tokenizer, base)
        self.template = files.template(base_tokenizer)
        added = self.tokenizer.added_tokens_decoder
        self.added_ids = [i for i in added if not self._is_the_bases(i)]
        # The base's special tokens are no text, but those that the adapter added are.
        self.hidden_ids = [i for i in added if added[i].special and i not in self.added_ids]

        # An answer stops where the base's would, as well as where its own files say.
        config = AutoConfig.from_pretrained(base, trust_remote_code=False).get_text_config()
        of_base = TextFiles([base]).json(GENERATION) or {}
        saved = of_base if (found := files.json(GENERATION)) is None else found
        usual = _ids(of_base.get("eos_token_id"), config.eos_token_id)
        usual = _with_ends(usual, base_tokenizer, base_tokenizer.chat_template)
        stops = _ids((found or {}).get("eos_token_id"), list(filter(self._is_the_bases, usual)))
        self.stop_ids = sorted(_with_ends(stops, self.tokenizer, self.template))
        self.generation = saved | {"eos_token_id": self.stop_ids or None}

        # A version's own defaults go over its files.
        self._variables = own.chat_template_kwargs
        self._system = own.system_prompt
        if own.system_prompt is None:
            self._system = (files.json("args.json") or {}).get("system")
        if own.repetition_penalty is not None:
            self.generation["repetition_penalty"] = own.repetition_penalty

    def encode(self, prompt: Prompt, days_ahead: int = 0) -> list[int]:
        """A template may refuse a chat, and may tell the date."""
        if isinstance(prompt, str):
            ids = list(self.tokenizer(prompt).input_ids)
            # An add_eos_token that was saved with the adapter is for training.
            own, usual = (self._adds_eos(each) for each in (self.tokenizer, self._base_tokenizer))
            return ids[:-1] if own and not usual else ids
        # ms-swift's system prompt, or the push's, stands in where a chat has none.
        if self._system and all(message["role"] != "system" for message in prompt):
            prompt = [{"role": "system", "content": self._system}, *prompt]
        now = datetime.now() + timedelta(days=days_ahead)
        variables = {"strftime_now": now.strftime} | self._variables
        encoded = self.tokenizer.apply_chat_template(
            prompt, chat_template=self.template, add_generation_prompt=True, **variables
        )
        return list(encoded["input_ids"])

    def read(self, prompt: list[int], answer: list[int], is_chat: bool) -> tuple[str, str]:
        """The reasoning and the text."""
        answer = [i for i in answer if i not in self.stop_ids]
        if not is_chat:  # it continues its prompt, where a chat's answer stands by itself
            return "", self._show(prompt + answer)[len(self._show(prompt)) :]
        # Reasoning comes apart, without its tags and the space around them.
        for opening, closing in THINKING_TAGS.items():
            if opening in (self.template or "") or closing in (self.template or ""):
                end = self.spell(prompt).rstrip()
                if end.endswith(closing):
                    break
                text = self._show(answer, kept=(opening, closing))
                text = opening + text if end.endswith(opening) else text
                first, last = re.escape(opening), re.escape(closing)
                parts = re.fullmatch(rf"\s*{first}\s*(.*?)\s*(?:{last}\s*(.*))?", text, re.DOTALL)
                return (parts[1], parts[2] or "") if parts else ("", text)
        return "", self._show(answer)

    def spell(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def _show(self, ids: list[int], kept: Sequence[str] = ()) -> str:
        return self.spell([i for i in ids if i not in self.hidden_ids or self.spell([i]) in kept])

    def _is_the_bases(self, token_id: int) -> bool:
        own, base = self.tokenizer.backend_tokenizer, self._base_tokenizer.backend_tokenizer
        return bool(own.id_to_token(token_id) == base.id_to_token(token_id))

    def _adds_eos(self, tokenizer: Any) -> bool:
        return tokenizer(LAST_WORD).input_ids[-1] in self.stop_ids


def _with_ends(stops: set[int], tokenizer: Any, template: Any) -> set[int]:
    # The tokenizer's eos stops an answer too, and so does the token that ends a turn.
    stops = stops | _ids(tokenizer.eos_token_id)
    added, ending = tokenizer.added_tokens_decoder, _after_an_answer(tokenizer, template)
    ids = tokenizer(ending, add_special_tokens=False).input_ids
    special = [i for i in ids if i in added and added[i].special]
    ends = special or [i for i in ids[-1:] if i in added]
    return stops | set(ends[:1]) if stops.isdisjoint(ids) else stops


def _after_an_answer(tokenizer: Any, template: Any) -> str:
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": LAST_WORD}]
    for chat in (turns, [{"role": "system", "content": "Help."}, *turns]):
        with suppress(Exception):  # there is no template, or it refuses, in any way that it likes
            text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
            return str(text.split(LAST_WORD)[1].strip())
    return ""


def _ids(*settings: int | list[int] | None) -> set[int]:
    return {i for each in settings for i in ([each] if isinstance(each, int) else each or [])}
