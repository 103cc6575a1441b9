"""What a version's requests get unless they say otherwise: from its files, and then its push."""

from pathlib import PurePosixPath

from pydantic import ValidationError
from pydantic_core import to_json

from lorafleet.adapter_files import DEFAULTS
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text import generation_config
from lorafleet_store.formats.text.tokenizer_files import TextFiles
from lorafleet_store.formats.upload import Upload
from lorafleet_store.option_types import MAX_DEFAULT_BYTES
from lorafleet_store.records import Base, Defaults, SamplingDefaults


def read_defaults(
    upload: Upload, folder: PurePosixPath, base: Base, trained: Defaults, pushed: Defaults
) -> Defaults:
    """`trained` are from the trainer's arguments."""
    pulled = _pulled(TextFiles(upload, folder, (DEFAULTS,)))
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
    upload: Upload, folder: PurePosixPath, base: Base, pulled: SamplingDefaults
) -> SamplingDefaults:
    files = TextFiles(upload, folder, (generation_config.NAME,))
    if not files.found:
        return SamplingDefaults()
    config = files.json(generation_config.NAME)
    own, faults = generation_config.sampling(config)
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
        return Defaults.model_validate(files.json(DEFAULTS), extra="forbid")
    except ValidationError as error:
        first = error.errors()[0]
        where = quoted(".".join(map(str, first["loc"])))
        raise AdapterRefusedError(
            f"{where} is wrong in {DEFAULTS} ({first['msg']}). Correct it, or take it out."
        ) from None
