"""Reads the Helm chart's values: the fleet in them, and what they give each pool's pod."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import FleetConfig, validate_config
from lorafleet_cluster.validation import describe_errors
from lorafleet_deployments.config import Pool, Size
from lorafleet_deployments.hardware import GIB


class PodSize(NamedTuple):
    """The chart's defaults for one kind of hardware, in GiB, as in its _resources.tpl."""

    pod: int  # memory
    rank: int  # more memory, for each rank
    scratch: int  # disk for logs, temporary files and compiled kernels
    weights: int  # disk for each rank, if the pod downloads the model


POD_SIZES = {
    "cpu": PodSize(pod=3, rank=2, scratch=1, weights=2),
    "cuda": PodSize(pod=24, rank=24, scratch=4, weights=40),
    "hpu": PodSize(pod=32, rank=64, scratch=4, weights=40),
}


class _Quantities(BaseModel):
    memory: Size | None = None
    disk: Size | None = Field(None, alias="ephemeral-storage")


class _Resources(BaseModel):
    requests: _Quantities = _Quantities.model_validate({})
    limits: _Quantities = _Quantities.model_validate({})


class _Pod(BaseModel):
    resources: _Resources = _Resources()


class _Pods(BaseModel):
    cpu: _Pod = _Pod()
    cuda: _Pod = _Pod()
    hpu: _Pod = _Pod()
    pools: dict[str, _Pod] = {}


class _Claim(BaseModel):
    existing: str = Field("", alias="existingClaim")
    size: Size | None = None


class _Values(BaseModel):
    """The values that matter here. Helm checks them all."""

    fleet: dict[str, Any]
    pods: _Pods = _Pods()
    models: _Claim = Field(_Claim.model_validate({}), alias="modelCache")


@dataclass(frozen=True)
class ChartValues:
    """A file of values, with the chart's defaults for what it leaves out."""

    _values: _Values

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> "ChartValues":
        try:
            return cls(_Values.model_validate(_without_empty(settings)))
        except ValidationError as error:
            raise ConfigurationError(
                f"The values are not valid. {describe_errors(error)}"
            ) from None

    @property
    def fleet(self) -> FleetConfig:
        return validate_config(self._values.fleet)

    @property
    def has_model_cache(self) -> bool:
        return bool(self._values.models.existing or self._values.models.size)

    @property
    def model_cache_bytes(self) -> int | None:
        """The size of the models' volume, if the chart makes one."""
        return None if self._values.models.existing else self._values.models.size

    def memory(self, pool: Pool) -> int:
        """Return the memory limit of a pool's pod."""
        size, ranks = POD_SIZES[pool.hardware], pool.tensor_parallel
        default = size.pod + size.rank * ranks
        if pool.hardware == "cpu" or pool.host_bytes:
            default += gibibytes(pool.host_cache)
        if pool.hardware == "cpu":
            default += ranks * gibibytes(pool.kv_cache or GIB)
        limit = default * GIB
        for stated in self._resources(pool):
            limit = stated.limits.memory or max(limit, stated.requests.memory or 0)
        return limit

    def disk(self, pool: Pool) -> int:
        """Return the ephemeral storage that a pool's pod asks for."""
        size = POD_SIZES[pool.hardware]
        weights = 0 if self.has_model_cache else size.weights * pool.tensor_parallel
        default = size.scratch + gibibytes(pool.disk_cache) + weights
        request = default * GIB
        for stated in self._resources(pool):
            request = stated.requests.disk or min(request, stated.limits.disk or request)
        return request

    def _resources(self, pool: Pool) -> tuple[_Resources, _Resources]:
        """Return the entry of the pool's hardware, and then its own, which is laid over that."""
        pods = self._values.pods
        return getattr(pods, pool.hardware).resources, pods.pools.get(pool.name, _Pod()).resources


def pod_values(memory: int, disk: int) -> dict[str, Any]:
    """Return the entry under `pods.pools` that gives a pod this many bytes of each."""
    requests = {"ephemeral-storage": f"{gibibytes(disk)}Gi"}
    return {"resources": {"requests": requests, "limits": {"memory": f"{gibibytes(memory)}Gi"}}}


def gibibytes(size: int) -> int:
    return ceil(size / GIB)


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    """The chart writes "" for a value that is not set."""
    return {
        name: _without_empty(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value not in ("", None)
    }
