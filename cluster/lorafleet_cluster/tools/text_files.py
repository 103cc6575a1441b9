"""Has transformers load the tokenizer, template and settings that a trainer left, without intake.

Whatever the folders lack is the base's.
"""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"}
SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
TEMPLATES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")  # best first


class TextFiles:
    def __init__(self, folders: Sequence[Path]) -> None:
        """The nearest to the weights comes first."""
        self._folders = folders
        self._tokenizer = self._nearest(VOCABULARIES | SETTINGS)
        self.has_vocabulary = not VOCABULARIES.isdisjoint(self._tokenizer)

    def json(self, name: str) -> dict[str, Any] | None:
        file = self._nearest({name}).get(name)
        return dict(json.loads(file.read_bytes())) if file else None

    def tokenizer(self, base_tokenizer: Any, base: Path) -> Any:
        files = self._tokenizer
        if not files:
            return base_tokenizer
        with TemporaryDirectory() as scratch:
            for name, file in files.items():
                is_binary = name == "tokenizer.model"
                content = file.read_bytes() if is_binary else _text(file).encode()
                Path(scratch, name).write_bytes(content)
            if not self.has_vocabulary:
                base_tokenizer.backend_tokenizer.save(f"{scratch}/tokenizer.json")
            if "tokenizer.json" in files or not self.has_vocabulary:
                # A family's own class would rebuild parts of the file.
                tokenizer = PreTrainedTokenizerFast.from_pretrained(
                    scratch, trust_remote_code=False
                )
            else:
                config = AutoConfig.from_pretrained(base, trust_remote_code=False)
                tokenizer = AutoTokenizer.from_pretrained(
                    scratch, config=config, trust_remote_code=False
                )
        if not (self.has_vocabulary and "tokenizer_config.json" in files):  # they amend the base's
            vocabulary, own = tokenizer.get_vocab(), tokenizer.special_tokens_map
            for name, token in base_tokenizer.special_tokens_map.items():
                if name not in own and isinstance(token, str) and token in vocabulary:
                    setattr(tokenizer, name, token)
        return tokenizer

    def template(self, base_tokenizer: Any) -> str | None:
        files = self._nearest(TEMPLATES)
        found = [
            _text(file) if name.endswith(".jinja") else json.loads(_text(file)).get("chat_template")
            for name in TEMPLATES
            if (file := files.get(name))
        ]
        template = next(filter(None, found), base_tokenizer.chat_template)
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        return template.get("default") if isinstance(template, dict) else template

    def _nearest(self, names: Collection[str]) -> dict[str, Path]:
        found = ({n: f / n for n in names if (f / n).is_file()} for f in self._folders)
        return next(filter(None, found), {})


def _text(file: Path) -> str:
    """Windows' editors may have left a BOM or UTF-16, which transformers does not expect."""
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content))
