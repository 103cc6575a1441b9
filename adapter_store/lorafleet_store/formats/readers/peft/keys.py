"""Accounts for every tensor name in a PEFT file: a part of a module, ignored, or a refusal."""

import re
from dataclasses import dataclass, field

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.messages import SAVE_WITH_PEFT, quoted, unsupported
from lorafleet_store.module_names import TORCH_WRAPPERS

MAX_KEY_LENGTH = 1000

NAME = r"(\.(?!weight$|bias$)(?P<name>[^.]+))?"  # a raw state_dict() keeps the adapter's name
PART_OF_ENDING = {
    re.compile(rf"\.lora_A{NAME}\.weight$"): "a",
    re.compile(rf"\.lora_B{NAME}\.weight$"): "b",
    re.compile(rf"\.lora_B{NAME}\.bias$"): "b_bias",
    re.compile(rf"\.lora_embedding_A{NAME}$"): "a",
    re.compile(rf"\.lora_embedding_B{NAME}$"): "b",
    re.compile(rf"\.lora_magnitude_vector{NAME}(\.weight)?$"): "magnitude",
    re.compile(rf"\.lora_diag{NAME}$"): "diagonal",
    re.compile(rf"\.token_adapter\.trainable_tokens_delta{NAME}$"): "rows",
}
# A whole parameter: of the copy that modules_to_save trains, of the module beneath, or unmarked.
PARAMETER = re.compile(r"\.(?P<part>weight|bias)$|(?<=\.gate_up_proj)$|(?<=\.down_proj)$")
TRAINED = re.compile(rf"\.modules_to_save{NAME}(?=\.)")
BENEATH = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")

WITHOUT_EFFECT = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
    r"|\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$"  # constants, in older releases
)
TOWER = re.compile(
    r"(^|\.)((vision|audio)_(tower|model|encoder)|visual|embed_(vision|audio)"
    r"|(multi_modal|mm)_projector|connector)\."
)
CLASSIFIER = re.compile(r"(^|\.)(score|classifier|v_head|qa_outputs)\.")


@dataclass
class Found:
    """One module's tensors."""

    name: str  # as PEFT knew the module, which is what its patterns were matched against
    parts: dict[str, Stored] = field(default_factory=dict)

    def draft(self) -> Draft:
        get = self.parts.get
        return Draft(
            a=get("a"),
            b=get("b"),
            magnitude=get("magnitude"),
            b_bias=get("b_bias"),
            rows=get("rows"),
            weight=get("trained weight") or get("weight") or get("frozen weight"),
            bias=get("trained bias") or get("bias") or get("frozen bias"),
        )


def sort_tensors(tensors: dict[str, Stored], warnings: list[str]) -> dict[str, Found]:
    """By the module's path, without PEFT's prefix or torch's wrappers."""
    modules: dict[str, Found] = {}
    key_of_adapter: dict[str, str] = {}
    for key in _of_the_decoder(list(tensors), warnings):
        name, part, adapter = _parse(key)
        found = modules.setdefault(TORCH_WRAPPERS.sub("", name), Found(name))
        if (other := found.parts.setdefault(part, tensors[key]).key) != key:
            raise _several_adapters(other, key)
        if part == "a":
            found.name = name
        if adapter:
            key_of_adapter[adapter] = key
    if len(key_of_adapter) > 1:
        raise _several_adapters(*list(key_of_adapter.values())[:2])
    return modules


def _of_the_decoder(keys: list[str], warnings: list[str]) -> list[str]:
    if key := next(filter(CLASSIFIER.search, keys), None):
        remedy = "Only text generation is served: train with task_type='CAUSAL_LM'."
        raise unsupported("a classifier head", f"the tensor {quoted(key)}", remedy)
    kept = [key for key in keys if not (TOWER.search(key) or WITHOUT_EFFECT.search(key))]
    if towers := list(filter(TOWER.search, keys)):
        if not kept:
            remedy = "Only text is served: target the language model's layers too."
            raise unsupported("only an image or audio tower", quoted(towers[0]), remedy)
        warnings.append(
            f"{len(towers)} tensors of an image or audio tower were left out, such as "
            f"{quoted(towers[0])}. Only text is served, and they have no effect on it."
        )
    if not kept:
        raise AdapterRefusedError(
            "The weights file holds no LoRA tensors. PEFT writes such a file when the model is "
            "still wrapped by torch.compile, DDP or FSDP: unwrap it and save again."
        )
    return kept


def _parse(key: str) -> tuple[str, str, str | None]:
    """The module's name, which of its parts this is, and the adapter's name if the key has it."""
    # Trainers add these wrappers after PEFT has matched its patterns.
    rest = re.sub(r"\b_(fsdp|checkpoint)_wrapped_module\.", "", key)
    rest = re.sub(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?", "", rest)
    if len(key) <= MAX_KEY_LENGTH:
        for pattern, part in PART_OF_ENDING.items():
            if ending := pattern.search(rest):
                return rest[: ending.start()], part, ending["name"]
        trained = TRAINED.search(rest)
        owner = "trained " if trained else "frozen " if BENEATH.search(rest) else ""
        rest = BENEATH.sub("", TRAINED.sub("", rest))
        if (ending := PARAMETER.search(rest)) and ".lora_" not in rest:
            part = owner + (ending["part"] or "weight")
            return rest[: ending.start()], part, trained["name"] if trained else None
    raise AdapterRefusedError(
        f"The tensor {quoted(key)} is not a LoRA factor or a module's weight, and ignoring it "
        f"could change the answers. {SAVE_WITH_PEFT}"
    )


def _several_adapters(key: str, other: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"The tensors {quoted(key)} and {quoted(other)} show that the file holds several "
        f"adapters. {SAVE_WITH_PEFT}"
    )
