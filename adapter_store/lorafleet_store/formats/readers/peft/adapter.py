"""Reads what PEFT saves, and what other trainers save in its layout."""

from dataclasses import replace
from pathlib import PurePosixPath

from lorafleet_store.formats.draft import Draft, Saved, Stored
from lorafleet_store.formats.folding.sites import Site, Sites
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.readers.peft import tinker, vocabulary
from lorafleet_store.formats.readers.peft.config import Config, read_config
from lorafleet_store.formats.readers.peft.experts import name_parameters, unpack_experts
from lorafleet_store.formats.readers.peft.keys import Found, sort_tensors
from lorafleet_store.formats.readers.peft.scales import Scaling, scalings
from lorafleet_store.formats.readers.peft.variants import as_plain_lora
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base

TORCHTUNE_KEYS = {"r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"}


def read(tensors: dict[str, Stored], upload: Upload, weights: PurePosixPath, base: Base) -> Saved:
    config = read_config(upload, weights.parent)
    modules = sort_tensors(tensors, upload.warnings)
    modules = name_parameters(tinker.name_head(modules, base), config, base)
    scaling = scalings(config, [found.name for found in modules.values()], upload.warnings)
    sites = Sites(base)
    drafts = {
        path: _draft(found, sites.find(path), scaling[found.name], config, base)
        for path, found in modules.items()
    }
    drafts = vocabulary.complete(drafts, modules, config, base)
    _note_unscaled_embedding(drafts, config, base, upload.warnings)
    _note_torchtune_faults(drafts, config, base, upload.warnings)
    activation_tokens = config.alora_invocation_tokens or ()
    return Saved("PEFT", drafts, config.base_model_name_or_path, activation_tokens, config.revision)


def _draft(found: Found, site: Site | None, scaling: Scaling, config: Config, base: Base) -> Draft:
    """Folding refuses what fits no module of the base, so that passes through unchanged."""
    draft = replace(found.draft(), scale=scaling.scale)
    if site is None:
        return draft
    if draft.weight and site.module.is_transposed:
        draft.weight = draft.weight.transposed()
    if site.module.is_stack:
        draft = unpack_experts(draft, site, config, base.model_type)
    return as_plain_lora(draft, found, site.module, scaling.rank, config)


def _note_torchtune_faults(
    drafts: dict[str, Draft], config: Config, base: Base, warnings: list[str]
) -> None:
    """Its export reorders the rows of B for q and k, whatever the model, but never a magnitude."""
    if not config.model_fields_set <= TORCHTUNE_KEYS:
        return
    for path, draft in drafts.items():
        if path.endswith(("q_proj", "k_proj")) and (draft.magnitude or base.model_type == "qwen2"):
            warnings.append(
                f"This looks like torchtune's PEFT export, which may misorder the rows of "
                f"{quoted(path)} for DoRA and for Qwen2. It is served as PEFT would serve it. If "
                "it answers worse than in training, push torchtune's own adapter_model.pt."
            )
            return


def _note_unscaled_embedding(
    drafts: dict[str, Draft], config: Config, base: Base, warnings: list[str]
) -> None:
    """PEFT began to scale an embedding's update in 0.18, which also began to note its version."""
    is_changed = any(d.a or d.rows for path, d in drafts.items() if path.endswith("embed_tokens"))
    if is_changed and base.model_type.startswith("gemma3") and not config.peft_version:
        warnings.append(
            "Before 0.18, PEFT left Gemma 3's embedding scale off its changes to the embedding, "
            "and this adapter names no peft_version. It is served as PEFT serves it now."
        )
