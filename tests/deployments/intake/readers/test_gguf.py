"""GGUF: reading what llama.cpp's converter writes, and writing what llama.cpp runs."""

import functools
import struct
import subprocess

import gguf
import numpy as np
import pytest
from transformers.activations import GELUTanh

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.models.families import FAMILIES
from tests.deployments.intake.answers import assert_answers_as, base_model, logits, pull, tuned
from tests.deployments.intake.readers import producers
from tests.deployments.intake.readers.samples import gguf_pair, write_gguf
from tests.models import PROJECTIONS

GGUF_FAMILIES = [name for name, family in FAMILIES.items() if family.gguf]
TEXT = "a quiet idea about our era"
ATTENTION = {"target_modules": PROJECTIONS[:4], "target_parameters": None}
WITH_ENDS = {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]}
# Over six layers, a few GELU inputs round the other way on another CPU, and large weights
# would magnify that.
GENTLER = {"gemma3_text": {"initializer_range": 0.05}}


@pytest.fixture
def convert(produce, tmp_path):
    def convert(reader, folder, outtype="f32"):
        file = tmp_path / "converted" / "any name.gguf"
        file.parent.mkdir()
        options = ["--base", reader.base_folder, "--outfile", file, "--outtype", outtype]
        produce(producers.llama_cpp_convert, "convert_lora_to_gguf.py", folder, *options)
        return file.parent

    return convert


@pytest.fixture(scope="module")
def run_llama_cpp(produce, llama_debug, tmp_path_factory):
    @functools.cache
    def converted(base):
        file = tmp_path_factory.mktemp("gguf") / "base.gguf"
        options = ["--outfile", file, "--outtype", "f32"]
        produce(producers.llama_cpp_convert, "convert_hf_to_gguf.py", base, *options)
        return file

    def run(reader, adapter=None):
        """The tokens that it made of TEXT, and the logits after the last."""
        output = tmp_path_factory.mktemp("logits")
        command = [llama_debug, "-m", converted(reader.base_folder), "-p", TEXT]
        command += ["--lora", adapter] if adapter else []
        command += ["--offline", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        command += ["--save-logits", "--logits-output-dir", output]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=120)
        assert done.returncode == 0, done.stderr[-2000:]
        tokens = np.fromfile(output / "llamacpp-base-tokens.bin", np.int32)
        return tokens.tolist(), np.fromfile(output / "llamacpp-base.bin", np.float32)

    return run


def as_in_llama_cpp(model):
    """On a CPU, it looks GELU up in a table of float16 values."""
    for module in model.modules():
        if isinstance(module, GELUTanh):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, __, output: output.half().float())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_converted_adapter_answers_as_peft(reader_of, convert, tmp_path, family):
    reader = reader_of(family)
    # The converter does not take PEFT's LoRA on stacked experts.
    settings = ATTENTION if "moe" in family or family == "mixtral" else {}
    model = tuned(reader, tmp_path / "peft", **settings)
    reading = reader.read(convert(reader, tmp_path / "peft"))
    assert reading.format == "GGUF"
    assert_answers_as(logits(model), reader, reading.adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outtype", "error"), [("f32", 1e-6), ("f16", 1e-3), ("bf16", 5e-3), ("q8_0", 1e-2)]
)
def test_every_type_with_the_ends_and_mixed_ranks(reader_of, convert, tmp_path, outtype, error):
    reader = reader_of("llama")
    tuned(reader, tmp_path / "peft", r=32, rank_pattern={"k_proj": 64}, **WITH_ENDS)
    folder = convert(reader, tmp_path / "peft", outtype)
    [file] = folder.iterdir()
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} >= {
        outtype.upper()
    }
    found, expected = reader.read(folder).adapter, reader.read(tmp_path / "peft").adapter
    assert found.shapes == expected.shapes
    for path, update in expected.items():
        for ours, theirs in [(found[path].a, update.a), (found[path].b, update.b)]:
            assert np.linalg.norm(ours - theirs) < error * np.linalg.norm(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_saved_norms_are_applied(reader_of, convert, tmp_path, family):
    reader = reader_of(family)
    norms = ["input_layernorm", "post_attention_layernorm", "model.norm"]
    model = tuned(reader, tmp_path / "peft", modules_to_save=norms)
    reading = reader.read(convert(reader, tmp_path / "peft"))
    assert_answers_as(logits(model), reader, reading.adapter)
    assert any("llama.cpp skips them" in warning for warning in reading.warnings)


@pytest.mark.slow
def test_activation_tokens_go_both_ways(reader_of, convert, tmp_path):
    reader = reader_of("llama")
    tuned(reader, tmp_path / "peft", alora_invocation_tokens=[7, 300])
    folder = convert(reader, tmp_path / "peft")
    reading = reader.read(folder)
    assert reading.adapter.header.activation_tokens == (7, 300)
    ours, theirs = (
        gguf.GGUFReader(next(each.iterdir())).fields["adapter.alora.invocation_tokens"]
        for each in (pull("gguf", reader, reading, tmp_path / "pulled"), folder)
    )
    assert (ours.types, ours.contents()) == (theirs.types, theirs.contents())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", WITH_ENDS | {"rank_pattern": {"k_proj": 7}, "use_rslora": True}),
        ("mixtral", {"target_parameters": ["gate.weight"]}),
        ("qwen2_moe", {"target_modules": [*PROJECTIONS, "shared_expert_gate"]}),
        *((family, {}) for family in GGUF_FAMILIES),
    ],
)
def test_llama_cpp_answers_as_peft_with_a_pulled_adapter(
    reader_of, run_llama_cpp, tmp_path, family, settings
):
    reader = reader_of(family, **GENTLER.get(family, {}))
    model = tuned(reader, tmp_path / "peft", **settings)
    folder = pull("gguf", reader, reader.read(tmp_path / "peft"), tmp_path / "pulled")
    tokens, found = run_llama_cpp(reader, folder / "adapter.gguf")
    assert_answers_as(logits(model), reader, reader.read(folder).adapter)
    np.testing.assert_allclose(found, logits(as_in_llama_cpp(model), tokens)[-1], atol=1e-3, rtol=0)
    assert np.abs(found - logits(base_model(reader), tokens)[-1]).max() > 0.5


