"""What `helm test` runs: pushes a small adapter to each base, calls it, and deletes it.

It finds the fleet as the SDK does. The API does not tell a base's shapes, so it reads them from
the catalog, at LORAFLEET_REDIS_URL.
"""

import asyncio
import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import lorafleet
from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_store import database
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.records import Base

PROMPT = "Once upon a time"


def main() -> None:
    if not (redis_url := os.environ.get("LORAFLEET_REDIS_URL")):
        raise ConfigurationError("Set LORAFLEET_REDIS_URL to the fleet's Redis.")
    with lorafleet.Client(timeout=1200) as client:  # a pool may have to start
        for base in client.bases():
            plain = _complete(client.model(base.id))  # first, since a base is pinned by its replica
            print(f"{base.id} answered from the pool {plain.served and plain.served.pool}.")
            if all(pool.has_fixed_set for pool in base.pools):
                print(f"{base.id} has only fixed sets, so nothing was pushed.")
            else:
                _check_adapter(client, asyncio.run(_read_base(redis_url, base.id)), plain)


def _check_adapter(client: lorafleet.Client, base: Base, plain: lorafleet.Generation) -> None:
    model = client.model(f"smoke-test-{secrets.token_hex(4)}")
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(base, Path(folder))
        version = model.push(folder, base=base.id)
    try:
        tuned = _complete(model)
    finally:
        model.delete()
    if not tuned.served or tuned.served.digest != version.digest:
        raise LorafleetError(f"{model.name} was pushed to {base.id}, but {tuned.model} answered.")
    if tuned.logprobs == plain.logprobs:
        raise LorafleetError(f"{model.name} changed nothing in the answer of {base.id}.")
    print(f"{model.name} was pushed, answered from the pool {tuned.served.pool}, and was deleted.")


def write_adapter(base: Base, folder: Path) -> None:
    """Write a rank-1 adapter on the first linear layer, which every engine can serve."""
    path = next(path for path, module in base.modules.items() if module.kind == "linear")
    outputs, inputs = base.modules[path].shape
    normal = np.random.default_rng(0).standard_normal
    tensors = {
        f"base_model.model.{path}.lora_A.weight": normal((1, inputs), np.float32) / inputs**0.5,
        f"base_model.model.{path}.lora_B.weight": normal((outputs, 1), np.float32),
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [path]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _complete(model: lorafleet.Model) -> lorafleet.Generation:
    return model.complete(PROMPT, max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)


async def _read_base(redis_url: str, base_id: str) -> Base:
    async with database.open_unchecked(redis_url) as store:
        with database.translate_redis_errors():
            base = await Catalog(store).base(base_id)
    if base is None:
        raise ConfigurationError(f"LORAFLEET_REDIS_URL has no {base_id}. Is it another fleet's?")
    return base


if __name__ == "__main__":
    try:
        main()
    except LorafleetError as error:
        sys.exit(str(error))
