"""LiteRT's LoRA files, against litert-torch's own writer and reader."""

import numpy as np
import pytest
from peft.tuners.lora import LoraLayer

from lorafleet_deployments.intake.export.litert import write_tflite
from tests.deployments.intake.answers import assert_answers_as, logits, pull, tuned
from tests.deployments.intake.readers import producers
from tests.models import PROJECTIONS


@pytest.mark.slow
def test_a_converted_adapter_answers_as_peft(reader_of, produce, tmp_path):
    reader = reader_of("llama")
    model = tuned(reader, tmp_path / "peft", target_modules=PROJECTIONS[:4])
    (folder := tmp_path / "converted").mkdir()
    produce(producers.litert_convert, tmp_path / "peft", 10 / 4, 2, folder / "lora.tflite")
    reading = reader.read(folder)
    assert (reading.format, reading.warnings) == ("LiteRT", ())
    assert_answers_as(logits(model), reader, reading.adapter)

    produce(producers.litert_convert, tmp_path / "peft", 10 / 4, 1, folder / "lora.tflite")
    assert "a model of 1 layers" in reader.refusal(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", ["q_proj", "v_proj"]), ("phi3", ["qkv_proj", "o_proj"])]
)
def test_litert_finds_peft_s_updates_in_a_pulled_file(
    reader_of, produce, tmp_path, family, targets
):
    reader = reader_of(family)
    settings = {"layers_to_transform": [1], "rank_pattern": {targets[0]: 7}}
    model = tuned(reader, tmp_path / "peft", target_modules=targets, **settings)
    folder = pull("litert", reader, reader.read(tmp_path / "peft"), tmp_path / "pulled")
    metadata, ranks, updates = produce(producers.litert_updates, folder / "adapter.tflite")
    assert (metadata, ranks) == ({b"lora_rank": 7}, {7})

    for number, layer in enumerate(model.get_decoder().layers):
        for name, module in layer.self_attn.named_children():
            if name.endswith("_proj"):
                found = np.vstack([updates.pop((number, letter)) for letter in name[:-5]])
                is_adapted = isinstance(module, LoraLayer)
                expected = module.get_delta_weight("default").detach() if is_adapted else 0
                assert found.shape == module.weight.shape
                np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not updates

    again = reader.read(folder)
    assert (len(again.adapter), again.warnings) == (2, ())
    assert_answers_as(logits(model), reader, again.adapter)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["query_w_prime_left_0"], "query_w_prime_left_0"),
        (["lora_atten_q_a_prime_weight_0"] * 2, "one name"),
        (["lora_atten_q_a_prime_weight_0", "lora_atten_q_a_prime_weight_1"], "q_a_prime_weight_0"),
    ],
)
def test_refusals(reader, tmp_path, names, cause):
    tensors = [(name, np.ones((128, 2), "f4")) for name in names]
    write_tflite(tensors, 2048, 2, tmp_path / "lora.tflite")
    assert cause in reader.refusal(tmp_path)
