"""Prepares the folders from which vLLM loads adapters."""

import json
from pathlib import Path

import numpy as np
import torch

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.checks import checked_updates
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import ModuleUpdate

# Gaudi multiplies every row by every slot's A and then by a mask of zeros, so a huge A would put
# NaN in everybody's rows just by being loaded. Values this small leave that product ample room.
MAX_VALUE_ON_GAUDI = 2.0**16


class AdapterPreparer:
    """Turns canonical files into PEFT folders, and rejects what vLLM would get wrong."""

    def __init__(self, settings: EngineSettings) -> None:
        self._modules = SlotLayout.of(settings).modules
        self._max_rank = settings.max_rank
        self._max_value = torch.finfo(getattr(torch, settings.dtype)).max
        if settings.device == "hpu":
            self._max_value = MAX_VALUE_ON_GAUDI

    def prepare(self, digest: str, file: Path) -> Path:
        """Return a new folder beside the file, whose weights are a link to it. Blocks."""
        adapter = CanonicalAdapter(file)
        if adapter.header.activation_tokens:
            raise AdapterRefusedError("The vLLM engine does not apply activation tokens.")
        if not adapter:
            raise AdapterRefusedError("The adapter changes no module.")
        if adapter.rank > self._max_rank:
            raise AdapterRefusedError(
                f"Its rank is {adapter.rank}, and this pool's max_rank is {self._max_rank}."
            )
        for module, update in checked_updates(adapter, self._modules):
            self._check_update(module, update)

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

    def _check_update(self, module: str, update: ModuleUpdate) -> None:
        """Reject anything but the two factors, and values that would overflow."""
        for part, tensor in vars(update).items():
            if tensor is None:
                continue
            if part not in ("a", "b"):
                raise AdapterRefusedError(f"The vLLM engine does not apply the {part} of {module}.")
            if not float(np.abs(tensor).max()) <= self._max_value:
                raise AdapterRefusedError(
                    f"{module} has values that are not finite, or above this pool's "
                    f"{self._max_value:g}."
                )
