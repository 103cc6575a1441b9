"""Converts a tenant's folder to the canonical form: reads it, checks it and folds it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.adapter import fold_adapter, plain_shapes
from lorafleet_deployments.intake.fold.added_tokens import (
    AddedTokens,
    classify_added_tokens,
    require_only_base_tokens,
    require_rows_if_resized,
)
from lorafleet_deployments.intake.fold.checks import check_adapter
from lorafleet_deployments.intake.fold.unused import (
    drop_unused_modules,
    require_effect,
    require_unchanged_parameters,
)
from lorafleet_deployments.intake.metadata import base_check
from lorafleet_deployments.intake.metadata.files import VOCABULARIES
from lorafleet_deployments.intake.metadata.text_format import read_text_format
from lorafleet_deployments.intake.metadata.trainer_args import read_trainer_args
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter
from lorafleet_deployments.intake.readers import mlx, peft, torchtune
from lorafleet_deployments.intake.readers.tensor_files import (
    FileType,
    detect_file_type,
    open_npz,
    open_tensors,
)
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, PushOptions
from lorafleet_store.tensors.canonical import CanonicalAdapter, CanonicalHeader, write_canonical

Reader = Callable[[dict[str, LazyTensor], UploadedFiles, PurePosixPath, Base], ParsedAdapter]


@dataclass(frozen=True)
class ConversionTarget:
    """The tenant and the base that an adapter is converted for."""

    tenant: str
    base: Base
    tokenizer: Path  # the base's tokenizer.json
    weights: BaseWeights
    config: Path | None = None  # the base's config.json, which few adapters need
    names: tuple[str, ...] = ()  # the base's source, and then the hub names that it is known by
    options: PushOptions = field(default_factory=PushOptions)


@dataclass(frozen=True)
class ConversionResult:
    """The canonical adapter, and what the push reports about it."""

    adapter: CanonicalAdapter
    digest: str
    format: str
    tokenizer: bytes | None  # its own tokenizer.json, which `adapter.header.text` has the digest of
    warnings: tuple[str, ...]
    files: tuple[str, ...]  # those that were read, relative to the folder
    other_base: str  # how its trainer's base differs, which the push has accepted


def convert_adapter(folder: Path, target: ConversionTarget, output: Path) -> ConversionResult:
    """Writes the adapter in `folder` to `output`, in the canonical form.

    Raises AdapterRefusedError unless all of it can be applied exactly.
    """
    upload, base = UploadedFiles(folder), target.base
    weights = upload.find_weights()
    parsed = drop_unused_modules(_read_weights(upload, weights, base), base, upload.warnings)
    trainer_args = read_trainer_args(upload, weights.parent)
    differences = base_check.find_mismatches(
        parsed, upload, weights.parent, trainer_args, base, target.names, target.config
    )
    text = read_text_format(
        upload, weights.parent, base, target.tokenizer, trainer_args, target.options.defaults
    )
    targeted = check_adapter(parsed, base)  # before any tensor is read, or the base's are asked for
    if target.options.vocab_size:
        require_rows_if_resized(targeted, target.options.vocab_size, base)
    if target.options.from_memory and not any(file.name in VOCABULARIES for file in upload.used):
        require_only_base_tokens(targeted, base)
    require_unchanged_parameters(parsed, base, target.weights)
    added = classify_added_tokens(targeted, text, base)
    header = CanonicalHeader(
        tenant=target.tenant,
        base_fingerprint=base.fingerprint,
        text=text.format,
        activation_tokens=parsed.activation_tokens,
        has_unused_tokens=added is AddedTokens.UNUSED,
    )
    shapes = plain_shapes(targeted)
    updates = fold_adapter(targeted, added, base, target.weights, upload.warnings, shapes)
    digest = write_canonical(header, updates, output, shapes)
    adapter = CanonicalAdapter(output)
    require_effect(adapter, parsed)
    text.check_vocabulary(adapter.vocab_size(base))
    # This refusal comes last, so that its remedy, accepting the other base, is sure to work.
    if (other_base := ", and ".join(differences)) and "other-base" not in target.options.accept:
        raise base_check.other_base_error(other_base, base)
    files = tuple(sorted(map(str, upload.used)))
    return ConversionResult(
        adapter, digest, parsed.format, text.tokenizer, tuple(upload.warnings), files, other_base
    )


def _read_weights(upload: UploadedFiles, weights: PurePosixPath, base: Base) -> ParsedAdapter:
    """Parses the weights. Their content decides the reader, since names are often wrong.

    A reader that needs a library of its own is imported here, so that other pushes skip it.
    """
    path = upload.use(weights)
    match file_type := detect_file_type(path):
        case FileType.SAFETENSORS | FileType.PICKLE:
            tensors = open_tensors(upload, weights)
            return _reader_for_keys(tensors, weights)(tensors, upload, weights, base)
        case FileType.NPZ:
            return mlx.read(open_npz(path), upload, weights, base)
        case FileType.GGUF:
            from lorafleet_deployments.intake.readers import gguf

            return gguf.read(upload, weights, base)
        case FileType.TFLITE:
            from lorafleet_deployments.intake.readers import litert

            return litert.read(path, base)
    remedy = "Unpack it and push the folder." if file_type == FileType.ARCHIVE else SAVE_WITH_PEFT
    raise AdapterRefusedError(f"{quoted(str(weights))} is {file_type}. {remedy}")


def _reader_for_keys(keys: Collection[str], weights: PurePosixPath) -> Reader:
    """Returns the reader of a safetensors file or a pickle, going by its tensors' names."""
    if any(key.endswith((".lora_a", ".lora_b")) for key in keys):
        return mlx.read
    if any(key.endswith((".lora_a.weight", ".lora_b.weight")) for key in keys):
        return torchtune.read
    # MLX saves a full fine-tune under an adapter's name, and its reader can say so.
    if weights.match("*adapters.safetensors") and not any("lora_" in key for key in keys):
        return mlx.read
    return peft.read
