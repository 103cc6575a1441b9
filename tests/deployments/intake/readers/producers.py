"""Drives other formats' own programs, in a process of its own that keeps their imports apart."""

import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file, save_file

INSTALLED = Path(__file__).parents[4] / ".tools" / "producers"


def prepare():
    sys.path[:0] = [str(INSTALLED / "llama.cpp" / "gguf-py"), str(INSTALLED / "llama.cpp")]
    sys.path.append(str(INSTALLED))
    torch.set_num_threads(1)


def _without_init(*packages):
    """Their __init__.py would import data loaders and compilers, which are not installed."""
    for name in packages:
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [
            str(INSTALLED.joinpath(*name.split(".")))
        ]


def llama_cpp_convert(script, *arguments):
    from conversion import TextModel, get_model_class
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # Qwen2's own class would add a token that the tiny vocabulary has no row for.
    AutoTokenizer.from_pretrained = PreTrainedTokenizerFast.from_pretrained
    # The converter knows tokenizers by their hash, and expects SentencePiece of some families.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    if script == "convert_hf_to_gguf.py":
        [name] = json.loads(Path(arguments[0], "config.json").read_text())["architectures"]
        get_model_class(name).set_vocab = TextModel._set_vocab_gpt2
    sys.argv = [script, *map(str, arguments)]
    runpy.run_path(str(INSTALLED / "llama.cpp" / script), run_name="__main__")


def _mlx_model(base):
    """From a copy laid out as published models are, which transformers no longer saves."""
    from mlx_lm.utils import load_model

    config = json.loads((base / "config.json").read_text())
    older = {
        "n_ctx": config.get("n_positions"),
        "num_experts": config.get("num_local_experts"),
        **config.get("rope_parameters", {}),
    }
    if config["model_type"] == "olmo3":
        older |= config["rope_parameters"]["full_attention"]
    if config["model_type"].startswith("qwen3_5"):
        older |= {
            "model_type": config["model_type"].removesuffix("_text"),
            "text_config": {**config},
        }
    weights = load_file(base / "model.safetensors")
    if config["model_type"] == "qwen3_5_moe_text":  # its experts are published as stacks
        from transformers import AutoModelForCausalLM

        weights = AutoModelForCausalLM.from_pretrained(base).state_dict()
    with TemporaryDirectory() as name:
        config |= {key: value for key, value in older.items() if value}
        Path(name, "config.json").write_text(json.dumps(config))
        weights = {key.removeprefix("transformer."): value for key, value in weights.items()}
        save_file(weights, Path(name, "model.safetensors"))
        return load_model(Path(name))[0]


def mlx_logits(base, prompt):
    import mlx.core as mx

    return np.array(_mlx_model(base)(mx.array([prompt]))[0])


