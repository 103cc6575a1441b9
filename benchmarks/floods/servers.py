"""Each server, with a loud tenant and a quiet one. The others know no tenants, only adapters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleet import NO_DRAFTS
from benchmarks.floods.kinds import MAX_BATCH_SIZE, FloodScenario
from benchmarks.floods.traffic import FloodRequest, Json, TenantClient
from benchmarks.speed import others, ours
from benchmarks.speed.server import ServerRequirements, num_cores
from lorafleet import Client

CONTEXT_LENGTH = 2047  # enough for each flood. llama.cpp sets this much aside for every place
NO_UPLOADS = "it takes no uploads"
CANNOT = {  # by server, and then by flood
    "lorafleet": {},
    "llama.cpp": {
        "kv-pressure": "each place has a KV cache of its own",
        "pushes": NO_UPLOADS,
        "large-replies": "it has no echo",
    },
    "vllm": {"large-mixes": "it cannot scale or mix adapters", "pushes": NO_UPLOADS},
}

Tenants = tuple[TenantClient, TenantClient]


@contextmanager
def lorafleet(scenario: FloodScenario) -> Iterator[Tenants]:
    louds = [scenario.usual[0], scenario.large[0], *scenario.many]
    with ours.fleet_of(scenario.assets, louds, NO_DRAFTS) as (fleet, _):
        with Client(fleet.address, api_key=fleet.key) as operator:
            operator.tenant("quiet").create()
            key = operator.tenant("quiet").create_key().secret
        with Client(fleet.address, api_key=key) as client:
            for adapter in (scenario.usual[1], scenario.large[1]):
                client.model(adapter.name).push(adapter)
        yield TenantClient(fleet.url, fleet.key, fleet.address), TenantClient(fleet.url, key)


@contextmanager
def llama_cpp(scenario: FloodScenario, program: Path, source: Path) -> Iterator[Tenants]:
    def naming(request: FloodRequest) -> Json:
        fields: Json = {"lora": [{"id": ids[request.adapter], "scale": request.scale}]}
        if response_format := request.fields.get("response_format"):  # which it takes for chats
            fields["json_schema"] = response_format["json_schema"]["schema"]
        return fields

    adapters = [*scenario.usual, *scenario.large, *scenario.many]
    ids = {adapter.name: place for place, adapter in enumerate(adapters)}
    flags = ["--threads-http", str(4 * MAX_BATCH_SIZE)]  # or the flood would take every connection
    with others.llama_cpp(scenario.assets, _needs(adapters), program, source, flags) as server:
        tenant = TenantClient(server.target.url, naming=naming)
        yield tenant, tenant


@contextmanager
def vllm(scenario: FloodScenario) -> Iterator[Tenants]:
    with others.vllm(scenario.assets, _needs([*scenario.usual, *scenario.many])) as server:
        yield TenantClient(server.target.url), TenantClient(server.target.url)


def _needs(adapters: Sequence[Path]) -> ServerRequirements:
    return ServerRequirements(adapters, MAX_BATCH_SIZE, CONTEXT_LENGTH, num_cores())
