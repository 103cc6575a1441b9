"""Checks that an adapter's own tokenizer, template and stop tokens are in effect its base's.

Trainers save these beside every adapter, rewritten in their transformers release's manner, so
they are compared by meaning and not by bytes.
"""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from tokenizers import Tokenizer

from adapter_store.formats.messages import quoted
from adapter_store.formats.upload import Upload
from adapter_store.records import TextFormat
from lorafleet.errors import AdapterRefusedError

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
# With any other class, transformers rebuilds the splitting rules and ignores those in the file.
VERBATIM_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
PROBE = "Hello, World! It's 2048.5 km\tto the cafe\u0301 \ufb01ve_times().\r\n\n  indented 你好 🙂 "


def require_base_text(
    upload: Upload, adapter_folder: PurePosixPath, base: TextFormat, base_tokenizer: Path
) -> None:
    files = _nearest_text_files(upload, adapter_folder)
    if not files:
        return
    if "tokenizer.model" in files and "tokenizer.json" not in files:
        raise _own("tokenizer", "tokenizer.model cannot be checked without a tokenizer.json")

    def settings(name: str) -> dict[str, Any]:
        return upload.read_json(files[name]) if name in files else {}

    config = settings("tokenizer_config.json")
    template: Any
    if "chat_template.jinja" in files:
        template = upload.read_text(files["chat_template.jinja"])
    else:
        template = (config | settings("chat_template.json")).get("chat_template")
    tokenizer = Tokenizer.from_file(str(base_tokenizer))
    try:
        if "tokenizer.json" in files:
            own = _parse_tokenizer(upload.read_text(files["tokenizer.json"]))
            _compare_vocabularies(own, tokenizer)
            _compare_splitting(own, tokenizer, config.get("tokenizer_class"), upload)
        added = {t["content"]: int(i) for i, t in config.get("added_tokens_decoder", {}).items()}
        _compare_added_tokens(added | settings("added_tokens.json"), tokenizer)
        _compare_template(template, base)
        _compare_special_tokens(config | settings("special_tokens_map.json"), base, tokenizer)
        _compare_stops(settings("generation_config.json").get("eos_token_id"), base)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AdapterRefusedError(
            f"The tokenizer or generation settings are malformed ({quoted(str(error))}). "
            "Save them again with transformers."
        ) from error


def _nearest_text_files(upload: Upload, adapter_folder: PurePosixPath) -> dict[str, PurePosixPath]:
    # PEFT puts a named adapter in a subfolder, below the tokenizer that it was trained with.
    for folder in (adapter_folder, *adapter_folder.parents):
        if files := {name: folder / name for name in TEXT_FILES if folder / name in upload.files}:
            return files
    return {}


def _parse_tokenizer(text: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise AdapterRefusedError(
            f"tokenizer.json is damaged ({quoted(str(error))}). Save it again."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _compare_vocabularies(own: Tokenizer, base: Tokenizer) -> None:
    added = own.get_added_tokens_decoder()
    _compare_added_tokens({token.content: i for i, token in added.items()}, base)
    own_json, base_json = own.to_str(), base.to_str()
    if own_json != base_json:
        own_model, base_model = json.loads(own_json)["model"], json.loads(base_json)["model"]
        if any(own_model.get(key) != base_model.get(key) for key in ("type", "vocab", "merges")):
            raise _own("tokenizer", "tokenizer.json has another vocabulary")


def _compare_splitting(own: Tokenizer, base: Tokenizer, class_name: Any, upload: Upload) -> None:
    if own.encode("").ids != base.encode("").ids:
        raise _own("tokenizer", "tokenizer.json puts other special tokens around a prompt")
    if own.encode(PROBE).ids != base.encode(PROBE).ids:
        if class_name in VERBATIM_CLASSES:
            raise _own("tokenizer", "tokenizer.json splits text differently")
        upload.warnings.append(
            "tokenizer.json has the base's vocabulary but splits some text differently, as files "
            "from another transformers release can. The base's tokenizer is used."
        )


def _compare_added_tokens(added: dict[str, int], base: Tokenizer) -> None:
    known = {token.content: i for i, token in base.get_added_tokens_decoder().items()}
    for token, token_id in added.items():
        if known.get(token) != token_id:
            raise _own("tokenizer", f"it adds the token {quoted(token)}")


def _compare_template(template: Any, base: TextFormat) -> None:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if template and _as_jinja_reads(template) != _as_jinja_reads(base.chat_template or ""):
        raise _own("chat template", "it differs from the base's")


def _as_jinja_reads(template: str) -> str:
    return re.sub(r"\r\n?", "\n", template).removesuffix("\n")


def _compare_special_tokens(config: dict[str, Any], base: TextFormat, tokenizer: Tokenizer) -> None:
    for name in ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token"):
        value = config.get(name)
        token = value["content"] if isinstance(value, dict) else value
        if token is None or token == base.special_tokens.get(name):
            continue
        if name == "eos_token" and tokenizer.token_to_id(token) not in base.stop_token_ids:
            raise _own("stop tokens", f"its eos_token is {quoted(token)}")
        # Trainers routinely change pad_token, which matters only to a template that prints it.
        if name in (base.chat_template or ""):
            raise _own("special tokens", f"its {name} is {quoted(token)}")


def _compare_stops(stops: Any, base: TextFormat) -> None:
    ids = stops if isinstance(stops, list) else [stops]
    if not set(ids) <= {None, *base.stop_token_ids}:
        raise _own("stop tokens", f"eos_token_id is {quoted(stops)} in generation_config.json")


def _own(part: str, evidence: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"This adapter brings its own {part} ({evidence}), and only the base's can be applied. "
        "Train with the base's, or, if the base's will do, push the adapter without its "
        "tokenizer, template and generation files."
    )
