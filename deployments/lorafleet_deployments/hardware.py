"""The kinds of hardware that a pool can run on.

Only this module and the engines tell them apart.
"""

from dataclasses import dataclass
from pathlib import Path

from lorafleet_store.records import Feature

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """How to find and request one kind of device, and the defaults of pools that use it."""

    resource: str | None  # Ray's name for one device
    device_files: str | None  # under /dev, where such a device is present
    environment: dict[str, str]
    engines: tuple[str, ...]  # the first is the default
    dtypes: tuple[str, ...]  # the first is the default
    max_rank: int
    max_requests: int
    startup_s: float
    cpus: int  # for each tensor-parallel rank
    device_bytes: int | None  # what a plan takes a device to have, unless it is told
    # Allowances of host memory for processes, shared memory and compilers, whatever the model.
    replica_bytes: int
    rank_bytes: int
    takes_lora_on: bool = True  # whether vLLM can adapt more than linear layers here
    spreads_nan: bool = False  # whether one request's overflow reaches the others in its batch
    lacks: frozenset[Feature] = frozenset()  # of the features that its engines have elsewhere


HARDWARE = {
    "cpu": Hardware(
        resource=None,
        device_files=None,
        # Ray hides no device from a replica that has asked for none. vLLM takes an empty list
        # for a GPU that has yet to be assigned.
        environment={"CUDA_VISIBLE_DEVICES": "-1", "HABANA_VISIBLE_MODULES": ""},
        engines=("builtin", "vllm"),  # vLLM needs a CPU build or a platform plugin
        dtypes=("float32", "bfloat16"),
        max_rank=256,
        max_requests=64,
        startup_s=30,
        cpus=2,
        device_bytes=None,
        replica_bytes=GIB,
        rank_bytes=2 * GIB,
    ),
    "cuda": Hardware(
        resource="GPU",
        device_files="nvidia[0-9]*",
        environment={
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order in which Ray numbers them
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # slow to compile, and unused when there are seeds
        },
        engines=("vllm", "builtin"),
        dtypes=("bfloat16", "float16"),  # vLLM's LoRA kernels take no others
        max_rank=64,
        max_requests=256,
        startup_s=180,
        cpus=4,
        device_bytes=79 * GIB,  # an H100 or A100 of 80 GB
        replica_bytes=16 * GIB,
        rank_bytes=8 * GIB,
    ),
    "hpu": Hardware(
        resource="HPU",
        device_files="accel/accel[0-9]*",
        environment={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},  # forked workers hang at exit
        engines=("vllm",),
        dtypes=("bfloat16",),  # vllm-gaudi turns any other into this
        max_rank=32,
        max_requests=128,
        startup_s=300,  # it compiles a graph for each batch shape
        cpus=4,
        device_bytes=94 * GIB,  # a Gaudi 2
        replica_bytes=16 * GIB,
        rank_bytes=48 * GIB,
        takes_lora_on=False,
        spreads_nan=True,
        lacks=frozenset({Feature.CUT_VOCABULARY}),  # its model runner is its own
    ),
}


def local_hardware_for(engine: str, dev: Path = Path("/dev")) -> str:
    """Return this machine's accelerator if the engine is its default, and otherwise the CPU."""
    for name, hardware in HARDWARE.items():
        files = hardware.device_files
        if engine == hardware.engines[0] and files and any(dev.glob(files)):
            return name
    return "cpu"
