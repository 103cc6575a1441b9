"""Changes to a base's configuration that make vLLM compute what transformers does.

vLLM has its own code for most families, which reads some settings by other names or rules.
"""

from typing import Any

from lorafleet.errors import ConfigurationError

GPT_OSS_SWIGLU_LIMIT = 7.0


def config_overrides(config: Any, device: str) -> dict[str, Any]:
    """Return vLLM's `hf_overrides` for transformers' configuration of a base."""
    decoder = config.get_text_config()
    overrides = _decoder_overrides(decoder, device)
    return {"text_config": overrides} if overrides and decoder is not config else overrides


def _decoder_overrides(config: Any, device: str) -> dict[str, Any]:
    match config.model_type:
        # vLLM looks one token further back, which Gaudi's older one does not.
        case "cohere2" if config.sliding_window and device != "hpu":
            return {"sliding_window": config.sliding_window - 1}
        case "ministral3":  # or queries beyond the original context would go unscaled
            rope = config.rope_parameters
            length = rope["original_max_position_embeddings"]
            beta = rope["llama_4_scaling_beta"]
            return {"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": length}}
        # transformers takes the rest for granted, so a configuration may leave them out.
        case "deepseek_v3":
            return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        case "lfm2":
            return {"conv_dim": config.hidden_size, "block_dim": config.hidden_size}
        case "gpt_oss":
            _require_published_gpt_oss(config)
            return {"rope_parameters": {"beta_fast": 32, "beta_slow": 1} | config.rope_parameters}
    return {}


def _require_published_gpt_oss(config: Any) -> None:
    """Reject other values of the two settings that vLLM does not read."""
    slides = (kind == "sliding_attention" for kind in config.layer_types)
    alternates = all(is_sliding == (index % 2 == 0) for index, is_sliding in enumerate(slides))
    if not alternates or config.swiglu_limit != GPT_OSS_SWIGLU_LIMIT:
        raise ConfigurationError(
            f"vLLM runs gpt-oss only with a swiglu_limit of {GPT_OSS_SWIGLU_LIMIT:g}, and with "
            "layer_types that alternate from a sliding window. Use the built-in engine."
        )
