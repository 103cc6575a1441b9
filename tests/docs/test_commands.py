"""Follows the manual on the fleet that `make run` starts, with its model and adapters."""

import json
import os
import re
import shutil

import pytest

from lorafleet_cluster.config import DEFAULT_MODEL
from tests.docs.pages import PAGES, ROOT, run
from tests.fleet import Fleet, wait_until
from tests.hub import serve_hub

pytestmark = pytest.mark.slow

ADAPTERS = ROOT / "examples" / "adapters"
MAKE_RUN = ["sh", "-c", f'exec make --no-print-directory -C "{ROOT}" run ARGS="$*"']
OTHERS = {"kubernetes.md", "simulator.md", "backups.md"}  # each has a test of its own
ON_THE_FLEET = [page for page in PAGES.values() if page.script and page.name not in OTHERS]


@pytest.fixture(scope="module")
def demo(default_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ADAPTERS / "poet", folder / "repository" / "final")
    # A short context bounds the answers that are sampled with no limit.
    base = {"model": str(default_model), "id": DEFAULT_MODEL}
    config = {"bases": [base | {"pools": [{"context_length": 192}]}]}
    with serve_hub({"acme/support-lora": folder / "repository"}) as hub:
        demo = Fleet(folder, config, {"HF_ENDPOINT": hub, "MAKEFLAGS": ""}, MAKE_RUN)
        with demo.serving("--replicas", 1):
            wait_until(lambda: "Serving. Ctrl-C" in demo.log.read_text() or demo.has_exited(), 400)
            yield demo


@pytest.fixture
def follow(demo, tmp_path):
    """Runs a script where a reader would have the files that the pages speak of."""
    links = {
        ".venv": ROOT / ".venv",
        "examples": ROOT / "examples",
        "adapter": ADAPTERS / "pirate",
        "output": ADAPTERS / "pirate",
        "v1": ADAPTERS / "pirate",
        "v2": ADAPTERS / "poet",
        ".local/share/lorafleet": demo.data_dir,
    }
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)

    def follow(script):
        script = re.sub(r":8080\b", f":{demo.http_port}", script)
        script = re.sub(r":50051\b", f":{demo.grpc_port}", script)
        return run(script, tmp_path, demo.env | {"HOME": str(tmp_path), "no_proxy": "127.0.0.1"})

    return follow


def test_make_run_shows_its_adapters_and_calls_that_work(demo, follow):
    log = demo.log.read_text()
    answers = dict(re.findall(r"\n(json|pirate|poet):\n +(.+)", log))
    assert len(set(answers.values())) == 3, log

    calls = re.findall(r"\n\n((?:LORAFLEET_API_KEY=|curl |echo ).+?)\n\n", log, re.DOTALL)
    by_sdk, by_curl, key = map(follow, calls)
    assert by_sdk.strip()
    assert json.loads(by_curl)["choices"][0]["message"]["content"].strip() == by_sdk.strip()
    assert key.strip() == demo.key


@pytest.mark.parametrize("page", ON_THE_FLEET, ids=repr)
def test_a_page_works(follow, page):
    if "grpcurl" in page.script and not (shutil.which("grpcurl") or os.getenv("CI")):
        pytest.skip("needs grpcurl")
    # Several pages push `support`, and each counts on its versions starting at 1.
    assert follow(re.sub(r"(?<=[ \"])support(?=[@\"]| [^=]|\n|$)", page.file.stem, page.script))


def test_a_backup_restores(demo, follow, tmp_path):
    (tmp_path / "fleet.yaml").write_text(f"data_dir: {demo.data_dir}")
    (tmp_path / "new.yaml").write_text(f"data_dir: {tmp_path / 'new'}")
    said = follow(PAGES["backups.md"].script + "\nlorafleet blobs --config new.yaml")
    assert re.search(r"([1-9]\d*) of \1 versions have all their blobs", said)
    assert "Deleting unused blobs is on." in said
