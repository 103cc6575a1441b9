import shutil

import pytest

from lorafleet.errors import AdapterRefusedError, InvalidRequestError
from lorafleet_cluster.commands.inspect import report
from tests import models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("models") / "tiny")


async def findings(source, base):
    return [" ".join(line.split()) for line in await report(str(source), str(base), None)]


async def test_plain_lora_needs_none_of_the_bases_weights(base, tmp_path):
    settings = {"target_modules": ["q_proj"], "rank_pattern": {"layers.1.self_attn.q_proj": 3}}
    models.make_adapter(base, tmp_path / "run" / "checkpoint-5", 1, **settings)
    light = shutil.copytree(base, tmp_path / "tiny", ignore=shutil.ignore_patterns("*.safetensors"))
    assert set(await findings(tmp_path / "run", light)) > {
        "Format PEFT",
        "Module model.layers.*.self_attn.q_proj in 2 layers: rank 3, 8",
        "Warning The adapter was taken from the subfolder 'checkpoint-5'.",
        "Engine builtin can serve it",
        "Engine vllm can serve it, if it runs the base with LoRA",
    }


async def test_the_base_needs_no_name_that_a_pool_could_have(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "模型")
    adapter = models.make_adapter(folder, tmp_path / "adapter", 1)
    assert "Engine builtin can serve it" in await findings(adapter, folder)


async def test_each_engine_says_why_not(tmp_path):
    base = models.make_family_base(tmp_path / "base", "biogpt")
    adapter = models.make_adapter(base, tmp_path / "adapter", 1, use_dora=True)
    *_, builtin, vllm = await findings(shutil.make_archive(adapter, "gztar", adapter), base)
    assert "does not support this 'biogpt' model, which failed its check" in builtin
    assert vllm == "Engine vllm cannot serve it. It does not apply output gains (DoRA)."


async def test_it_names_the_setting_that_a_vllm_pool_needs(base, tmp_path):
    models.make_adapter(base, tmp_path, 1, target_modules=["q_proj", "lm_head"])
    *_, builtin, vllm = await findings(tmp_path, base)
    assert builtin == "Engine builtin can serve it"
    assert vllm.startswith("Engine vllm can serve it with `lora_on: [head]`")


async def test_a_refusal_is_the_pushs_own(base, tmp_path):
    models.make_adapter(base, tmp_path, 1, init_lora_weights="pissa_niter_2")
    with pytest.raises(AdapterRefusedError, match="randomised SVD"):
        await findings(tmp_path, base)


async def test_another_base_is_refused_unless_it_is_accepted(base, tmp_path):
    models.make_adapter(base, tmp_path, 1)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    with pytest.raises(AdapterRefusedError, match="--accept other-base"):
        await findings(tmp_path, base)
    lines = await report(str(tmp_path), str(base), None, ["other-base"])
    assert any(line.startswith("Accepted") and "'awq'" in line for line in lines)


async def test_the_base_is_by_default_the_one_that_the_adapter_names(base, tmp_path):
    adapter = models.make_adapter(base, tmp_path / "adapter", 1)
    assert f"Base      {base}" in await report(str(adapter), None, None)
    with pytest.raises(InvalidRequestError, match="Give --base"):
        await report(shutil.make_archive(adapter, "zip", adapter), None, None)
