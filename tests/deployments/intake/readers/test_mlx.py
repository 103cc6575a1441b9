"""MLX-LM's adapters, against MLX-LM's own logits."""

import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from lorafleet_deployments.models.families import FAMILIES
from tests.deployments.intake.answers import PROMPT, assert_answers_as, merged_logits
from tests.deployments.intake.readers import producers
from tests.deployments.intake.readers.samples import MLX_CONFIG, mlx_pair, write_config

MLX_FAMILIES = [name for name, family in FAMILIES.items() if family.mlx]
EMBEDDING = ["model.embed_tokens", "self_attn.q_proj"]
# Bases on which MLX's slight departures from transformers make no difference.
AS_IN_MLX = {
    "gemma": {"hidden_act": "gelu_python"},  # it takes the exact GELU, not the tanh form
    "gemma3_text": {"hidden_size": 64},  # it rounds this size's square root to bfloat16
}


def experts(block):
    return [f"{block}.switch_mlp.{name}_proj" for name in ("gate", "up", "down")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", {}, {"num_layers": 1}),
        ("llama", {}, {"keys": [*EMBEDDING, "lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"keys": EMBEDDING}),
        ("qwen2", {}, {"fine_tune_type": "dora"}),
        ("gemma", {}, {"keys": EMBEDDING}),
        ("mixtral", {}, {"keys": experts("block_sparse_moe")}),
        ("qwen3_moe", {}, {"keys": experts("mlp")[1:]}),
        *((family, {}, {}) for family in MLX_FAMILIES),
    ],
)
def test_an_adapter_answers_as_in_mlx(reader_of, produce, tmp_path, family, shape, settings):
    reader, folder = reader_of(family, **AS_IN_MLX.get(family, {}), **shape), tmp_path / "adapters"
    expected = produce(producers.mlx_tune, reader.base_folder, folder, PROMPT, **settings)
    reading = reader.read(folder)
    assert (reading.format, reading.warnings) == ("MLX", ())
    assert_answers_as(expected, reader, reading.adapter)


@pytest.mark.slow
@pytest.mark.parametrize("family", AS_IN_MLX)
def test_mlx_s_departures_show_without_any_adapter(reader_of, produce, family):
    def error(reader):
        found = produce(producers.mlx_logits, reader.base_folder, PROMPT)
        return np.abs(found - merged_logits(reader, {})).max()

    assert error(reader_of(family)) > 5e-4
    assert error(reader_of(family, **AS_IN_MLX[family])) < 5e-5


@pytest.mark.slow
def test_an_old_release_s_files_answer_alike(reader_of, produce, tmp_path):
    reader = reader_of("llama")
    expected = produce(producers.mlx_tune, reader.base_folder, tmp_path / "new", PROMPT, "dora")
    (old := tmp_path / "old").mkdir()
    shutil.move(tmp_path / "new.npz", old / "adapters.npz")
    parameters = {"rank": 4, "scale": 2.5}
    write_config(old, {"lora_layers": 2, "use_dora": True, "lora_parameters": parameters})
    assert_answers_as(expected, reader, reader.read(old).adapter)


@pytest.mark.parametrize(
    "config",
    [
        {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 3, "alpha": 16}},
        {"lora_layers": 1, "lora_parameters": {"rank": 2, "scale": 3, "alpha": 2}},
        {"lora_parameters": {"scale": 3}},
    ],
)
def test_the_scale_stands_alone_where_alpha_cannot_matter(reader, tmp_path, config):
    save_file(mlx_pair(), tmp_path / "any name")
    write_config(tmp_path, config)
    [update] = reader.read(tmp_path).adapter.values()
    a, b = mlx_pair().values()
    np.testing.assert_allclose(update.b @ update.a, 3 * (a @ b).T, atol=1e-5)


def test_unsloth_gives_each_module_its_own_scale_and_rank(reader, tmp_path):
    usual, other = (f"model.layers.{layer}.self_attn.v_proj" for layer in range(2))
    a, b = mlx_pair().values()
    save_file(
        mlx_pair(usual) | {f"{other}.lora_a": a[:, :1].copy(), f"{other}.lora_b": b[:1]},
        tmp_path / "adapters.safetensors",
    )
    own = {
        "unsloth_mlx_lora_module_ranks": {usual: 2, other: 1},
        "unsloth_mlx_lora_module_scales": {usual: 3.0, other: 7.0},
        "base_model_name_or_path": "acme/another",
    }
    write_config(tmp_path, MLX_CONFIG | own)
    reading = reader.read(tmp_path, accept=["other-base"])
    np.testing.assert_allclose(reading.adapter[usual].b, 3 * b.T)
    np.testing.assert_allclose(reading.adapter[other].b, 7 * b[:1].T)
    assert reading.other_base == "the model 'acme/another'"


NORM = {"model.norm.weight": np.ones(128, "f4")}
ON_EMBEDDING = {
    "model.embed_tokens.lora_a": np.ones((320, 2), "f4"),
    "model.embed_tokens.lora_b": np.ones((2, 128), "f4"),
}
DORA_EMBEDDING = ON_EMBEDDING | {"model.embed_tokens.m": np.ones(320, "f4")}


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (mlx_pair(), None, '{"lora_parameters": {"scale": 20.0}}'),
        (mlx_pair(), {"lora_parameters": {"rank": 2}}, "'lora_parameters.scale' is missing"),
        (mlx_pair(), {"lora_parameters": {"scale": 0}}, "'lora_parameters.scale' holds 0"),
        (mlx_pair(), {"lora_parameters": {"rank": 2, "scale": 3, "alpha": 16}}, "remove alpha"),
        (mlx_pair(), {"lora_parameters": {"scale": True}}, "should be a number"),
        (mlx_pair(), {"lora_parameters": {"rank": 8, "scale": 3}}, "has rank 2"),
        (mlx_pair(), MLX_CONFIG | {"fine_tune_type": "dora"}, "magnitudes are missing"),
        (NORM, MLX_CONFIG | {"fine_tune_type": "full"}, "full fine-tune"),
        (mlx_pair() | NORM, MLX_CONFIG, "model.norm.weight"),
        (dict([mlx_pair().popitem()]), MLX_CONFIG, "v_proj.lora_b"),
        (mlx_pair("model.layers.0.self_attn.q_proj"), MLX_CONFIG, "shape"),
        (DORA_EMBEDDING, MLX_CONFIG, "DoRA on the embedding"),
    ],
)
def test_refusals(reader, tmp_path, tensors, config, cause):
    save_file(tensors, tmp_path / "adapters.safetensors")
    if config:
        write_config(tmp_path, config)
    assert cause in reader.refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("falcon_h1", "not known to equal"), ("gemma3_text", "may or may not have tied")],
)
def test_what_depends_on_the_base(reader, tmp_path, family, cause):
    save_file(ON_EMBEDDING, tmp_path / "adapters.safetensors")
    write_config(tmp_path, MLX_CONFIG)
    base = reader.base.model_copy(update={"model_type": family, "is_tied": True})
    assert cause in replace(reader, base=base).refusal(tmp_path)


def test_an_npz_is_neither_unpickled_nor_expanded_nor_believed(reader, tmp_path):
    file = tmp_path / "adapters.npz"
    write_config(tmp_path, MLX_CONFIG)
    np.savez(file, lora_a=np.array([{}], object))
    assert "not an array of floats" in reader.refusal(tmp_path)

    np.savez_compressed(file, lora_a=np.zeros(2**20, "f4"))
    assert "far more than an adapter" in reader.refusal(tmp_path)

    with zipfile.ZipFile(file, "w") as archive, archive.open("lora_a.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2)}
        np.lib.format.write_array_header_1_0(member, header)
    assert "not an array of floats" in reader.refusal(tmp_path)
