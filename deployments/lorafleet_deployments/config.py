"""The configuration that deployments receive: a base model, its pools and the fleet's storage.

`lorafleet_cluster.config` builds the whole configuration file from these.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from lorafleet.errors import ConfigurationError
from lorafleet.types import Acceptable
from lorafleet_deployments.engines.registry import ENGINES, describe_quantization
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.models.gguf.source import names_gguf, stem
from lorafleet_deployments.protocol import (
    EngineSettings,
    LoraTarget,
    QuantizationName,
    SamplingParams,
)
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.fleet.capabilities import Capabilities
from lorafleet_store.names import NAME, FullName
from lorafleet_store.records import Base, SamplingDefaults, TokenizerChoice


def _check_size(value: Any) -> Any:
    """Reject a malformed size. Pydantic parses only a prefix, so it takes 1,500MB for one byte."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?)?b?", value, re.IGNORECASE):
        raise ValueError(f"write a size as 1500MB or 1.5GiB, not {value!r}")
    return value + "B" if value[-1] in "kKmMgGtTi" else value  # Kubernetes writes 200Gi


def _as_text(value: Any) -> Any:
    """Turn a YAML boolean back into text. Reject a float, whose spelling is already lost."""
    if isinstance(value, float):
        raise ValueError("put it in quotes, or YAML takes it for a number")
    return str(value).lower() if isinstance(value, bool) else value


Size = Annotated[ByteSize, BeforeValidator(_check_size), Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_as_text)]


