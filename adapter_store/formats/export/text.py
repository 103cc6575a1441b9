"""Writes an adapter's own tokenizer, template and stop tokens, as transformers saves them."""

import json
import shutil
from pathlib import Path

from adapter_store.records import TextFormat


def write(text: TextFormat, base: TextFormat, tokenizer: Path, folder: Path) -> None:
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    # The adapter's record has only the special tokens that its template names.
    known = {token["content"] for token in json.loads(tokenizer.read_bytes())["added_tokens"]}
    usual = {name: token for name, token in base.special_tokens.items() if token in known}
    # This class takes tokenizer.json as it is, where a model's own would rebuild parts of it.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **usual, **text.special_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    stops = {"eos_token_id": text.stop_token_ids}
    (folder / "generation_config.json").write_text(json.dumps(stops, indent=2))
    if text.chat_template is not None:
        (folder / "chat_template.jinja").write_bytes(text.chat_template.encode())
