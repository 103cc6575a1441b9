"""`lorafleet plan`, on models that are nothing but their config.json."""

import json

import pytest
import yaml
from huggingface_hub import constants

from tests.docs.pages import ROOT
from tests.hub import point_clients_at, serve_hub
from tests.shapes import HUB_NAMES, save_shape

GIB = 2**30
GPU = {"hardware": "cuda"}


@pytest.fixture
def write(tmp_path):
    def write(name, *pools, **values):
        """Write a fleet of one base, or with any `values`, the chart's values."""
        folder = save_shape(tmp_path / name, name)
        fleet = {"bases": [{"model": str(folder), "pools": list(pools)}]}
        (file := tmp_path / "fleet.yaml").write_text(
            yaml.safe_dump({"fleet": fleet, **values} if values else fleet)
        )
        return file

    return write


def test_it_prints_each_pool_and_counts_the_devices(cli, write):
    pools = [
        GPU | {"name": "split", "tensor_parallel": 2, "slots": 32, "max_replicas": 3},
        GPU | {"name": "sleeping", "engine": "builtin", "min_replicas": 0, "host_cache": "16GiB"},
    ]
    said = " ".join(cli("plan", "--config", write("llama-8b", *pools)).split())
    split, sleeping = said.split("sleeping: ")
    assert "split: llama-8b on 2 x GPU of 79.0 GiB, with the engine vllm Weights 7.5 GiB" in split
    assert "Adapters 6.8 GiB 32 slots, up to rank 64" in split
    assert "Weights 15.0 GiB" in sleeping
    assert "Adapters 8.0 GiB" in sleeping
    assert said.endswith(
        "GPUs: 3 at the start, and 7 at most. By these estimates, every pool fits."
    )


@pytest.mark.parametrize("engine", ["vllm", "builtin"])
def test_the_parts_add_up_to_the_device(cli, write, engine):
    file = write("llama-8b", *(GPU | {"name": name, "engine": engine} for name in "ab"))
    flags = ["--device-memory", "b=139GiB", "--device-memory", "60GB", "--json"]
    pools = json.loads(cli("plan", "--config", file, *flags))["pools"]
    parts = ("weights", "adapters", "working", "kv_cache")
    totals = [sum(pool["memory"][part] for part in parts) for pool in pools]
    assert totals == pytest.approx([60e9, 139 * GIB], abs=1)
    assert pools[0]["kv_tokens"] == pools[0]["memory"]["kv_cache"] // (2 * 2 * 32 * 8 * 128)


@pytest.mark.parametrize(
    ("name", "pool", "problem"),
    [
        ("llama-70b", GPU, "Raise tensor_parallel"),
        ("llama-70b", GPU | {"engine": "builtin"}, "Raise tensor_parallel"),
        ("llama-70b", GPU | {"tensor_parallel": 2}, "Lower context_length"),
        ("llama-8b", GPU | {"tensor_parallel": 3}, "Use one of: 1, 2, 4, 8, 16, 32."),
        ("llama-8b", GPU | {"kv_cache": "1GiB"}, "131,072 tokens takes 16.0 GiB"),
        ("llama-8b", GPU | {"engine": "builtin", "kv_cache": "60GiB"}, "Lower context_length, kv"),
        ("qwen3-30b-a3b", GPU | {"lora_on": ["experts"], "slots": 8}, "slots or max_rank"),
        ("llama-135m", {"kv_cache": "100MB"}, "Raise kv_cache"),
        ("gemma3_text", GPU | {"lora_on": ["head"]}, "Remove head from lora_on"),
        ("llama4_text", {}, "does not support layers of the type 'chunked_attention'"),
        ("gpt_neox_japanese", {}, "The built-in engine does not support"),
    ],
)
def test_it_says_what_will_not_fit(cli, write, name, pool, problem):
    said = cli("plan", "--config", write(name, pool | {"name": "main"}), status=1)
    assert problem in said.partition("Will not fit. main: ")[2]


NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
UNSLOTHS = NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}


@pytest.mark.parametrize(
    ("name", "stated", "in_4_bits", "in_16_bits"),
    [
        ("llama-8b", NF4, 6.979e9, 1.051e9),
        ("llama-8b", UNSLOTHS, 6.803e9, 1.227e9),
        ("gpt_oss", {"quant_method": "mxfp4"}, 114.66e9, 2.127e9),
    ],
)
def test_a_quantized_checkpoint_counts_at_its_size(cli, write, name, stated, in_4_bits, in_16_bits):
    file = write(name, GPU | {"name": "main", "engine": "builtin", "context_length": 4096})
    save_shape(file.with_name(name), name, quantization_config=stated)
    (pool,) = json.loads(cli("plan", "--config", file, "--json"))["pools"]
    assert pool["memory"]["weights"] == pytest.approx(
        in_4_bits * 4.5 / 8 + in_16_bits * 2, rel=1e-3
    )


