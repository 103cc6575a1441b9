"""Loads an adapter's own tokenizer, and finds how it differs from the base's.

Trainers save a copy of the base's beside every adapter, and that usual case is settled without
transformers. Any other is tried in the sandbox, so that a hopeless one is refused at its push.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.files import SAVE_AGAIN, TOKEN_LISTS, TokenizerFiles
from lorafleet_deployments.text.sandbox import (
    Sandbox,
    SandboxError,
)
from lorafleet_deployments.text.tokenizer import (
    Json,
    appends_token,
    differing_parts,
    load_verbatim,
    serialize_for_inference,
    without_appended_tokens,
)
from lorafleet_store.names import quoted
from lorafleet_store.records import Base

SAMPLE_TEXT = (
    "Hello, World! It's 2048.5 km\tto the cafe\u0301 \ufb01ve_times().\r\n\n  indented 你好 🙂 "
)
VERBATIM_CLASS = "TokenizersBackend"  # the class that takes a tokenizer.json as it is
SELF_CONTAINED = {"tokenizer.json", "tokenizer.model"}
VOCAB_AND_MERGES = {"vocab.json", "merges.txt"}
# What transformers may see, besides the special tokens. Other settings can name files to open, or
# code to run.
SAFE_SETTINGS = (
    "added_tokens_decoder",
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    *TOKEN_LISTS,
)


@dataclass(frozen=True)
class AdapterTokenizer:
    """The tokenizer that an adapter's files make, and how it differs from the base's."""

    special: dict[str, str]  # by their names in a template
    eos_id: int | None = None
    json: bytes | None = None  # None: it means the same as the base's
    new: dict[int, str] = field(default_factory=dict)  # by id, where the base has another or none
    replaced_ids: frozenset[int] = frozenset()  # the base's, where this has another, or none
    had_add_eos: bool = False  # its files end every text with a stop token, and this does not


def read_tokenizer(
    files: TokenizerFiles, base: Base, base_tokenizer: Path, sandbox: Sandbox
) -> AdapterTokenizer:
    """Returns the tokenizer that the files make. Whatever they leave out is the base's."""
    if not files.found:
        return AdapterTokenizer(base.text.special_tokens)
    base_json = json.loads(base_tokenizer.read_bytes())
    if not files.match_base(base_json, set(base.text.special_tokens)):
        return _load_and_compare(files, base, base_tokenizer, base_json, sandbox)
    special = {
        name: t for name, t in (base.text.special_tokens | files.special_tokens).items() if t
    }
    ids = {token["content"]: token["id"] for token in base_json["added_tokens"]}
    return AdapterTokenizer(special, ids.get(special.get("eos_token")))


def _load_and_compare(
    files: TokenizerFiles,
    base: Base,
    base_tokenizer: Path,
    base_json: Json,
    sandbox: Sandbox,
) -> AdapterTokenizer:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _copy_files(files, base_tokenizer, folder)
        if "tokenizer.json" in files.found:
            _check_encoding(sandbox, folder / "tokenizer.json")  # even loading it runs its regexes
        tokenizer, special = _load_with_transformers(files, folder, base.model_type)
        vocabulary = tokenizer.get_vocab()
        if not files.are_complete:
            for name, token in base.text.special_tokens.items():
                if name not in files.special_tokens and token in vocabulary:
                    special[name] = token
        eos_id = vocabulary.get(special.get("eos_token", ""))
        serialized = serialize_for_inference(tokenizer)
        parts = json.loads(serialized)
        stop_ids = {*base.text.stop_token_ids, *([] if eos_id is None else [eos_id])}
        # An appended stop token is for training, unless the base too was made to be prompted so.
        if had_add_eos := appends_token(parts, stop_ids) and not appends_token(base_json, stop_ids):
            serialized = serialize_for_inference(without_appended_tokens(parts, stop_ids))
            parts = json.loads(serialized)
        if not differing_parts(parts, base_json):
            return AdapterTokenizer(special, eos_id, had_add_eos=had_add_eos)
        served = folder / "served.json"
        served.write_bytes(serialized)
        _check_encoding(sandbox, served)
        _check_decoding(sandbox, served)
    base_vocabulary = Tokenizer.from_file(str(base_tokenizer)).get_vocab()
    new = {i: token for token, i in vocabulary.items() - base_vocabulary.items()}
    replaced_ids = frozenset(i for _, i in base_vocabulary.items() - vocabulary.items())
    return AdapterTokenizer(special, eos_id, serialized, new, replaced_ids, had_add_eos)


def _copy_files(files: TokenizerFiles, base: Path, folder: Path) -> None:
    """Copies to the folder all that transformers may see, in the encoding that it expects."""
    if not files.has_vocabulary:
        (folder / "tokenizer.json").write_bytes(base.read_bytes())
    for name in files.found:
        if name == "tokenizer.model":
            content = files.read_bytes(name)
        elif name in ("tokenizer_config.json", "special_tokens_map.json"):
            content = json.dumps(_safe_settings(files.read_json(name))).encode()
        else:
            content = files.read_text(name).encode()
        (folder / name).write_bytes(content)


