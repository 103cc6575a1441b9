"""What a pool's slots cover: the base's linear layers, and the kinds of module in `lora_on`."""

from typing import ClassVar, Self

from lorafleet_deployments.engines.vllm.arguments import check_modules, unsupported_lora
from lorafleet_deployments.models.describe import describe_modules
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.records import LATENT_PROJECTION, VOCABULARY_KINDS, Module, Record

# Of the models with kernels of their own, those whose source shows that none bypasses LoRA.
CALLS_ITS_LAYERS = ("vllm.models.qwen3_5.nvidia.model",)


def has_slots(path: str, module: Module, settings: EngineSettings) -> bool:
    """Return whether a pool applies LoRA on a module.

    vLLM accepts LoRA on the latent projection, and then reads prompts without it.
    """
    return module.kind in ("linear", *settings.lora_on) and not path.endswith(LATENT_PROJECTION)


class SlotLayout(Record):
    """The modules that an adapter may change in a pool, as its trainer saw them."""

    KEY: ClassVar[str] = "lorafleet_slot_layout"  # in the `additional_config` that workers get

    model_type: str
    modules: dict[str, Module]
    resizable: dict[str, Module]  # the embedding and the head, whether or not they take LoRA

    @classmethod
    def of(cls, settings: EngineSettings) -> Self:
        model_type, modules = describe_modules(settings.model)
        check_modules(settings, modules)
        covered = {path: m for path, m in modules.items() if has_slots(path, m, settings)}
        resizable = {path: m for path, m in modules.items() if m.kind in VOCABULARY_KINDS}
        return cls(model_type=model_type, modules=covered, resizable=resizable)

    def paths(self, kind: str) -> list[str]:
        return [path for path, module in self.modules.items() if module.kind == kind]

    def check_model_class(self, model_class: type) -> None:
        """Reject `lora_on` for the models that vLLM writes anew for each maker's devices."""
        kinds = {module.kind for module in self.modules.values()} - {"linear"}
        code = model_class.__module__
        if kinds and code.startswith("vllm.models.") and code not in CALLS_ITS_LAYERS:
            raise unsupported_lora(min(kinds), "its kernels may read weights without their LoRA")
