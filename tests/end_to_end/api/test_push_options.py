"""What a push accepts and sets, from the caller to the version and its replies."""

import shutil

import pytest

import lorafleet

pytestmark = pytest.mark.slow


def test_a_version_keeps_its_other_base_and_its_defaults(client, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    model = client.model("on-awq")
    with pytest.raises(lorafleet.AdapterRefusedError, match="--accept other-base"):
        model.push(folder)

    defaults = lorafleet.Defaults(
        temperature=0,
        max_tokens=3,
        chat_template_kwargs={"b": 1, "a": 2},
        system_prompt="Be brief.",
    )
    version = model.push(folder, accept="other-base", defaults=defaults)
    assert "'awq'" in version.other_base
    assert version.defaults == defaults
    assert model.get().current == version
    answer = model.complete("Hello", ignore_eos=True)
    assert (answer.served.other_base, answer.usage.output_tokens) == (version.other_base, 3)
    model.delete()