class Settings(BaseModel):
    """A section of the configuration. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Scaled(Settings):
    """A deployment's replica count and autoscaling bounds. With neither bound, it is fixed."""

    replicas: PositiveInt = 1  # at the start
    min_replicas: NonNegativeInt
    max_replicas: PositiveInt
    startup_s: Seconds  # about how long a new replica takes
    scale_down_after_s: Seconds | None = None
    drain_s: PositiveInt = 600  # for a stopping replica's requests to end

    @model_validator(mode="before")
    @classmethod
    def _default_bounds(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = str(fields.get("replicas", fields.get("min_replicas")))
        start = max(int(given), 1) if given.isdecimal() else 1  # so a bad value is reported once
        return dict.fromkeys(("replicas", "min_replicas", "max_replicas"), start) | fields

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.min_replicas <= self.replicas <= self.max_replicas:
            raise ValueError(
                f"replicas is {self.replicas}, and must lie between min_replicas "
                f"({self.min_replicas}) and max_replicas ({self.max_replicas})"
            )
        return self


class Pool(Scaled):
    """One base on one kind of hardware with one engine."""

    name: Text = Field(pattern=f"^{NAME}$")
    hardware: str
    engine: str
    dtype: str
    quantization: QuantizationName | None = None  # of the weights, as they are loaded
    slots: PositiveInt | None = None  # None: the engine chooses
    max_rank: PositiveInt
    lora_on: tuple[LoraTarget, ...] = ()  # besides linear layers. The built-in engine needs none
    max_requests: PositiveInt  # in one replica's engine at once
    speculative_tokens: int | None = Field(None, ge=0, le=16)  # None: the engine's default
    stall_s: Seconds = 60  # with work and no progress for this long, a replica has hung
    start_first: bool = False  # at a deploy, a replica's successor starts before it stops
    tensor_parallel: PositiveInt = 1
    context_length: PositiveInt | None = None  # None: the model's
    cpus: PositiveInt | None = None  # for each replica
    kv_cache: Size | None = None  # None: the engine chooses
    host_cache: Size = ByteSize(2 << 30)
    disk_cache: Size = ByteSize(16 << 30)
    adapters: tuple[str, ...] | None = None  # a fixed set. None: any, loaded on demand
    node_labels: dict[str, Text] = {}
    env: dict[str, Text] = {}
    engine_options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _default_from_hardware(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        name = fields.get("hardware", "cpu")
        _check_choice("hardware", name, tuple(HARDWARE))
        hardware = HARDWARE[name]
        defaults = {
            "hardware": name,
            "engine": hardware.engines[0],
            "dtype": hardware.dtypes[0],
            "max_rank": hardware.max_rank,
            "max_requests": hardware.max_requests,
            "startup_s": hardware.startup_s,
        }
        if isinstance(fixed_set := fields.get("adapters"), list | tuple):
            defaults["slots"] = max(len(fixed_set), 1)
        return defaults | fields

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        _check_choice(f"engine on {self.hardware}", self.engine, HARDWARE[self.hardware].engines)
        try:  # now, since Serve stops a pool's old replicas before it starts new ones
            ENGINES[self.engine].check(self.engine_settings(Path(), context_length=1))
        except ConfigurationError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        if len(self.capabilities.fixed_set or ()) > (self.slots or 0):
            raise ValueError(
                f"a fixed set needs a slot for each adapter, and slots is {self.slots}"
            )
        return self

    @cached_property
    def capabilities(self) -> Capabilities:
        """Which adapters this pool can serve exactly."""
        return Capabilities(
            features=ENGINES[self.engine].features_with(self.lora_on)
            - HARDWARE[self.hardware].lacks,
            max_rank=self.max_rank,
            max_adapter_bytes=min(self.host_bytes or self.disk_cache, self.disk_cache),
            fixed_set=None
            if self.adapters is None
            else frozenset(map(FullName.parse, self.adapters)),
            takes_lora_on=HARDWARE[self.hardware].takes_lora_on,
        )

    @property
    def rank_class(self) -> int:
        """Routing prefers the lowest. A fixed set holds its adapters already, so it comes first."""
        return self.max_rank if self.adapters is None else 0

    @property
    def host_bytes(self) -> int | None:
        """The size of the cache in host memory. None if the engine prepares adapters on disk."""
        return self.host_cache if ENGINES[self.engine].has_host_tier else None

    @property
    def num_cpus(self) -> int:
        return self.cpus or HARDWARE[self.hardware].cpus * self.tensor_parallel

    @property
    def max_drafts(self) -> int:
        """The most tokens that prompt lookup drafts for an answer in a step."""
        if self.speculative_tokens is None:
            return ENGINES[self.engine].speculative_tokens.get(self.hardware, 0)
        return self.speculative_tokens

    def engine_settings(self, model: Path, context_length: int) -> EngineSettings:
        return EngineSettings(
            model=model,
            device=self.hardware,
            dtype=self.dtype,
            slots=self.slots,
            max_rank=self.max_rank,
            context_length=context_length,
            threads=self.num_cpus,
            max_requests=self.max_requests,
            tensor_parallel=self.tensor_parallel,
            lora_on=frozenset(self.lora_on),
            quantization=self.quantization,
            speculative_tokens=self.max_drafts,
            kv_cache_bytes=self.kv_cache and int(self.kv_cache),
            adapter_bytes=self.host_bytes or 0,
            options=self.engine_options,
        )

    def context_for(self, base: Base) -> int:
        """Return the context length that this pool serves, which never exceeds the model's."""
        return min(self.context_length or base.context_length, base.context_length)

    def why_not_sample(self, sampling: SamplingParams) -> str | None:
        """Return why this pool cannot apply these sampling parameters, or None if it can."""
        return ENGINES[self.engine].why_not_sample(sampling, self.hardware, self.lora_on)

    def quantization_for(self, base: Base) -> str:
        """Describe how the base's weights are quantized in this pool."""
        return describe_quantization(self.quantization, self.engine_options, base.quantization)


def resolve_model(model: str) -> tuple[str, str]:
    """Return a base's `model` with a local path made absolute, and the base's default id."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for ~nobody)
    if model and path.is_dir():
        return str(folder := path.resolve()), folder.name
    if names_gguf(model) and (path.is_absolute() or path.is_file()):
        # Not resolved whole: the hub's cache links a file's name to a blob's.
        return str(path.parent.resolve() / path.name), stem(model)
    return model, path.name if path.is_absolute() else model


class BaseSource(Settings):
    """A base model, and the pools that run it."""

    model: str = Field(min_length=1)  # a hub id, a folder, or a GGUF file here or on the hub
    id: Text = Field(min_length=1)  # what requests call it
    revision: Text | None = None  # None: the pinned commit, or at first the newest
    token_env: str | None = None  # the variable that holds a gated model's token
    known_as: tuple[Text, ...] = ()  # hub names under which trainers load these weights
    accept: tuple[Acceptable, ...] = ()  # for every push, as `--accept` does for one
    tokenizer: TokenizerChoice = "transformers"
    sampling: SamplingDefaults = SamplingDefaults()  # over its generation_config.json
    pools: tuple[Pool, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _default_names(cls, fields: Any) -> Any:
        """Resolve a local path, and derive the id and the pools' names from the model."""
        if not isinstance(fields, dict) or not isinstance(model := fields.get("model"), str):
            return fields
        model, name = resolve_model(model)
        fields = {"id": name, "pools": [{}]} | fields
        if isinstance(pools := fields["pools"], list):
            first = "-".join(re.findall(r"[A-Za-z0-9.]+", str(fields["id"])))[-60:].lstrip("-.")
            names = [first, *(f"{first}-{number + 1}" for number in range(1, len(pools)))]
            fields["pools"] = [
                {"name": name} | pool if isinstance(pool, dict) else pool
                for name, pool in zip(names, pools, strict=False)
            ]
        return fields | {"model": model}

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        for pool in self.pools:
            if names_gguf(self.model) and not ENGINES[pool.engine].reads_gguf:
                raise ValueError(
                    f"the pool {pool.name} has the engine {pool.engine}, which does not serve "
                    "GGUF files. Use the engine builtin, or the model's safetensors"
                )
        return self

    @property
    def capabilities(self) -> dict[str, Capabilities]:
        return {pool.name: pool.capabilities for pool in self.pools}

    def read_token(self) -> str | None:
        """Read the hub token from the variable that `token_env` names."""
        if self.token_env and not os.environ.get(self.token_env):
            raise ConfigurationError(
                f"The base {self.id} takes its hub token from {self.token_env}, which is not set."
            )
        return os.environ[self.token_env].strip() if self.token_env else None


@dataclass(frozen=True)
class Storage:
    """Where the fleet's data is."""

    redis_url: str = field(repr=False)  # may hold a password
    blob_store: str
    blob_options: dict[str, str] = field(repr=False)
    cache_dir: Path  # on each replica's own node

    def open_blobs(self) -> BlobStore:
        return BlobStore(self.blob_store, self.blob_options)

    @property
    def startup_cache(self) -> Path | None:
        """The folder, if this node names one, that outlasts it and speeds up later starts."""
        name = os.environ.get("LORAFLEET_STARTUP_CACHE")
        return Path(name) if name else None

    @property
    def hashes_dir(self) -> Path:
        """Where the hashes of bases' files are remembered."""
        return (self.startup_cache or self.cache_dir) / "hashes"

    @property
    def checks_dir(self) -> Path:
        """Where engines remember the models that have passed their check."""
        return (self.startup_cache or self.cache_dir) / "checks"


def _check_choice(setting: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"the {setting} must be {' or '.join(choices)}, not {value!r}")
