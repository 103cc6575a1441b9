"""Compiles, for an H100, each kernel that some real shapes launch. It prints what came of each."""

import json
import re
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.kernel_checks import fused
from lorafleet_deployments.engines.builtin import cuda_sampler
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionParams,
    LoraWeights,
    NormOp,
    TokenSpan,
)


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_instead(kernel, run, *args, warmup, **kwargs):
    compiled = run(kernel, *args, warmup=True, **kwargs)
    found = {
        "name": compiled.name,
        "machine_code": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "has_tensor_cores": "mma" in compiled.asm["ptx"],
        "narrow_loads": len(re.findall(r"ld\.global\.[bu]16", compiled.asm["ptx"])),
    }
    print(json.dumps(found))


def launch_all(dtype, hidden, heads, kv_heads, size, scoring, is_centred):
    kernels, x = CudaKernels(dtype), torch.zeros(2, hidden, dtype=dtype)
    adapter = kernels.pack_adapter([LoraWeights(torch.zeros(16, hidden), torch.zeros(1024, 16))])
    weight = kernels.pack_weight(torch.zeros(1024, hidden))
    kernels.lora_linear(x, weight, 0, kernels.segment([adapter, adapter]))

    gain = torch.zeros(hidden)
    operation = NormOp(x[:, None], x[:, None], gain, gain if is_centred else None, 0.1, is_centred)
    kernels.compile([operation]).run(range(1), 2, None, None)

    query, key = (torch.zeros(2, count, size, dtype=dtype) for count in (heads, kv_heads))
    with kernels.step([TokenSpan(0, 2, [0])]) as metadata:
        kernels.attend(query, key, key, scoring, kernels.new_kv_cache(2, kv_heads, size), metadata)


def launch_experts(rows):
    kernels = CudaKernels(torch.bfloat16)
    adapter = kernels.pack_adapter([LoraWeights(torch.zeros(8, 2048), torch.zeros(1536, 8))], True)
    routing = kernels.route(torch.zeros(rows, 8).long(), 8, kernels.segment([adapter] * rows))
    x, weights = torch.zeros(rows, 8, 2048), torch.zeros(8, 1536, 2048)
    kernels.expert_linear(x.bfloat16(), kernels.pack_experts(weights), 0, routing)


if __name__ == "__main__":
    device.DEVICE, device.IS_REAL = torch.device("cpu"), False
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = partialmethod(compile_instead, triton.JITFunction.run)
    launch_all(torch.bfloat16, 4096, 32, 8, 128, AttentionParams(0.1), False)  # Llama 3.1 8B
    launch_all(
        torch.bfloat16, 3584, 16, 8, 256, AttentionParams(0.1, 50.0, 4096), False
    )  # Gemma 2 9B
    launch_all(torch.float16, 2560, 32, 32, 80, AttentionParams(0.1), True)  # Phi-2
    fused(32, 128, "silu")(CudaKernels(torch.bfloat16), torch.Tensor.bfloat16)
    launch_experts(1)  # Qwen3-30B-A3B's, with small tiles and with large
    launch_experts(64)
    cuda_sampler.CudaSampler(128_256).sample(torch.zeros(1, 128_256), [None])
