"""Reads an adapter's own tokenizer, chat template, stop tokens and defaults.

Whatever it leaves out is the base's. A copy that means the same as the base's counts as left out,
so that it changes neither the adapter's digest nor the tokenizer that serves it.
"""

import hashlib
import json
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from lorafleet.adapter_files import DEFAULTS_FILE, MORE_TEMPLATES
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.files import SAVE_AGAIN, TextFiles, TokenizerFiles
from lorafleet_deployments.intake.metadata.tokenizer import (
    SAMPLE_TEXT,
    AdapterTokenizer,
    read_tokenizer,
)
from lorafleet_deployments.intake.metadata.trainer_args import TrainerArgs
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.text import generation_config
from lorafleet_deployments.text.chat_template import (
    DEFAULT,
    TOOL_USE,
    end_of_turn_id,
    find_turn_ending,
    is_same_template,
    merge_named_templates,
    normalize_newlines,
    used_special_tokens,
)
from lorafleet_deployments.text.sandbox import (
    MAX_TEMPLATE_BYTES,
    OverLimitError,
    Sandbox,
    SandboxError,
    SandboxLimits,
)
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import MAX_DEFAULT_BYTES, Base, Defaults, SamplingDefaults, TextFormat

JINJA_FILES = {"chat_template.jinja": DEFAULT, f"{MORE_TEMPLATES}/{TOOL_USE}.jinja": TOOL_USE}
JSON_FILES = ("tokenizer_config.json", "chat_template.json")  # the last is a processor's
# What a request can count on, so that what passes here also runs in a gateway.
SANDBOX_LIMITS = SandboxLimits(memory_bytes=SandboxLimits.memory_bytes // 2)
QUESTION = {"role": "user", "content": SAMPLE_TEXT}


@dataclass(frozen=True)
class AdapterText:
    """What an adapter's text files change. It is empty if they mean the same as the base's."""

    format: TextFormat | None = None  # None: the base's
    tokenizer: bytes | None = None  # its own tokenizer.json. None: the base's
    new_tokens: dict[int, str] = field(default_factory=dict)  # by id
    new_stop_ids: frozenset[int] = frozenset()
    pad_id: int | None = None  # if the pad token is one of the new ones

    def ids_in_use(self) -> set[int]:
        """Returns the new tokens that end an answer, or that may be written around a prompt."""
        if not (text := self.format):
            return set()
        framing = json.loads(self.tokenizer or "{}").get("post_processor")
        sources = [text.chat_template, text.system_prompt, _variables(text), framing]
        written = json.dumps(sources)
        named = {i for i, token in self.new_tokens.items() if json.dumps(token)[1:-1] in written}
        return named | self.new_stop_ids

    def check_vocabulary(self, vocab_size: int) -> None:
        """Refuses token ids beyond `vocab_size`, which includes the rows that the adapter adds."""
        # A pad token can do without a row. A prompt that holds it is then refused.
        needed = (self.new_tokens.keys() - {self.pad_id}) | self.ids_in_use()
        if missing := sorted(i for i in self.new_tokens if i >= vocab_size and i in needed):
            raise AdapterRefusedError(
                f"The tokenizer adds the token {quoted(self.new_tokens[missing[0]])} as id "
                f"{missing[0]}, but the embedding has only {vocab_size} rows. Call "
                "resize_token_embeddings() before training, and save with "
                "save_embedding_layers=True. If the model never saw that token, push the adapter "
                "without its tokenizer."
            )
        if (last := max(self.new_stop_ids, default=0)) >= vocab_size:
            raise AdapterRefusedError(
                f"The stop token {quoted(last)} is outside the vocabulary, which runs from 0 to "
                f"{vocab_size - 1}. Correct eos_token_id in generation_config.json."
            )


def read_text_format(
    upload: UploadedFiles,
    adapter_folder: PurePosixPath,
    base: Base,
    base_tokenizer: Path,
    trainer_args: TrainerArgs,
    pushed: Defaults,
) -> AdapterText:
    """Reads and checks the adapter's text files. `pushed` goes over the defaults in them."""
    before = set(upload.used)
    try:
        with closing(Sandbox(SANDBOX_LIMITS)) as sandbox:
            own = _read(upload, adapter_folder, base, base_tokenizer, trainer_args, pushed, sandbox)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise AdapterRefusedError(
            f"The tokenizer's files are malformed ({quoted(str(error))}). {SAVE_AGAIN}"
        ) from error
    read = upload.used - before
    inside = (adapter_folder, adapter_folder / MORE_TEMPLATES)
    if own.format and (above := sorted(file.name for file in read if file.parent not in inside)):
        upload.warnings.append(f"Taken from a folder above the adapter's: {', '.join(above)}.")
    return own


def is_base_format(text: TextFormat, base: TextFormat) -> bool:
    """Returns whether an adapter's format changes nothing of the base's.

    An adapter's record leaves out the base's sampling defaults, and its unused special tokens.
    """
    used = used_special_tokens(base.chat_template, base.special_tokens)
    return text == base.model_copy(update={"special_tokens": used, "sampling": None})


def _read(
    upload: UploadedFiles,
    folder: PurePosixPath,
    base: Base,
    base_tokenizer: Path,
    trainer_args: TrainerArgs,
    pushed: Defaults,
    sandbox: Sandbox,
) -> AdapterText:
    template = _read_template(upload, folder, base.text.chat_template)
    generation = _read_generation_config(upload, folder)
    stops = generation_config.stop_ids(generation or {})
    tokenizer = read_tokenizer(TokenizerFiles(upload, folder), base, base_tokenizer, sandbox)

    def added_tokens() -> list[Json]:
        return list(json.loads(tokenizer.json or base_tokenizer.read_bytes())["added_tokens"])

    if trainer_args.new_tokens:
        trainer_args.check_new_tokens(added_tokens())
    upload.warnings += _tokenizer_warnings(tokenizer) + trainer_args.warnings

    # Each layer of defaults goes over the one before.
    pulled = _read_pulled_defaults(upload, folder)
    defaults = Defaults(sampling=_sampling(generation, base, pulled.sampling, upload.warnings))
    for layer in (trainer_args.defaults(template), pulled, pushed):
        defaults = layer.over(defaults)
    _check_sizes(defaults)

    # As in PEFT, whose generate() stops where the base's does.
    stops |= set(base.text.stop_token_ids) - tokenizer.replaced_ids
    if tokenizer.eos_id is not None:
        stops.add(tokenizer.eos_id)
    digest = hashlib.sha256(tokenizer.json).hexdigest() if tokenizer.json else base.text.tokenizer
    text = TextFormat(
        tokenizer=digest,
        chat_template=template,
        special_tokens=used_special_tokens(template, tokenizer.special),
        stop_token_ids=tuple(sorted(stops)),
        sampling=defaults.sampling if defaults.sampling.given() else None,
        template_variables=defaults.template_variables,
        system_prompt=defaults.system_prompt or None,
    )
    if is_base_format(text, base.text):
        return AdapterText()

    is_own_template = template != base.text.chat_template
    if template and is_own_template:
        _check_template(sandbox, template, text.special_tokens)
    upload.warnings += _check_defaults(sandbox, text)
    if template and (ending := _turn_ending(sandbox, text)):
        if (end_of_turn := end_of_turn_id(ending, added_tokens(), stops)) is not None:
            stops.add(end_of_turn)
            text = text.model_copy(update={"stop_token_ids": tuple(sorted(stops))})
        elif is_own_template:
            upload.warnings.append(
                f"The chat template ends an answer with {quoted(ending)}, which holds no special "
                "token to stop at. If answers run on, send that text as `stop`."
            )
    new_stop_ids = frozenset(stops - set(base.text.stop_token_ids))
    pad = tokenizer.special.get("pad_token")
    pad_id = next((i for i, token in tokenizer.new.items() if token == pad), None)
    return AdapterText(text, tokenizer.json, tokenizer.new, new_stop_ids, pad_id)


def _tokenizer_warnings(tokenizer: AdapterTokenizer) -> list[str]:
    warnings = []
    if tokenizer.replaced_ids:
        warnings.append(
            f"The tokenizer gives {len(tokenizer.replaced_ids)} of the base's ids to other tokens, "
            "or to none. That is right only if the adapter was trained with it."
        )
    if tokenizer.had_add_eos:
        warnings.append(
            "The tokenizer was saved with add_eos_token, which is for training. Prompts do not "
            "get that token."
        )
    return warnings


def _read_generation_config(upload: UploadedFiles, folder: PurePosixPath) -> Json | None:
    files = TextFiles(upload, folder, (generation_config.FILE_NAME,))
    return files.read_json(generation_config.FILE_NAME) if files.found else None


def _read_pulled_defaults(upload: UploadedFiles, folder: PurePosixPath) -> Defaults:
    """Reads the defaults that a pull wrote, if these files came from one."""
    files = TextFiles(upload, folder, (DEFAULTS_FILE,))
    try:
        return Defaults.model_validate(files.read_json(DEFAULTS_FILE), extra="forbid")
    except ValidationError as error:
        first = error.errors()[0]
        where = quoted(".".join(map(str, first["loc"])))
        raise AdapterRefusedError(
            f"{where} is wrong in {DEFAULTS_FILE} ({first['msg']}). Correct it, or take it out."
        ) from None


def _sampling(
    generation: Json | None, base: Base, pulled: SamplingDefaults, warnings: list[str]
) -> SamplingDefaults:
    """Returns the sampling defaults that the adapter's generation_config.json adds."""
    if generation is None:
        return SamplingDefaults()
    own, errors = generation_config.to_sampling_defaults(generation)
    if errors:
        raise AdapterRefusedError(f"{errors[0]}. Correct it, or take it out.")
    warnings += generation_config.unapplied_warnings(generation)
    # A pull writes the sum of these two into the file, which then adds nothing to them.
    inherited = pulled.over(base.text.sampling or SamplingDefaults())
    if inherited.temperature == 0 and own.temperature is None and not generation.get("do_sample"):
        # Older releases of transformers leave out a false do_sample.
        own = own.model_copy(update={"temperature": 0})
    return generation_config.replacing(inherited, own, base)


def _check_sizes(defaults: Defaults) -> None:
    sizes = {
        "system prompt": len((defaults.system_prompt or "").encode()),
        "JSON of the template's variables": len(to_json(defaults.template_variables)),
    }
    for what, size in sizes.items():
        if size > MAX_DEFAULT_BYTES:
            raise AdapterRefusedError(
                f"The {what} has {size:,} bytes, and the limit for a version is "
                f"{MAX_DEFAULT_BYTES:,}. Push with a shorter one, and send the long one with each "
                "request."
            )


def _read_template(
    upload: UploadedFiles, folder: PurePosixPath, base_template: str | None
) -> str | None:
    """Returns the adapter's chat template, or the base's if it has none or a copy of that."""
    files = TextFiles(upload, folder, (*JINJA_FILES, *JSON_FILES))
    named = {
        name: files.read_text(file) for file, name in JINJA_FILES.items() if file in files.found
    }
    in_json = (files.read_json(name).get("chat_template") for name in JSON_FILES)
    saved: Any = named or next(filter(None, in_json), None)
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    if isinstance(saved, dict) and DEFAULT not in saved:
        raise AdapterRefusedError(
            f"The chat templates are named {quoted(list(saved))}, and requests use the "
            "one named default. Give that name to one of them."
        )
    template = merge_named_templates(saved)
    if not template or is_same_template(template, base_template or ""):
        return base_template
    return normalize_newlines(template)


def _check_template(sandbox: Sandbox, template: str, variables: Json) -> None:
    """Refuses a template that is too long, does not compile, or exceeds a sandbox limit."""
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
    _try_render(sandbox, template, variables, [QUESTION])  # it may insist on a system message, say


def _check_defaults(sandbox: Sandbox, text: TextFormat) -> list[str]:
    """Refuses a system prompt or variables that would fail every chat. Returns warnings."""
    template, prompt = text.chat_template or "", text.system_prompt
    if not (prompt or text.template_variables):
        return []
    if not template:
        return ["There is no chat template, so its system prompt and variables have no effect."]
    chat = [{"role": "system", "content": prompt}, QUESTION] if prompt else [QUESTION]
    rendered = _try_render(sandbox, template, _variables(text), chat)
    if isinstance(rendered, SandboxError):
        if isinstance(_try_render(sandbox, template, text.special_tokens, chat), str):
            raise AdapterRefusedError(
                f"With these variables, the chat template {rendered}. Correct them."
            )
        if prompt and isinstance(
            _try_render(sandbox, template, text.special_tokens, [QUESTION]), str
        ):
            raise AdapterRefusedError(
                f"With the system prompt, the chat template {rendered}. Add a chat_template.jinja "
                "that takes a system message, or push with --system ''."
            )
    warnings = []
    if unread := sorted(name for name in text.template_variables if name not in template):
        warnings.append(f"The chat template never reads the variables {quoted(unread)}.")
    if prompt and rendered == _try_render(sandbox, template, _variables(text), [QUESTION]):
        warnings.append("The chat template leaves the system prompt out.")
    return warnings


def _turn_ending(sandbox: Sandbox, text: TextFormat) -> str:
    """Returns what the template writes after an answer, rendered as in training.

    Some templates end only the last answer as the model does.
    """
    template = "{% set add_generation_prompt = false %}" + (text.chat_template or "")

    def render(chat: list[Json]) -> str | None:
        rendered = _try_render(sandbox, template, _variables(text), chat)
        return rendered if isinstance(rendered, str) else None

    return find_turn_ending(render)


def _variables(text: TextFormat) -> Json:
    return text.special_tokens | text.template_variables


def _try_render(
    sandbox: Sandbox, template: str, variables: Json, chat: list[Json]
) -> str | SandboxError:
    """Returns the rendered chat, or the template's own error, since it may refuse any chat."""
    try:
        return sandbox.render(template, variables, chat)
    except OverLimitError as error:
        raise AdapterRefusedError(
            f"The chat template {error} on a short chat. Simplify it."
        ) from error
    except SandboxError as error:
        return error
