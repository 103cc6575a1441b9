"""Compiles, for an H100, each kernel that some real shapes launch. It prints what came of each."""

import json
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorafleet_deployments.engines.builtin.kernels.cuda import device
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
    }
    print(json.dumps(found))


def launch_all(dtype, hidden, heads, kv_heads, size, scoring, is_centred):
    from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

    kernels, x = CudaKernels(dtype), torch.zeros(2, hidden, dtype=dtype)
    adapter = kernels.pack_adapter([LoraWeights(torch.zeros(16, hidden), torch.zeros(1024, 16))])
    weight = kernels.pack_weight(torch.zeros(1024, hidden))
    kernels.lora_linear(x, weight, 0, kernels.segment([adapter, adapter]))

    gain = torch.zeros(hidden)
    operation = NormOp(x[:, None], x[:, None], gain, gain if is_centred else None, 0.1, is_centred)
    kernels.compile([operation]).run(range(1), 2, None, None)

    query, key = (torch.zeros(2, count, size, dtype=dtype) for count in (heads, kv_heads))
    for spans in ([TokenSpan(0, 2, [0])], [TokenSpan(0, 1, [0]), TokenSpan(0, 1, [1])]):
        with kernels.step(spans) as plan:
            kernels.attend(query, key, key, scoring, kernels.new_kv_cache(2, kv_heads, size), plan)


if __name__ == "__main__":
    device.DEVICE = torch.device("cpu")
    device.GraphPool = object
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = partialmethod(compile_instead, triton.JITFunction.run)
    launch_all(torch.bfloat16, 4096, 32, 8, 128, AttentionParams(0.1), False)  # Llama 3.1 8B
    launch_all(
        torch.bfloat16, 3584, 16, 8, 256, AttentionParams(0.1, 50.0, 4096), False
    )  # Gemma 2 9B
    launch_all(torch.float16, 2560, 32, 32, 80, AttentionParams(0.1), True)  # Phi-2
