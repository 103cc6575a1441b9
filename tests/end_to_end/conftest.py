"""One real fleet for all who can share it: Ray, Redis, and two replicas with four slots each.

`api/` and `two_gateways/` each have a `fleet` of their own, which the other fixtures then use.
"""

from types import SimpleNamespace

import openai
import pytest

from tests import models
from tests.collector import collecting
from tests.end_to_end.browser import Tab, running_chromium
from tests.fleet import Fleet
from tests.hub import serve_hub
from tests.import_traps import plant_traps, sprung_traps


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    # A long context, so that a request can outlast the test that cancels it.
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return models.make_base(folder, max_position_embeddings=32768)


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    return models.make_adapter(base, tmp_path_factory.mktemp("adapter"), seed=100)


@pytest.fixture(scope="session")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="session")
def config(base):
    # The 24 adapters of the mixed test come to 9 MB, so every tier has to evict.
    pool = {"replicas": 2, "slots": 4, "max_rank": 64, "host_cache": "2MB", "disk_cache": "3MB"}
    return {"bases": [{"model": str(base), "pools": [pool | {"cpus": 1}]}]}


@pytest.fixture(scope="session")
def hub(adapter):
    with serve_hub({"acme/support": adapter}) as hub:
        yield hub


@pytest.fixture(scope="session")
def fleet(config, adapter, hub, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    plant_traps(folder)  # it is the working directory
    env = collector.env | {"LORAFLEET_LOG_FILE": "log.jsonl", "HF_ENDPOINT": hub}
    fleet = Fleet(folder, config, env)
    fleet.configure(config | {"metrics_port": fleet.metrics_port})
    with fleet.serving():
        with fleet.client() as client:
            client.model("support").push(adapter)
        yield fleet
    assert sprung_traps(folder) == []


@pytest.fixture
def client(fleet):
    with fleet.client() as client:
        yield client


@pytest.fixture
def http(fleet):
    with fleet.http() as http:
        yield http


@pytest.fixture
def api(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key, max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def browser():
    with running_chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser, fleet):
    with browser.new_context() as context:
        yield (tab := Tab(context, fleet.url))
        tab.check()


@pytest.fixture(scope="module")
def new_tenant(fleet):
    made = []

    def make(name, **key_settings):
        (tenant := operator.tenant(name)).create()
        key = tenant.create_key(**key_settings).secret
        made.append(SimpleNamespace(tenant=tenant, key=key, client=fleet.client(api_key=key)))
        return made[-1]

    with fleet.client() as operator:
        yield make
        for each in made:
            each.client.close()
            each.tenant.delete()
