"""Small files for the tiny Llama, with one adapted module, to be damaged."""

import json

import gguf
import numpy as np

MLX_CONFIG = {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 3.0}}
TORCHTUNE_CONFIG = {"r": 2, "lora_alpha": 6}


def factors(outputs=64):
    generator = np.random.default_rng(0)
    return generator.standard_normal((2, 128), "f4"), generator.standard_normal((outputs, 2), "f4")


def gguf_pair(name="blk.0.attn_v", outputs=64):
    a, b = factors(outputs)
    return {f"{name}.weight.lora_a": a, f"{name}.weight.lora_b": b}


def mlx_pair(module="model.layers.0.self_attn.v_proj"):
    a, b = factors()
    return {f"{module}.lora_a": a.T.copy(), f"{module}.lora_b": b.T.copy()}


def torchtune_pair(module="layers.0.attn.v_proj"):
    a, b = factors()
    return {f"{module}.lora_a.weight": a, f"{module}.lora_b.weight": b}


def write_config(folder, config):
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_gguf(path, tensors, settings):
    usual = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    settings = usual | settings
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture"))
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
