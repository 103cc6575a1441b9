"""Works out what each pool needs of its devices, its host and its disk, and what will not fit."""

from dataclasses import dataclass
from pathlib import Path

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.chart_values import POD_SIZES, ChartValues
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.engines.memory import MemoryEstimate
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.hardware import GIB, HARDWARE
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.shape import ModelShape
from lorafleet_deployments.pinning import tensor_parallel_sizes
from lorafleet_deployments.protocol import EngineSettings

DOWNLOAD_MARGIN = 1.1  # for a checkpoint's towers, extra heads and tokenizer


@dataclass(frozen=True)
class PoolPlan:
    """What one replica of a pool needs, in bytes."""

    pool: str
    base: str
    context_length: int
    kv_tokens: int
    device: int | None  # what each device has. None on a CPU
    memory: MemoryEstimate
    host: int
    download: int  # 0 for a model in a folder
    disk: int
    has_model_cache: bool  # the download goes there, and not to the disk
    problems: list[str]
    pod_problems: list[str]  # where the chart's values give its pod too little


def plan_pool(
    base: BaseSource,
    pool: Pool,
    folder: Path,
    model: ModelShape,
    device: int | None,
    chart: ChartValues | None = None,
) -> PoolPlan:
    """Plan a pool from the configuration in `folder`, on devices with `device` bytes each."""
    longest = model.context_length
    context_length = min(pool.context_length or longest, longest)
    settings = pool.engine_settings(folder, context_length)
    memory = ENGINES[pool.engine].estimate_memory(settings, model, device)

    hardware = HARDWARE[pool.hardware]
    host = hardware.replica_bytes + hardware.rank_bytes * pool.tensor_parallel + memory.host
    download = 0 if Path(base.model).is_absolute() else int(memory.checkpoint * DOWNLOAD_MARGIN)
    disk = POD_SIZES[pool.hardware].scratch * GIB + pool.disk_cache
    if not (has_model_cache := bool(chart and chart.has_model_cache)):
        disk += download
    return PoolPlan(
        pool=pool.name,
        base=base.id,
        context_length=context_length,
        kv_tokens=memory.kv_cache * context_length // memory.context if memory.context else 0,
        device=device,
        memory=memory,
        host=host,
        download=download,
        disk=disk,
        has_model_cache=has_model_cache,
        problems=_refusals(pool, settings, model)
        or _device_problems(memory, device, context_length),
        pod_problems=_pod_problems(pool, chart, host, disk) if chart else [],
    )


def model_cache_problems(plans: list[PoolPlan], chart: ChartValues | None) -> list[str]:
    """Say whether the chart's volume for models is too small for all of the bases."""
    needed = sum({plan.base: plan.download for plan in plans}.values())
    if not chart or not chart.model_cache_bytes or needed <= chart.model_cache_bytes:
        return []
    return [
        f"The models take {gib(needed)}, and modelCache has {gib(chart.model_cache_bytes)}. "
        "Raise its size."
    ]


def gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"


def _refusals(pool: Pool, settings: EngineSettings, model: ModelShape) -> list[str]:
    """Return what a replica would refuse at its start, whatever its memory."""
    sizes = tensor_parallel_sizes(model.num_heads, model.num_kv_heads)
    if pool.tensor_parallel not in sizes:
        listed = ", ".join(map(str, sizes))
        return [f"tensor_parallel does not divide the model's heads. Use one of: {listed}."]
    try:
        if check_base := ENGINES[pool.engine].check_base:
            check_base(read_config(settings.model))
        ENGINES[pool.engine].check_modules(settings, model.modules)
    except ConfigurationError as error:
        return [str(error)]
    return []


def _device_problems(memory: MemoryEstimate, device: int | None, context_length: int) -> list[str]:
    if device and memory.weights + memory.working >= device:
        return [
            f"The weights and the working memory take {gib(memory.weights + memory.working)} of "
            f"each device's {gib(device)}. Raise tensor_parallel on vLLM, or quantize the model."
        ]
    if device and memory.least > device:
        return [
            f"With its adapters and a KV cache of at least one context, it takes "
            f"{gib(memory.least)} of each device's {gib(device)}. Lower context_length, kv_cache, "
            "slots or max_rank, or raise tensor_parallel."
        ]
    if memory.kv_cache < memory.context:
        return [
            f"One context of {context_length:,} tokens takes {gib(memory.context)}, and the KV "
            f"cache has {gib(memory.kv_cache)}. Raise kv_cache, or lower context_length."
        ]
    return []


def _pod_problems(pool: Pool, chart: ChartValues, host: int, disk: int) -> list[str]:
    sizes = [("memory", host, chart.memory(pool)), ("disk", disk, chart.disk(pool))]
    return [
        f"Its pod needs {gib(needed)} of {what}, and has {gib(given)}. Add what --values prints "
        "to the chart's values."
        for what, needed, given in sizes
        if needed > given
    ]
