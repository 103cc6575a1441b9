"""The kinds of flood, and how to tell from outside that each has saturated its resource."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, repeat
from pathlib import Path

from benchmarks.floods.traffic import Caller, FloodPush, FloodRequest, Json, Traffic
from benchmarks.speed.assets import FULL, LIGHT, WEIGHTS, AdapterShape, Assets
from lorafleet_deployments.config import Pool
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.intake.deployment import MAX_CONCURRENT_JOBS

MAX_BATCH_SIZE = HARDWARE["cpu"].max_requests  # the built-in engine has as many slots
CROWD = MAX_BATCH_SIZE * 3 // 2
LONG_PROMPT, ENDLESS = 2000, 1000  # tokens
NUM_LONG_PROMPTS = 30
KV_ANSWERS = MAX_BATCH_SIZE * 5 // 8  # that fill the KV cache, and so leave places free
LARGE_REPLY_BYTES = 5_000_000


@dataclass
class FloodScenario:
    """The model, adapters and sizes that floods are built from. Adapters are made on first use."""

    assets: Assets
    kv_tokens: int
    large_rank: int
    scratch: Path
    host_bytes: int = Pool.model_fields["host_cache"].default
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    @cached_property
    def many(self) -> list[Path]:
        return self.assets.adapters(LIGHT, CROWD)

    @cached_property
    def usual(self) -> list[Path]:
        """Two ordinary adapters: the flood's, and the quiet tenant's."""
        return self.assets.adapters(FULL, 2)

    @cached_property
    def large(self) -> list[Path]:
        """Two adapters of high rank: the flood's, and the quiet tenant's."""
        return self.assets.adapters(AdapterShape(f"all-r{self.large_rank}", self.large_rank), 2)

    @property
    def mixes_that_fit(self) -> int:
        return self.host_bytes // (self.large[0] / WEIGHTS).stat().st_size

    def request(
        self,
        prompt_length: int,
        max_tokens: int,
        adapter: Path | None = None,
        scale: float = 1,
        **fields: object,
    ) -> FloodRequest:
        """Make a request with a fresh prompt, so that no prefix cache helps."""
        prompt = self.rng.choices(self.assets.token_ids, k=prompt_length)
        usual = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        return FloodRequest((adapter or self.usual[0]).name, usual | fields, scale)

    def ordinary(self, num_callers: int) -> list[Caller]:
        """Short prompts and bounded answers, one to a request, that end at different times."""
        return _callers(num_callers, lambda: self.request(16, self.rng.randint(32, 160)))


def _plain(scenario: FloodScenario, max_tokens: int) -> FloodRequest:
    return scenario.request(16, max_tokens, scenario.usual[1])


@dataclass(frozen=True)
class Flood:
    name: str
    callers: Callable[[FloodScenario], list[Caller]]
    is_full: Callable[[FloodScenario, Traffic], bool]
    # Ordinary callers that the same tenant adds, where the flood alone would leave the engine idle.
    num_ordinary: int = 0
    quiet_request: Callable[[FloodScenario, int], FloodRequest] = (
        _plain  # from its number of tokens
    )


def _callers(num_callers: int, make: Callable[[], FloodRequest | FloodPush]) -> list[Caller]:
    return [(make() for _ in count()) for _ in range(num_callers)]


def _num_waiting(traffic: Traffic) -> int:
    return sum(call.num_waiting for call in traffic.open)


def _num_begun(traffic: Traffic) -> int:
    return sum(len(call.begun) for call in traffic.open)


def _has_filled(capacity: int, traffic: Traffic) -> bool:
    return _num_begun(traffic) >= capacity and _num_waiting(traffic) > 0


def _fills_the_batch(scenario: FloodScenario, traffic: Traffic) -> bool:
    return _has_filled(MAX_BATCH_SIZE, traffic)


def _is_backed_up(scenario: FloodScenario, traffic: Traffic) -> bool:
    """Whether some answers have begun while many wait, though the batch could hold them all."""
    waiting = _num_waiting(traffic)
    has_begun = any(call.arrivals for call in traffic.calls)
    return has_begun and waiting >= 16 and waiting + _num_begun(traffic) < MAX_BATCH_SIZE


def _large_n(scenario: FloodScenario) -> list[Caller]:
    return _callers(2, lambda: scenario.request(8, ENDLESS, n=MAX_BATCH_SIZE))


def _no_max_tokens(scenario: FloodScenario) -> list[Caller]:
    chat = {"messages": [{"role": "user", "content": "A story"}], "ignore_eos": True}
    return [repeat(FloodRequest(scenario.usual[0].name, chat)) for _ in range(CROWD)]


def _long_prompts(scenario: FloodScenario) -> list[Caller]:
    return _callers(NUM_LONG_PROMPTS, lambda: scenario.request(LONG_PROMPT, 1))


def _kv_pressure(scenario: FloodScenario) -> list[Caller]:
    return _callers(
        MAX_BATCH_SIZE - 8, lambda: scenario.request(scenario.kv_tokens // KV_ANSWERS, ENDLESS)
    )


def _outgrows_the_kv_cache(scenario: FloodScenario, traffic: Traffic) -> bool:
    """Whether the KV cache is too full for one more of the flood's prompts."""
    prompt = scenario.kv_tokens // KV_ANSWERS
    held = sum(prompt + call.num_tokens for call in traffic.open if call.begun)
    return held > scenario.kv_tokens - prompt and _num_waiting(traffic) > 0


