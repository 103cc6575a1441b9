"""Logits to compare: of a PEFT fine-tune, and of the canonical form merged into its base."""

import copy
from functools import cache

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from lorafleet_deployments.intake.export import export
from lorafleet_deployments.models.weights import BaseWeights
from tests.models import FAMILY_TARGETS, PROJECTIONS, load_base, random_prompt

PROMPT = random_prompt(seed=0, length=12)


_load_once = cache(load_base)


def copy_of_base(folder):
    """The model of a base that no test changes on disk. Copying is quicker than loading."""
    return copy.deepcopy(_load_once(folder))


def base_model(reader):
    model = copy_of_base(reader.base_folder)
    model.set_attn_implementation("eager")  # the default leaves out Gemma 2's cap on scores
    return model


@torch.no_grad()
def logits(model, prompt=PROMPT):
    return model(input_ids=torch.tensor([prompt])).logits[0].numpy()


@torch.no_grad()
def tuned(reader, folder, vocab_size=None, **settings):
    """Has PEFT save a fine-tune in which everything trainable has moved, and returns it."""
    model = base_model(reader)
    torch.manual_seed(1)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 10, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"}
    config = LoraConfig(**usual | FAMILY_TARGETS.get(reader.base.model_type, {}) | settings)
    model = get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=bool(vocab_size))
    return model


@torch.no_grad()
def merged_logits(reader, adapter):
    """For factors, gains and replacements, which is all that the other formats have."""
    model = base_model(reader)
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    parameters = dict(model.named_parameters())
    for path, update in adapter.items():
        module = reader.base.modules[path]
        weight = parameters.get(path, parameters.get(f"{path}.weight")).detach().numpy()
        if module.kind == "embedding" or module.is_transposed:
            weight = weight.mT
        if update.replacement is not None:
            weight[:] = update.replacement
        if update.gain is not None:
            weight *= update.gain[:, None]
        if update.a is not None:
            weight += update.b @ update.a
    return logits(model)


def assert_answers_as(expected, reader, adapter, tolerance=1e-3):
    np.testing.assert_allclose(merged_logits(reader, adapter), expected, atol=tolerance, rtol=0)
    assert np.abs(merged_logits(reader, {}) - expected).max() > 0.5


def pull(format, reader, reading, folder):
    tokenizer = reader.tokenizer
    if reading.tokenizer:
        tokenizer = folder.with_suffix(".json")
        tokenizer.write_bytes(reading.tokenizer)
    weights = BaseWeights(reader.base, reader.base_folder)
    export(format, reading.adapter, reader.base, weights, tokenizer, folder)
    return folder
