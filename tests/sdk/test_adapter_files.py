import shutil

import pytest

from lorafleet._files import Upload
from lorafleet.adapter_files import select_files
from lorafleet.errors import AdapterRefusedError, InvalidRequestError

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def test_training_leftovers_stay_behind():
    leftovers = ["optimizer.pt", "training_args.bin", "README.md", "model.safetensors"]
    assert select_files([*leftovers, *ADAPTER, "tokenizer.json"]) == [*ADAPTER, "tokenizer.json"]


@pytest.mark.parametrize("folder", ["", "checkpoint-5/"])
def test_what_a_trainer_says_of_its_run_goes_too(folder):
    run = ["config.json", "args.json", "training_args.yaml", "Modelfile"]
    files = [*run, "additional_chat_templates/tool_use.jinja", *(folder + n for n in ADAPTER)]
    assert select_files([*files, "logs/args.json", "trainer_state.json"]) == sorted(files)


def test_verl_keeps_the_tokenizer_in_a_folder_beside_the_adapters():
    text = [f"actor/huggingface/{name}" for name in ("config.json", "tokenizer.json")]
    files = [*text, *(f"actor/lora_adapter/{name}" for name in ADAPTER)]
    assert (
        select_files([*files, "critic/huggingface/config.json", "actor/fsdp_config.json"]) == files
    )


def test_weights_at_the_root_hide_checkpoints():
    assert select_files([*ADAPTER, *(f"checkpoint-5/{name}" for name in ADAPTER)]) == ADAPTER


def test_subfolders_count_when_the_root_has_no_weights():
    paths = [*(f"final/{name}" for name in ADAPTER), "tokenizer.json"]
    assert select_files(paths) == paths


@pytest.mark.parametrize(
    "path", [".git/adapter_config.json", "a/__MACOSX/adapter_model.bin", "._lora.gguf"]
)
def test_hidden_files_never_count(path):
    assert select_files([path]) == []


@pytest.mark.parametrize(
    ("folders", "chosen"),
    [
        (["checkpoint-9", "checkpoint-100", "checkpoint-20"], "checkpoint-100"),
        (["run/epoch_9", "run/epoch_10"], "run/epoch_10"),
        (["checkpoint-2/ref", "checkpoint-2/train", "checkpoint-1/train"], "checkpoint-2/train"),
        (["ref"], "ref"),
        (["pissa_init", "checkpoint-1"], "checkpoint-1"),
        ([".", "checkpoint-1", "pissa_backup", "pissa_converted"], "pissa_converted"),
    ],
)
def test_only_the_folder_that_will_be_used_goes(folders, chosen):
    names = [*ADAPTER, "optimizer.pt", "tokenizer.json"]
    paths = [f"{folder}/{name}" for folder in folders for name in names]
    in_folders = [path for path in select_files(paths) if "/" in path]
    assert in_folders == [f"{chosen}/{name}" for name in [*ADAPTER, "tokenizer.json"]]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("adapters.safetensors", ["0000100_adapters.safetensors"]),
        ("0001000_adapters.safetensors", ["0000900_adapters.safetensors"]),
        ("adapters.npz", []),
        ("adapter_model.pt", ["adapter_model.safetensors", "model.safetensors.index.json"]),
        ("adapter_10.pt", ["adapter_9.pt", "hf_model_0001_0.pt"]),
        ("adapter_model.safetensors", ["adapter_model.bin", "model.Q4.gguf", "copy.zip"]),
    ],
)
def test_one_weights_file_goes_with_its_config(chosen, others):
    files = {chosen, "adapter_config.json"}
    assert set(select_files([*others, *files])) == files


@pytest.mark.parametrize("path", ["a.zip", "a.tar.gz"])
def test_an_archive_goes_alone(path):
    assert select_files([path, "adapter_config.json", "tokenizer.json"]) == [path]


@pytest.mark.parametrize("path", ["lora.gguf", "a.tflite"])
def test_a_converted_file_goes_with_its_tokenizer(path):
    assert select_files([path, "adapter_config.json", "tokenizer.json"]) == [path, "tokenizer.json"]


