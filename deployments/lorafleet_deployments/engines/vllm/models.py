"""vLLM's GPT-2, Phi-3 and GLM-4, with LoRA on the layers that transformers fuses too.

vLLM can put LoRA on such a layer, but does so only for a model that lists it as packed from itself.
`worker` registers these by name, and not on Gaudi, whose older vLLM never imports this module.
"""

from typing import Any

from vllm.model_executor.models.glm4 import Glm4ForCausalLM
from vllm.model_executor.models.gpt2 import GPT2LMHeadModel
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.transformers import TransformersForCausalLM


class Gpt2(GPT2LMHeadModel, SupportsLoRA):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.packed_modules_mapping = {"c_attn": ["c_attn"]}


class Glm4(Glm4ForCausalLM):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        fused = {"gate_up_proj": ["gate_up_proj"]}
        self.packed_modules_mapping = Glm4ForCausalLM.packed_modules_mapping | fused


class Phi3(TransformersForCausalLM):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.packed_modules_mapping["qkv_proj"] = ["qkv_proj"]