def mlx_tune(base, folder, prompt, fine_tune_type="lora", num_layers=2, keys=None):
    """Saves as mlx_lm.lora does, and returns the logits of what MLX loads from there."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.lora import CONFIG_DEFAULTS
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
    from mlx_lm.utils import save_config

    parameters = {"rank": 4, "dropout": 0.0, "scale": 2.5} | ({"keys": keys} if keys else {})
    model = _mlx_model(base)
    model.freeze()
    mx.random.seed(0)
    linear_to_lora_layers(model, num_layers, parameters, use_dora=fine_tune_type == "dora")
    trained = tree_map(lambda x: x + 0.05 * mx.random.normal(x.shape), model.trainable_parameters())
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(trained)))
    mx.savez(str(folder.with_suffix(".npz")), **dict(tree_flatten(trained)))
    given = {"fine_tune_type": fine_tune_type, "num_layers": num_layers, "model": str(base)}
    config = CONFIG_DEFAULTS | given | {"lora_parameters": parameters}
    save_config(config, folder / "adapter_config.json")
    return np.array(load_adapters(_mlx_model(base), folder)(mx.array([prompt]))[0])


def _torchtune_model(base, use_dora=False):
    """With LoRA that adds nothing yet. Also returns what its converters need to know."""
    config = json.loads((base / "config.json").read_text())
    family = config["model_type"].replace("llama", "llama2")
    families = ["llama2", "mistral", "gemma", "gemma2", "qwen2", "phi3"]
    _without_init("torchtune", *(f"torchtune.models.{name}" for name in families))
    from torchtune.models import convert_weights

    heads = {
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "dim": config["hidden_size"],
    }
    settings = heads | {
        "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "apply_lora_to_output": True,
        "vocab_size": config["vocab_size"],
        "num_layers": config["num_hidden_layers"],
        "embed_dim": config["hidden_size"],
        "head_dim": config.get("head_dim"),
        "intermediate_dim": config["intermediate_size"],
        "max_seq_len": config["max_position_embeddings"],
        "norm_eps": config["rms_norm_eps"],
        "rope_base": config["rope_parameters"]["rope_theta"],
        "query_pre_attn_scalar": config.get("query_pre_attn_scalar"),
        "lora_rank": 4,
        "lora_alpha": 10,
        "use_dora": use_dora,
    }
    builders = importlib.import_module(f"torchtune.models.{family}._component_builders")
    build = getattr(builders, f"lora_{family}")
    torch.manual_seed(0)
    model = build(**{k: v for k, v in settings.items() if k in inspect.signature(build).parameters})

    convert = convert_weights.hf_to_tune
    if family in ("gemma2", "qwen2", "phi3"):
        own = importlib.import_module(f"torchtune.models.{family}._convert_weights")
        convert = getattr(own, f"{family}_hf_to_tune")
    model.load_state_dict(convert(load_file(base / "model.safetensors"), **heads), strict=False)
    return model.eval(), heads


def _as_published(model):
    """Its Gemma 2 swaps the norms around the MLP, and caps the hidden state, not the logits."""
    if cap := getattr(model.norm, "capping_value", None):
        for layer in model.layers:
            layer.mlp_norm, layer.mlp_scale = layer.mlp_scale, layer.mlp_norm
        model.norm = model.norm.rms_norm
        model.register_forward_hook(lambda _, __, logits: cap * torch.tanh(logits / cap))
    return model


def torchtune_logits(base, prompt):
    """Of the base alone: as torchtune has it, and as it was published."""
    model, _ = _torchtune_model(base)
    with torch.no_grad():
        own = model(torch.tensor([prompt]))[0].numpy()
        return own, _as_published(model)(torch.tensor([prompt]))[0].numpy()


def torchtune_tune(base, folder, prompt, use_dora=False):
    """Saves its own file and its copy for PEFT, as its checkpointer does. Returns the logits."""
    model, heads = _torchtune_model(base, use_dora)
    from torchtune.models import convert_weights
    from torchtune.modules.peft import get_adapter_params

    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "initialize_dora_magnitude"):
                module.initialize_dora_magnitude()
        tensors = {
            key: parameter.add_(0.05 * torch.randn_like(parameter)).detach()
            for key, parameter in get_adapter_params(model).items()
        }
        logits = _as_published(model)(torch.tensor([prompt]))[0].numpy()

    folder.mkdir(parents=True)
    torch.save(tensors, folder / "adapter_model.pt")
    copy = convert_weights.tune_to_peft_adapter_weights(tensors, **heads)
    save_file(copy, folder / "adapter_model.safetensors")
    saved = {"r": 4, "lora_alpha": 10, "target_modules": ["q_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(saved))
    return logits


def _litert_lora():
    from ai_edge_litert import schema_py_generated

    # It takes the same generated schema from TensorFlow, and nothing else.
    stand_ins = ("tensorflow", "tensorflow.lite", "tensorflow.lite.python")
    _without_init("litert_torch", *stand_ins)
    sys.modules["tensorflow.lite.python"].schema_py_generated = schema_py_generated
    try:
        return importlib.import_module("litert_torch.generative.layers.lora")
    finally:
        for name in stand_ins:  # torch would take them for the real one
            del sys.modules[name]


def litert_convert(peft_folder, scale, num_layers, path):
    lora = _litert_lora()
    key = "base_model.model.model.layers.{{}}.self_attn.{}_proj.lora_{}.weight"
    names = lora.LoRATensorNames(*(key.format(p, factor) for p in "qkvo" for factor in "AB"))
    model = ModuleType("config")
    model.num_layers = num_layers
    weights = str(peft_folder / "adapter_model.safetensors")
    path.write_bytes(lora.LoRA.from_safetensors(weights, scale, model, names).to_tflite())


def litert_updates(path):
    """Its declared rank, its ranks, and what each layer's projections add to their weights."""
    lora = _litert_lora()
    [metadata] = lora.schema_fb.ModelT.InitFromPackedBuf(path.read_bytes(), 0).metadata
    weights = {
        (layer, name[0]): weight
        for layer, entry in enumerate(lora.LoRA.from_flatbuffers(path.read_bytes()).adapters)
        for name, weight in vars(entry.attention).items()
    }
    updates = {
        key: lora.apply_lora(torch.eye(len(weight.a_prime)), weight).T.numpy()
        for key, weight in weights.items()
    }
    ranks = {len(weight.b_prime) for weight in weights.values()}
    return {metadata.name: metadata.buffer}, ranks, updates
