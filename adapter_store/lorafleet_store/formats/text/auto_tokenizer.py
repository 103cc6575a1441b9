"""Has transformers load a tenant's tokenizer, for the tokens that its files and its class add.

It also rebuilds the rest, which counts only where there is no tokenizer.json. Trainers save that
file from the tokenizer that they used, whichever release built it.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text.tokenizer_files import SAVE_AGAIN, TOKEN_LISTS, TokenizerFiles
from lorafleet_store.formats.text.tokenizer_json import Json, as_it_stands, differences, for_prompts

VERBATIM = "TokenizersBackend"  # the class that takes a tokenizer.json as it is
SELF_CONTAINED = {"tokenizer.json", "tokenizer.model"}
PAIR = {"vocab.json", "merges.txt"}
# Beside the special tokens. Other settings can name files to open, or code to run.
SAFE_SETTINGS = (
    "added_tokens_decoder",
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    *TOKEN_LISTS,
)


def lay_out(files: TokenizerFiles, base: Path, folder: Path) -> None:
    """Copies to the folder all that transformers may see, in the encoding that it expects."""
    if not files.has_vocabulary:
        (folder / "tokenizer.json").write_bytes(base.read_bytes())
    for name in files.found:
        if name == "tokenizer.model":
            content = files.data(name)
        elif name in ("tokenizer_config.json", "special_tokens_map.json"):
            content = json.dumps(_safe(files.json(name))).encode()
        else:
            content = files.text(name).encode()
        (folder / name).write_bytes(content)


def load(files: TokenizerFiles, folder: Path, model_type: str) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer that `lay_out` has put in the folder, and its special tokens by name."""
    from transformers import AutoTokenizer, PreTrainedConfig  # seconds, which most pushes skip

    config = _safe(files.config) | {"tokenizer_class": _class_name(files)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    # As for the base: transformers knows which families name the wrong class, and corrects it.
    family = "" if config["tokenizer_class"] == VERBATIM else model_type
    model = PreTrainedConfig.from_dict({"model_type": family})
    try:
        if "tokenizer.model" in files.found and "tokenizer.json" not in files.found:
            _require_sentencepiece(folder / "tokenizer.model")
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, config=model, trust_remote_code=False, local_files_only=True
        )
        tokenizer: Tokenizer = loaded.backend_tokenizer
        if "tokenizer.json" in files.found:
            saved = as_it_stands(folder / "tokenizer.json", tokenizer)
            # Where they mean the same, the rebuilt one keeps the digest that it always had.
            if differences(json.loads(for_prompts(saved)), json.loads(for_prompts(tokenizer))):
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


def _safe(settings: Json) -> Json:
    return {k: v for k, v in settings.items() if k in SAFE_SETTINGS or k.endswith("_token")}


def _class_name(files: TokenizerFiles) -> str:
    """transformers would call whichever of its classes is named, a tokenizer or not."""
    from transformers import TokenizersBackend
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if not files.has_vocabulary:
        return VERBATIM
    name = files.config.get("tokenizer_class") or VERBATIM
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
    if files.found.keys().isdisjoint(SELF_CONTAINED) and not files.found.keys() >= PAIR:
        raise AdapterRefusedError(f"vocab.json and merges.txt go together. {SAVE_AGAIN}")
    return named.__name__


def _require_sentencepiece(model: Path) -> None:
    """transformers reads anything else as tiktoken's, and guesses at the rules for splitting."""
    from transformers.convert_slow_tokenizer import SentencePieceExtractor

    SentencePieceExtractor(str(model))
