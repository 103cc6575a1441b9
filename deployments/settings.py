"""What the deployments are told: their base, their pool, and where the fleet's data is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, model_validator

from adapter_store.capabilities import Capabilities
from adapter_store.names import NAME
from adapter_store.records import Base

Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Pool(Settings):
    """One base on one kind of hardware with one engine."""

    name: str = Field("default", pattern=f"^{NAME}$")
    hardware: Literal["cpu"] = "cpu"
    engine: Literal["builtin"] = "builtin"
    replicas: PositiveInt = 1
    slots: PositiveInt = 32
    max_rank: PositiveInt = 256
    dtype: Literal["float32"] = "float32"
    context_length: PositiveInt | None = None  # None: the model's
    cpus: PositiveInt | None = None  # for each replica. None: an even share of a local machine
    kv_cache: Size | None = None  # None: the engine chooses
    host_cache: Size = ByteSize(2 << 30)
    disk_cache: Size = ByteSize(16 << 30)
    engine_options: dict[str, Any] = {}

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            features=frozenset(),
            max_rank=self.max_rank,
            max_adapter_bytes=min(self.host_cache, self.disk_cache),
        )

    def context_for(self, base: Base) -> int:
        return min(self.context_length or base.context_length, base.context_length)


class BaseSource(Settings):
    """A base model, and the pools that run it."""

    model: str = Field(min_length=1)  # a hub id, or a folder
    id: str = Field(min_length=1)  # what requests call it. Default: the hub id, or folder's name
    revision: str | None = None  # None: the pinned commit, or at first the newest
    pools: tuple[Pool, ...] = Field((Pool(),), min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _name_after_the_model(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(model := fields.get("model"), str):
            return fields
        folder = Path(model).expanduser()
        if model and folder.is_dir():
            return {"id": folder.resolve().name} | fields | {"model": str(folder.resolve())}
        return {"id": folder.name if folder.is_absolute() else model} | fields


@dataclass(frozen=True)
class Storage:
    redis_url: str = field(repr=False)  # may hold a password
    blobs: str
    cache_dir: Path  # on each replica's own node
