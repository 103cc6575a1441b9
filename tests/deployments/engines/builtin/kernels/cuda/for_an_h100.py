"""Compiles, for an H100, each kernel that some real shapes launch. It prints what came of each."""

import json
import re
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import computations
from benchmarks.gpu.block_formats import REAL_FORMATS
from lorafleet_deployments.engines.builtin import cuda_sampler
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionParams,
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
        "shared_stores": len(re.findall(r"st\.shared|stmatrix", compiled.asm["ptx"])),
    }
    print(json.dumps(found))


def launch(dtype, computation):
    computation(CudaKernels(dtype), lambda x: x.to(dtype))


if __name__ == "__main__":
    device.DEVICE, device.IS_REAL = torch.device("cpu"), False
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = partialmethod(compile_instead, triton.JITFunction.run)
    bf16, f16, steps, plain = torch.bfloat16, torch.float16, [(2,)], AttentionParams(0.1)

    adapters = [[computations.random_lora(16, 1024, 4096)]]
    for dtype in (bf16, f16):
        launch(dtype, computations.linear_group(4096, [1024], adapters, [0, 0]))
        launch(dtype, computations.norms(4096, is_centred=dtype == f16))
    launch(bf16, computations.fused(32, 128, "silu"))
    launch(bf16, computations.attention((32, 8, 128), plain, steps))  # Llama 3.1 8B
    launch(
        bf16, computations.attention((16, 8, 256), AttentionParams(0.1, 50, 99), steps)
    )  # Gemma 2
    launch(f16, computations.attention((32, 32, 80), plain, steps))  # Phi-2
    launch(bf16, computations.attention((64, 8, 64), plain, steps, has_sinks=True))  # gpt-oss
    launch(bf16, computations.attention((8, 1, 512), plain, steps))  # Gemma 4
    launch(bf16, computations.attention((16, 1, 576, 512), plain, steps))  # DeepSeek's latent
    for rows in (1, 64):  # Qwen3-30B-A3B's experts, with small tiles and with large
        launch(bf16, computations.experts((8, 1536, 2048), 8, [0] * rows))
        launch(bf16, computations.experts((4, 256, 2880), 4, [None] * rows, REAL_FORMATS["MXFP4"]))
    for form in REAL_FORMATS.values():
        launch(bf16, computations.linear_group(4096, [256], [], [None], form))
    for dtype, name in [(bf16, "NF4"), (f16, "Q8_0")]:  # with tiles of each height
        launch(dtype, computations.tied_head(REAL_FORMATS[name], 1024, 4096, rows=1))
    kernels = CudaKernels(bf16)
    table = kernels.quantize(torch.zeros(128, 4096), 4)
    kernels.linear(kernels.embed(torch.arange(2), table), table)
    launch(bf16, computations.convolution(4, 6144, steps))  # Qwen3.5's, and its linear attention
    launch(bf16, computations.recurrence((32, 16, 128, 128), True, steps))
    cuda_sampler.CudaSampler(128_256).sample(torch.zeros(1, 128_256), [None])
