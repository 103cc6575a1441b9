"""Reads an adapter's own tokenizer, chat template, stop tokens and defaults."""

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
from lorafleet_deployments.intake.metadata.tokenizer import (
    SAVE_AGAIN,
    TRIAL_LIMITS,
    AdapterTokenizer,
    TextFiles,
    TokenizerFiles,
    read_tokenizer,
    try_defaults,
    try_template,
    turn_ending,
)
from lorafleet_deployments.intake.metadata.trainer_args import TrainerArgs
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.text import generation_config
from lorafleet_deployments.text.chat_template import (
    DEFAULT,
    TOOL_USE,
    end_of_turn_id,
    is_same_template,
    merge_named_templates,
    normalize_newlines,
    used_special_tokens,
)
from lorafleet_deployments.text.sandbox import Sandbox
from lorafleet_store.names import quoted
from lorafleet_store.option_types import MAX_DEFAULT_BYTES
from lorafleet_store.records import Base, Defaults, SamplingDefaults, TextFormat

# An adapter's own tokenizer, template, stop tokens and defaults. `own_text.py` is the way in.


# The one chat template that a tokenizer's files amount to.


JINJA_FILES = {"chat_template.jinja": DEFAULT, f"{MORE_TEMPLATES}/{TOOL_USE}.jinja": TOOL_USE}
JSON_FILES = ("tokenizer_config.json", "chat_template.json")  # the last is a processor's


def read_template(upload: UploadedFiles, folder: PurePosixPath, of_base: str | None) -> str | None:
    """The base's, if the adapter has none or a copy of it."""
    files = TextFiles(upload, folder, (*JINJA_FILES, *JSON_FILES))
    named = {name: files.text(file) for file, name in JINJA_FILES.items() if file in files.found}
    in_json = (files.json(name).get("chat_template") for name in JSON_FILES)
    saved: Any = named or next(filter(None, in_json), None)
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    if isinstance(saved, dict) and DEFAULT not in saved:
        raise AdapterRefusedError(
            f"The chat templates are named {quoted(list(saved))}, and requests use the "
            "one named default. Give that name to one of them."
        )
    template = merge_named_templates(saved)
    if not template or is_same_template(template, of_base or ""):
        return of_base
    return normalize_newlines(template)


# What a version's requests get unless they say otherwise: from its files, and then its push.


def read_defaults(
    upload: UploadedFiles, folder: PurePosixPath, base: Base, trained: Defaults, pushed: Defaults
) -> Defaults:
    """`trained` are from the trainer's arguments."""
    pulled = _pulled(TextFiles(upload, folder, (DEFAULTS_FILE,)))
    sampling = _sampling(upload, folder, base, pulled.sampling)
    defaults = pushed.over(pulled.over(trained.over(Defaults(sampling=sampling))))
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
    return defaults


def _sampling(
    upload: UploadedFiles, folder: PurePosixPath, base: Base, pulled: SamplingDefaults
) -> SamplingDefaults:
    files = TextFiles(upload, folder, (generation_config.FILE_NAME,))
    if not files.found:
        return SamplingDefaults()
    config = files.json(generation_config.FILE_NAME)
    own, faults = generation_config.to_sampling_defaults(config)
    if faults:
        raise AdapterRefusedError(f"{faults[0]}. Correct it, or take it out.")
    upload.warnings += generation_config.not_applied(config)
    # A pull writes the sum of these two into the file, which then adds nothing to them.
    under = pulled.over(base.text.sampling or SamplingDefaults())
    if under.temperature == 0 and own.temperature is None and not config.get("do_sample"):
        # Older releases leave out a false do_sample.
        own = own.model_copy(update={"temperature": 0})
    return generation_config.in_place_of(under, own, base)


def _pulled(files: TextFiles) -> Defaults:
    try:
        return Defaults.model_validate(files.json(DEFAULTS_FILE), extra="forbid")
    except ValidationError as error:
        first = error.errors()[0]
        where = quoted(".".join(map(str, first["loc"])))
        raise AdapterRefusedError(
            f"{where} is wrong in {DEFAULTS_FILE} ({first['msg']}). Correct it, or take it out."
        ) from None


