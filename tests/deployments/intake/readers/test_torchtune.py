"""torchtune's own files, against the logits of torchtune's own models."""

import numpy as np
import pytest
import torch

from lorafleet_deployments.models.families import FAMILIES
from tests.deployments.intake.answers import PROMPT, assert_answers_as, merged_logits
from tests.deployments.intake.readers import producers
from tests.deployments.intake.readers.samples import TORCHTUNE_CONFIG, torchtune_pair, write_config

TORCHTUNE_FAMILIES = [name for name, family in FAMILIES.items() if family.torchtune]


def save(folder, tensors, config=TORCHTUNE_CONFIG):
    torch.save({key: torch.from_numpy(value) for key, value in tensors.items()}, folder / "a.pt")
    if config:
        write_config(folder, config)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dora"), [*((family, False) for family in TORCHTUNE_FAMILIES), ("llama", True)]
)
def test_an_adapter_answers_as_in_torchtune(reader_of, produce, tmp_path, family, dora):
    reader = reader_of(family)
    folder = tmp_path / "epoch_0"
    expected = produce(producers.torchtune_tune, reader.base_folder, folder, PROMPT, dora)
    reading = reader.read(tmp_path)
    assert reading.format == "torchtune"
    assert_answers_as(expected, reader, reading.adapter)
    assert any("not the published model" in each for each in reading.warnings) == (
        family == "gemma2"
    )


@pytest.mark.slow
def test_torchtune_s_gemma_2_differs_without_any_adapter(reader_of, produce):
    reader = reader_of("gemma2")
    own, mended = produce(producers.torchtune_logits, reader.base_folder, PROMPT)
    expected = merged_logits(reader, {})
    assert np.abs(own - expected).max() > 0.5
    np.testing.assert_allclose(mended, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_faithful"), [("llama", True), ("qwen2", False)])
def test_its_copy_for_peft_is_second_choice_for_a_reason(
    reader_of, produce, tmp_path, family, is_faithful
):
    reader, folder = reader_of(family), tmp_path / "epoch_0"
    expected = produce(producers.torchtune_tune, reader.base_folder, folder, PROMPT)
    (folder / "adapter_model.pt").unlink()
    found = merged_logits(reader, reader.read(folder).adapter)
    assert np.allclose(found, expected, atol=1e-3, rtol=0) == is_faithful


def test_wrappers_in_keys_are_passed_over(reader, tmp_path):
    save(tmp_path, torchtune_pair("layers.1._checkpoint_wrapped_module.attn.v_proj"))
    assert list(reader.read(tmp_path).adapter) == ["model.layers.1.self_attn.v_proj"]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (torchtune_pair(), None, 'adapter_config.json such as {"r": 8, "lora_alpha": 16}'),
        (torchtune_pair(), {"r": 2}, "'lora_alpha' is missing"),
        (torchtune_pair(), {"r": 2, "lora_alpha": True}, "should be a number"),
        (torchtune_pair(), {"r": 2, "lora_alpha": 0}, "'lora_alpha' holds 0"),
        (torchtune_pair(), {"r": 8, "lora_alpha": 16}, "has rank 2"),
        (torchtune_pair("encoder.layers.0.attn.v_proj"), TORCHTUNE_CONFIG, "encoder.layers.0"),
        (torchtune_pair("layers.5.attn.v_proj"), TORCHTUNE_CONFIG, "layers.5"),
        (
            torchtune_pair() | torchtune_pair("_orig_mod.layers.0.attn.v_proj"),
            TORCHTUNE_CONFIG,
            "duplicate",
        ),
    ],
)
def test_refusals(reader, tmp_path, tensors, config, cause):
    assert cause in reader.refusal(save(tmp_path, tensors, config))


@pytest.mark.slow
def test_what_depends_on_the_base(reader_of, tmp_path):
    save(tmp_path, torchtune_pair() | {"layers.0.attn.v_proj.magnitude": np.ones(64, "f4")})
    assert "whose bias it rescales" in reader_of("qwen2").refusal(tmp_path)
    assert "row order is not known" in reader_of("gpt2").refusal(tmp_path)