@pytest.mark.parametrize("index", ["model", "adapter_model"])
def test_shards_go_with_their_index_and_every_tokenizer_file(index):
    shards = [f"adapter_model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    text = ["vocab.json", "merges.txt", "tokenizer_config.json", "chat_template.jinja"]
    files = sorted([*shards, *text, "adapter_config.json", f"{index}.safetensors.index.json"])
    assert select_files([*files, "rng_state.pth"]) == files


def test_a_choice_between_files_is_left_to_the_tenant():
    with pytest.raises(AdapterRefusedError, match=r"\['a.gguf', 'b.gguf'\]. Push the file"):
        select_files(["b.gguf", "a.gguf"])


def header_of(source, hub_token=None):
    return next(Upload("a", source, None, None, hub_token).messages()).header


@pytest.mark.parametrize(
    ("name", "companions"),
    [
        ("best.bin", ["adapter_config.json", "vocab.json"]),
        ("a.gguf", ["vocab.json"]),
        ("a.tar.gz", []),
    ],
)
def test_a_single_file_takes_what_it_needs(folder, name, companions):
    (folder / name).write_text("weights")
    (folder / "vocab.json").write_text("{}")
    assert {file.path for file in header_of(folder / name).files} == {name, *companions}


def test_a_named_adapter_takes_the_template_of_its_run_but_of_no_other_folder(folder):
    folder.with_name("chat_template.jinja").write_text("Hi")
    assert [file.path for file in header_of(folder).files] == ADAPTER
    shutil.copytree(folder, folder.with_name("another"))
    expected = [*(f"adapter/{name}" for name in ADAPTER), "chat_template.jinja"]
    assert [file.path for file in header_of(folder).files] == expected


@pytest.mark.parametrize("tokenizer", ["huggingface/tokenizer.json", "tokenizer.json"])
def test_verls_adapter_takes_the_tokenizer_of_its_checkpoint_or_its_merge(folder, tokenizer):
    folder = folder.rename(folder.with_name("lora_adapter"))
    folder.with_name("huggingface").mkdir()
    (folder.parent / tokenizer).write_text("{}")
    expected = [*(f"lora_adapter/{name}" for name in ADAPTER), tokenizer]
    assert [file.path for file in header_of(folder).files] == expected


@pytest.mark.parametrize(("name", "taken"), [("checkpoint-5", ["config.json"]), ("support", [])])
def test_only_a_checkpoint_takes_the_config_of_the_folder_above(folder, name, taken):
    folder = folder.rename(folder.with_name(name))
    (folder / "vocab.json").write_text("{}")
    shutil.copytree(folder, folder.with_name("another"))
    for other in ("config.json", "tokenizer.json"):
        folder.with_name(other).write_text("{}")
    paths = {file.path.removeprefix(f"{name}/") for file in header_of(folder).files}
    assert paths == {*ADAPTER, "vocab.json", *taken}


@pytest.mark.parametrize("source", [".", "adapter_model.safetensors"])
def test_an_unconverted_pissa_folder_keeps_its_name(folder, source):
    files = header_of(folder.rename(folder.with_name("pissa_init")) / source).files
    assert [file.path for file in files] == [f"pissa_init/{name}" for name in ADAPTER]


@pytest.mark.parametrize("uri", ["hf://owner/repo@v1/sub", "s3://bucket/run", "gs://bucket/run"])
def test_a_remote_source_is_left_to_the_fleet(uri):
    header = header_of(uri, "secret")
    assert (header.uri, header.hub_token, list(header.files)) == (uri, "secret", [])


@pytest.mark.parametrize("scheme", ["https://", "file://", "git+ssh://"])
def test_other_addresses_are_refused(scheme):
    with pytest.raises(InvalidRequestError, match="hf://owner/repo") as refused:
        header_of(f"{scheme}example.invalid/adapter")
    assert scheme in str(refused.value)
