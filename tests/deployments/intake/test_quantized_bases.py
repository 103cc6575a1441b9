"""Adapters that were trained on a quantized base: how they are matched to it, and folded."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from lorafleet_deployments.intake.convert import ConversionTarget, convert_adapter
from lorafleet_deployments.models.files import ConfigNeededError
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import PushOptions
from tests.deployments.intake.answers import assert_answers_as, logits, pull, tuned
from tests.models import FAMILY_TARGETS, PROJECTIONS, load_base, make_adapter, make_family_base
from tests.quantized_bases import (
    QLORA,
    load_in_4_bits,
    make_bitsandbytes_base,
    make_mxfp4_base,
    quantize_tensors,
)

pytestmark = pytest.mark.slow

ORIGINAL, CHECKPOINT = "acme/Tiny-Instruct", "unsloth/Tiny-Instruct-bnb-4bit"
SWIFT = {"swift_version": "3.9.0", "template": "default", "quant_method": "bnb", "quant_bits": 4}
FACTORY = {"finetuning_type": "lora", "quantization_bit": 4, "quantization_method": "bnb"}
STATED = {"quant_method": "bitsandbytes", "load_in_4bit": True} | QLORA
SKIPS = "llm_int8_skip_modules"


@pytest.fixture(scope="module")
def in_4_bits(reader, make_reader, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4")
    return make_reader("chat", make_bitsandbytes_base(reader.base_folder, folder, **QLORA).folder)


def other_base(reader, folder, names=(CHECKPOINT,), has_config=True):
    target = ConversionTarget(
        "acme",
        reader.base,
        reader.tokenizer,
        BaseWeights(reader.base, None),
        reader.base_folder / "config.json" if has_config else None,
        names,
        PushOptions(accept=["other-base"]),
    )
    return convert_adapter(folder, target, folder.with_name("canonical")).other_base


def stating(**changes):
    return {"config.json": {"quantization_config": STATED | changes}}


@pytest.mark.parametrize(
    ("name", "files", "difference"),
    [
        (CHECKPOINT, {}, ""),
        (CHECKPOINT.lower(), {}, ""),  # as Unsloth writes it
        ("/workspace/Tiny-Instruct-bnb-4bit", {}, ""),
        (CHECKPOINT, {"args.json": SWIFT | {"bnb_4bit_quant_type": "fp4"}}, ""),  # it had no effect
        (ORIGINAL, {"args.json": SWIFT}, ""),
        (ORIGINAL, {"training_args.yaml": FACTORY}, ""),
        (ORIGINAL, {"training_args.yaml": FACTORY | {"quantization_method": "bitsandbytes"}}, ""),
        ("./tiny-instruct", {"training_args.yaml": FACTORY}, ""),
        (ORIGINAL, stating(bnb_4bit_compute_dtype="float16"), ""),
        (ORIGINAL, stating(**{SKIPS: ["lm_head", "multi_modal_projector", "mlp.gate"]}), ""),
        (ORIGINAL, {}, f"the unquantized model {ORIGINAL!r}"),
        ("./tiny-instruct", {}, "the unquantized model './tiny-instruct'"),
        (ORIGINAL, {"config.json": {"use_cache": False}}, "the unquantized model"),
        (ORIGINAL, {"config.json": {"quantization_config": {"a": 1}}}, "the unquantized model"),
        ("acme/Tiny", {"args.json": SWIFT}, "the model 'acme/Tiny'"),
        ("unsloth/Tiny-Instruct-unsloth-bnb-4bit", {}, "the quantized model"),
        ("other/Tiny-Instruct-bnb-4bit", {}, "the quantized model"),
        (ORIGINAL, {"args.json": SWIFT | {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        (ORIGINAL, {"args.json": SWIFT | {"quant_bits": 8}}, "8 bits, not 4"),
        (ORIGINAL, {"args.json": SWIFT | {"bnb_4bit_quant_type": "fp4"}}, "'fp4', not 'nf4'"),
        (
            ORIGINAL,
            {"training_args.yaml": FACTORY | {"double_quantization": False}},
            "double_quant",
        ),
        (None, {"training_args.yaml": FACTORY | {"quantization_type": ["fp4"]}}, "quant_type"),
        (ORIGINAL, stating(bnb_4bit_use_double_quant=False), "double_quant False, not True"),
        (ORIGINAL, stating(**{SKIPS: []}), "skipped, such as 'lm_head'"),
        (ORIGINAL, stating(**{SKIPS: ["lm_head", "model.layers.1.mlp"]}), "layers.1.mlp.down_proj"),
        (ORIGINAL, stating(**{SKIPS: ["lm_head", ".*_proj"]}), "such as '.*_proj'"),
    ],
)
def test_matching(in_4_bits, saved, name, files, difference):
    saved.set(base_model_name_or_path=name)
    for file, settings in files.items():
        saved.set(file, **settings)
    found = other_base(in_4_bits, saved.folder)
    assert difference in found if difference else found == ""


def test_a_name_that_the_base_is_known_by_does_not_hide_its_quantization(in_4_bits, saved):
    saved.set(base_model_name_or_path=ORIGINAL)
    assert "unquantized" in other_base(in_4_bits, saved.folder, ("/models/base", ORIGINAL))
    assert other_base(in_4_bits, saved.folder, (ORIGINAL,)) == ""  # the checkpoint's own, then
    saved.set("args.json", **SWIFT)
    assert other_base(in_4_bits, saved.folder, ("/models/base", ORIGINAL)) == ""
    with pytest.raises(ConfigNeededError):
        other_base(in_4_bits, saved.folder, has_config=False)


def test_the_refusal_says_how_a_plain_script_shows_its_quantization(reader, in_4_bits, saved):
    served = dataclasses.replace(
        in_4_bits, base=in_4_bits.base.model_copy(update={"id": CHECKPOINT})
    )
    saved.set(base_model_name_or_path=ORIGINAL)
    assert "saving `model.config` beside the adapter" in served.refusal(saved.folder)
    load_in_4_bits(reader.base_folder, **QLORA).config.save_pretrained(saved.folder)
    assert served.read(saved.folder).other_base == ""
    assert "quantization_config" in reader.refusal(saved.folder)


def test_no_setting_shows_how_experts_were_quantized(make_reader, tmp_path):
    plain = make_family_base(tmp_path / "plain", "mixtral")
    served = make_reader("chat", make_bitsandbytes_base(plain, tmp_path, **QLORA).folder)
    folder = make_adapter(plain, tmp_path / "adapter", 0, target_modules=["q_proj"])
    (folder / "args.json").write_text(json.dumps(SWIFT))
    assert "experts may be" in other_base(served, folder, ("acme/plain-bnb-4bit",))


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def pair(request, make_reader, tmp_path_factory):
    """Readers of a float32 model in 4 bits, and of its dequantized twin. Some rows are ragged."""
    folder = tmp_path_factory.mktemp(request.param)
    shape = {"llama": {"intermediate_size": 100}, "gpt2": {"n_inner": 100}}[request.param]
    plain = make_family_base(folder / "plain", request.param, **shape)
    base = make_bitsandbytes_base(plain, folder, dtype=torch.float32, **QLORA)
    return make_reader("chat", base.folder), make_reader("twin", base.dequantized)


def test_dora_that_peft_trained_in_4_bits(pair, tmp_path):
    quantized, twin = pair
    settings = {"target_modules": PROJECTIONS} | FAMILY_TARGETS.get(twin.base.model_type, {})
    config = LoraConfig(r=4, use_dora=True, **settings | {"fan_in_fan_out": False})
    model = get_peft_model(load_base(quantized.base_folder), config)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "dora")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # whose kernel rounds to bfloat16
    expected, reading = logits(model.eval()), quantized.read(tmp_path / "dora")
    assert_answers_as(expected, twin, reading.adapter)

    pulled = pull("peft", quantized, reading, tmp_path / "pulled")
    again = PeftModel.from_pretrained(load_base(twin.base_folder), pulled)
    np.testing.assert_allclose(logits(again), expected, atol=1e-3, rtol=0)


def test_pissa_folds_against_the_dequantized_weights(pair, tmp_path):
    quantized, twin = pair
    expected = logits(tuned(twin, tmp_path, init_lora_weights="pissa"))
    assert_answers_as(expected, twin, quantized.read(tmp_path).adapter)


def test_olora_is_refused_since_peft_quantizes_its_remainder(pair, tmp_path):
    quantized, twin = pair
    tuned(twin, tmp_path, init_lora_weights="olora")
    assert "OLoRA on a bitsandbytes base" in quantized.refusal(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saved_copies_of_dequantized_weights_are_left_out(pair, tmp_path, dtype):
    quantized, twin = pair
    model = tuned(twin, tmp_path)
    tensors = {key: each.to(dtype, copy=True) for key, each in model.state_dict().items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert {
        part for parts in quantized.read(tmp_path).adapter.shapes.values() for part in parts
    } == {"a", "b"}


def test_saved_copies_in_4_bits_are_refused(in_4_bits, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj"])
    model = get_peft_model(load_base(in_4_bits.base_folder), config)
    model.save_pretrained(tmp_path)
    tensors = {key: each.clone() for key, each in model.state_dict().items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert "save_pretrained()" in in_4_bits.refusal(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        make_mxfp4_base,
        lambda folder: quantize_tensors(
            make_family_base(folder / "plain", "mixtral"), folder, r"\.(w\d|gate)\.weight"
        ),
    ],
    ids=["MXFP4", "each expert"],
)
def test_experts_are_read_as_their_dequantized_twins(make_reader, tmp_path, make):
    base = make(tmp_path)
    record = make_reader("chat", base.folder).base
    ours, twins = BaseWeights(record, base.folder), BaseWeights(record, base.dequantized)
    for path in (path for path, module in record.modules.items() if module.kind == "experts"):
        for rows in (slice(None), slice(1, 3)):
            np.testing.assert_array_equal(ours.weight(path, rows), twins.weight(path, rows))


def test_the_weights_of_other_methods_are_not_read(reader, saved):
    base = reader.base.model_copy(update={"quantization": "awq"})
    tuned(reader, saved.folder, use_dora=True)
    refusal = dataclasses.replace(reader, base=base).refusal(saved.folder)
    assert "is quantized (awq)" in refusal