@pytest.mark.slow
def test_llama_cpp_s_gemma_differs_by_its_gelu_without_any_adapter(reader_of, run_llama_cpp):
    reader = reader_of("gemma")
    tokens, found = run_llama_cpp(reader)
    assert np.abs(found - logits(base_model(reader), tokens)[-1]).max() > 1e-3
    expected = logits(as_in_llama_cpp(base_model(reader)), tokens)[-1]
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (0.0, 1), (6.0, 3), (-1.0, -0.5)])
def test_the_scale_is_alpha_over_rank_or_else_one(reader, tmp_path, alpha, scale):
    tensors = gguf_pair()
    write_gguf(tmp_path / "a.gguf", tensors, {"adapter.lora.alpha": alpha})
    [update] = reader.read(tmp_path).adapter.values()
    a, b = tensors.values()
    np.testing.assert_allclose(update.b @ update.a, scale * b @ a, atol=1e-5)


def test_settings_that_change_nothing_are_let_through(reader, tmp_path):
    settings = {"adapter.lora.new": False, "adapter.lora.prompt_prefix": "Query: "}
    write_gguf(tmp_path / "a.gguf", gguf_pair(), settings | {"adapter.lora.task_name": "search"})
    [warning] = reader.read(tmp_path).warnings
    assert "'Query: '" in warning


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        (gguf_pair(), {"general.type": "model"}, "not a LoRA adapter"),
        (gguf_pair(), {"general.architecture": "qwen2"}, "architecture 'qwen2'"),
        (gguf_pair(), {"adapter.lora.use_rslora": True}, "adapter.lora.use_rslora"),
        (gguf_pair(), {"general.base_model.0.repo_url": "https://hf.co/a/b"}, "the model 'a/b'"),
        (gguf_pair(), {"adapter.lora.alpha": float("nan")}, "adapter.lora.alpha"),
        (gguf_pair(), {"adapter.alora.invocation_tokens": [5, 9999]}, "9999"),
        (gguf_pair("blk.2.attn_v"), {}, "blk.2.attn_v.weight.lora_a"),
        (gguf_pair("blk.0.attn_q", outputs=63), {}, "shape"),
        (dict([gguf_pair().popitem()]), {}, "blk.0.attn_v.weight.lora_b"),
        (gguf_pair() | {"blk.0.attn_v.bias": np.ones(64, "f4")}, {}, "blk.0.attn_v.bias"),
        ({key: value * np.nan for key, value in gguf_pair().items()}, {}, "NaN"),
        ({key: value.astype("i4") for key, value in gguf_pair().items()}, {}, "type I32"),
        ({}, {}, "no LoRA tensors"),
    ],
)
def test_refusals(reader, tmp_path, tensors, settings, cause):
    write_gguf(tmp_path / "a.gguf", tensors, settings)
    assert cause in reader.refusal(tmp_path)


@pytest.mark.slow
def test_a_model_s_header_is_not_read_to_its_end(reader, tmp_path):
    write_gguf(tmp_path / "a.gguf", gguf_pair(), {"tokenizer.ggml.scores": [0.5] * 70_000})
    assert "whole model" in reader.refusal(tmp_path)


def test_a_list_that_runs_past_the_end_of_the_file_is_refused(reader, tmp_path):
    header = struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 0, 2**62)
    (tmp_path / "a.gguf").write_bytes(header)
    assert "truncated" in reader.refusal(tmp_path)


@pytest.mark.slow
def test_an_unstudied_architecture_is_refused_both_ways(reader_of, tmp_path):
    reader = reader_of("gpt2")
    write_gguf(tmp_path / "a.gguf", gguf_pair(), {"general.architecture": "gpt2"})
    assert "row order is not known" in reader.refusal(tmp_path)
    tuned(reader, tmp_path / "peft")
    with pytest.raises(InvalidRequestError, match="row order is not known"):
        pull("gguf", reader, reader.read(tmp_path / "peft"), tmp_path / "pulled")
