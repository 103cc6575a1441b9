"""Names as trainers write them, against the names that an operator gives a base."""

import pytest

from lorafleet_deployments.intake.metadata.base_check import model_mismatch
from lorafleet_deployments.intake.parsed_adapter import ParsedAdapter
from tests.deployments.intake.conftest import BASE

LLAMA, QWEN = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
CACHE = "/root/.cache/huggingface/hub/models--HuggingFaceTB--"


def compare(theirs, model, *known_as, **fields):
    usual = {"id": "chat", "commit": None if model.startswith("/") else COMMIT}
    base, warnings = BASE.model_copy(update=usual | fields), []
    return model_mismatch(
        ParsedAdapter("PEFT", {}, theirs), base, (model, *known_as), warnings
    ), warnings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (None, LLAMA),
        ("", LLAMA),
        ("chat", LLAMA),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", LLAMA),
        ("unsloth/meta-llama-3.1-8b-instruct", LLAMA),
        ("LLM-Research/Meta-Llama-3.1-8B-Instruct", LLAMA),
        ("mlx-community/Meta-Llama-3.1-8B-Instruct-bf16", LLAMA),
        ("unsloth/llama-2-7b-chat", "meta-llama/Llama-2-7b-chat-hf"),
        ("gpt2", "openai-community/gpt2"),
        (f"https://huggingface.co/{LLAMA}/tree/main", LLAMA),
        (f"https://www.modelscope.cn/models/{QWEN}", QWEN),
        ("/mnt/workspace/.cache/modelscope/hub/models/Qwen/Qwen2___5-7B-Instruct", QWEN),
        (f"{CACHE}SmolLM2-135M-Instruct/snapshots/{COMMIT}/", SMOL),
        ("C:\\models\\qwen2.5-7b-instruct\\", QWEN),
        (f"{QWEN}-AWQ", f"{QWEN}-AWQ"),
        ("/models/Qwen2.5-7B-Instruct-AWQ", f"{QWEN}-AWQ"),
    ],
)
def test_the_same_model_passes_quietly(theirs, ours):
    assert compare(theirs, ours) == ([], [])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("HuggingFaceTB/SmolLM2-135M", SMOL),
        (f"{CACHE}SmolLM2-135M/snapshots/{COMMIT}", SMOL),
        ("https://huggingface.co/HuggingFaceTB/SmolLM2-135M", SMOL),
        ("HuggingFaceTB/SmolLM2-135M", f"{CACHE}SmolLM2-135M-Instruct/snapshots/{COMMIT}"),
        ("meta-llama/Meta-Llama-3-8B-Instruct", LLAMA),
        ("/root/.cache/modelscope/hub/Qwen/Qwen2___5-7B", QWEN),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", QWEN),
        ("google/gemma-3-1b-it-qat-q4_0-unquantized", "google/gemma-3-1b-it"),
        ("distilgpt2", "openai-community/gpt2"),
        (QWEN, f"{QWEN}-AWQ"),
    ],
)
def test_another_model(theirs, ours):
    [difference], _ = compare(theirs, ours)
    assert difference.startswith("the model '")


@pytest.mark.parametrize("ours", [LLAMA, "/models/llama"])
@pytest.mark.parametrize(
    "theirs",
    [
        "unsloth/meta-llama-3.1-8b-instruct-bnb-4bit",
        "unsloth/Llama-3.1-8B-Instruct-unsloth-bnb-4bit",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16",
        "nvidia/Llama-3.1-8B-Instruct-NVFP4",
        "mlx-community/Meta-Llama-3.1-8B-Instruct-4bit",
        "/models/Llama-3.1-8B-Instruct-bnb-4bit",
    ],
)
def test_a_quantized_copy(theirs, ours):
    assert compare(theirs, ours) == ([f"the quantized model {theirs!r}"], [])


def test_each_owners_quantization_is_its_own():
    assert compare("other/Qwen2.5-7B-Instruct-AWQ", f"{QWEN}-AWQ", quantization="awq")[0]


@pytest.mark.parametrize(
    "path",
    [
        "/models/SmolLM2-135M",
        "./SmolLM2-135M",
        "../base",
        "~/base",
        "mlx_model",
        "models/smol",
        "sft/checkpoint-500",
        "/runs/qlora-4bit/base",
        "s3://bucket/base",
    ],
)
def test_a_local_path_is_served_with_a_warning(path):
    differences, [warning] = compare(path, SMOL)
    assert differences == []
    assert f"{path!r} as its base, which cannot be compared with chat" in warning


def test_a_folder_is_compared_only_by_the_names_that_it_is_known_by():
    assert compare(QWEN, "/models/base")[0] == []
    assert compare(f"{QWEN}-AWQ", "/models/base", quantization="awq")[0] == []
    assert compare(QWEN, "/models/base", LLAMA, QWEN) == ([], [])
    assert compare(QWEN, "/models/base", LLAMA)[0] == [f"the model {QWEN!r}"]


def test_a_quarter_is_no_quantization():
    assert compare("/data/sft-2025-q3", LLAMA)[0] == []
    assert "quantized" in compare("/data/llama-Q4_K_M", LLAMA)[0][0]
