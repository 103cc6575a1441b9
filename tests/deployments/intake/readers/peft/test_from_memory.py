"""What the SDK sends from a model in memory converts to the same bytes as `save_pretrained`'s."""

import shutil
import socket
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lorafleet._in_memory import MemoryOptions, read_adapter
from lorafleet.errors import AdapterRefusedError, InvalidRequestError
from tests.deployments.intake.answers import copy_of_base
from tests.deployments.intake.readers.peft.cases import ENDS, LLAMA
from tests.deployments.intake.readers.peft.expert_cases import QWEN3_MOE
from tests.deployments.intake.readers.peft.training import WEIGHTS, resize, train
from tests.models import VOCAB_SIZE, make_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = ["patterns", "DoRA", "all biases", "saved modules", "embedding", "trainable tokens"]
CASES += ["added tokens", "aLoRA", "PiSSA", "BD-LoRA"]


@pytest.fixture
def reader(readers):
    return readers("llama")


@pytest.fixture
def sent(tmp_path_factory):
    """Returns a folder with what a push from memory sends, and the push's options."""

    def sent(source, config=None, adapter_name=None, tokenizer=None):
        folder = tmp_path_factory.mktemp("sent")
        adapter = read_adapter(source, MemoryOptions(config, adapter_name, tokenizer))
        for name, file in adapter.files.items():
            (folder / name).write_bytes(b"".join(file.chunks(4096)))
        return folder, {"from_memory": True, "vocab_size": adapter.unchecked_vocab_size}

    return sent


@pytest.fixture
def canonical(reader, sent, tmp_path_factory):
    """Returns the canonical file's bytes, of a folder or of what a push from memory sends."""

    def canonical(source, config=None, adapter_name=None, reader=reader):
        scratch = tmp_path_factory.mktemp("canonical")
        folder = source if isinstance(source, Path) else sent(source, config, adapter_name)[0]
        reader.read(folder, scratch / "file")
        return (scratch / "file").read_bytes()

    return canonical


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_adapter(reader, canonical, tmp_path, case):
    model = LLAMA[case].make(reader.base_folder, tmp_path / "saved")
    saved = canonical(tmp_path / "saved")
    assert canonical(model) == saved
    assert canonical(get_peft_model_state_dict(model), model.peft_config["default"]) == saved


@pytest.mark.parametrize("case", ["patterns", "embedding", "added tokens"])
@pytest.mark.parametrize("is_cached", [True, False])
def test_the_hub_is_never_asked(reader, sent, tmp_path, monkeypatch, case, is_cached):
    model = LLAMA[case].make(reader.base_folder, tmp_path / "saved")
    model.peft_config["default"].base_model_name_or_path = "acme/tiny"
    if is_cached:
        repository, commit = tmp_path / "models--acme--tiny", "a" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        shutil.copytree(reader.base_folder, repository / "snapshots" / commit)
    looked_up = Mock(side_effect=AssertionError("The hub was asked."))
    monkeypatch.setattr(socket, "getaddrinfo", looked_up)
    monkeypatch.setattr(socket.socket, "connect", looked_up)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")

    folder, options = sent(model, tokenizer=make_tokenizer())
    assert not looked_up.called
    assert model.peft_config["default"].base_model_name_or_path == "acme/tiny"
    assert '"acme/tiny"' in (folder / "adapter_config.json").read_text()
    if case == "added tokens" and not is_cached:
        with pytest.raises(AdapterRefusedError, match="save_embedding_layers=True"):
            reader.read(folder, accept=["other-base"], **options)
    else:
        assert load_file(folder / WEIGHTS).keys() == load_file(tmp_path / "saved" / WEIGHTS).keys()
        reader.read(folder, accept=["other-base"], **options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"before": resize(VOCAB_SIZE + 1), "modules_to_save": ENDS}),
        ("gemma", {"before": resize(VOCAB_SIZE + 1)}),  # which also cuts off its padding
        ("gemma", {"trainable_token_indices": [VOCAB_SIZE]}),  # in its padding
    ],
)
def test_added_tokens_need_their_tokenizer(readers, sent, tmp_path, family, settings):
    reader, tokenizer = readers(family), make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model = train(reader.base_folder, tmp_path, **settings)
    tokenizer.save_pretrained(tmp_path)
    folder, options = sent(model)
    with pytest.raises(AdapterRefusedError, match="tokenizer="):
        reader.read(folder, **options)
    folder, options = sent(model, tokenizer=tokenizer)
    found, saved = reader.read(folder, **options), reader.read(tmp_path)
    assert (found.digest, found.tokenizer) == (saved.digest, saved.tokenizer)
    assert b"<new>" in found.tokenizer


