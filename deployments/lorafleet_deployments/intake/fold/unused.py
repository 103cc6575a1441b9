"""Accounts for the tensors that no engine applies, by showing that training left them alone."""

from dataclasses import replace

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.module import rows_differ
from lorafleet_deployments.intake.parsed_adapter import ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.refusals import PUSH_TO_ITS_BASE, has_shape, unsupported
from lorafleet_deployments.models.module_names import ModuleNames
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.names import quoted
from lorafleet_store.records import Base
from lorafleet_store.tensors.canonical import CanonicalAdapter

KEY_VALUE_MODULES = ("k_proj", "v_proj", "k_norm")


def drop_unused_modules(adapter: ParsedAdapter, base: Base, warnings: list[str]) -> ParsedAdapter:
    """Leaves out the modules that transformers never calls, or refuses LoRA that one has learnt.

    Their B stays at zero, unless the trainer's model computed something else than the base does.
    """
    names, kept, dropped = ModuleNames(base), {}, []
    for path, parsed in adapter.modules.items():
        if not (what := _describe_unused(path, parsed, names, base)):
            kept[path] = parsed
        elif parsed.b and parsed.b.read().any():
            raise unsupported(f"LoRA on {what}", f"the tensor {quoted(parsed.b.key)}")
        else:
            dropped.append(f"{quoted(path)}, which is {what}")
    if dropped and not kept:
        raise AdapterRefusedError(
            f"This adapter would have no effect: it has only modules that {base.id} never calls, "
            f"such as {dropped[0]}. Target its linear layers."
        )
    if dropped:
        warnings.append(
            f"{len(dropped)} modules that training never reached were left out, such as "
            f"{dropped[0]}."
        )
    return replace(adapter, modules=kept)


def _describe_unused(path: str, parsed: ParsedModule, names: ModuleNames, base: Base) -> str | None:
    """Says what a module is, if the base never calls it."""
    if own := names.find(path):
        module = base.modules[own]
        is_convolution = module.kind == "other" and len(module.shape) == 3
        is_plain_lora = parsed.tensors.keys() == {"a", "b"}
        return "a convolution" if is_convolution and is_plain_lora else None
    # The first releases for Gemma 4 built these in every layer.
    layer, _, name = path.rpartition(".")
    if name in KEY_VALUE_MODULES and names.find(f"{layer}.q_proj"):
        projections = (key for key in base.modules if key.endswith(".k_proj"))
        if any(projections) and not names.find(f"{layer}.k_proj"):
            return "a part of a layer that shares another's keys and values"
    return None


def require_unchanged_parameters(adapter: ParsedAdapter, base: Base, weights: BaseWeights) -> None:
    """Refuses a saved parameter outside any weight or bias, unless it is the base's own."""
    for path, saved in adapter.parameters.items():
        original = weights.parameter(path)
        if original is None or saved.shape != original.shape:
            raise AdapterRefusedError(
                f"{has_shape(saved)}, and {base.id} has no such parameter. {PUSH_TO_ITS_BASE}"
            )
        if rows_differ(saved.read(), original).any():
            feature = "a fully trained parameter of a rare kind, such as attention sinks"
            raise unsupported(feature, f"the tensor {quoted(saved.key)}")


def require_effect(adapter: CanonicalAdapter, parsed: ParsedAdapter) -> None:
    """Refuses an adapter whose trained tensors were all left out.

    One that has had no training at all passes, since reinforcement learning starts by serving it.
    """
    trained = next((b for b in parsed.left_out if b.read().any()), None)
    if trained and all(
        parts.keys() == {"a", "b"} and not adapter.read(path, "b").any()
        for path, parts in adapter.shapes.items()
    ):
        raise AdapterRefusedError(
            f"This adapter would have no effect on text: lora_B is all zeros in the language "
            f"model, and only tensors such as {quoted(trained.key)} were trained. Train the "
            "language model's layers too."
        )
