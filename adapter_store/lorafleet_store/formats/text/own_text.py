"""An adapter's own tokenizer, chat template, stop tokens and defaults.

Whatever it leaves out is the base's. A copy that means the same as the base's counts as left out,
so that it changes neither the adapter's digest nor the tokenizer that serves it.
"""

import hashlib
import json
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from lorafleet.adapter_files import MORE_TEMPLATES
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text import generation_config
from lorafleet_store.formats.text.own_defaults import read_defaults
from lorafleet_store.formats.text.own_tokenizer import Tokens, read_tokens
from lorafleet_store.formats.text.templates import named_in, read_template
from lorafleet_store.formats.text.tokenizer_files import SAVE_AGAIN, TextFiles, TokenizerFiles
from lorafleet_store.formats.text.trainer_arguments import read_run
from lorafleet_store.formats.text.trial import TRIAL_LIMITS, try_defaults, try_template, turn_ending
from lorafleet_store.formats.text.turn_end import closing_id
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base, Defaults, TextFormat
from lorafleet_store.sandbox.process import Sandbox


@dataclass(frozen=True)
class OwnText:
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


def read_text(
    upload: Upload,
    adapter_folder: PurePosixPath,
    base: Base,
    base_tokenizer: Path,
    defaults: Defaults | None = None,
) -> OwnText:
    """`defaults` are the push's own, which go over those of its files."""
    before = set(upload.used)
    try:
        with closing(Sandbox(TRIAL_LIMITS)) as sandbox:
            own = _read(upload, adapter_folder, base, base_tokenizer, defaults, sandbox)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise AdapterRefusedError(
            f"The tokenizer's files are malformed ({quoted(str(error))}). {SAVE_AGAIN}"
        ) from error
    read = upload.used - before
    inside = (adapter_folder, adapter_folder / MORE_TEMPLATES)
    if own.format and (above := sorted(file.name for file in read if file.parent not in inside)):
        upload.warnings.append(f"Taken from a folder above the adapter's: {', '.join(above)}.")
    return own


def is_the_bases(text: TextFormat, base: TextFormat) -> bool:
    """An adapter's record has no sampling defaults of the base's, and fewer special tokens."""
    in_effect = named_in(base.chat_template, base.special_tokens)
    return text == base.model_copy(update={"special_tokens": in_effect, "sampling": None})


def _read(
    upload: Upload,
    folder: PurePosixPath,
    model: Base,
    base_tokenizer: Path,
    pushed: Defaults | None,
    sandbox: Sandbox,
) -> OwnText:
    base = model.text
    template = read_template(upload, folder, base.chat_template)
    generation = TextFiles(upload, folder, (generation_config.NAME,))
    stops = generation_config.stop_ids(generation.json(generation_config.NAME))
    tokens = read_tokens(TokenizerFiles(upload, folder), model, base_tokenizer, sandbox)
    upload.warnings += _about(tokens)
    run = read_run(upload, folder)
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
        special_tokens=named_in(template, tokens.special),
        stop_token_ids=tuple(sorted(stops)),
        sampling=defaults.sampling if defaults.sampling.given() else None,
        template_variables=defaults.template_variables,
        system_prompt=defaults.system_prompt or None,
    )
    if is_the_bases(text, base):
        return OwnText()
    if template and template != base.chat_template:
        try_template(sandbox, template, text.special_tokens)
    upload.warnings += try_defaults(sandbox, text)
    if template and (ending := turn_ending(sandbox, text)):
        added = json.loads(tokens.json or base_tokenizer.read_bytes())["added_tokens"]
        if (closing_token := closing_id(ending, added, stops)) is not None:
            stops.add(closing_token)
            text = text.model_copy(update={"stop_token_ids": tuple(sorted(stops))})
        elif template != base.chat_template:
            upload.warnings.append(
                f"The chat template ends an answer with {quoted(ending)}, which holds no special "
                "token to stop at. If answers run on, send that text as `stop`."
            )
    return OwnText(text, tokens.json, tokens.new, frozenset(stops - set(base.stop_token_ids)))


def _about(tokens: Tokens) -> list[str]:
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