# An adapter's own tokenizer, chat template, stop tokens and defaults.
#
# Whatever it leaves out is the base's. A copy that means the same as the base's counts as left out,
# so that it changes neither the adapter's digest nor the tokenizer that serves it.


@dataclass(frozen=True)
class AdapterText:
    format: TextFormat | None = None  # None: the base's
    tokenizer: bytes | None = None  # its own tokenizer.json. None: the base's
    new_tokens: dict[int, str] = field(default_factory=dict)  # by id
    new_stop_ids: frozenset[int] = frozenset()

    def check_vocabulary(self, vocab_size: int) -> None:
        """`vocab_size` counts the rows that the adapter adds to the base's."""
        if missing := sorted(i for i in self.new_tokens if i >= vocab_size):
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
    defaults: Defaults | None = None,
) -> AdapterText:
    """`defaults` are the push's own, which go over those of its files."""
    before = set(upload.used)
    try:
        with closing(Sandbox(TRIAL_LIMITS)) as sandbox:
            own = _read(
                upload, adapter_folder, base, base_tokenizer, trainer_args, defaults, sandbox
            )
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
    """An adapter's record has no sampling defaults of the base's, and fewer special tokens."""
    in_effect = used_special_tokens(base.chat_template, base.special_tokens)
    return text == base.model_copy(update={"special_tokens": in_effect, "sampling": None})


def _read(
    upload: UploadedFiles,
    folder: PurePosixPath,
    model: Base,
    base_tokenizer: Path,
    run: TrainerArgs,
    pushed: Defaults | None,
    sandbox: Sandbox,
) -> AdapterText:
    base = model.text
    template = read_template(upload, folder, base.chat_template)
    generation = TextFiles(upload, folder, (generation_config.FILE_NAME,))
    stops = generation_config.stop_ids(generation.json(generation_config.FILE_NAME))
    tokens = read_tokenizer(TokenizerFiles(upload, folder), model, base_tokenizer, sandbox)
    upload.warnings += _about(tokens)
    run.require_tokens(lambda: tokens.json or base_tokenizer.read_bytes())
    upload.warnings += run.warnings
    defaults = read_defaults(upload, folder, model, run.defaults(template), pushed or Defaults())
    # As in PEFT, whose generate() stops where the base's does.
    stops |= set(base.stop_token_ids) - tokens.replaced_ids
    if tokens.eos_id is not None:
        stops.add(tokens.eos_id)
    text = TextFormat(
        tokenizer=hashlib.sha256(tokens.json).hexdigest() if tokens.json else base.tokenizer,
        chat_template=template,
        special_tokens=used_special_tokens(template, tokens.special),
        stop_token_ids=tuple(sorted(stops)),
        sampling=defaults.sampling if defaults.sampling.given() else None,
        template_variables=defaults.template_variables,
        system_prompt=defaults.system_prompt or None,
    )
    if is_base_format(text, base):
        return AdapterText()
    if template and template != base.chat_template:
        try_template(sandbox, template, text.special_tokens)
    upload.warnings += try_defaults(sandbox, text)
    if template and (ending := turn_ending(sandbox, text)):
        added = json.loads(tokens.json or base_tokenizer.read_bytes())["added_tokens"]
        if (closing_token := end_of_turn_id(ending, added, stops)) is not None:
            stops.add(closing_token)
            text = text.model_copy(update={"stop_token_ids": tuple(sorted(stops))})
        elif template != base.chat_template:
            upload.warnings.append(
                f"The chat template ends an answer with {quoted(ending)}, which holds no special "
                "token to stop at. If answers run on, send that text as `stop`."
            )
    return AdapterText(text, tokens.json, tokens.new, frozenset(stops - set(base.stop_token_ids)))


def _about(tokens: AdapterTokenizer) -> list[str]:
    warnings = []
    if tokens.replaced_ids:
        warnings.append(
            f"The tokenizer gives {len(tokens.replaced_ids)} of the base's ids to other tokens, or "
            "to none. That is right only if the adapter was trained with it."
        )
    if tokens.had_add_eos:
        warnings.append(
            "The tokenizer was saved with add_eos_token, which is for training. Prompts do not "
            "get that token."
        )
    return warnings
