"""Which kernels run on which device."""

import torch

from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels
from lorafleet_deployments.engines.contract import EngineSettings


def start_kernels(settings: EngineSettings) -> AnyKernels:
    """Each is imported only when wanted, since one needs Numba and the other Triton."""
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

        return CudaKernels(getattr(torch, settings.dtype))
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    return CpuKernels(settings.threads)
