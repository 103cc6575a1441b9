"""Compares two revisions of a repository by the hub's hashes, without downloading weights."""

import re

TIMEOUT_S = 10
REVISION = re.compile(r"\w[\w.+=-]{0,127}(/\w[\w.+=-]{0,127}){0,8}", re.ASCII)
WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def have_same_weights(repo: str, one: str, other: str) -> bool | None:
    """None: the hub does not say, or their files are cut differently."""
    these, those = _hashes(repo, one), _hashes(repo, other)
    shared = these.keys() & those.keys()
    return all(these[name] == those[name] for name in shared) if shared else None


def _hashes(repo: str, revision: str) -> dict[str, str]:
    from huggingface_hub.hf_api import HfApi, RepoFile  # slow to import

    if not REVISION.fullmatch(revision):
        return {}
    api = HfApi(token=False)  # a tenant chose the revision, so the operator's token stays out
    try:
        # Asked first, since a listing has no time limit and would wait for ever on a silent hub.
        commit = api.model_info(repo, revision=revision, timeout=TIMEOUT_S).sha
        entries = list(api.list_repo_tree(repo, revision=commit))
    except Exception:  # the client's network errors share no class across its releases
        return {}
    files = (e for e in entries if isinstance(e, RepoFile) and WEIGHTS.fullmatch(e.path))
    # Git's hash of a large file is that of its pointer, which holds the content's own.
    return {file.path: file.blob_id for file in files if file.blob_id.isalnum()}
