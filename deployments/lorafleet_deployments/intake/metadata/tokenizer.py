"""Loads an adapter's own tokenizer, and finds how it differs from the base's."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from lorafleet.adapter_files import run_folders
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.text import chat_template
from lorafleet_deployments.text.sandbox import (
    MAX_TEMPLATE_BYTES,
    OverLimitError,
    Sandbox,
    SandboxError,
    SandboxLimits,
)
from lorafleet_deployments.text.tokenizer import (
    Json,
    as_it_stands,
    differences,
    ends_prompts_with,
    for_prompts,
    meaning,
    without_ending,
)
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, TextFormat

# The files that a tokenizer's `save_pretrained` writes, and whether they are the base's.
#
# Trainers save them beside every adapter, so the usual case is settled without transformers.


VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
SAVE_AGAIN = "Load the tokenizer with transformers, and push what its save_pretrained() writes."


class TextFiles:
    """Those of the given names, from the nearest folder at or above the adapter's that has any.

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

    def data(self, name: str) -> bytes:
        return self._upload.read_bytes(self.found[name])

    def text(self, name: str) -> str:
        return self._upload.read_text(self.found[name])

    def json(self, name: str) -> Json:
        """Empty if there is no such file."""
        if name not in self.found:
            return {}
        return self._upload.read_json(self.found[name])


class TokenizerFiles(TextFiles):
    def __init__(self, upload: UploadedFiles, folder: PurePosixPath) -> None:
        super().__init__(upload, folder, VOCABULARIES + SETTINGS)
        self.has_vocabulary = not self.found.keys().isdisjoint(VOCABULARIES)
        self.config = self.json("tokenizer_config.json")
        self.are_complete = self.has_vocabulary and bool(self.config)  # or else amend the base's
        if self.config.get("split_special_tokens"):
            raise AdapterRefusedError(
                "tokenizer_config.json sets split_special_tokens, which is not applied. Unset it, "
                "and send prompts that need it as token ids."
            )

    @cached_property
    def settings(self) -> Json:
        """As in transformers, the older file counts only beside an older configuration."""
        older = self.json("special_tokens_map.json")
        return self.config if "added_tokens_decoder" in self.config else self.config | older

    @cached_property
    def special_tokens(self) -> dict[str, str | None]:
        """By their names in a template. None if it was unset."""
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
        listed = self.config.get("added_tokens_decoder", {})
        return self.json("added_tokens.json") | {t["content"]: int(i) for i, t in listed.items()}

    def are_plainly(self, theirs: Json, special_names: set[str]) -> bool:
        """Whether they are the base's tokenizer. False means only that transformers must decide."""
        own = self.json("tokenizer.json")
        if self.has_vocabulary and (not own or meaning(own) != meaning(theirs)):
            return False
        if self.are_complete and not special_names <= self.special_tokens.keys():
            return False  # the tokenizer's class may have defaults for the rest
        known = {token["content"]: token for token in theirs["added_tokens"]}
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


# Tries a template or a tokenizer in the sandbox, so that a hopeless one is refused at push.


TRIAL_LIMITS = SandboxLimits(
    memory_bytes=SandboxLimits.memory_bytes // 2
)  # what a request can count on
PROBE = "Hello, World! It's 2048.5 km\tto the cafe\u0301 \ufb01ve_times().\r\n\n  indented 你好 🙂 "
QUESTION = {"role": "user", "content": PROBE}


def try_template(sandbox: Sandbox, template: str, variables: Json) -> None:
    if (size := len(template.encode())) > MAX_TEMPLATE_BYTES:
        raise AdapterRefusedError(
            f"The chat template has {size:,} bytes, and the limit is {MAX_TEMPLATE_BYTES:,}. "
            "Send long instructions as a system message."
        )
    try:
        sandbox.check(template)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"The chat template does not compile: it {error}. Mend it, and try it with "
            "transformers' apply_chat_template()."
        ) from error
    _render(sandbox, template, variables, [QUESTION])  # it may insist on a system message, say


def try_defaults(sandbox: Sandbox, text: TextFormat) -> list[str]:
    """Refuses a system prompt or variables that would fail every chat. Returns warnings."""
    template, prompt = text.chat_template or "", text.system_prompt
    if not (prompt or text.template_variables):
        return []
    if not template:
        return ["There is no chat template, so its system prompt and variables have no effect."]
    chat = [{"role": "system", "content": prompt}, QUESTION] if prompt else [QUESTION]
    rendered = _render(sandbox, template, _variables(text), chat)
    if isinstance(rendered, SandboxError):
        if isinstance(_render(sandbox, template, text.special_tokens, chat), str):
            raise AdapterRefusedError(
                f"With these variables, the chat template {rendered}. Correct them."
            )
        if prompt and isinstance(_render(sandbox, template, text.special_tokens, [QUESTION]), str):
            raise AdapterRefusedError(
                f"With the system prompt, the chat template {rendered}. Add a chat_template.jinja "
                "that takes a system message, or push with --system ''."
            )
    warnings = []
    if unread := sorted(name for name in text.template_variables if name not in template):
        warnings.append(f"The chat template never reads the variables {quoted(unread)}.")
    if prompt and rendered == _render(sandbox, template, _variables(text), [QUESTION]):
        warnings.append("The chat template leaves the system prompt out.")
    return warnings


