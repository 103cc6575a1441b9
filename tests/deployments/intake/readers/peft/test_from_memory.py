"""What the SDK sends from a model in memory converts to the same bytes as `save_pretrained`'s."""

import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lorafleet._in_memory import memory_files
from lorafleet.errors import InvalidRequestError
from tests.deployments.intake.answers import copy_of_base
from tests.deployments.intake.readers.peft.cases import LLAMA
from tests.deployments.intake.readers.peft.expert_cases import QWEN3_MOE
from tests.deployments.intake.readers.peft.training import train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = ["patterns", "DoRA", "all biases", "saved modules", "embedding", "trainable tokens"]
CASES += ["added tokens", "aLoRA", "PiSSA", "BD-LoRA"]


@pytest.fixture
def reader(readers):
    return readers("llama")


@pytest.fixture
def canonical(reader, tmp_path_factory):
    """Returns the canonical file's bytes, of a folder or of what a push from memory sends."""

    def canonical(source, config=None, adapter_name=None, reader=reader):
        scratch = tmp_path_factory.mktemp("canonical")
        if not isinstance(folder := source, Path):
            (folder := scratch / "sent").mkdir()
            for name, file in memory_files(source, config, adapter_name).items():
                (folder / name).write_bytes(b"".join(file.chunks(4096)))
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