def _load_with_transformers(
    files: TokenizerFiles, folder: Path, model_type: str
) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer in the folder, and its special tokens by name.

    transformers finds the tokens that the files and their class add. It also rebuilds the rest,
    which counts only where there is no tokenizer.json: trainers save that file from the tokenizer
    that they used, whichever release built it.
    """
    from transformers import AutoTokenizer, PreTrainedConfig  # seconds, which most pushes skip

    config = _safe_settings(files.config) | {"tokenizer_class": _class_name(files)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    # As for the base: transformers knows which families name the wrong class, and corrects it.
    family = "" if config["tokenizer_class"] == VERBATIM_CLASS else model_type
    model = PreTrainedConfig.from_dict({"model_type": family})
    try:
        if "tokenizer.model" in files.found and "tokenizer.json" not in files.found:
            _require_sentencepiece(folder / "tokenizer.model")
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, config=model, trust_remote_code=False, local_files_only=True
        )
        tokenizer: Tokenizer = loaded.backend_tokenizer
        if "tokenizer.json" in files.found:
            saved = load_verbatim(folder / "tokenizer.json", tokenizer)
            # Where they mean the same, the rebuilt one keeps the digest that it always had.
            both = (json.loads(serialize_for_inference(each)) for each in (saved, tokenizer))
            if differing_parts(*both):
                tokenizer = saved
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        cause = str(error).strip().partition("\n")[0].replace(str(folder), ".")
        raise AdapterRefusedError(
            f"No tokenizer can be made from {', '.join(files.found)} ({quoted(cause)}). "
            f"{SAVE_AGAIN} That includes a tokenizer.json."
        ) from error
    for token, stated in files.added_ids.items():
        if (given := tokenizer.token_to_id(token)) != stated:
            instead = "no id" if given is None else given
            raise AdapterRefusedError(
                f"The tokenizer's files disagree: {quoted(token)} is listed with the id "
                f"{quoted(stated)}, but transformers gives it {instead}. {SAVE_AGAIN}"
            )
    named = loaded.special_tokens_map.items()
    return tokenizer, {name: token for name, token in named if isinstance(token, str)}


def _safe_settings(settings: Json) -> Json:
    return {k: v for k, v in settings.items() if k in SAFE_SETTINGS or k.endswith("_token")}


def _class_name(files: TokenizerFiles) -> str:
    """Returns the tokenizer class to load, or refuses one that needs Python code.

    transformers would call whichever of its classes is named, a tokenizer or not.
    """
    from transformers import TokenizersBackend
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if not files.has_vocabulary:
        return VERBATIM_CLASS
    name = files.config.get("tokenizer_class") or VERBATIM_CLASS
    named = tokenizer_class_from_name(name)
    if named is None and not files.config.get("auto_map"):
        named = TokenizersBackend
    if not (isinstance(named, type) and issubclass(named, TokenizersBackend)):
        raise AdapterRefusedError(
            f"The tokenizer's class, {quoted(name)}, needs Python code, which is never run. Push "
            "a tokenizer.json, with tokenizer_class set to PreTrainedTokenizerFast."
        )
    if named is TokenizersBackend and files.found.keys().isdisjoint(SELF_CONTAINED):
        raise AdapterRefusedError(
            "vocab.json and merges.txt do not say how text is split, and no tokenizer_config.json "
            f"names a class that does. {SAVE_AGAIN}"
        )
    if files.found.keys().isdisjoint(SELF_CONTAINED) and not files.found.keys() >= VOCAB_AND_MERGES:
        raise AdapterRefusedError(f"vocab.json and merges.txt go together. {SAVE_AGAIN}")
    return named.__name__


def _require_sentencepiece(model: Path) -> None:
    """Raises unless the file is a SentencePiece model.

    transformers reads anything else as tiktoken's, and guesses at the rules for splitting.
    """
    from transformers.convert_slow_tokenizer import SentencePieceExtractor

    SentencePieceExtractor(str(model))


def _check_encoding(sandbox: Sandbox, tokenizer: Path) -> None:
    """Refuses a tokenizer that cannot encode one short line within the sandbox's limits."""
    sandbox.recycle()
    try:
        sandbox.encode(tokenizer, SAMPLE_TEXT, add_special_tokens=True)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"The tokenizer is damaged or too costly: on one short line, it {error}. {SAVE_AGAIN}"
        ) from error


def _check_decoding(sandbox: Sandbox, tokenizer: Path) -> None:
    """Refuses a tokenizer that has no `DecodeTable` of bounded cost."""
    try:
        sandbox.decode_table(tokenizer)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"Answers cannot be streamed with this tokenizer: its check {error}. Keep to the "
            "base's decoder, and to tokens of an ordinary length and number."
        ) from error