def turn_ending(sandbox: Sandbox, text: TextFormat) -> str:
    """As in training, since some templates end only the last answer as the model does."""
    template = "{% set add_generation_prompt = false %}" + (text.chat_template or "")

    def render(chat: list[Json]) -> str | None:
        rendered = _render(sandbox, template, _variables(text), chat)
        return rendered if isinstance(rendered, str) else None

    return chat_template.find_turn_ending(render)


def try_encoding(sandbox: Sandbox, tokenizer: Path) -> None:
    sandbox.recycle()
    try:
        sandbox.encode(tokenizer, PROBE, add_special_tokens=True)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"The tokenizer is damaged or too costly: on one short line, it {error}. {SAVE_AGAIN}"
        ) from error


def try_decoding(sandbox: Sandbox, tokenizer: Path) -> None:
    try:
        sandbox.decode_table(tokenizer)
    except SandboxError as error:
        raise AdapterRefusedError(
            f"Answers cannot be streamed with this tokenizer: its check {error}. Keep to the "
            "base's decoder, and to tokens of an ordinary length and number."
        ) from error


def _variables(text: TextFormat) -> Json:
    return text.special_tokens | text.template_variables


def _render(
    sandbox: Sandbox, template: str, variables: Json, chat: list[Json]
) -> str | SandboxError:
    """A template has the right to refuse a chat, so its own error is a result."""
    try:
        return sandbox.render(template, variables, chat)
    except OverLimitError as error:
        raise AdapterRefusedError(
            f"The chat template {error} on a short chat. Simplify it."
        ) from error
    except SandboxError as error:
        return error


# Has transformers load a tenant's tokenizer, for the tokens that its files and its class add.
#
# It also rebuilds the rest, which counts only where there is no tokenizer.json. Trainers save that
# file from the tokenizer that they used, whichever release built it.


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


# The tokenizer that an adapter's files make, and how it differs from the base's.


@dataclass(frozen=True)
class AdapterTokenizer:
    special: dict[str, str]  # by their names in a template
    eos_id: int | None = None
    json: bytes | None = None  # None: it means the same as the base's
    new: dict[int, str] = field(default_factory=dict)  # where the base has another token, or none
    replaced_ids: frozenset[int] = frozenset()  # the base's, where this has another, or none
    had_add_eos: bool = False  # its files end every text with a stop token, and this does not


def read_tokenizer(
    files: TokenizerFiles, base: Base, base_tokenizer: Path, sandbox: Sandbox
) -> AdapterTokenizer:
    if not files.found:
        return AdapterTokenizer(base.text.special_tokens)
    theirs = json.loads(base_tokenizer.read_bytes())
    if not files.are_plainly(theirs, set(base.text.special_tokens)):
        return _load(files, base, base_tokenizer, theirs, sandbox)
    special = {
        name: t for name, t in (base.text.special_tokens | files.special_tokens).items() if t
    }
    ids = {token["content"]: token["id"] for token in theirs["added_tokens"]}
    return AdapterTokenizer(special, ids.get(special.get("eos_token")))


def _load(
    files: TokenizerFiles,
    base: Base,
    base_tokenizer: Path,
    theirs: Json,
    sandbox: Sandbox,
) -> AdapterTokenizer:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lay_out(files, base_tokenizer, folder)
        if "tokenizer.json" in files.found:
            try_encoding(sandbox, folder / "tokenizer.json")  # even loading it runs its regexes
        tokenizer, special = load(files, folder, base.model_type)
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
            return AdapterTokenizer(special, eos_id, had_add_eos=had_add_eos)
        served = folder / "served.json"
        served.write_bytes(own)
        try_encoding(sandbox, served)
        try_decoding(sandbox, served)
    usual_ids = Tokenizer.from_file(str(base_tokenizer)).get_vocab()
    new = {i: token for token, i in vocabulary.items() - usual_ids.items()}
    replaced_ids = frozenset(i for _, i in usual_ids.items() - vocabulary.items())
    return AdapterTokenizer(special, eos_id, own, new, replaced_ids, had_add_eos)
