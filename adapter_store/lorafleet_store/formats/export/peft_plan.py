"""Decides which of PEFT's features express an adapter, and writes them as its config."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from lorafleet.errors import InvalidRequestError
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.formats.update import NEVER
from lorafleet_store.records import BY_TOKEN, Base, Feature

LORA_BIAS = "biases on layers that have none in the base"
CLASHES = (
    (Feature.GAIN, LORA_BIAS),
    (Feature.GAIN, Feature.EXPERTS),
    (Feature.GAIN, Feature.ACTIVATION),
    (LORA_BIAS, Feature.EMBEDDING),
    (LORA_BIAS, Feature.EXPERTS),
    (Feature.ACTIVATION, Feature.EMBEDDING),
    (Feature.ACTIVATION, Feature.EXPERTS),
)


@dataclass(frozen=True)
class Plan:
    """DoRA and LoRA biases are all or nothing in PEFT, so other modules get neutral ones."""

    ranks: dict[str, int]  # of the modules that have factors
    dora: bool
    lora_bias: bool
    token_rows: dict[str, list[int]]  # the ids of trainable tokens, by module
    weights: frozenset[str]  # the modules whose whole weight is written
    num_tokens: int  # of the embedding and the head


def make_plan(adapter: Adapter, base: Base) -> Plan:
    def having(part: str) -> set[str]:
        return {path for path, parts in adapter.shapes.items() if part in parts}

    ends = [path for path, module in base.modules.items() if module.kind in BY_TOKEN]
    num_tokens, new_biases = adapter.vocab_size(base), set()
    for path in having("bias_delta"):
        delta = adapter.read(path, "bias_delta")
        if path in ends:  # the tokens that a trainer cut off are cut off again
            delta = delta[: len(np.trim_zeros(delta - NEVER, "b"))]
            num_tokens = len(delta)
        if delta.any() and not base.modules[path].has_bias:
            new_biases.add(path)

    used = {*adapter.features(base), *([LORA_BIAS] if new_biases else [])}
    for first, second in CLASHES:
        if first in used and second in used:
            raise cannot_express(f"both {first} and {second}")
    if alone := (new_biases | having("gain")) - having("a"):
        raise cannot_express(f"a new bias or a gain without LoRA factors, on {min(alone)}")
    if stacks := [path for path in having("replacement") if base.modules[path].is_stack]:
        raise cannot_express(f"replaced experts, in {min(stacks)}")

    # Changed rows need not take whole matrices with them, unless more happens to either end.
    only_rows = all(adapter.shapes.get(end, {}).keys() <= {"row_ids", "rows"} for end in ends)
    as_tokens = having("rows") if only_rows and (not base.is_tied or _alike(adapter, ends)) else ()
    weights = (having("replacement") | having("rows")).difference(as_tokens)
    if num_tokens < base.vocab_size:
        weights.update(ends)
    # A weight under LoRA factors is loaded in place, so it reaches the end that is tied to it.
    whole_ends = weights.intersection(ends)
    if base.is_tied and whole_ends and whole_ends <= having("a") and not _alike(adapter, ends):
        raise cannot_express("LoRA on a replaced embedding or head that the base ties to the other")
    return Plan(
        ranks={path: adapter.shapes[path]["a"][-2] for path in sorted(having("a"))},
        dora=Feature.GAIN in used,
        lora_bias=bool(new_biases),
        token_rows={
            path: adapter.read(path, "row_ids").tolist()
            for path in sorted(as_tokens)
            if not (base.is_tied and base.modules[path].kind == "head")  # it follows the embedding
        },
        weights=frozenset(weights),
        num_tokens=num_tokens,
    )


def config(plan: Plan, adapter: Adapter, base: Base) -> dict[str, Any]:
    """Alpha equals the rank everywhere, because the scale is already in B."""
    if not plan.ranks:
        raise cannot_express("no LoRA factors")
    [(rank, _)] = Counter(plan.ranks.values()).most_common(1)
    parameters = {
        path: path if base.modules[path].is_stack else f"{path}.weight"  # a router's
        for path in plan.ranks
        if base.modules[path].kind == "experts"
    }
    pattern = {parameters.get(path, path): own for path, own in plan.ranks.items() if own != rank}
    biased = any("bias_delta" in adapter.shapes[p] and base.modules[p].has_bias for p in adapter)
    # Left out where unused, so that older releases and other programs load the folder too.
    optional = {
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
        "target_parameters": list(parameters.values()),
        "modules_to_save": sorted(plan.weights - plan.ranks.keys()),
        "trainable_token_indices": plan.token_rows,
        "use_dora": plan.dora,
        "lora_bias": plan.lora_bias,
        "alora_invocation_tokens": adapter.header.activation_tokens,
        "revision": base.commit,
    }
    return {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # which decides how the experts' factors are laid out
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.id,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [path for path in plan.ranks if path not in parameters],
        "bias": "all" if biased else "none",
    } | {key: value for key, value in optional.items() if value}


def cannot_express(what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This adapter has {what}, which one PEFT adapter cannot express. Use the files that it "
        "was pushed from or, if it is a merge, pull its parts."
    )


def _alike(adapter: Adapter, ends: list[str]) -> bool:
    """Whether the embedding and the head get the same weight."""
    for part in ("row_ids", "rows", "replacement"):
        held = [end for end in ends if part in adapter.shapes.get(end, {})]
        if held and (held != ends or not np.array_equal(*(adapter.read(e, part) for e in ends))):
            return False
    return True
