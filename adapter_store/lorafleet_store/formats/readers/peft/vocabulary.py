"""What PEFT leaves unsaid about the embedding and the head: which rows, and what is shared."""

from dataclasses import replace

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.messages import SAME_CONFIG, quoted, unsupported
from lorafleet_store.formats.readers.peft.config import Config
from lorafleet_store.formats.readers.peft.keys import Found
from lorafleet_store.module_names import ModuleNames
from lorafleet_store.records import Base


def complete(
    drafts: dict[str, Draft], modules: dict[str, Found], config: Config, base: Base
) -> dict[str, Draft]:
    drafts = {path: _with_row_ids(draft, path, config) for path, draft in drafts.items()}
    if not base.is_tied:
        return drafts
    # Either spelling will do for a side that the adapter does not mention.
    names = ModuleNames(base)
    spelling = {names.find(path): path for path in drafts}
    path_of_kind = {module.kind: spelling.get(path, path) for path, module in base.modules.items()}
    paths = [path_of_kind["embedding"], path_of_kind["head"]]
    embedding, head = (drafts.get(path, Draft()) for path in paths)

    # Most changes to one side of a tied pair leave the other alone. These three reach both.
    shared = (_shared_weight(modules[path], config) for path in paths if path in modules)
    if weight := next(filter(None, shared), None):
        embedding.weight, head.weight = embedding.weight or weight, head.weight or weight
    elif head.removal and head.a:
        raise unsupported(f"{head.removal} on a tied head", f"the tensor {quoted(head.a.key)}")
    if embedding.rows and not head.rows:
        if paths[1] in modules and _is_own_copy(modules[paths[1]], config):
            raise unsupported(
                "trainable tokens beside a saved head, on a base that ties the two",
                f"the tensor {quoted(embedding.rows.key)}",
                "PEFT cannot run that either. Train the tokens alone, which trains the head's rows "
                "too, or list both modules in modules_to_save.",
            )
        head.rows, head.row_ids = embedding.rows, embedding.row_ids
    return drafts | {p: d for p, d in zip(paths, (embedding, head), strict=True) if d.tensors}


def _with_row_ids(draft: Draft, path: str, config: Config) -> Draft:
    if not draft.rows:
        return draft
    ids = config.trainable_token_indices
    if isinstance(ids, dict):
        ids = next((own for name, own in ids.items() if path.endswith(name)), None)
    if not ids or (len(set(ids)),) != draft.rows.shape[:1] or len(set(ids)) != len(ids):
        raise AdapterRefusedError(
            f"trainable_token_indices does not give each row of {quoted(draft.rows.key)} a token "
            f"of its own. {SAME_CONFIG}"
        )
    if draft.a:
        feature = "trainable tokens and LoRA on one module"
        raise unsupported(feature, f"the tensor {quoted(draft.rows.key)}")
    return replace(draft, row_ids=ids)


def _shared_weight(found: Found, config: Config) -> Stored | None:
    """The saved state of the tensor that both sides use, as opposed to one side's trained copy."""
    unmarked = None if _is_own_copy(found, config) else found.parts.get("weight")
    return found.parts.get("frozen weight") or unmarked


def _is_own_copy(found: Found, config: Config) -> bool:
    return "trained weight" in found.parts or found.name.endswith(config.modules_to_save or ())
