"""Finds, downloads and fingerprints a base model's files.

It imports neither torch nor transformers, and the hub's slow client only for a download.
"""

import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_deployments.models.file_hashes import sha256
from lorafleet_deployments.models.gguf.source import HubGguf, linked_files, names_gguf, part_names

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

T = TypeVar("T")

TIMEOUT_S = 30
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"  # up to ModelOpt 0.29, config.json says nothing of it
CONFIG_FILES = ["config.json", QUANTIZATION_CONFIG]
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
METADATA_FILES = [
    *CONFIG_FILES,
    "generation_config.json",
    WEIGHTS_INDEX,
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]


class WeightsNeededError(Exception):
    """Asks the caller to fetch the base's files and start again with them. It is no failure."""


class ConfigNeededError(Exception):
    """Like WeightsNeededError, where the base's config.json is enough."""


def locate_model(
    model: str, revision: str | None = None, token: str | None = None, with_weights: bool = True
) -> tuple[Path, str | None]:
    """Returns a model's folder, downloaded if need be, and its commit if it is from the hub.

    A GGUF model gets a folder that stands for it. Its files are downloaded whole in any case.
    """
    if names_gguf(model):
        return _locate_gguf(model, revision, token)
    if Path(model).expanduser().is_dir():
        folder, commit = Path(model).expanduser().resolve(), None
    else:
        folder = _download(model, revision, token, with_weights)
        commit = folder.name
    if missing := _missing_file(folder, with_weights):
        example = f"{model}:Q4_K_M" if commit else "model.gguf"
        raise ConfigurationError(
            f"The base model {model} has no {missing}. A base needs its configuration, its "
            "tokenizer and safetensors weights: load it with transformers, call save_pretrained() "
            "on the model and on its tokenizer, and serve that folder. For GGUF, name the file, "
            f"as in {example}."
        )
    return folder, commit


def locate_config(model: str, revision: str | None = None, token: str | None = None) -> Path:
    """Returns a folder with a model's configuration. It downloads nothing else."""
    from huggingface_hub import snapshot_download

    if names_gguf(model):
        return _locate_gguf(model, revision, token, may_download=False)[0]
    if not (folder := Path(model).expanduser()).is_dir():
        with _translate_hub_errors(model, revision):
            found = snapshot_download(
                model, revision=revision, token=token, allow_patterns=CONFIG_FILES
            )
        folder = Path(found)
    if not (folder / "config.json").is_file():
        raise ConfigurationError(f"The base model {model} has no config.json.")
    return folder


def weight_files(folder: Path) -> list[str]:
    """Returns the weight files that transformers loads, so that a stray file changes nothing."""
    if links := linked_files(folder):
        return [link.name for link in links]
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    return sorted(set(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()))


def stored_bytes(folder: Path) -> int | None:
    """Returns the size of the weight files, or None if the folder lacks any of them."""
    try:
        return sum((folder / name).stat().st_size for name in weight_files(folder))
    except FileNotFoundError:
        return None


def fingerprint(folder: Path, memory: Path | None = None) -> str:
    """Returns a hash of the weights and config.json, whatever folder they are kept in.

    `memory` is a folder in which to remember the hashes of files.
    """
    # A GGUF model's config.json is of our own writing, and may change with a release.
    files = linked_files(folder) or [folder / n for n in ["config.json", *weight_files(folder)]]
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(partial(sha256, memory=memory), files))).hexdigest()


def extend_fingerprint(of_weights: str, folder: Path) -> str:
    """Returns a fingerprint that also covers the quantization's own file, if there is one."""
    if not (file := folder / QUANTIZATION_CONFIG).is_file():
        return of_weights
    return hashlib.sha256(bytes.fromhex(of_weights) + file.read_bytes()).hexdigest()


