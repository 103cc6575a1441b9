"""How each of the other servers is started."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from benchmarks.speed.assets import BASE_ID, FULL, WEIGHTS, Assets, writing_atomically
from benchmarks.speed.server import HOST, Server, ServerRequirements, free_port, running
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.environment import NO_HUB_KERNEL
from lorafleet_deployments.engines.vllm.arguments import environment
from lorafleet_deployments.intake.export import gguf as gguf_adapter
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors import canonical

VLLM_KV_CACHE_BYTES = 2**30
GGUF_ADAPTER = "adapter.gguf"


class LlamaTarget(BenchClient):
    def fields_for(self, adapter: int | None) -> dict[str, Any]:
        """Adapters that the list leaves out get a scale of 0, unless it is empty."""
        chosen = [{"id": adapter or 0, "scale": int(adapter is not None)}] if self.adapters else []
        # One sampler is all that a greedy answer needs, and no prompt comes twice.
        return {"lora": chosen, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}


def llama_cpp(
    assets: Assets,
    needs: ServerRequirements,
    program: Path,
    source: Path,
    flags: Sequence[str],
    dtype: str = "f16",
) -> AbstractContextManager[Server]:
    """Run llama-server. Its weights are in `dtype`, its KV cache float16, its adapters float32."""
    model = gguf_of(assets, program, source, dtype)
    _convert_adapters(assets, needs.adapters, source)
    port = free_port()
    command: list[object] = [program.resolve(), "--model", model, "--host", HOST, "--port", port]
    if files := [f"adapters/{folder.name}/{GGUF_ADAPTER}" for folder in needs.adapters]:
        command += ["--lora", ",".join(files)]  # relative, since one argument must hold them all
    command += ["--lora-init-without-apply", "--threads", needs.threads, "--offline", "--no-webui"]
    command += ["--parallel", needs.concurrency, "--no-kv-unified", "--cache-ram", 0]
    command += ["--ctx-checkpoints", 0]  # no prompt comes twice, so saving states only costs time
    command += ["--load-mode", "none"]  # weights in its own memory are read faster than mapped ones
    command += ["--ctx-size", needs.concurrency * (needs.context_length + 1), *flags]
    target, log_file = _target(port, needs, LlamaTarget), assets.folder / "llama.cpp.log"
    return running(command, {}, target, log_file, cwd=assets.folder)


def gguf_of(assets: Assets, program: Path, source: Path, dtype: str) -> Path:
    """Return the base as llama.cpp converts or quantizes it. Its tools lie beside `program`."""
    if (model := assets.folder / f"{dtype}.gguf").exists():
        return model
    if dtype in ("f16", "bf16"):
        arguments = [assets.model, "--outtype", dtype]
        _convert(assets, source / "convert_hf_to_gguf.py", {model: arguments})
    else:
        wide = gguf_of(assets, program, source, "f16")
        with writing_atomically(model) as partial:
            run_tool(assets, program.with_name("llama-quantize"), wide, partial, dtype)
    return model


def run_tool(assets: Assets, *command: object) -> None:
    """Run one of llama.cpp's programs to its end."""
    with (assets.folder / "conversion.log").open("w") as log:
        if subprocess.run([*map(str, command)], stdout=log, stderr=log).returncode:
            sys.exit(f"{command[0]} failed. Its log is {log.name}.")


def _convert_adapters(assets: Assets, folders: Sequence[Path], source: Path) -> None:
    missing = [folder for folder in folders if not (folder / GGUF_ADAPTER).exists()]
    if get_family(assets.base.model_type).gguf:  # our own writer is much the quicker
        for folder in missing:
            with writing_atomically(folder / GGUF_ADAPTER) as file:
                gguf_adapter.write(canonical.CanonicalAdapter(folder / WEIGHTS), assets.base, file)
    elif missing:
        runs = {folder / GGUF_ADAPTER: [folder, "--base", assets.model] for folder in missing}
        _convert(assets, source / "convert_lora_to_gguf.py", runs)


def _convert(assets: Assets, script: Path, runs: Mapping[Path, Sequence[object]]) -> None:
    """Run one of llama.cpp's converters. `runs` has its arguments for each file to be written."""
    command = [sys.executable, "-m", "benchmarks.speed.llama_converter", str(script)]
    with ExitStack() as stack:
        for file, arguments in runs.items():
            partial = stack.enter_context(writing_atomically(file))
            command.append(json.dumps([*arguments, "--outfile", partial], default=str))
        run_tool(assets, *command)


def vllm(
    assets: Assets,
    needs: ServerRequirements,
    flags: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> AbstractContextManager[Server]:
    """Run vLLM's own server in float32, on the plugin in tests/vllm_cpu."""
    port, count = free_port(), len(needs.adapters)
    command: list[object] = [Path(sys.executable).with_name("vllm"), "serve", assets.model]
    command += ["--host", HOST, "--port", port, "--served-model-name", BASE_ID]
    command += ["--dtype", "float32", "--generation-config", "vllm", "--disable-log-stats"]
    command += ["--max-num-seqs", needs.concurrency, "--max-model-len", needs.context_length]
    command += ["--kv-cache-memory-bytes", VLLM_KV_CACHE_BYTES, "--disable-uvicorn-access-log"]
    command += ["--distributed-executor-backend", "uni", *flags]
    if count:
        command += ["--enable-lora", "--max-lora-rank", FULL.rank, "--max-cpu-loras", count]
        command += ["--max-loras", min(count, needs.concurrency), "--lora-modules"]
        command += [f"{folder.name}={folder}" for folder in needs.adapters]
    settings = EngineSettings(assets.model, "cpu", "float32", None, FULL.rank, 1, needs.threads)
    env = environment(settings) | {"LORAFLEET_VLLM_CPU": "1", "HF_HUB_OFFLINE": "1"}
    return running(
        command, {**env, **(variables or {})}, _target(port, needs), assets.folder / "vllm.log"
    )


def peft(assets: Assets, needs: ServerRequirements) -> AbstractContextManager[Server]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.speed.peft_server", port, assets.model]
    env = {"OMP_NUM_THREADS": str(needs.threads), "HF_HUB_OFFLINE": "1"} | NO_HUB_KERNEL
    log = assets.folder / "peft.log"
    return running([*command, *needs.adapters], env, _target(port, needs), log)


def _target(
    port: int, needs: ServerRequirements, kind: type[BenchClient] = BenchClient
) -> BenchClient:
    return kind(f"http://{HOST}:{port}/v1", BASE_ID, [folder.name for folder in needs.adapters])
