"""Accounts for every tensor name in a PEFT file: a factor of a known module, or a refusal."""

import re
from dataclasses import dataclass

from adapter_store.formats.messages import SAVE_WITH_PEFT, quoted, unsupported
from adapter_store.records import Base
from lorafleet.errors import AdapterRefusedError

# A raw state_dict() keeps the adapter's name before "weight".
FACTOR = re.compile(r"(?P<path>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)(\.|$)")
# The first match names the feature.
FEATURE_OF_KEY = {
    r"(^|\.)(score|classifier|v_head|qa_outputs)\.": "a classifier head",
    r"\.lora_magnitude_vector": "DoRA",
    r"\.lora_embedding_[AB]": "LoRA on the embedding",
    r"\.trainable_tokens_delta": "trainable tokens",
    r"\.lora_[ab]$": "the MLX format",
    r"\.lora_[ab]\.weight$": "torchtune's own format",
    r"\.bias$": "trained biases",
    r"(^|\.)(lm_head|embed_out)\.lora_": "LoRA on the head",
}
REMEDY_OF_FEATURE = {
    "a classifier head": "Only text generation is served: train with task_type='CAUSAL_LM'.",
    "the MLX format": SAVE_WITH_PEFT,
    "torchtune's own format": "Push torchtune's PEFT export instead.",
}


@dataclass(frozen=True)
class Pair:
    saved_path: str  # as PEFT knew the module, which is what its patterns were matched against
    a: str
    b: str


def pair_factors(keys: list[str], base: Base) -> dict[str, Pair]:
    """The keys of each adapted module's two factors, by the base's module path."""
    _refuse_features(keys)
    roots = sorted({path.partition(".")[0] for path in base.modules})
    sides: dict[str, dict[str, str]] = {}
    saved_paths = {}
    for key in keys:
        if TRAINING_ONLY.search(key):
            continue
        if not (factor := FACTOR.fullmatch(key)):
            raise _not_a_factor(key, base, roots)
        saved_path = _saved_path(factor["path"])
        path = _base_path(saved_path, base, roots)
        if path is None:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} adapts a module that {base.id} does not have. "
                "Push the adapter to the base it was trained on."
            )
        if (kind := base.modules[path].kind) != "linear":
            raise unsupported(f"LoRA on the {kind}", f"the tensor {quoted(key)}")
        if (other := sides.setdefault(path, {}).setdefault(factor["side"], key)) != key:
            raise AdapterRefusedError(
                f"The tensors {quoted(other)} and {quoted(key)} adapt the same module, so the "
                f"file holds several adapters. {SAVE_WITH_PEFT}"
            )
        saved_paths[path] = saved_path
    if not sides:
        raise AdapterRefusedError(
            "The weights file holds no LoRA tensors. PEFT writes such a file when the model is "
            "still wrapped by torch.compile, DDP or FSDP: unwrap it and save again."
        )
    return {path: _pair(saved_paths[path], found) for path, found in sides.items()}


def _refuse_features(keys: list[str]) -> None:
    for pattern, feature in FEATURE_OF_KEY.items():
        if key := next(filter(re.compile(pattern).search, keys), None):
            evidence = f"the tensor {quoted(key)}"
            if feature in REMEDY_OF_FEATURE:
                raise unsupported(feature, evidence, REMEDY_OF_FEATURE[feature])
            raise unsupported(feature, evidence)


def _not_a_factor(key: str, base: Base, roots: list[str]) -> AdapterRefusedError:
    module = re.sub(r"(\.(base_layer|original_module|modules_to_save\.[^.]+))?\.weight$", "", key)
    if _base_path(_saved_path(module), base, roots):
        return unsupported(
            "whole saved modules, from modules_to_save or a resized vocabulary",
            f"the tensor {quoted(key)}",
        )
    return AdapterRefusedError(
        f"The tensor {quoted(key)} is not a LoRA factor, and ignoring it could change the "
        f"answers. {SAVE_WITH_PEFT}"
    )


def _pair(saved_path: str, sides: dict[str, str]) -> Pair:
    if len(sides) == 1:
        ((side, key),) = sides.items()
        raise AdapterRefusedError(
            f"The tensor {quoted(key)} is half a pair: its lora_{'B' if side == 'A' else 'A'} is "
            "missing. Save the adapter again."
        )
    return Pair(saved_path, sides["A"], sides["B"])


def _saved_path(path: str) -> str:
    """Without PEFT's own prefix, and without the wrappers that trainers add after PEFT."""
    path = re.sub(r"\b_(fsdp|checkpoint)_wrapped_module\.", "", path)
    return re.sub(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?", "", path)


def _base_path(saved_path: str, base: Base, roots: list[str]) -> str | None:
    path = re.sub(r"^(base_model\.model\.)+", "", re.sub(r"\b_orig_mod\.", "", saved_path))
    # An adapter trained on the backbone alone lacks the backbone's name.
    candidates = [path, *(f"{root}.{path}" for root in roots)]
    return next((candidate for candidate in candidates if candidate in base.modules), None)
