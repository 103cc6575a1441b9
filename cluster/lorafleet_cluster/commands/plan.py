"""`lorafleet plan`: prints what each pool needs, from configuration files alone."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import TypeAdapter, ValidationError
from typer import BadParameter

from lorafleet.cli.output import echo, echo_json
from lorafleet_cluster.chart_values import ChartValues, pod_values
from lorafleet_cluster.config import FleetConfig, read_yaml_mapping, validate_config
from lorafleet_cluster.planning import PoolPlan, gib, model_cache_problems, plan_pool
from lorafleet_deployments.config import BaseSource, Pool, Size
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.models.files import locate_config
from lorafleet_deployments.models.shape import ModelShape

EVERY_POOL = ""


def run(
    file: Path, device_flags: list[str], base_flags: list[str], as_values: bool, as_json: bool
) -> bool:
    """Print the plan, and return whether everything fits."""
    settings = read_yaml_mapping(file, "bases: [{model: ...}]")
    chart = ChartValues.parse(settings) if "fleet" in settings else None
    config = chart.fleet if chart else validate_config(settings)
    devices = _device_sizes(device_flags, config)
    folders = _pairs("--base", base_flags, [base.id for base in config.bases])

    disable_progress_bars()  # for a file of a kilobyte
    plans = []
    for base in config.bases:
        folder = _config_folder(base, folders.get(base.id))
        model = ModelShape.read(folder)
        plans += [
            plan_pool(base, pool, folder, model, devices[pool.name], chart) for pool in base.pools
        ]

    problems = model_cache_problems(plans, chart)
    if as_values:  # which mend those of the pods
        pools = {plan.pool: pod_values(plan.host, plan.disk) for plan in plans}
        echo(yaml.safe_dump({"pods": {"pools": pools}}, default_flow_style=None), end="")
    else:
        problems += [f"{plan.pool}: {each}" for plan in plans for each in plan.pod_problems]
    problems = [f"{plan.pool}: {each}" for plan in plans for each in plan.problems] + problems

    if as_json:
        echo_json({"pools": plans, "problems": problems})
        return not problems
    if not as_values:
        echo("\n".join(_report(config.pools, plans)))
    for problem in problems:
        echo(f"Will not fit. {problem}", file=sys.stderr)
    if not problems and not as_values:
        echo("By these estimates, every pool fits.")
    return not problems


def _config_folder(base: BaseSource, given: str | None) -> Path:
    if given and not Path(given).expanduser().exists():
        raise BadParameter(f"{given} is no folder or GGUF file.", param_hint="--base")
    # Without the fleet's token, the hub's client uses the caller's own.
    token = os.environ.get(base.token_env or "", "").strip() or None
    return locate_config(given or base.model, base.revision, token)


def _device_sizes(flags: list[str], config: FleetConfig) -> dict[str, int | None]:
    """Return the memory of each pool's devices, which is None on a CPU."""
    named = [flag if "=" in flag else f"{EVERY_POOL}={flag}" for flag in flags]
    given = _pairs("--device-memory", named, [EVERY_POOL, *(pool.name for pool in config.pools)])
    sizes = {name: _parse_size(text) for name, text in given.items()}
    return {
        pool.name: (usual := HARDWARE[pool.hardware].device_bytes)
        and sizes.get(pool.name, sizes.get(EVERY_POOL, usual))
        for pool in config.pools
    }


def _parse_size(text: str) -> int:
    try:
        if text[-1].isalpha():  # a bare 80 is hardly meant as bytes
            return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        pass
    raise BadParameter(f"Write a size as 79GiB, not {text!r}.", param_hint="--device-memory")


def _pairs(flag: str, texts: list[str], names: Collection[str]) -> dict[str, str]:
    """Parse a flag's values of the form NAME=VALUE."""
    pairs = {name: value for name, _, value in (text.partition("=") for text in texts)}
    for name, value in pairs.items():
        if name not in names or not value:
            known = ", ".join(filter(None, names))
            raise BadParameter(f"Give NAME=VALUE, where NAME is one of: {known}.", param_hint=flag)
    return pairs


def _report(pools: list[Pool], plans: list[PoolPlan]) -> Iterator[str]:
    at_start, at_most = Counter[str](), Counter[str]()
    for pool, plan in zip(pools, plans, strict=True):
        device = HARDWARE[pool.hardware].resource
        place = (
            f"{pool.tensor_parallel} x {device} of {gib(plan.device)}" if plan.device else "CPUs"
        )
        yield f"{pool.name}: {plan.base} on {place}, with the engine {pool.engine}"
        for heading, size, remark in _figures(pool, plan):
            yield f"  {heading:<15}{gib(size):>11}  {remark}".rstrip()
        yield from (f"  {note}" for note in plan.memory.notes)
        yield ""
        if device:
            at_start[device] += pool.replicas * pool.tensor_parallel
            at_most[device] += pool.max_replicas * pool.tensor_parallel
    for device, count in at_start.items():
        yield f"{device}s: {count} at the start, and {at_most[device]} at most."


def _figures(pool: Pool, plan: PoolPlan) -> Iterator[tuple[str, int, str]]:
    memory = plan.memory
    yield "Weights", memory.weights, "on each device, as are the next three" if plan.device else ""
    slots = f"{memory.slots} slot{'s' * (memory.slots > 1)}"
    yield "Adapters", memory.adapters, f"{slots}, up to rank {pool.max_rank}"
    if plan.device:
        yield "Working memory", memory.working, ""
    tokens = f"{plan.kv_tokens:,} tokens, for contexts of {plan.context_length:,}"
    yield "KV cache", memory.kv_cache, tokens
    yield "Host memory", plan.host, "for each replica"
    yield "Disk", plan.disk, "for each replica"
    if plan.download:
        where = "to modelCache" if plan.has_model_cache else "included in the disk"
        yield "Download", plan.download, where
