"""From a tenant's folder to the canonical form, by the reader of its format."""

from dataclasses import dataclass, field
from pathlib import Path

from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.canonical import Adapter, Header, write
from lorafleet_store.formats.folding.fold import fold
from lorafleet_store.formats.readers.choose import read_weights
from lorafleet_store.formats.text.own_text import read_text
from lorafleet_store.formats.trained_on import check
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base, PushOptions


@dataclass(frozen=True)
class Target:
    """Whom an adapter is read for, and against what."""

    tenant: str
    base: Base
    tokenizer: Path  # the base's tokenizer.json
    weights: BaseWeights
    config: Path | None = None  # the base's config.json, which few adapters need
    names: tuple[str, ...] = ()  # the base's source, and then the hub names that it is known by
    options: PushOptions = field(default_factory=PushOptions)


@dataclass(frozen=True)
class Reading:
    adapter: Adapter
    format: str
    tokenizer: bytes | None  # its own tokenizer.json, which `adapter.header.text` has the digest of
    warnings: tuple[str, ...]
    files: tuple[str, ...]  # those that were read, relative to the folder
    other_base: str  # how its trainer's base differs, which the push has accepted


def read_adapter(folder: Path, target: Target, output: Path) -> Reading:
    """Writes the canonical file. Raises AdapterRefusedError unless all can be applied exactly."""
    upload, base = Upload(folder), target.base
    weights = upload.find_weights()
    saved = read_weights(upload, weights, base)
    differences = [
        *check.other_model(saved, base, target.names, upload.warnings),
        *check.other_config(upload, weights.parent, base, target.config),
        *check.other_arguments(upload, weights.parent, base),
    ]
    text = read_text(upload, weights.parent, base, target.tokenizer, target.options.defaults)
    header = Header(
        tenant=target.tenant,
        base_fingerprint=base.fingerprint,
        text=text.format,
        activation_tokens=saved.activation_tokens,
    )
    write(header, fold(saved, base, target.weights, upload.warnings), output)
    adapter = Adapter(output)
    text.check_vocabulary(adapter.vocab_size(base))
    # Last, so that the step which it offers is one that works.
    if (other_base := ", and ".join(differences)) and "other-base" not in target.options.accept:
        raise check.refusal(other_base, base)
    files = tuple(sorted(map(str, upload.used)))
    return Reading(adapter, saved.format, text.tokenizer, tuple(upload.warnings), files, other_base)
