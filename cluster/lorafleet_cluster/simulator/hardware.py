"""How fast a modelled replica is, and how much it holds.

The defaults are assumed, not measured: an 8B model in 16 bits on one 80 GB GPU.
"""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import read_yaml_mapping
from lorafleet_cluster.validation import describe_errors
from lorafleet_deployments.config import Settings

Seconds = Annotated[float, Field(ge=0, le=3600)]
Bytes = Annotated[float, Field(ge=1, allow_inf_nan=False)]

BANDWIDTH = 2.7e12  # of the GPU's memory, in bytes a second
RANK_BYTES = 5.24e6
KV_BYTES = 128 << 10  # for each token


class StepModel(Settings):
    """The time of one forward pass: a fixed part, plus arithmetic and memory reads."""

    tokens: PositiveInt  # the most in one step
    fixed_s: Seconds = 0
    token_s: Seconds = 0  # arithmetic: for each token, of a prompt or an answer,
    decode_s: Seconds = 0  # plus this for each token of an answer
    weights_s: Seconds = 0  # reading: the base,
    context_s: Seconds = 0  # each token in the running requests' KV cache,
    adapter_s: Seconds = 0  # each distinct adapter,
    rank_s: Seconds = 0  # and each unit of their ranks
    overlaps: bool = False  # whether only the longer of arithmetic and reading counts

    def seconds(self, prefill: int, decode: int, context: float, adapters: int, rank: int) -> float:
        arithmetic = self.token_s * (prefill + decode) + self.decode_s * decode
        reading = self.weights_s + self.context_s * context
        reading += self.adapter_s * adapters + self.rank_s * rank
        return self.fixed_s + (max(arithmetic, reading) if self.overlaps else arithmetic + reading)

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if not self.seconds(1, 0, 0, 0, 0):
            raise ValueError("A step must take time. Give fixed_s, token_s or weights_s")
        return self


class TransferModel(Settings):
    """The time to move an adapter one tier nearer to the engine."""

    fixed_s: Seconds = 0
    bytes_per_s: Annotated[float, Field(ge=1e3)] = float("inf")
    stalls: bool = False  # whether the engine stops for it

    def seconds(self, size_bytes: int) -> float:
        return self.fixed_s + size_bytes / self.bytes_per_s


class HardwareModel(Settings):
    """The file that `lorafleet simulate --hardware` reads."""

    step: StepModel = StepModel(
        tokens=2048,
        fixed_s=0.002,
        token_s=16e9 / 600e12,
        weights_s=16e9 / BANDWIDTH,
        context_s=KV_BYTES / BANDWIDTH,
        rank_s=RANK_BYTES / BANDWIDTH,
        overlaps=True,
    )
    # From the blob store to disk, from there to memory, and from there to a slot.
    fetch: TransferModel = TransferModel(fixed_s=0.1, bytes_per_s=1e9)
    prepare: TransferModel = TransferModel(fixed_s=0.01, bytes_per_s=2e9, stalls=True)
    load: TransferModel = TransferModel(fixed_s=0.002, bytes_per_s=20e9, stalls=True)
    requests: PositiveInt = 256
    kv_tokens: PositiveInt = int(53e9 / KV_BYTES)  # before the slots take their share
    rank_kv_tokens: NonNegativeInt = round(RANK_BYTES / KV_BYTES)  # for each unit of a slot's rank
    reserves_kv: bool = True  # for the whole answer, as a request starts
    rank_bytes: Bytes = RANK_BYTES  # an adapter's size, for each unit of its rank
    host_bytes: Bytes = 20e9
    disk_bytes: Bytes = 80e9
    delay_s: Seconds = 0  # from a gateway's choice to the replica
    report_s: Annotated[float, Field(ge=0.001, le=60)] = 0.05
    startup_s: Seconds = 180


def read_hardware(file: Path) -> HardwareModel:
    """Read a hardware model from a YAML or JSON file."""
    try:
        return HardwareModel.model_validate(read_yaml_mapping(file, "requests: 256"))
    except ValidationError as error:
        raise ConfigurationError(
            f"{file} is not a hardware model. {describe_errors(error)}"
        ) from None
