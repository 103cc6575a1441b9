"""Takes adapters with a resized vocabulary through intake, and has PEFT judge them."""

import torch
from peft import PeftModel

from lorafleet_deployments.intake.convert import ConversionTarget, convert_adapter
from lorafleet_deployments.models.describe import describe_base
from lorafleet_deployments.models.weights import BaseWeights
from tests.deployments.engines.harness import Oracle, load
from tests.models import load_base

KEPT = 200  # so few that the others would often be chosen, were they not masked


async def push(engine, base, folder):
    """Load a folder under its name. The base's last tokens count as its padding."""
    record, tokenizer_json = describe_base("base", base, None, "weights")
    record = record.model_copy(update={"num_tokens": KEPT})
    (tokenizer := folder.with_name("tokenizer.json")).write_bytes(tokenizer_json)
    target = ConversionTarget("tenant", record, tokenizer, BaseWeights(record, base))
    (file := folder.with_name("stored") / "canonical").parent.mkdir()
    adapter = convert_adapter(folder, target, file).adapter
    await load(engine, folder.name, file)
    return adapter.features(record)


def oracle_of(base, folder, size, compared=None):
    """PEFT's model. With `compared`, it has the logits of only the first so many tokens."""

    def load_resized(base, folder, dtype=torch.float32):
        model = load_base(base, dtype)
        model.resize_token_embeddings(size, mean_resizing=False)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :compared])
        return PeftModel.from_pretrained(model, folder).eval()

    return Oracle(base, folder, load_resized)
