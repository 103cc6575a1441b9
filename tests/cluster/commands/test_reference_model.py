from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from lorafleet_cluster.commands.reference import LogprobSample, ReferenceModel
from tests.deployments.intake.readers.peft.training import (
    change_config,
    change_tensors,
    resize,
    train,
)
from tests.models import VOCAB_SIZE, greedy, load_base, make_base
from tests.published_families import make_published_base

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("size", [VOCAB_SIZE, VOCAB_SIZE + 20])
@pytest.mark.parametrize(
    "options", [{}, {"safe_serialization": False}], ids=["safetensors", "pickle"]
)
def test_it_resizes_the_vocabulary_as_the_trainer_did(tmp_path, size, options):
    base, folder = make_base(tmp_path / "base", vocab_size=VOCAB_SIZE + 16), tmp_path / "adapter"
    model = train(base, folder, resize(size), save=lambda m, f: m.save_pretrained(f, **options))
    expected = greedy(model, [5, size - 1], 1)
    sample = LogprobSample([5, size - 1], expected.token_ids, [dict.fromkeys(expected.token_ids)])
    found = ReferenceModel(base, folder, "").logprobs([sample])
    assert found == pytest.approx(expected.logprobs, abs=1e-5)


def test_it_follows_the_fleet_at_a_near_tie_and_only_there(tmp_path):
    base = make_base(tmp_path / "base")
    model, prompt = train(base, tmp_path / "adapter"), [5, 6, 7]
    scores, (best, second) = model(torch.tensor([prompt])).logits[0, -1].detach().topk(2)
    gap = float(scores[0] - scores[1])
    tipped = [int(second), *greedy(model, [*prompt, int(second)], 3).token_ids]
    found = SimpleNamespace(prompt_token_ids=prompt, token_ids=tipped)
    oracle = ReferenceModel(base, tmp_path / "adapter", "")
    assert oracle.generate(found, {}, None, 4, tie=1.01 * gap) == (tipped, 1)
    expected = [int(best), *greedy(model, [*prompt, int(best)], 3).token_ids]
    assert oracle.generate(found, {}, None, 4, tie=0.99 * gap) == (expected, 0)


def assert_loads_as_pushed(base, folder, model):
    reference = ReferenceModel.of(SimpleNamespace(original=[folder]), base)
    assert reference.loaded_from == "the files as they were pushed"
    expected = greedy(model, [5, 6], 1)
    sample = LogprobSample([5, 6], expected.token_ids, [dict.fromkeys(expected.token_ids)])
    assert reference.logprobs([sample]) == pytest.approx(expected.logprobs, abs=1e-4)


def test_it_loads_the_towers_for_an_adapter_that_was_trained_with_them(tmp_path):
    base = make_published_base(tmp_path / "base", "qwen3_5")
    whole = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (model := get_peft_model(whole, config).eval()).save_pretrained(tmp_path / "adapter")
    assert_loads_as_pushed(base, tmp_path / "adapter", model)


@torch.no_grad()
def test_it_applies_lora_on_a_mamba_layers_out_proj_as_tinker_trains_it(tmp_path):
    base, folder = make_published_base(tmp_path / "base", "nemotron_h"), tmp_path / "adapter"
    train(base, folder, target_modules=["q_proj"], lora_alpha=4)
    path, a, b = "model.layers.0.mixer.out_proj", torch.randn(4, 60), 0.1 * torch.randn(60, 4)
    factors = {f"base_model.model.{path}.lora_{x}.weight": t for x, t in [("A", a), ("B", b)]}
    change_tensors(folder, lambda _: factors)
    change_config(folder, target_modules=[path])
    merged = load_base(base)
    merged.get_submodule(path).weight.add_(b @ a)
    assert_loads_as_pushed(base, folder, merged)
