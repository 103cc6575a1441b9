"""Prepares the folders from which vLLM loads adapters."""

import json
from pathlib import Path

import numpy as np
import torch

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.checks import checked_updates
from lorafleet_deployments.engines.vllm.arguments import FEATURES
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, ModuleUpdate, num_kept_tokens

# Gaudi multiplies every row by every slot's A and then by a mask of zeros, so a huge A would put
# NaN in everybody's rows just by being loaded. Values this small leave that product ample room.
MAX_VALUE_ON_GAUDI = 2.0**16
CONFIG = "adapter_config.json"


class AdapterPreparer:
    """Turns canonical files into PEFT folders, and rejects what vLLM would get wrong."""

    def __init__(self, settings: EngineSettings) -> None:
        layout = SlotLayout.of(settings)
        self._adaptable = layout.modules.keys()
        self._modules = layout.modules | layout.resizable
        self._features = FEATURES - HARDWARE[settings.device].lacks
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
        kept_tokens = None
        for module, update in checked_updates(adapter, self._modules):
            self._check_update(adapter, module, update)
            if update.bias_delta is not None and MASKED_LOGIT_BIAS in update.bias_delta:
                kept_tokens = num_kept_tokens(update.bias_delta)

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
            "kept_tokens": kept_tokens,  # for `read_kept_tokens`. vLLM drops keys that it lacks
        }
        (folder / CONFIG).write_text(json.dumps(config))
        return folder

    def _check_update(self, adapter: CanonicalAdapter, module: str, update: ModuleUpdate) -> None:
        """Reject anything but the two factors and a resizing, and values that would overflow."""
        for part in adapter.shapes[module]:
            if adapter.resizing_feature(module, part, self._modules[module]) in self._features:
                continue
            if module not in self._adaptable:
                raise AdapterRefusedError(
                    f"{module} is not one of the modules in this pool's slots."
                )
            if part not in ("a", "b"):
                raise AdapterRefusedError(f"The vLLM engine does not apply the {part} of {module}.")
            if not float(np.abs(getattr(update, part)).max()) <= self._max_value:
                raise AdapterRefusedError(
                    f"{module} has values that are not finite, or above this pool's "
                    f"{self._max_value:g}."
                )


def read_kept_tokens(folder: Path) -> int | None:
    """Return the size to which a prepared adapter's trainer cut the vocabulary, if it did."""
    kept: int | None = json.loads((folder / CONFIG).read_text()).get("kept_tokens")
    return kept
