"""Finds how the base that an adapter's files describe differs from the one that is served."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lorafleet.adapter_files import MODEL_CONFIG, run_folders
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.base_weights import ConfigNeededError
from lorafleet_store.formats.draft import Saved
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text.trainer_arguments import read_run
from lorafleet_store.formats.trained_on.model_config import (
    is_whole,
    other_quantization,
    other_settings,
)
from lorafleet_store.formats.trained_on.names import ModelName
from lorafleet_store.formats.trained_on.revisions import have_same_weights
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base

MOST_SHOWN = 4
UNPINNED = "main"  # which does not say what weights the trainer had


def other_config(
    upload: Upload, folder: PurePosixPath, base: Base, base_config: Path | None
) -> list[str]:
    """What the config.json nearest to the adapter's folder changes."""
    candidates = (each / MODEL_CONFIG for each in run_folders(folder))
    if not (file := next((each for each in candidates if each in upload.files), None)):
        return []
    theirs = upload.read_json(file)
    if file.parent != folder and not is_whole(theirs):  # a training script's, say
        return []
    if base_config is None:
        raise ConfigNeededError(base.id)
    ours = json.loads(base_config.read_bytes())
    found = [other_quantization(theirs, ours), *other_settings(theirs, ours, base.model_type)]
    changes = [change for change in found if change]
    more = f"; and {len(changes) - MOST_SHOWN} more" if len(changes) > MOST_SHOWN else ""
    return [f"a {MODEL_CONFIG} with {'; '.join(changes[:MOST_SHOWN])}{more}"] if changes else []


def other_arguments(upload: Upload, folder: PurePosixPath, base: Base) -> list[str]:
    """Trainers leave a checkpoint that is quantized already as it is."""
    setting = None if base.quantization else read_run(upload, folder).quantization
    return [f"a copy that its trainer quantized ({setting})"] if setting else []


def other_model(saved: Saved, base: Base, names: Sequence[str], warnings: list[str]) -> list[str]:
    """`names` are the base's source, and then those that it is known by."""
    if not saved.trained_on:
        return []
    theirs, ours = ModelName.parse(saved.trained_on), [ModelName.parse(name) for name in names]
    # Our own exports name the id. It may be anything, so by itself it rules nothing out.
    if any(map(theirs.is_same_model, [*ours, ModelName.parse(base.id)])):
        return _other_revision(theirs, saved.revision or theirs.revision, base, ours, warnings)
    shown = quoted(str(theirs) if theirs.is_on_a_hub else saved.trained_on)
    is_named = base.commit or len(ours) > 1 or any(name.is_on_a_hub for name in ours)
    can_compare = theirs.is_on_a_hub and is_named
    if theirs.is_quantized and (can_compare or not base.quantization):
        return [f"the quantized model {shown}"]
    if can_compare:
        return [f"the model {shown}"]
    warnings.append(
        f"The adapter names {shown} as its base, which cannot be compared with {base.id}. Its "
        "shapes fit, but it answers as trained only if the two have the same weights."
    )
    return []


def refusal(other_base: str, base: Base) -> AdapterRefusedError:
    is_by_name = other_base.startswith("the model ")
    path = " If that is a local folder, put ./ before its name in the config." if is_by_name else ""
    return AdapterRefusedError(
        f"This adapter was trained on another base than {base.id}: {other_base}.{path} It would "
        "not answer as it did for its trainer. Push it to the base it was trained on, or serve "
        'it here all the same with `--accept other-base` (in the SDK, accept="other-base").'
    )


def _other_revision(
    theirs: ModelName, revision: str | None, base: Base, ours: list[ModelName], warnings: list[str]
) -> list[str]:
    commit = base.commit or (ours[0].revision if ours else None)
    if not revision or revision == UNPINNED or (commit and commit.startswith(revision)):
        return []
    is_same = None
    # The hub is asked only about the operator's repository. A mirror may have saved its own bytes.
    if base.commit and ours and theirs.is_same_repository(ours[0]):
        is_same = have_same_weights(str(ours[0]), revision, base.commit)
    if is_same is None:
        warnings.append(
            f"The adapter names the revision {quoted(revision)} of its base, whose weights could "
            f"not be compared with those of {base.id}. It answers as trained only if they match."
        )
    return [f"the revision {quoted(revision)}, with other weights"] if is_same is False else []
