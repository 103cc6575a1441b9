"""Refuses what GGUF and LiteRT cannot hold, rather than write a file that answers differently."""

from collections.abc import Set

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.intake.metadata.text_format import is_base_format
from lorafleet_store.records import Base, Feature
from lorafleet_store.tensors.canonical import CanonicalAdapter


def require_supported(
    format: str, features: Set[Feature], adapter: CanonicalAdapter, base: Base
) -> None:
    """Refuses an adapter that has features beyond `features`, or a text format of its own."""
    if others := adapter.features(base) - features:
        raise cannot_hold(format, ", ".join(sorted(others)))
    # Other programs sample by their own defaults, for the base too.
    text = adapter.header.text
    if text and not is_base_format(text.model_copy(update={"sampling": None}), base.text):
        raise cannot_hold(format, "its own tokenizer, chat template, stop tokens or system prompt")


def cannot_hold(format: str, what: str) -> InvalidRequestError:
    """Returns the error for something that a format has no place for."""
    return InvalidRequestError(
        f"This adapter has {what}, which {format} cannot hold. Pull it as PEFT; merge that into "
        "the base and convert the whole model if you need this format."
    )
