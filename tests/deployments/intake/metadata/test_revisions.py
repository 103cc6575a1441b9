from functools import partial

import pytest

from lorafleet_deployments.intake.metadata.base_check import model_mismatch
from lorafleet_deployments.intake.parsed_adapter import ParsedAdapter
from tests.deployments.intake.conftest import BASE
from tests.hub import commit_of, point_clients_at, serve_hub

pytestmark = pytest.mark.slow

FILES = {
    "ours": {"model.safetensors": "new", "README.md": "new"},
    "reworded": {"model.safetensors": "new", "README.md": "old"},
    "retrained": {"model.safetensors": "old", "README.md": "new"},
    "sharded": {"model-00001-of-00002.safetensors": "ne", "model-00002-of-00002.safetensors": "w"},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each revision's commit, and the requests that the hub has had."""
    for revision, files in FILES.items():
        (tmp_path / revision).mkdir()
        for name, content in files.items():
            (tmp_path / revision / name).write_text(content)
    monkeypatch.setenv("HF_TOKEN", "the-operators")
    earlier, requests = [tmp_path / revision for revision in FILES], []
    with serve_hub({BASE.id: tmp_path / "ours"}, earlier=earlier, requests=requests) as endpoint:
        point_clients_at(endpoint, monkeypatch)
        yield {folder.name: commit_of(folder) for folder in earlier}, requests


def compare(commit, name, revision):
    base, warnings = BASE.model_copy(update={"commit": commit}), []
    found = model_mismatch(
        ParsedAdapter("PEFT", {}, name, revision=revision), base, [base.id], warnings
    )
    return found, ["could not be compared" in warning for warning in warnings]


def test_a_revision_is_judged_by_its_weights_and_with_no_token(hub):
    commits, requests = hub
    with_ours = partial(compare, commits["ours"], BASE.id)
    assert with_ours("v2") == with_ours(commits["reworded"]) == ([], [])
    assert with_ours(commits["sharded"]) == with_ours("unsloth") == ([], [True])
    other = ([f"the revision '{commits['retrained']}', with other weights"], [])
    assert with_ours(commits["retrained"]) == other
    snapshot = f"/cache/models--acme--tiny/snapshots/{commits['retrained']}"
    assert compare(commits["ours"], snapshot, None) == other
    assert {token for _, token in requests} == {None}


def test_the_hub_is_asked_only_about_the_operators_repository(hub):
    commits, requests = hub
    for revision in (None, "main", commits["ours"], commits["ours"][:7]):
        assert compare(commits["ours"], BASE.id, revision) == ([], [])
    assert compare(commits["ours"], "mirror/tiny", "v2") == ([], [True])
    assert compare(None, BASE.id, "v2") == ([], [True])
    assert requests == []
