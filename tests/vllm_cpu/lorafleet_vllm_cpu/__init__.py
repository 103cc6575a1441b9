"""A vLLM platform that needs only torch, so that tests run the makers' CUDA wheel on a CPU.

It supplies what that wheel lacks compiled code for. The scheduler, prefix cache, LoRA loader,
executors and models stay vLLM's own. It replaces private functions, so it suits one vLLM version.
"""

import os
import sys

# vLLM imports these if they are there, which takes a fifth of its start. A CPU needs neither.
UNUSED_PACKAGES = ("b12x", "ml_dtypes")


def register():
    # Not VLLM_TARGET_DEVICE=cpu, which makes vLLM skip platform plugins.
    if os.environ.get("LORAFLEET_VLLM_CPU") == "1":
        for name in UNUSED_PACKAGES:
            sys.modules.setdefault(name, None)
        return "lorafleet_vllm_cpu.platform.TorchPlatform"
    return None
