"""The tokenizer that an adapter's files make, and how it differs from the base's."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer

from lorafleet_store.formats.text import auto_tokenizer
from lorafleet_store.formats.text.tokenizer_files import TokenizerFiles
from lorafleet_store.formats.text.tokenizer_json import (
    Json,
    differences,
    ends_prompts_with,
    for_prompts,
    without_ending,
)
from lorafleet_store.formats.text.trial import try_decoding, try_encoding
from lorafleet_store.records import Base
from lorafleet_store.sandbox.process import Sandbox


@dataclass(frozen=True)
class Tokens:
    special: dict[str, str]  # by their names in a template
    eos_id: int | None = None
    json: bytes | None = None  # None: it means the same as the base's
    new: dict[int, str] = field(default_factory=dict)  # where the base has another token, or none
    replaced_ids: frozenset[int] = frozenset()  # the base's, where this has another, or none
    had_add_eos: bool = False  # its files end every text with a stop token, and this does not


def read_tokens(
    files: TokenizerFiles, base: Base, base_tokenizer: Path, sandbox: Sandbox
) -> Tokens:
    if not files.found:
        return Tokens(base.text.special_tokens)
    theirs = json.loads(base_tokenizer.read_bytes())
    if not files.are_plainly(theirs, set(base.text.special_tokens)):
        return _load(files, base, base_tokenizer, theirs, sandbox)
    special = {
        name: t for name, t in (base.text.special_tokens | files.special_tokens).items() if t
    }
    ids = {token["content"]: token["id"] for token in theirs["added_tokens"]}
    return Tokens(special, ids.get(special.get("eos_token")))


def _load(
    files: TokenizerFiles,
    base: Base,
    base_tokenizer: Path,
    theirs: Json,
    sandbox: Sandbox,
) -> Tokens:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        auto_tokenizer.lay_out(files, base_tokenizer, folder)
        if "tokenizer.json" in files.found:
            try_encoding(sandbox, folder / "tokenizer.json")  # even loading it runs its regexes
        tokenizer, special = auto_tokenizer.load(files, folder, base.model_type)
        vocabulary = tokenizer.get_vocab()
        if not files.are_complete:
            usual = base.text.special_tokens
            unstated = usual.keys() - files.special_tokens.keys()
            special |= {name: usual[name] for name in unstated if usual[name] in vocabulary}
        eos_id = vocabulary.get(special.get("eos_token", ""))
        parts = json.loads(own := for_prompts(tokenizer))
        ends = {*base.text.stop_token_ids, *([] if eos_id is None else [eos_id])}
        # It marks where a training text ends. A base that does it too was made to be prompted so.
        if had_add_eos := ends_prompts_with(parts, ends) and not ends_prompts_with(theirs, ends):
            parts = json.loads(own := for_prompts(without_ending(parts, ends)))
        if not differences(parts, theirs):
            return Tokens(special, eos_id, had_add_eos=had_add_eos)
        served = folder / "served.json"
        served.write_bytes(own)
        try_encoding(sandbox, served)
        try_decoding(sandbox, served)
    usual_ids = Tokenizer.from_file(str(base_tokenizer)).get_vocab()
    new = {i: token for token, i in vocabulary.items() - usual_ids.items()}
    replaced_ids = frozenset(i for _, i in usual_ids.items() - vocabulary.items())
    return Tokens(special, eos_id, own, new, replaced_ids, had_add_eos)
