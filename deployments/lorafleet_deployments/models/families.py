"""The table of model families: what the built-in engine and each adapter format know of them.

To support a dense family, add an entry to `FAMILIES`. The tests of the readers take their cases
from the table, and compare each entry with the other program's own answers.

A family needs no entry to be served by vLLM with PEFT adapters. Everything else is refused unless
it is listed, because other programs reorder or rescale weights in ways that no shape shows.
"""

from dataclasses import dataclass, field
from typing import Literal

# The order of a query or key projection's rows. Rotary embeddings turn pairs of a head's channels:
# transformers pairs each channel with the one half a head away, and Meta's code pairs neighbours.
RotaryLayout = Literal["half", "interleaved"]


@dataclass(frozen=True)
class GgufArchitecture:
    """What llama.cpp's converter does to a family's tensors, besides renaming them."""

    name: str  # the file's general.architecture
    rotary: RotaryLayout = "half"
    norm_offset: float = 0.0  # added to the weights of norms


@dataclass(frozen=True)
class ModelFamily:
    """What is known of one of transformers' model types. The defaults claim no support."""

    overflows_float16: bool = False  # in its activations

    gguf: GgufArchitecture | None = None  # set if GGUF adapters are read and written
    torchtune: RotaryLayout | None = None  # set if torchtune's own files are read
    mlx: bool = False  # MLX's layers equal transformers'. Some rescale weights, as Falcon-H1's do
    mlx_may_untie: bool = False  # MLX unties the head if its copy of the base has one

    # How the parts of a fused layer, such as qkv_proj, lie among its rows. None: in no such way.
    fused_rows: Literal["stacked", "alternating"] | None = "stacked"
    module_aliases: dict[str, str] = field(default_factory=dict)  # others' names, to the base's


_GGUF_LLAMA = GgufArchitecture("llama", rotary="interleaved")

# By the model_type in config.json.
FAMILIES = {
    "codegen": ModelFamily(fused_rows=None),
    "cohere": ModelFamily(mlx=True),
    "cohere2": ModelFamily(mlx=True),
    "deepseek_v3": ModelFamily(mlx=True),
    "gemma": ModelFamily(
        gguf=GgufArchitecture("gemma", norm_offset=1.0),
        torchtune="interleaved",
        mlx=True,
    ),
    "gemma2": ModelFamily(
        overflows_float16=True,
        gguf=GgufArchitecture("gemma2", norm_offset=1.0),
        torchtune="interleaved",
        mlx=True,
    ),
    "gemma3": ModelFamily(overflows_float16=True),  # its decoder is gemma3_text
    "gemma3_text": ModelFamily(
        overflows_float16=True,
        gguf=GgufArchitecture("gemma3", norm_offset=1.0),
        mlx=True,
        mlx_may_untie=True,
    ),
    "gemma4_text": ModelFamily(mlx=True, mlx_may_untie=True),
    "glm4": ModelFamily(mlx=True, mlx_may_untie=True),
    "gpt2": ModelFamily(mlx=True),
    "gpt_oss": ModelFamily(
        fused_rows="alternating", module_aliases={"attn": "self_attn", "embedding": "embed_tokens"}
    ),
    "granite": ModelFamily(gguf=GgufArchitecture("granite", rotary="interleaved"), mlx=True),
    "lfm2": ModelFamily(gguf=GgufArchitecture("lfm2"), mlx=True),
    "llama": ModelFamily(gguf=_GGUF_LLAMA, torchtune="interleaved", mlx=True),
    "ministral3": ModelFamily(mlx=True),
    "mistral": ModelFamily(gguf=_GGUF_LLAMA, torchtune="interleaved", mlx=True),
    "mixtral": ModelFamily(gguf=_GGUF_LLAMA, mlx=True),
    # Its experts have no gate, and vLLM renames its embedding.
    "nemotron_h": ModelFamily(
        mlx=True, module_aliases={"w1": "up_proj", "embed_tokens": "embeddings"}
    ),
    "olmo2": ModelFamily(gguf=GgufArchitecture("olmo2"), mlx=True),
    "olmo3": ModelFamily(gguf=GgufArchitecture("olmo2"), mlx=True),
    "olmoe": ModelFamily(mlx=True),
    "phi": ModelFamily(mlx=True, mlx_may_untie=True),
    "phi3": ModelFamily(gguf=GgufArchitecture("phi3"), torchtune="half", mlx=True),
    "qwen2": ModelFamily(gguf=GgufArchitecture("qwen2"), torchtune="half", mlx=True),
    "qwen2_moe": ModelFamily(gguf=GgufArchitecture("qwen2moe"), mlx=True, mlx_may_untie=True),
    "qwen3": ModelFamily(gguf=GgufArchitecture("qwen3"), mlx=True),
    "qwen3_5_moe_text": ModelFamily(mlx=True, mlx_may_untie=True),
    "qwen3_5_text": ModelFamily(mlx=True, mlx_may_untie=True),
    "qwen3_moe": ModelFamily(gguf=GgufArchitecture("qwen3moe"), mlx=True),
    "smollm3": ModelFamily(gguf=GgufArchitecture("smollm3", rotary="interleaved"), mlx=True),
    "stablelm": ModelFamily(mlx=True, mlx_may_untie=True),
}


def get_family(model_type: str) -> ModelFamily:
    """Returns a model type's entry, or the defaults if it has none."""
    return FAMILIES.get(model_type, ModelFamily())
