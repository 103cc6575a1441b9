"""The floods, and how to tell from outside that each has filled what it is about."""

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
    """What floods are made of. Adapters are made when they are first named."""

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
        """The flood's, and the quiet tenant's."""
        return self.assets.adapters(FULL, 2)

    @cached_property
    def large(self) -> list[Path]:
        """Likewise."""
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
        """No prompt comes twice, so no prefix cache helps."""
        prompt = self.rng.choices(self.assets.token_ids, k=prompt_length)
        usual = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        return FloodRequest((adapter or self.usual[0]).name, usual | fields, scale)

    def ordinary(self, num_callers: int) -> list[Caller]:
        """Short prompts and bounded answers, one to a request, that end at different times."""
        return _callers(num_callers, lambda: self.request(16, self.rng.randint(32, 160)))


def _plain(scene: FloodScenario, max_tokens: int) -> FloodRequest:
    return scene.request(16, max_tokens, scene.usual[1])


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


def _holds(room: int, traffic: Traffic) -> bool:
    return _num_begun(traffic) >= room and _num_waiting(traffic) > 0


def _holds_the_places(scene: FloodScenario, traffic: Traffic) -> bool:
    return _holds(MAX_BATCH_SIZE, traffic)


def _is_backed_up(scene: FloodScenario, traffic: Traffic) -> bool:
    """Some have had their turn, and many wait for theirs though there are places for all."""
    waiting = _num_waiting(traffic)
    has_begun = any(call.arrivals for call in traffic.calls)
    return has_begun and waiting >= 16 and waiting + _num_begun(traffic) < MAX_BATCH_SIZE


def _large_n(scene: FloodScenario) -> list[Caller]:
    return _callers(2, lambda: scene.request(8, ENDLESS, n=MAX_BATCH_SIZE))


def _no_max_tokens(scene: FloodScenario) -> list[Caller]:
    chat = {"messages": [{"role": "user", "content": "A story"}], "ignore_eos": True}
    return [repeat(FloodRequest(scene.usual[0].name, chat)) for _ in range(CROWD)]


def _long_prompts(scene: FloodScenario) -> list[Caller]:
    return _callers(NUM_LONG_PROMPTS, lambda: scene.request(LONG_PROMPT, 1))


def _kv_pressure(scene: FloodScenario) -> list[Caller]:
    return _callers(
        MAX_BATCH_SIZE - 8, lambda: scene.request(scene.kv_tokens // KV_ANSWERS, ENDLESS)
    )


def _outgrows_the_kv_cache(scene: FloodScenario, traffic: Traffic) -> bool:
    """To within one of its prompts, which is all that an engine can start."""
    prompt = scene.kv_tokens // KV_ANSWERS
    held = sum(prompt + call.num_tokens for call in traffic.open if call.begun)
    return held > scene.kv_tokens - prompt and _num_waiting(traffic) > 0


def _many_adapters(scene: FloodScenario) -> list[Caller]:
    return [repeat(scene.request(4, ENDLESS, adapter)) for adapter in scene.many]


def _large_mixes(scene: FloodScenario) -> list[Caller]:
    scales = [0.5 + n / 256 for n in range(scene.mixes_that_fit + 4)]
    return [repeat(scene.request(4, ENDLESS, scene.large[0], scale)) for scale in scales]


def _holds_host_memory(scene: FloodScenario, traffic: Traffic) -> bool:
    return _holds(scene.mixes_that_fit, traffic)


def _with_large_adapter(scene: FloodScenario, max_tokens: int) -> FloodRequest:
    """A small one would fit in what the mixes leave."""
    return scene.request(16, max_tokens, scene.large[1])


def _following(items: Json) -> Json:
    """For an array that is too long for an answer to finish."""
    schema = {"type": "array", "minItems": 100, "items": items}
    response_format = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    return {"response_format": response_format, "ignore_eos": False}


def _costly_schemas(scene: FloodScenario) -> list[Caller]:
    def request() -> FloodRequest:
        """Each is new, and takes about a fifth of the CPU time that one may take to compile."""
        bounds = ((scene.rng.randrange(10**8), scene.rng.randrange(10**14)) for _ in range(500))
        ranges = {
            f"field{n}": {"type": "integer", "minimum": low, "maximum": low + span}
            for n, (low, span) in enumerate(bounds)
        }
        record = {"type": "object", "properties": ranges, "required": list(ranges)}
        return scene.request(4, 8, n=8, **_following(record))

    return _callers(4, request)


def _with_schema(scene: FloodScenario, max_tokens: int) -> FloodRequest:
    return scene.request(16, max_tokens, scene.usual[1], 1, **_following({"type": "boolean"}))


def _pushes(scene: FloodScenario) -> list[Caller]:
    def push() -> FloodPush:
        """With a scale of its own, since intake knows files that it has converted before."""
        source, folder = scene.usual[0], Path(tempfile.mkdtemp(dir=scene.scratch))
        config = json.loads((source / "adapter_config.json").read_text())
        config["lora_alpha"] *= 1 + scene.rng.random()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (folder / WEIGHTS).hardlink_to(source / WEIGHTS)
        return FloodPush("pushed", folder)

    return _callers(MAX_CONCURRENT_JOBS + 2, push)


def _fills_intake(scene: FloodScenario, traffic: Traffic) -> bool:
    return sum(bool(call.num_bytes) for call in traffic.open) > MAX_CONCURRENT_JOBS


def _large_replies(scene: FloodScenario) -> list[Caller]:
    """Each has 480,000 log-probabilities, and all but the gateway's work on it takes one step."""
    fields: Json = {"n": 128, "echo": True, "logprobs": 20, "stream": False}
    return _callers(2, lambda: scene.request(180, 0, **fields))


def _has_large_replies(scene: FloodScenario, traffic: Traffic) -> bool:
    return any(call.num_bytes > LARGE_REPLY_BYTES for call in traffic.calls)


FLOODS = {
    flood.name: flood
    for flood in [
        Flood("large-n", _large_n, _holds_the_places),
        Flood("no-max-tokens", _no_max_tokens, _holds_the_places),
        Flood("long-prompts", _long_prompts, _is_backed_up),
        Flood("kv-pressure", _kv_pressure, _outgrows_the_kv_cache),
        Flood("many-adapters", _many_adapters, _holds_the_places),
        Flood("large-mixes", _large_mixes, _holds_host_memory, 0, _with_large_adapter),
        Flood("costly-schemas", _costly_schemas, _is_backed_up, MAX_BATCH_SIZE - 33, _with_schema),
        Flood("pushes", _pushes, _fills_intake, MAX_BATCH_SIZE - 1),
        Flood("large-replies", _large_replies, _has_large_replies, MAX_BATCH_SIZE - 3),
    ]
}