@pytest.mark.parametrize(("quantization", "bits"), [("int8", 8.3), ("int4", 4.3)])
def test_so_does_a_pool_that_quantizes_at_load(cli, write, quantization, bits):
    file = write("llama-8b", {"name": "main", "quantization": quantization})
    (pool,) = json.loads(cli("plan", "--config", file, "--json"))["pools"]
    expected = (6.979e9 * bits + 1.051e9 * 8.3) / 8
    assert pool["memory"]["weights"] == pytest.approx(expected, rel=1e-3)
    assert pool["memory"]["checkpoint"] == pytest.approx(16.06e9, rel=1e-3)


def test_the_values_that_it_prints_mend_a_pod_that_is_too_small(cli, write):
    pool = {"name": "main", "context_length": 2048}
    file = write("llama-8b", pool, modelCache={"size": ""})
    assert "needs 35.9 GiB of memory, and has 8.0 GiB" in cli("plan", "--config", file, status=1)
    values = yaml.safe_load(cli("plan", "--config", file, "--values"))
    assert "every pool fits" in cli("plan", "--config", write("llama-8b", pool, **values))


def test_a_download_counts_where_it_goes(cli, tmp_path):
    def plan(status, **values):
        pool = GPU | {"name": "a", "tensor_parallel": 2, "engine_options": {"quantization": "fp8"}}
        fleet = {"bases": [{"model": "acme/large", "pools": [pool]}]}
        (file := tmp_path / "values.yaml").write_text(yaml.safe_dump({"fleet": fleet, **values}))
        return cli("plan", "--config", file, "--base", f"acme/large={tmp_path}", status=status)

    save_shape(tmp_path, "llama-70b")
    assert "needs 164.6 GiB of disk, and has 100.0 GiB" in plan(1)
    assert "The models take 144.6 GiB, and modelCache has 100.0" in plan(
        1, modelCache={"size": "100Gi"}
    )
    plan(0, modelCache={"size": "150Gi"})
    plan(0, modelCache={"existingClaim": "models"})


EXAMPLES = sorted([*ROOT.glob("examples/configs/*"), *ROOT.glob("helm/lorafleet/examples/*")])


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_example_fits_and_no_weights_are_fetched(cli, file, tmp_path, monkeypatch):
    repos = {name: save_shape(tmp_path / shape, shape) for name, shape in HUB_NAMES.items()}
    for folder in repos.values():
        (folder / "model.safetensors").write_text("large")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_TOKEN", "hush")
    gated, requests = ["meta-llama/Llama-3.3-70B-Instruct"], []
    with serve_hub(repos, gated=gated, requests=requests) as hub:
        point_clients_at(hub, monkeypatch)
        said = cli("plan", "--config", file)
    assert {path.rpartition("/")[2] for path, _ in requests if "/resolve/" in path} == {
        "config.json"
    }
    assert file.stem != "one-node" or "GPUs: 6 at the start, and 8 at most." in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device-memory", "80"], "79GiB"),
        (["--device-memory", "79.6"], "79GiB"),
        (["--device-memory", "lots"], "79GiB"),
        (["--device-memory", "mian=80GiB"], "main"),
        (["--base", "other=."], "llama-135m"),
        (["--base", "llama-135m=/missing"], "folder"),
        (["--values", "--json"], "either"),
    ],
)
def test_a_wrong_flag_is_named(cli, write, flags, message):
    assert message in cli(
        "plan", "--config", write("llama-135m", {"name": "main"}), *flags, status=2
    )


def test_wrong_settings_are_named(cli, write):
    pods = {"cuda": {"resources": {"limits": {"memory": "plenty"}}}}
    assert "'plenty'" in cli("plan", "--config", write("llama-135m", GPU, pods=pods), status=1)


@pytest.mark.parametrize(
    ("option", "value", "problem"),
    [
        ("gpu_memory_utilization", "high", "is no number"),
        ("gpu_memory_utilization", 90, "must be from 0 to 1"),
        ("max_num_batched_tokens", "8k", "is no number"),
        ("max_num_batched_tokens", [8192], "is no number"),
    ],
)
def test_a_wrong_option_is_named(cli, write, option, value, problem):
    pool = GPU | {"speculative_tokens": 2, "engine_options": {option: value}}
    assert f"{option} {problem}" in cli("plan", "--config", write("llama-135m", pool), status=1)


@pytest.mark.parametrize(
    "config",
    ["{", '{"model_type": "llama", "hidden_size": "wide"}', '{"model_type": "vit"}', "{}"],
)
def test_a_folder_with_no_language_model_is_named(cli, write, tmp_path, config):
    file = write("llama-135m", GPU)
    (tmp_path / "llama-135m" / "config.json").write_text(config)
    assert str(tmp_path / "llama-135m") in cli("plan", "--config", file, status=1)
