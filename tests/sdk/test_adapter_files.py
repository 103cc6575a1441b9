import pytest

from lorafleet.adapter_files import wanted

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def test_training_leftovers_stay_behind():
    leftovers = ["optimizer.pt", "training_args.bin", "README.md", "model.safetensors"]
    assert wanted([*leftovers, *ADAPTER, "tokenizer.json"]) == [*ADAPTER, "tokenizer.json"]


def test_weights_at_the_root_hide_checkpoints():
    assert wanted([*ADAPTER, *(f"checkpoint-5/{name}" for name in ADAPTER)]) == ADAPTER


def test_subfolders_count_when_the_root_has_no_weights():
    paths = [*(f"final/{name}" for name in ADAPTER), "tokenizer.json"]
    assert wanted(paths) == paths


@pytest.mark.parametrize(
    "path", [".git/adapter_config.json", "a/__MACOSX/adapter_model.bin", "._lora.gguf"]
)
def test_hidden_files_never_count(path):
    assert wanted([path]) == []


@pytest.mark.parametrize("path", ["lora.gguf", "a.tflite", "adapters.npz", "adapters.safetensors"])
def test_other_formats_go_along_to_be_named(path):
    assert wanted([path]) == [path]
