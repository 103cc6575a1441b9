"""A vLLM platform that needs only torch, so that tests run the makers' CUDA wheel on a CPU.

It supplies what that wheel lacks compiled code for. The scheduler, prefix cache, LoRA loader,
executors and models stay vLLM's own. It replaces private functions, so it suits one vLLM version.
"""

import os


def register():
    # Not VLLM_TARGET_DEVICE=cpu, which makes vLLM skip platform plugins.
    if os.environ.get("LORAFLEET_VLLM_CPU") == "1":
        return "lorafleet_vllm_cpu.platform.TorchPlatform"
    return None
