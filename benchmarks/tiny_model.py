"""A model so small that the rest of the fleet does most of the work, and many adapters for it."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafleet_deployments.intake.jobs import INTAKE_VERSION
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.database import Database
from lorafleet_store.records import Base, Content, Origin
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.module_update import ModuleUpdate

VOCAB_SIZE, WIDTH, LAYERS, RANK = 256, 128, 2, 8
MODULES = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(LAYERS) for p in "qkvo"]
ADAPTER_BYTES = len(MODULES) * 2 * RANK * WIDTH * 4


def make_model(folder: Path) -> Path:
    shape = {"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config = AutoConfig.for_model("llama", num_hidden_layers=LAYERS, num_attention_heads=4, **shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=alphabet[2])
    wrapped.save_pretrained(folder)
    return folder


async def add_adapter(
    store: Database, blobs: BlobStore, base: Base, tenant: str, name: str, file: Path
) -> None:
    """Store a random adapter as intake would, but faster than a push. `file` is scratch."""
    rng = np.random.default_rng(list(f"{tenant}/{name}".encode()))

    def update() -> ModuleUpdate:
        a, b = (0.02 * rng.standard_normal(s, np.float32) for s in [(RANK, WIDTH), (WIDTH, RANK)])
        return ModuleUpdate(a, b)

    header = canonical.CanonicalHeader(tenant=tenant, base_fingerprint=base.fingerprint)
    canonical.write_canonical(header, ((module, update()) for module in MODULES), file)
    digest, size = digest_of(file), file.stat().st_size  # noqa: ASYNC240
    await BlobLeases(store).reserve(tenant, [digest])
    await blobs.put(tenant_area(tenant), file, digest)
    content = Content(tenant=tenant, base=base.id, digest=digest, size_bytes=size, rank=RANK)
    origin = Origin(files={}, intake_version=INTAKE_VERSION)
    await Versions(store).add(name, StagedVersion(content, origin, {digest: size}), "benchmark")
