"""What the engine runs exactly. Anything else is refused at start-up, by name."""

from typing import Any

from deployments.engines.contract import EngineSettings
from lorafleet.errors import ConfigurationError

FAMILIES = ("gemma", "gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe")
# The other kinds change with the longest sequence in a batch, so neighbours would change answers.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
UNSUPPORTED_FIELDS = {
    "quantization_config": "quantized checkpoints",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "bidirectional attention",
    "attn_logit_softcapping": "soft caps",
    "final_logit_softcapping": "soft caps",
}


def check_settings(settings: EngineSettings) -> None:
    if settings.device != "cpu":
        raise _refusal(f"the device {settings.device!r}", "Use 'cpu'.")
    if settings.dtype != "float32":
        raise _refusal(f"the dtype {settings.dtype!r}", "Use 'float32'.")
    if settings.options:
        raise _refusal(f"the options {sorted(settings.options)}", "It takes none.")


def check_architecture(config: Any, context_length: int) -> None:
    for field, feature in UNSUPPORTED_FIELDS.items():
        if getattr(config, field, None):
            raise _refusal(f"{feature} ({field})")
    if config.model_type not in FAMILIES:
        raise _refusal(f"the architecture {config.model_type!r}", f"It runs {', '.join(FAMILIES)}.")
    _check_positions(config, context_length)
    if not getattr(config, "is_causal", True):
        raise _refusal("bidirectional attention (is_causal)")
    window = getattr(config, "sliding_window", None)
    if window is not None and window < context_length:
        raise _refusal(
            f"a sliding window ({window} tokens) shorter than the context ({context_length})",
            f"Set the context length to {window} or less.",
        )


def _check_positions(config: Any, context_length: int) -> None:
    rope = getattr(config, "rope_parameters", None)
    if rope is None:
        what, longest = "learned positions", config.max_position_embeddings
    elif rope["rope_type"] == "longrope":  # it switches to other frequencies at this length
        what, longest = "'longrope' rope scaling", rope["original_max_position_embeddings"]
    elif rope["rope_type"] in ROPE_TYPES:
        return
    else:
        raise _refusal(f"{rope['rope_type']!r} rope scaling")
    if context_length > longest:
        raise _refusal(
            f"{what} past {longest} tokens", f"Set the context length to {longest} or less."
        )


def _refusal(what: str, remedy: str = "Use another engine for this model.") -> ConfigurationError:
    return ConfigurationError(f"The built-in engine does not support {what}. {remedy}")
