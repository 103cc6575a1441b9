"""Whatever happens to a file, reading it gives a sound adapter or a refusal."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.export.litert import write_tflite
from tests.deployments.intake.readers import samples

SEEDED = settings(max_examples=60, derandomize=True, database=None, deadline=None)
# The structure of a file is at its two ends, and the values between matter little.
EDITS = st.lists(st.tuples(st.integers(-400, 400), st.binary(min_size=1, max_size=4)), max_size=3)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=2)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 64, 128]), max_size=3)


def gguf(file, tensors):
    samples.write_gguf(file, tensors, {"adapter.lora.alpha": 4.0})


def mlx(file, tensors):
    save_file(tensors, file)
    samples.write_config(file.parent, samples.MLX_CONFIG)


def npz(file, tensors):
    with file.open("wb") as stream:
        np.savez(stream, **tensors)
    samples.write_config(file.parent, samples.MLX_CONFIG)


def torchtune(file, tensors):
    torch.save({key: torch.from_numpy(value) for key, value in tensors.items()}, file)
    samples.write_config(file.parent, samples.TORCHTUNE_CONFIG)


def litert(file, tensors):
    write_tflite(tensors.items(), 0, 2, file)


TENSORS = {
    gguf: samples.gguf_pair("blk.0.attn_k"),
    mlx: samples.mlx_pair(),
    npz: samples.mlx_pair(),
    torchtune: samples.torchtune_pair("layers.0.attn.k_proj"),
    litert: {
        f"lora_atten_v_{name}_prime_weight_{layer}": factor.T
        for layer in range(2)
        for name, factor in zip("ab", samples.factors(), strict=True)
    },
}


@pytest.fixture(scope="module", params=TENSORS, ids=lambda save: save.__name__)
def sample(request, reader, tmp_path_factory):
    save, file = request.param, tmp_path_factory.mktemp("sample") / "weights"
    save(file, TENSORS[save])
    assert reader.read(file.parent).adapter.rank == 2
    return save, file, file.read_bytes()


def assert_sound_or_refused(reader, folder):
    try:
        adapter = reader.read(folder).adapter
    except AdapterRefusedError as error:
        message = str(error)
    else:
        message = ""
        for path, update in adapter.items():
            assert (len(update.b), update.a.shape[1]) == reader.base.modules[path].shape
            assert np.isfinite(update.a).all()
            assert np.isfinite(update.b).all()
    assert str(folder) not in message


@pytest.mark.slow
@SEEDED
@given(edits=EDITS, kept=st.just(1) | st.floats(0, 1))
def test_changed_bytes(reader, sample, edits, kept):
    _, file, original = sample
    data = bytearray(original)
    for position, new in edits:
        start = position % len(data)
        data[start : start + len(new)] = new
    file.write_bytes(data[: int(kept * len(data))])
    assert_sound_or_refused(reader, file.parent)


@pytest.mark.slow
@settings(SEEDED, max_examples=30)
@given(shape=SHAPES, index=st.integers(0, 1))
def test_changed_shapes(reader, sample, shape, index):
    save, file, _ = sample
    if np.prod(shape) <= 128 * 128:
        save(file, TENSORS[save] | {list(TENSORS[save])[index]: np.ones(shape, "f4")})
        assert_sound_or_refused(reader, file.parent)


@pytest.mark.slow
@pytest.mark.parametrize("save", [mlx, torchtune])
@settings(SEEDED, max_examples=30)
@given(rank=st.just(2) | VALUES, scale=VALUES)
def test_changed_configs(reader, tmp_path_factory, save, rank, scale):
    folder = tmp_path_factory.mktemp("config")
    save(folder / "weights", TENSORS[save])
    config = {"r": rank, "lora_alpha": scale, "lora_parameters": {"rank": rank, "scale": scale}}
    samples.write_config(folder, config)
    assert_sound_or_refused(reader, folder)


@pytest.mark.parametrize("save", [mlx, torchtune])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(reader, tmp_path, save, encoding):
    save(tmp_path / "weights", TENSORS[save])
    [expected] = reader.read(tmp_path).adapter.values()
    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"data": "café"}
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    [found] = reader.read(tmp_path).adapter.values()
    assert np.array_equal(found.b, expected.b)
    file.write_text(json.dumps(config, ensure_ascii=False), "cp1252")
    assert "Save it as UTF-8" in reader.refusal(tmp_path)
