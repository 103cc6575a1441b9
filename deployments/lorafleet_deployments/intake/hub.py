"""Downloads `hf://owner/repo[@revision][/path]`, with the tenant's own token or with none."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import HfApi, RepoFile

from lorafleet.errors import AdapterRefusedError, LorafleetError, UnavailableError
from lorafleet_deployments.intake.sources import select_source_files
from lorafleet_store.blobs.disk import translate_disk_full
from lorafleet_store.names import quoted

# No segment starts with a dot, so none can climb out of the repository's URL or the job's folder.
SEGMENT = r"\w[\w.+=-]{0,127}"
HUB_URI = re.compile(
    rf"hf://(?P<repo>{SEGMENT}/{SEGMENT})"
    rf"(@(?P<revision>refs/pr/\d+|{SEGMENT}(%2[Ff]{SEGMENT}){{0,8}}))?"
    rf"(?P<path>(/{SEGMENT}){{0,16}})/?",
    re.ASCII,
)
TIMEOUT_S = 30


@dataclass(frozen=True)
class HubUri:
    """A checked `hf://` address."""

    repo: str
    revision: str
    path: str  # of a folder or a file; empty at the root

    @classmethod
    def parse(cls, uri: str) -> "HubUri":
        if not (match := HUB_URI.fullmatch(uri)):
            raise AdapterRefusedError(
                f"{quoted(uri)} is not a source that the fleet fetches. Use "
                "hf://owner/repo[@revision][/path], s3:// or gs://, or upload the adapter's folder."
            )
        return cls(match["repo"], unquote(match["revision"] or "main"), match["path"][1:])

    def __str__(self) -> str:
        return f"hf://{self.repo}@{quote(self.revision, safe='')}/{self.path}".rstrip("/")


def measure(uri: str, token: str | None = None) -> tuple[str, int]:
    """Returns the URI pinned to a commit, and the size of the adapter's files there."""
    source = HubUri.parse(uri)
    with _translate_hub_errors(source):
        source, sizes = _list_files(_api(token), source)
    return str(source), sum(
        sizes[path] for path in select_source_files(sizes, source.path).values()
    )


def download(uri: str, folder: Path, token: str | None = None) -> str:
    """Fills the folder with the adapter's files, and returns the URI pinned to their commit."""
    source, api = HubUri.parse(uri), _api(token)
    with _translate_hub_errors(source), translate_disk_full("the download"):
        source, sizes = _list_files(api, source)
        with TemporaryDirectory(dir=folder) as scratch:
            for name, path in select_source_files(sizes, source.path).items():
                copy = api.hf_hub_download(
                    source.repo,
                    path,
                    revision=source.revision,
                    local_dir=scratch,
                    cache_dir=scratch,
                )
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(copy).rename(folder / name)
    return str(source)


def _api(token: str | None) -> HfApi:
    return HfApi(token=token or False)  # with None, it would find and use the operator's


def _list_files(api: HfApi, source: HubUri) -> tuple[HubUri, dict[str, int]]:
    """Returns the source pinned to its commit, and the sizes of the files in and around it."""
    info = api.model_info(source.repo, revision=source.revision, timeout=TIMEOUT_S)
    is_file = any(file.rfilename == source.path for file in info.siblings or ())
    top = source.path.rpartition("/")[0] if is_file else source.path
    tree = [*api.list_repo_tree(source.repo, top or None, revision=info.sha, recursive=True)]
    if top:  # its tokenizer may be in the folder above
        tree += api.list_repo_tree(source.repo, top.rpartition("/")[0], revision=info.sha)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    return replace(source, revision=str(info.sha)), sizes


@contextmanager
def _translate_hub_errors(source: HubUri) -> Iterator[None]:
    """Raises our errors for the client's, whose messages show the server's paths and endpoint."""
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
            f"{source.repo} has no folder or file {quoted(source.path)}. Check the spelling."
        ) from error
    except Exception as error:  # the client's network errors share no class across its releases
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, HFValidationError):
            raise AdapterRefusedError(
                f"{source.repo} is not on the hub, or is private or gated. Check the spelling, or "
                "give a token that can read it (--hub-token)."
            ) from error
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            raise UnavailableError(
                "The hub is limiting requests. Try again in a few minutes. Pushes without a token "
                "(--hub-token) share one limit."
            ) from error
        raise UnavailableError(
            f"{source.repo} could not be fetched from the hub ({status or type(cause).__name__}). "
            "Try again, or download it yourself and push the folder."
        ) from error
