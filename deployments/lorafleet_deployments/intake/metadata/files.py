"""Finds and parses the text files that belong to an adapter, such as its tokenizer's."""

from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from lorafleet.adapter_files import run_folders
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.text.tokenizer import (
    Json,
    normalized,
)
from lorafleet_store.names import quoted

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
SAVE_AGAIN = "Load the tokenizer with transformers, and push what its save_pretrained() writes."


class TextFiles:
    """The named files from the nearest folder at or above the adapter's that has any of them.

    PEFT puts a named adapter in a subfolder, below the tokenizer that it was trained with.
    """

    def __init__(
        self, upload: UploadedFiles, folder: PurePosixPath, names: tuple[str, ...]
    ) -> None:
        self._upload = upload
        by_folder = (
            {name: above / name for name in names if above / name in upload.files}
            for above in run_folders(folder)
        )
        self.found = next(filter(None, by_folder), {})

    def read_bytes(self, name: str) -> bytes:
        return self._upload.read_bytes(self.found[name])

    def read_text(self, name: str) -> str:
        return self._upload.read_text(self.found[name])

    def read_json(self, name: str) -> Json:
        """Returns the file's JSON object, or an empty one if there is no such file."""
        if name not in self.found:
            return {}
        return self._upload.read_json(self.found[name])


class TokenizerFiles(TextFiles):
    """The files that a tokenizer's `save_pretrained` writes."""

    def __init__(self, upload: UploadedFiles, folder: PurePosixPath) -> None:
        super().__init__(upload, folder, VOCABULARIES + SETTINGS)
        self.has_vocabulary = not self.found.keys().isdisjoint(VOCABULARIES)
        self.config = self.read_json("tokenizer_config.json")
        self.are_complete = self.has_vocabulary and bool(self.config)  # or they amend the base's
        if self.config.get("split_special_tokens"):
            raise AdapterRefusedError(
                "tokenizer_config.json sets split_special_tokens, which is not applied. Unset it, "
                "and send prompts that need it as token ids."
            )

    @cached_property
    def settings(self) -> Json:
        """The config. As in transformers, special_tokens_map.json goes only over an older one."""
        older = self.read_json("special_tokens_map.json")
        return self.config if "added_tokens_decoder" in self.config else self.config | older

    @cached_property
    def special_tokens(self) -> dict[str, str | None]:
        """The special tokens by their names in a template, with None for one that was unset."""
        named = {
            name: token
            for name, token in self.settings.items()
            if name.endswith("_token") and not isinstance(token, bool)
        }
        for key in TOKEN_LISTS:
            if isinstance(more := self.settings.get(key), dict):
                named |= more
        return {name: _content(token) for name, token in named.items()}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The id that the files state for each added token."""
        listed = self.config.get("added_tokens_decoder", {})
        return self.read_json("added_tokens.json") | {
            t["content"]: int(i) for i, t in listed.items()
        }

    def match_base(self, base_json: Json, special_names: set[str]) -> bool:
        """Returns whether they are plainly the base's tokenizer. If not, transformers decides."""
        own = self.read_json("tokenizer.json")
        if self.has_vocabulary and (not own or normalized(own) != normalized(base_json)):
            return False
        if self.are_complete and not special_names <= self.special_tokens.keys():
            return False  # the tokenizer's class may have defaults for the rest
        known = {token["content"]: token for token in base_json["added_tokens"]}
        lists = (self.settings.get(key) for key in TOKEN_LISTS)
        unnamed = [_content(t) for tokens in lists if isinstance(tokens, list) for t in tokens]
        special = filter(None, [*self.special_tokens.values(), *unnamed])
        described = self.config.get("added_tokens_decoder", {}).values()
        return (
            all(known.get(token, {}).get("special") for token in special)
            and all(known.get(token, {}).get("id") == i for token, i in self.added_ids.items())
            and all(token.items() <= known[token["content"]].items() for token in described)
        )


def _content(token: Any) -> str | None:
    content = token["content"] if isinstance(token, dict) else token
    if not isinstance(content, str | None):
        raise TypeError(f"{quoted(token)} is not a token")
    return content
