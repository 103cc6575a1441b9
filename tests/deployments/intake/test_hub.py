import socket
from pathlib import Path

import pytest

from lorafleet.errors import AdapterRefusedError, UnavailableError
from lorafleet_deployments.intake import hub, jobs, sources
from lorafleet_deployments.intake.jobs import DownloadJob, run_job
from tests.hub import PAGE, commit_of, point_clients_at, serve_hub

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture
def repo(tmp_path, save_adapter):
    folder = save_adapter(tmp_path / "repo")
    save_adapter(folder / "runs" / "legal", rank=5)
    (folder / "optimizer.pt").write_bytes(b"\x80")
    return folder


@pytest.fixture
def requests(repo, tmp_path, monkeypatch):
    """Points this process and its workers at a hub, with an operator's token at hand."""
    seen = []
    repos = {"acme/support": repo, "acme/gated": repo, "acme/limited": 429}
    moved = {"acme/renamed": "acme/support"}
    with serve_hub(repos, gated=["acme/gated"], moved=moved, requests=seen) as endpoint:
        point_clients_at(endpoint, monkeypatch)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "hf_operator")
        yield seen


@pytest.mark.slow
async def test_a_push_from_the_hub_is_anonymous_and_pinned(job, repo, requests, tmp_path):
    result = await run_job(DownloadJob(uri="hf://acme/support", folder=job.folder))
    assert result.uri == f"hf://acme/support@{commit_of(repo)}"
    assert sorted(path.name for path in job.folder.iterdir()) == FILES
    assert {token for _, token in requests} == {None}
    assert not (tmp_path / "home" / "hub").exists()


@pytest.mark.slow
async def test_a_gated_repository_opens_with_the_tenants_token_alone(job, requests):
    await run_job(DownloadJob(uri="hf://acme/gated", token="hf_tenant", folder=job.folder))
    assert sorted(path.name for path in job.folder.iterdir()) == FILES
    assert {token for _, token in requests} == {"Bearer hf_tenant"}


def test_one_file_of_several(job, repo, requests):
    for name in ("f16.gguf", "q8_0.gguf"):
        (repo / "runs" / name).write_text(name)
    hub.download("hf://acme/support/runs/q8_0.gguf", job.folder)
    assert {file.name: file.read_text() for file in job.folder.iterdir()} == {
        "q8_0.gguf": "q8_0.gguf"
    }


@pytest.mark.parametrize("above", ["", "runs"])
def test_a_subfolder_takes_the_template_above_it(job, repo, requests, save_adapter, above):
    save_adapter(repo / above / "named")
    (repo / above / "chat_template.jinja").write_text("Hi")
    hub.download(f"hf://acme/support/{Path(above, 'named')}", job.folder)
    found = {str(file.relative_to(job.folder)) for file in job.folder.rglob("*.*")}
    assert found == {"chat_template.jinja", *(f"named/{name}" for name in FILES)}


def test_a_renamed_repository_with_several_pages(job, repo, requests):
    for number in range(2 * PAGE):
        (repo / f"{number}.log").touch()
    hub.download("hf://acme/renamed@v2", job.folder)
    assert sorted(path.name for path in job.folder.iterdir()) == FILES


def test_a_subfolder_at_a_commit(job, repo, requests):
    uri = f"hf://acme/support@{commit_of(repo)}/runs/legal"
    assert hub.download(uri, job.folder) == uri
    for name in FILES:
        assert (job.folder / name).read_bytes() == (repo / "runs" / "legal" / name).read_bytes()


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("hf://acme/typo", "not on the hub"),
        ("hf://acme/gated", "private or gated"),
        ("hf://acme/support@v9", "no revision 'v9'"),
        ("hf://acme/support/runs/typo", "no folder or file 'runs/typo'"),
    ],
)
def test_what_the_hub_does_not_give(job, requests, uri, cause):
    with pytest.raises(AdapterRefusedError, match=cause):
        hub.download(uri, job.folder)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 1), ("MAX_BYTES", 100)])
def test_limits_are_checked_before_downloading(job, requests, monkeypatch, limit, value):
    monkeypatch.setattr(sources, limit, value)
    with pytest.raises(AdapterRefusedError, match="the limits are"):
        hub.download("hf://acme/support", job.folder)
    assert not any("/resolve/" in path for path, _ in requests)


@pytest.mark.slow
async def test_an_unreachable_hub_is_worth_retrying(job, monkeypatch):
    with serve_hub({}) as endpoint:
        point_clients_at(endpoint, monkeypatch)
    with pytest.raises(UnavailableError, match="could not be fetched"):
        await run_job(DownloadJob(uri="hf://acme/support", folder=job.folder))


def test_a_rate_limit_is_named(job, requests):
    with pytest.raises(UnavailableError, match="limiting requests"):
        hub.download("hf://acme/limited", job.folder)


@pytest.mark.slow
async def test_a_silent_hub_is_not_blamed_on_the_adapter(job, monkeypatch):
    monkeypatch.setattr(jobs, "TIME_LIMIT_S", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_clients_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        with pytest.raises(UnavailableError, match="within 1 s"):
            await run_job(DownloadJob(uri="hf://acme/support", folder=job.folder))


@pytest.mark.parametrize(
    "uri",
    [
        "",
        "/srv/adapter",
        "file:///srv/adapter",
        "https://example.invalid/acme/support",
        "s3://bucket/adapter",
        "acme/support",
        "hf://support",
        "hf://../support",
        "hf://acme/support/../other",
        "hf://acme/support@..",
        "hf://acme/support@a%2F..",
        "hf://acme/support?x=1",
        "hf://acme/support\n",
    ],
)
def test_other_sources_are_refused(uri):
    with pytest.raises(AdapterRefusedError, match=r"Use hf://owner/repo"):
        hub.HubUri.parse(uri)


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3"])
def test_a_revision_with_slashes(revision):
    source = hub.HubUri.parse(f"hf://acme/support@{revision}/final/")
    assert source == hub.HubUri("acme/support", "refs/pr/3", "final")
