"""Finding the adapter among a trainer's files."""

from pathlib import PurePosixPath

import pytest

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.upload import UploadedFiles


def upload_with_adapters_in(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / "adapter_model.bin").touch()
        (root / folder / "adapter_model.safetensors").touch()
        (root / folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return UploadedFiles(root)


@pytest.mark.parametrize(
    ("folders", "chosen"),
    [
        ([".", "checkpoint-9", "ref"], "."),
        (["support", "__MACOSX/support", ".ipynb_checkpoints"], "support"),
        (["checkpoint-9", "checkpoint-100", "checkpoint-20"], "checkpoint-100"),
        (["run/checkpoint-1", "run/checkpoint-2", "run/checkpoint-2/ref"], "run/checkpoint-2"),
    ],
)
def test_which_adapter_is_taken(tmp_path, folders, chosen):
    upload = upload_with_adapters_in(tmp_path, *folders)
    assert upload.find_weights() == PurePosixPath(chosen, "adapter_model.safetensors")
    said = [f"The adapter was taken from the subfolder '{chosen}'."]
    assert upload.warnings == ([] if chosen == "." else said)


@pytest.mark.parametrize(
    "folders",
    [["legal", "support"], ["checkpoint-5", "final"], ["a/checkpoint-1", "b/checkpoint-2"]],
)
def test_a_choice_between_adapters_is_left_to_the_tenant(tmp_path, folders):
    with pytest.raises(AdapterRefusedError, match="2 adapters") as refused:
        upload_with_adapters_in(tmp_path, *folders).find_weights()
    assert str(folders) in str(refused.value)


def test_a_file_by_itself_may_have_any_name(tmp_path):
    for name in ["best", "adapter_config.json", "tokenizer.json", ".DS_Store"]:
        (tmp_path / name).touch()
    assert UploadedFiles(tmp_path).find_weights() == PurePosixPath("best")
    (tmp_path / "optimizer.pt").touch()
    with pytest.raises(AdapterRefusedError, match="No adapter was found"):
        UploadedFiles(tmp_path).find_weights()


def test_taking_a_snapshot_is_said(tmp_path):
    for step in (900, 1000):
        (tmp_path / f"{step:07}_adapters.safetensors").touch()
    upload = UploadedFiles(tmp_path)
    assert upload.find_weights().name == "0001000_adapters.safetensors"
    assert "0001000_adapters.safetensors" in upload.warnings[0]
