"""Imported by vLLM's worker processes."""

import torch
from lorafleet_vllm_cpu.worker import TorchWorker


class SecondRankRunsOut(TorchWorker):
    def load_model(self, *args, **kwargs):
        if self.rank == 1:
            raise torch.OutOfMemoryError("Tried to allocate 7 GiB.")
        super().load_model(*args, **kwargs)