def _many_adapters(scenario: FloodScenario) -> list[Caller]:
    return [repeat(scenario.request(4, ENDLESS, adapter)) for adapter in scenario.many]


def _large_mixes(scenario: FloodScenario) -> list[Caller]:
    scales = [0.5 + n / 256 for n in range(scenario.mixes_that_fit + 4)]
    return [repeat(scenario.request(4, ENDLESS, scenario.large[0], scale)) for scale in scales]


def _fills_host_memory(scenario: FloodScenario, traffic: Traffic) -> bool:
    return _has_filled(scenario.mixes_that_fit, traffic)


def _with_large_adapter(scenario: FloodScenario, max_tokens: int) -> FloodRequest:
    """Make the quiet tenant's request. A small adapter would fit in what the mixes leave."""
    return scenario.request(16, max_tokens, scenario.large[1])


def _with_array_schema(items: Json) -> Json:
    """Return the fields that ask for a JSON array too long for an answer to finish."""
    schema = {"type": "array", "minItems": 100, "items": items}
    response_format = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    return {"response_format": response_format, "ignore_eos": False}


def _costly_schemas(scenario: FloodScenario) -> list[Caller]:
    def request() -> FloodRequest:
        """Each is new, and takes about a fifth of the CPU time that one may take to compile."""
        bounds = (
            (scenario.rng.randrange(10**8), scenario.rng.randrange(10**14)) for _ in range(500)
        )
        ranges = {
            f"field{n}": {"type": "integer", "minimum": low, "maximum": low + span}
            for n, (low, span) in enumerate(bounds)
        }
        record = {"type": "object", "properties": ranges, "required": list(ranges)}
        return scenario.request(4, 8, n=8, **_with_array_schema(record))

    return _callers(4, request)


def _with_schema(scenario: FloodScenario, max_tokens: int) -> FloodRequest:
    return scenario.request(
        16, max_tokens, scenario.usual[1], 1, **_with_array_schema({"type": "boolean"})
    )


def _pushes(scenario: FloodScenario) -> list[Caller]:
    def push() -> FloodPush:
        """With a scale of its own, since intake knows files that it has converted before."""
        source, folder = scenario.usual[0], Path(tempfile.mkdtemp(dir=scenario.scratch))
        config = json.loads((source / "adapter_config.json").read_text())
        config["lora_alpha"] *= 1 + scenario.rng.random()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (folder / WEIGHTS).hardlink_to(source / WEIGHTS)
        return FloodPush("pushed", folder)

    return _callers(MAX_CONCURRENT_JOBS + 2, push)


def _fills_intake(scenario: FloodScenario, traffic: Traffic) -> bool:
    return sum(bool(call.num_bytes) for call in traffic.open) > MAX_CONCURRENT_JOBS


def _large_replies(scenario: FloodScenario) -> list[Caller]:
    """Each has 480,000 log-probabilities, and all but the gateway's work on it takes one step."""
    fields: Json = {"n": 128, "echo": True, "logprobs": 20, "stream": False}
    return _callers(2, lambda: scenario.request(180, 0, **fields))


def _has_large_replies(scenario: FloodScenario, traffic: Traffic) -> bool:
    return any(call.num_bytes > LARGE_REPLY_BYTES for call in traffic.calls)


FLOODS = {
    flood.name: flood
    for flood in [
        Flood("large-n", _large_n, _fills_the_batch),
        Flood("no-max-tokens", _no_max_tokens, _fills_the_batch),
        Flood("long-prompts", _long_prompts, _is_backed_up),
        Flood("kv-pressure", _kv_pressure, _outgrows_the_kv_cache),
        Flood("many-adapters", _many_adapters, _fills_the_batch),
        Flood("large-mixes", _large_mixes, _fills_host_memory, 0, _with_large_adapter),
        Flood("costly-schemas", _costly_schemas, _is_backed_up, MAX_BATCH_SIZE - 33, _with_schema),
        Flood("pushes", _pushes, _fills_intake, MAX_BATCH_SIZE - 1),
        Flood("large-replies", _large_replies, _has_large_replies, MAX_BATCH_SIZE - 3),
    ]
}
