"""Ways to spoil a prepared folder, each of which vLLM mishandles or fails on."""

import json
import shutil

import numpy as np

from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.harness import write_canonical

QUERY = "model.layers.1.self_attn.q_proj"


def edit_config(prepared, **changes):
    file = prepared / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def replace_weights(prepared, module, num_inputs):
    update = ModuleUpdate(np.ones((8, num_inputs), "f4"), np.ones((128, 8), "f4"))
    file = write_canonical({module: update}, prepared.parent)
    file.replace(prepared / "adapter_model.safetensors")


DAMAGE = {
    "missing folder": shutil.rmtree,
    "empty file": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b""),
    "DoRA": lambda folder: edit_config(folder, use_dora=True),
    "rank too high": lambda folder: edit_config(folder, r=64),
    "too wide": lambda folder: replace_weights(folder, QUERY, 129),  # vLLM keeps this one's id
    "unknown layer": lambda folder: replace_weights(folder, QUERY.replace("1", "9"), 128),
}
