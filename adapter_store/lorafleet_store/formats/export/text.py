"""Writes an adapter's own tokenizer, template, stop tokens and defaults, for transformers."""

import json
import shutil
from pathlib import Path

from lorafleet.adapter_files import DEFAULTS
from lorafleet_store.formats.text import generation_config
from lorafleet_store.records import Defaults, SamplingDefaults, TextFormat


def write(text: TextFormat, base: TextFormat, tokenizer: Path, folder: Path) -> None:
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    # The adapter's record has only the special tokens that its template names.
    known = {token["content"] for token in json.loads(tokenizer.read_bytes())["added_tokens"]}
    usual = {name: token for name, token in base.special_tokens.items() if token in known}
    # This class takes tokenizer.json as it is, where a model's own would rebuild parts of it.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **usual, **text.special_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    own = Defaults(
        sampling=text.sampling or SamplingDefaults(),
        template_variables=text.template_variables,
        system_prompt=text.system_prompt,
    )
    # Whoever loads this file takes it in place of the base's.
    sampling = generation_config.settings(own.sampling.over(base.sampling or SamplingDefaults()))
    generation = {"eos_token_id": text.stop_token_ids, **sampling}
    (folder / generation_config.NAME).write_text(json.dumps(generation, indent=2))
    if own != Defaults():
        (folder / DEFAULTS).write_bytes(
            own.model_dump_json(indent=2, exclude_defaults=True).encode()
        )
    if text.chat_template is not None:
        (folder / "chat_template.jinja").write_bytes(text.chat_template.encode())
