"""Downloads `hf://owner/repo[@revision][/subfolder]` as anyone on the internet could."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from adapter_store.formats.messages import quoted
from deployments.intake.job import MAX_FILES, MAX_UPLOAD_BYTES
from lorafleet.adapter_files import wanted
from lorafleet.errors import AdapterRefusedError, LorafleetError, UnavailableError

# No segment starts with a dot, so none can climb out of the repository's URL or the job's folder.
SEGMENT = r"\w[\w.+=-]{0,127}"
URI = re.compile(
    rf"hf://(?P<repo>{SEGMENT}/{SEGMENT})"
    rf"(@(?P<revision>refs/pr/\d+|{SEGMENT}(%2[Ff]{SEGMENT}){{0,8}}))?"
    rf"(?P<subfolder>(/{SEGMENT}){{0,16}})/?",
    re.ASCII,
)
TIMEOUT_S = 30


@dataclass(frozen=True)
class Source:
    repo: str
    revision: str
    subfolder: str  # empty at the root

    def __str__(self) -> str:
        return f"hf://{self.repo}@{quote(self.revision, safe='')}/{self.subfolder}".rstrip("/")


def parse(uri: str) -> Source:
    if not (match := URI.fullmatch(uri)):
        raise AdapterRefusedError(
            f"{quoted(uri)} is not a source that the fleet fetches. Use "
            "hf://owner/repo[@revision][/subfolder], or upload the adapter's folder."
        )
    return Source(match["repo"], unquote(match["revision"] or "main"), match["subfolder"][1:])


def download(uri: str, folder: Path) -> str:
    """Fills the folder with the adapter's files, and returns the URI pinned to their commit."""
    source = parse(uri)
    api = HfApi(token=False)  # the operator's token would open its private models to tenants
    with _explained_failures(source):
        commit = api.model_info(source.repo, revision=source.revision, timeout=TIMEOUT_S).sha
        source = replace(source, revision=str(commit))
        files = _choose_files(api, source)
        with TemporaryDirectory(dir=folder) as scratch:
            for name, file in files.items():
                path = api.hf_hub_download(
                    source.repo, file.path, revision=commit, local_dir=scratch, cache_dir=scratch
                )
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(path).rename(folder / name)
    return str(source)


def _choose_files(api: HfApi, source: Source) -> dict[str, RepoFile]:
    tree = api.list_repo_tree(
        source.repo, source.subfolder or None, revision=source.revision, recursive=True
    )
    prefix = f"{source.subfolder}/" if source.subfolder else ""
    listed = {
        entry.path.removeprefix(prefix): entry
        for entry in tree
        if isinstance(entry, RepoFile) and entry.path.startswith(prefix)
    }
    files = {name: listed[name] for name in wanted(listed)}
    size = sum(file.size for file in files.values())
    if len(files) > MAX_FILES or size > MAX_UPLOAD_BYTES:
        raise AdapterRefusedError(
            f"{quoted(str(source))} has {len(files)} adapter files of {size:,} bytes in all, and "
            f"the limits are {MAX_FILES} files and {MAX_UPLOAD_BYTES:,} bytes. Name the subfolder "
            "of one adapter."
        )
    return files


@contextmanager
def _explained_failures(source: Source) -> Iterator[None]:
    """The client's own messages stay out of ours: they show the server's paths and endpoint."""
    try:
        yield
    except (LorafleetError, MemoryError):
        raise
    except RevisionNotFoundError as error:
        raise AdapterRefusedError(
            f"{source.repo} has no revision {quoted(source.revision)}. Name a branch, a tag or a "
            "commit."
        ) from error
    except RemoteEntryNotFoundError as error:
        raise AdapterRefusedError(
            f"{source.repo} has no folder {quoted(source.subfolder)}. Check the spelling."
        ) from error
    except Exception as error:  # the client's network errors share no class across its releases
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, HFValidationError):
            raise AdapterRefusedError(
                f"{source.repo} is not on the hub, or is private or gated. Check the spelling, or "
                "download it yourself and push the folder."
            ) from error
        raise UnavailableError(
            f"{source.repo} could not be fetched from the hub ({status or type(cause).__name__}). "
            "Try again, or download it yourself and push the folder."
        ) from error
