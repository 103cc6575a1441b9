"""From a canonical file to a folder that vLLM reads, refusing what vLLM would get wrong."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import torch

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.checks import checked_updates
from lorafleet_deployments.models.describe import linear_modules
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.canonical import ModuleUpdate

# Gaudi multiplies every row by every slot's A and then by a mask of zeros, so a huge A would put
# NaN in everybody's rows just by being loaded. Values this small leave that product ample room.
LARGEST_ON_GAUDI = 2.0**16


class AdapterPreparer:
    def __init__(self, settings: EngineSettings) -> None:
        self._modules = linear_modules(settings.model)
        self._max_rank = settings.max_rank
        self._largest = torch.finfo(getattr(torch, settings.dtype)).max
        if settings.device == "hpu":
            self._largest = LARGEST_ON_GAUDI

    def prepare(self, digest: str, file: Path) -> Path:
        adapter = canonical.CanonicalAdapter(file)
        if adapter.header.activation_tokens:
            raise AdapterRefusedError("The vLLM engine does not apply activation tokens.")
        if not adapter:
            raise AdapterRefusedError("The adapter changes no module.")
        if adapter.rank > self._max_rank:
            raise AdapterRefusedError(
                f"Its rank is {adapter.rank}, and this pool's max_rank is {self._max_rank}."
            )
        for module, update in checked_updates(adapter, self._modules):
            self._check(module, update)

        # Absolute, since vLLM takes a relative path that is missing for a repository to download.
        folder = file.resolve().parent / f"vllm-{digest}"
        folder.mkdir(exist_ok=True)
        weights = folder / "adapter_model.safetensors"
        weights.unlink(missing_ok=True)
        weights.symlink_to(file.resolve())
        # vLLM scales every module by lora_alpha / r, and the scale is already in B.
        config = {
            "r": adapter.rank,
            "lora_alpha": adapter.rank,
            "target_modules": [*adapter],
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder

    def _check(self, module: str, update: ModuleUpdate) -> None:
        for part, tensor in vars(update).items():
            if tensor is None:
                continue
            if part not in ("a", "b"):
                raise AdapterRefusedError(f"The vLLM engine does not apply the {part} of {module}.")
            if not float(np.abs(tensor).max()) <= self._largest:
                raise AdapterRefusedError(
                    f"{module} has values that are not finite, or above this pool's "
                    f"{self._largest:g}."
                )


# vLLM loads an adapter between two steps, so every running request waits for it.


class LoadThrottle:
    """Loads go one at a time. After each, decoding gets as long as the load took from it."""

    def __init__(self, is_decoding: Callable[[], bool]) -> None:
        self._is_decoding = is_decoding
        self._lock = asyncio.Lock()
        self._next_turn = 0.0
        self._num_stalls = 0
        self._stalled_s = 0.0
        self._paused_s = 0.0

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        async with self._lock:
            owed = self._next_turn - asyncio.get_running_loop().time()
            if owed > 0 and self._is_decoding():
                await asyncio.sleep(owed)
                self._paused_s += owed
            yield

    def record_load(self, seconds: float) -> None:
        """Call it within a turn, as the load ends."""
        self._next_turn = asyncio.get_running_loop().time() + seconds
        if self._is_decoding():
            self._num_stalls += 1
            self._stalled_s += seconds

    def counters(self) -> dict[str, int]:
        return {
            "load_stalls": self._num_stalls,
            "load_stall_ms": round(1000 * self._stalled_s),
            "load_pause_ms": round(1000 * self._paused_s),
        }
