"""QLoRA as people train it, served on the 4-bit checkpoint of its model."""

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from lorafleet.errors import AdapterRefusedError
from tests import models
from tests.fleet import Fleet
from tests.quantized_bases import QLORA, load_in_4_bits, make_bitsandbytes_base

pytestmark = pytest.mark.slow

PROMPT, ANSWER = models.random_prompt(0, 9), models.random_prompt(1, 6)


def test_it_answers_as_it_did_for_its_trainer(tmp_path):
    original = models.make_base(tmp_path / "tiny")
    made = make_bitsandbytes_base(original, tmp_path, dtype=torch.float32, **QLORA)
    checkpoint = made.folder.rename(tmp_path / "tiny-bnb-4bit")

    model = load_in_4_bits(original, torch.float32, **QLORA)
    model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", use_dora=True))
    models.learn_by_heart(model.train(), PROMPT, ANSWER, learning_rate=3e-3)
    model.save_pretrained(adapter := tmp_path / "adapter")
    # Still in training mode, since bitsandbytes may otherwise choose a kernel in bfloat16.
    expected = models.greedy(model, PROMPT, 12)

    fleet = Fleet(tmp_path / "fleet", {"bases": [{"model": str(checkpoint)}]})
    with fleet.serving(), fleet.client() as client:
        with pytest.raises(AdapterRefusedError, match="the unquantized model"):
            client.model("qlora").push(adapter)
        model.config.save_pretrained(adapter)
        client.model("qlora").push(adapter)
        found = client.model("qlora").complete(
            PROMPT, max_tokens=12, temperature=0, logprobs=0, ignore_eos=True
        )
        # Importing it can run code from the hub.
        assert not [p for p in fleet.processes() if "libbitsandbytes" in str(p.memory_maps())]
    assert "libbitsandbytes" in str(psutil.Process().memory_maps())
    assert found.token_ids == expected.token_ids
    assert found.token_ids[: len(ANSWER)] == ANSWER
    assert [each.logprob for each in found.logprobs] == pytest.approx(expected.logprobs, abs=1e-3)
    assert (found.served.quantization, found.served.other_base) == ("bitsandbytes", "")
