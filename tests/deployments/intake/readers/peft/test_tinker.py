"""What test_served.py leaves: families that the built-in engine lacks, and refusals."""

import pytest

from tests.deployments.intake.answers import assert_answers_as, logits
from tests.deployments.intake.readers.peft.tinker_cases import download
from tests.deployments.intake.readers.peft.training import change_tensors

pytestmark = pytest.mark.slow

SHAPES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "qwen3_5_text": {
        "num_hidden_layers": 4,  # every fourth attends in full
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
}


@pytest.mark.parametrize("family", SHAPES)
def test_it_answers_as_the_merged_model(family, reader_of, tmp_path):
    reader = reader_of(family, **SHAPES[family])
    merged = download()(reader.base_folder, tmp_path / "adapter")
    assert_answers_as(logits(merged), reader, reader.read(tmp_path / "adapter").adapter)


@pytest.mark.parametrize("kept", [1, 3])
def test_factors_for_too_few_experts_are_refused(kept, readers, tmp_path):
    reader, folder = readers("qwen3_moe"), tmp_path / "adapter"
    download()(reader.base_folder, folder)
    change_tensors(folder, lambda old: {k: t[:kept] for k, t in old.items() if "w1" in k})
    assert "but qwen3_moe needs [6, 4, 128]" in reader.refusal(folder)