def test_cutting_off_padding_needs_no_tokenizer(readers, sent, tmp_path):
    reader = readers("gemma")
    folder, options = sent(train(reader.base_folder, tmp_path, before=resize(VOCAB_SIZE)))
    assert reader.read(folder, **options).digest == reader.read(tmp_path).digest


def test_lora_on_experts(readers, canonical, tmp_path):
    reader = readers("qwen3_moe")
    model = next(iter(QWEN3_MOE.values())).make(reader.base_folder, tmp_path / "saved")
    assert canonical(model, reader=reader) == canonical(tmp_path / "saved", reader=reader)


def test_bfloat16_in_training_mode(reader, canonical, tmp_path):
    model = train(reader.base_folder, tmp_path / "float32").bfloat16().train()
    model.save_pretrained(tmp_path / "saved")
    assert canonical(model) == canonical(tmp_path / "saved") != canonical(tmp_path / "float32")
    assert model.training
    assert not model.peft_config["default"].inference_mode


def test_one_of_several_adapters(reader, canonical, tmp_path):
    model = train(reader.base_folder, tmp_path / "alone", use_dora=True)
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}
    model.add_adapter("other", LoraConfig(r=2, init_lora_weights=False, **settings))
    model.save_pretrained(tmp_path / "both")
    first, other = canonical(tmp_path / "alone"), canonical(tmp_path / "both/other")
    assert (canonical(model), canonical(model, adapter_name="other")) == (first, other)
    model.set_adapter("other")
    assert (canonical(model), canonical(model, adapter_name="default")) == (other, first)

    with pytest.raises(InvalidRequestError, match=r"no adapter 'third'.*'default', 'other'"):
        canonical(model, adapter_name="third")


def test_several_active_adapters_need_a_choice(reader, canonical, tmp_path):
    model = train(reader.base_folder, tmp_path)
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(InvalidRequestError, match="no single active adapter"):
        canonical(model)


def test_an_adapter_that_transformers_added(reader, canonical, tmp_path):
    model = copy_of_base(reader.base_folder)
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_dora": True}
    for name in ("first", "second"):
        model.add_adapter(LoraConfig(init_lora_weights=False, **settings), name)
    model.save_pretrained(tmp_path / "saved")
    assert canonical(model) == canonical(tmp_path / "saved")


def test_wrappers_change_nothing(reader, canonical, tmp_path, process_group):
    model = train(reader.base_folder, tmp_path / "saved", modules_to_save=["norm"])
    saved, parallel = canonical(tmp_path / "saved"), torch.nn.parallel.DistributedDataParallel
    compiled = partial(torch.compile, backend="eager")
    for wrapped in compiled(model), parallel(model), compiled(parallel(model)):
        assert canonical(wrapped) == saved
    layers = model.base_model.model.model.layers
    layers[0] = compiled(layers[0])
    assert canonical(model) == saved


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_sharded_model_is_refused(reader, canonical, tmp_path, process_group, fsdp):
    model = train(reader.base_folder, tmp_path / "saved")
    if fsdp == 1:
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    else:
        fully_shard(model)
        with pytest.raises(InvalidRequestError, match="is sharded"):
            canonical(model.state_dict(), {})
        gathered = get_peft_model_state_dict(model)
        assert canonical(gathered, model.peft_config["default"]) == canonical(tmp_path / "saved")
    with pytest.raises(InvalidRequestError, match="is sharded"):
        canonical(model)


def test_only_the_adapter_needs_values(reader, canonical, tmp_path):
    model = train(reader.base_folder, tmp_path / "saved")
    model.base_model.model.lm_head.to("meta")  # as when the base is offloaded
    assert canonical(model) == canonical(tmp_path / "saved")
    with pytest.raises(InvalidRequestError, match="is on the meta device"):
        canonical(model.to("meta"))
