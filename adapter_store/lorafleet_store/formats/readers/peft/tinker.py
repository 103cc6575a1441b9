"""Where Tinker's adapters depart from PEFT's layout, in more than their modules' names."""

from dataclasses import replace

from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.readers.peft.keys import Found
from lorafleet_store.module_names import ModuleNames
from lorafleet_store.records import Base


def name_head(modules: dict[str, Found], base: Base) -> dict[str, Found]:
    """On a tied base, tinker-cookbook's PEFT export files the head's pair under the embedding.

    Only the shape tells: a head's A takes a hidden state, and an embedding's takes a token.
    """
    path_of_kind = {module.kind: path for path, module in base.modules.items()}
    if not base.is_tied or path_of_kind["head"] in modules:
        return modules
    embedding, head = path_of_kind["embedding"], path_of_kind["head"]
    names, (num_tokens, hidden_size) = ModuleNames(base), base.modules[embedding].shape

    def is_the_heads(path: str, found: Found) -> bool:
        is_a_pair = names.find(path) == embedding and found.parts.keys() == {"a", "b"}
        return is_a_pair and found.parts["a"].shape[1:] == (hidden_size,) != (num_tokens,)

    misfiled = next((path for path, found in modules.items() if is_the_heads(path, found)), None)
    return {head if path == misfiled else path: found for path, found in modules.items()}


def with_own_factors(draft: Draft, count: int) -> Draft:
    """Both factors have an axis for the experts, and one of them may serve all the experts."""
    if draft.a and draft.b:
        if (draft.a.shape[0], draft.b.shape[0]) == (1, count):
            return replace(draft, a=_repeated(draft.a, count))
        if (draft.a.shape[0], draft.b.shape[0]) == (count, 1):
            return replace(draft, b=_repeated(draft.b, count))
    return draft


def _repeated(shared: Stored, count: int) -> Stored:
    return shared.mapped((count, *shared.shape[1:]), lambda values: values.repeat(count, 0))