def _download(model: str, revision: str | None, token: str | None, with_weights: bool) -> Path:
    """Returns the model's snapshot."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def snapshot(cached_only: bool) -> Path:
        fetch = partial(snapshot_download, model, token=token, local_files_only=cached_only)
        names = [*METADATA_FILES, WEIGHTS] if with_weights else METADATA_FILES
        folder = Path(fetch(revision=revision, allow_patterns=names))
        if with_weights and _missing_file(folder, with_weights):  # only the index names shards
            fetch(revision=folder.name, allow_patterns=weight_files(folder))
        return folder

    def cached() -> Path | None:
        with suppress(LocalEntryNotFoundError):
            if not _missing_file(folder := snapshot(cached_only=True), with_weights):
                return folder
        return None

    return _from_cache_or_hub(model, revision, token, cached, lambda _: snapshot(cached_only=False))


def _locate_gguf(
    model: str, revision: str | None, token: str | None, may_download: bool = True
) -> tuple[Path, str | None]:
    path = Path(model).expanduser()
    if not path.is_file() and (on_hub := HubGguf.parse(model)):
        folder, names = _download_gguf(on_hub, revision, token, may_download)
        commit = folder.name
    else:
        folder, names, commit = path.absolute().parent, part_names(path.name), None
    files = [folder / name for name in names]
    if missing := [file for file in files if not file.is_file()]:
        raise ConfigurationError(f"The GGUF file {missing[0]} does not exist.")
    from lorafleet_deployments.models.gguf.folder import write_folder  # slow to import

    return write_folder(files), commit


def _download_gguf(
    model: HubGguf, revision: str | None, token: str | None, may_download: bool
) -> tuple[Path, list[str]]:
    """Returns the repository's snapshot, and the names of the model's files in it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    fetch = partial(snapshot_download, model.repo, revision=revision, token=token)

    def cached() -> tuple[Path, list[str]] | None:
        with suppress(LocalEntryNotFoundError, ConfigurationError):
            folder = Path(fetch(allow_patterns=[], local_files_only=True))
            names = model.choose(str(file.relative_to(folder)) for file in folder.rglob("*"))
            if all((folder / name).is_file() for name in names):
                return folder, names
        return None

    def download(info: "ModelInfo") -> tuple[Path, list[str]]:
        names = model.choose(file.rfilename for file in info.siblings or ())
        if may_download:
            return Path(fetch(allow_patterns=[glob.escape(name) for name in names])), names
        if found := cached():
            return found
        raise ConfigurationError(
            f"A GGUF model's configuration is in the file with its weights. Download {names[0]} "
            f"from {model.repo}, and say where it is with --base."
        )

    return _from_cache_or_hub(model.repo, revision, token, cached, download)


def _from_cache_or_hub(
    repo: str,
    revision: str | None,
    token: str | None,
    cached: Callable[[], T | None],
    download: Callable[["ModelInfo"], T],
) -> T:
    """The cache serves a commit, or any revision if the hub fails."""
    from huggingface_hub import HfApi

    with _translate_hub_errors(repo, revision):
        if re.fullmatch(r"[0-9a-f]{40}", revision or "") and (found := cached()):
            return found
        try:  # asked first, since a download waits for ever on a silent hub
            info = HfApi().model_info(repo, revision=revision, token=token, timeout=TIMEOUT_S)
        except Exception:
            if found := cached():
                return found
            raise
        return download(info)


@contextmanager
def _translate_hub_errors(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub.errors import (
        GatedRepoError,
        HFValidationError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    try:
        yield
    except ConfigurationError:
        raise
    except GatedRepoError as error:
        raise ConfigurationError(
            f"The base model {model} is gated. Accept its terms on the hub, and put a token of "
            "that account in HF_TOKEN, or in the variable that the base's `token_env` names."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise ConfigurationError(
            f"The base model {model} is neither a folder nor a model on the hub. Check the "
            "spelling; for a private model, set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise ConfigurationError(
            f"The base model {model} has no revision {revision}. Name a branch, a tag or a commit."
        ) from error
    except Exception as error:  # the client's network errors share no class across its releases
        raise UnavailableError(
            f"The base model {model} is not fully cached and could not be downloaded. Check the "
            f"connection to the hub, or serve a local folder. The hub's client said: {error}"
        ) from error


def _missing_file(folder: Path, with_weights: bool) -> str | None:
    """Returns the name of a file that a base needs and the folder lacks, if there is one."""
    for name in ["config.json", *(weight_files(folder) if with_weights else [])]:
        if not (folder / name).is_file():
            return name
    return None if any((folder / name).is_file() for name in VOCABULARIES) else VOCABULARIES[0]
