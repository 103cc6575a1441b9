import os
import shutil

import pytest

from lorafleet_cluster.environment import NO_HUB_KERNEL
from lorafleet_store import database
from tests.s3 import running_s3
from tests.temporary_redis import temporary_redis

pytest_plugins = ["tests.default_model", "tests.lanes"]

os.environ.update(NO_HUB_KERNEL)
# Triton reads this as it is imported, which transformers does. `make conformance` may have a GPU.
if os.environ.get("CONFORMANCE_DEVICE") != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def redis_url():
    with temporary_redis() as url:
        yield url


@pytest.fixture
async def store(redis_url):
    """An empty, real Redis."""
    async with await database.connect(redis_url) as connection:
        yield connection
        await connection.flushall()


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    if not (shutil.which("weed") or os.getenv("CI")):
        pytest.skip("needs SeaweedFS")
    with running_s3(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def gguf_folders(tmp_path, monkeypatch):
    """Keeps the folders that stand for GGUF models out of the user's own cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"
