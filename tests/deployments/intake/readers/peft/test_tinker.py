"""What test_served.py leaves: the recent families, and refusals."""

import pytest

from tests.deployments.intake.answers import assert_answers_as, logits
from tests.deployments.intake.readers.peft.tinker_cases import download
from tests.deployments.intake.readers.peft.training import change_tensors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss", "nemotron_h", "qwen3_5", "qwen3_5_moe"])
def test_it_answers_as_the_merged_model(case, recent_reader, tmp_path):
    reader = recent_reader(case)
    merged = download()(reader.base_folder, tmp_path / "adapter")
    assert_answers_as(logits(merged), reader, reader.read(tmp_path / "adapter").adapter)


@pytest.mark.parametrize("kept", [1, 3])
def test_factors_for_too_few_experts_are_refused(kept, readers, tmp_path):
    reader, folder = readers("qwen3_moe"), tmp_path / "adapter"
    download()(reader.base_folder, folder)
    change_tensors(folder, lambda old: {k: t[:kept] for k, t in old.items() if "w1" in k})
    assert "but qwen3_moe needs [6, 4, 128]" in reader.refusal(folder)
