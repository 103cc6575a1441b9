from pathlib import Path

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import DEFAULT_MODEL, load_config

FILE = "# café\ngrpc_port: 1\nbases:\n- model: a/b\n  pools:\n  - {slots: 2, host_cache: 1GiB}\n"


def with_pool(settings):
    return f"bases: [{{model: a/b, pools: [{{{settings}}}]}}]"


def load_text(tmp_path, text, encoding="utf-8", model=None, **pool_flags):
    (tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
    return load_config(
        tmp_path / "fleet.yaml", model, pool_flags, {"http_port": 2, "grpc_port": None}
    )


def test_no_file_and_no_flags():
    (base,) = load_config(None, None, {"slots": None}, {}).bases
    assert (base.id, len(base.pools)) == (DEFAULT_MODEL, 1)


def test_a_folder_is_named_after_its_last_part(tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    (base,) = load_config(None, "./tiny/", {}, {}).bases
    assert (base.id, base.model) == ("tiny", str(tmp_path / "tiny"))


def test_flags_override_the_file(tmp_path):
    config = load_text(tmp_path, FILE, slots=8, replicas=None)
    (pool,) = config.bases[0].pools
    assert (config.grpc_port, config.http_port, pool.slots, pool.host_cache) == (1, 2, 8, 1 << 30)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert load_text(tmp_path, FILE.replace("\n", "\r\n"), encoding) == load_text(tmp_path, FILE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILE.replace("slots", "slot"), "pools.0.slot: Not supported"),
        (FILE.replace("slots: 2", "slots: 0"), "slots: Input should be greater than 0"),
        ("{metrics_port: 2, bases: [{model: a/b}]}", "metrics_port must differ"),
        ("bases: [{model: a/b}, {model: a/b}]", "2 bases have the id 'a/b'"),
        ("bases: [{model: a/b, pools: [{name: x}, {name: x}]}]", "2 pools have the name 'x'"),
        (with_pool("hardware: tpu"), "hardware must be cpu or cuda or hpu"),
        (with_pool("hardware: [cpu]"), "hardware must be"),
        (with_pool("hardware: hpu, dtype: float16"), "Set dtype to bfloat16"),
        (with_pool("hardware: hpu, engine: builtin"), "engine on hpu must be vllm"),
        (with_pool("dtype: bfloat16"), "'bfloat16' on cpu.*Use float32"),
        (with_pool("tensor_parallel: 2"), "does not support tensor parallelism"),
        (
            with_pool("hardware: cuda, engine: builtin, speculative_tokens: 4"),
            "speculation on cuda",
        ),
        (with_pool("quantization: fp8"), "'int8' or 'int4'"),
        (with_pool("engine: vllm, quantization: int8"), "set `quantization` in engine_options"),
        (with_pool("engine: vllm, max_rank: 513"), "largest rank is 512"),
        (with_pool("adapters: [support]"), "NAME@VERSION"),
        (with_pool("adapters: [a@1, b@1], slots: 1"), "a slot for each"),
        (with_pool("replicas: 3, max_replicas: 2"), "must lie between min_replicas"),
        (with_pool("min_replicas: 3, max_replicas: 2"), "must lie between min_replicas"),
        (with_pool("replicas: 0"), "replicas: Input should be greater than 0"),
        (with_pool("startup_s: .nan"), "startup_s"),
        ("gateway: {min_replicas: 0}", "gateway.min_replicas"),
        ("bases: [{model: a/b, pools: 3}]", "pools"),
        ("bases: [{model: a/b, pools: }]", "pools"),
        ("bases: a/b", "bases"),
        ("bases: [a/b]", r"bases.0: Input should be a mapping of keys to values\.$"),
        ("model: a/b", "`model` goes in an item of `bases`"),
        ("host: 0.0.0.0", "`host` goes under `gateway`"),
        (with_pool("replica: 2"), "`replicas` goes in an item of a base's `pools`, or under"),
        ("colour: red", r"or leave it out\.$"),
        ("blob_store: ftp://host", "blob_store: give s3://"),
        ("redis_url: localhost:6379", "redis_url: write it as redis://"),
        ("redis_url: redis://:a/b@host", "Percent-encode"),
        ("bases: [{model: a/b}]\nretired_bases: [a/b]", "in both bases and retired_bases"),
        (with_pool("name: a, name: b"), "`name` is given twice"),
        (with_pool("disk_cache: '1,500MB'"), "write a size as 1500MB"),
        (with_pool("hardware: cuda, engine_options: {trust_remote_code: true}"), "Remove the vLLM"),
        (with_pool("hardware: hpu, kv_cache: 1GB"), "ignores a KV cache size"),
        (with_pool("engine_options: {a: 1}"), "It takes none"),
        ("bases: [{model: a/b, id: 3.10}]", "id: put it in quotes"),
        ("", "must hold a mapping"),
        ("grpc_port: 2", "must differ"),
        ("bases: [", "not valid YAML: .*\n.*\n  at line 1"),
        ("- a", "must hold a mapping"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_text(tmp_path, text)


def test_the_host_flag_leaves_the_gateways_other_settings(tmp_path):
    (file := tmp_path / "fleet.yaml").write_text("gateway: {host: 127.0.0.1, replicas: 2}")
    gateway = load_config(file, None, {}, {}, host="127.0.0.2").gateway
    assert (gateway.host, gateway.replicas) == ("127.0.0.2", 2)


def test_a_model_flag_does_not_silently_lose_to_the_file(tmp_path):
    with pytest.raises(ConfigurationError, match="Leave out --model"):
        load_text(tmp_path, FILE, model="c/d")


def test_each_hardware_brings_its_defaults(tmp_path):
    text = "bases: [{model: a/b, pools: [{}, {hardware: cuda}, {hardware: hpu, slots: 2}]}]"
    assert [(p.name, p.engine, p.dtype, p.slots) for p in load_text(tmp_path, text).pools] == [
        ("a-b", "builtin", "float32", None),
        ("a-b-2", "vllm", "bfloat16", None),
        ("a-b-3", "vllm", "bfloat16", 2),
    ]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ("", 16),
        ("speculative_tokens: 0", 0),
        ("speculative_tokens: 3", 3),
        ("engine: vllm", 0),
        ("hardware: cuda, engine: builtin", 0),
    ],
)
def test_only_the_builtin_engine_on_a_cpu_speculates_by_default(tmp_path, settings, count):
    (pool,) = load_text(tmp_path, with_pool(settings)).pools
    assert pool.engine_settings(tmp_path, context_length=1).speculative_tokens == count


@pytest.mark.parametrize(
    ("name", "hardware", "devices"),
    [("one-gpu", "cuda", 1), ("tensor-parallel", "cuda", 4), ("gaudi", "hpu", 1)],
)
def test_the_examples(name, hardware, devices):
    file = Path(__file__).parents[2] / "examples/configs" / f"{name}.yaml"
    pools = load_config(file, None, {}, {}).pools
    assert {(pool.hardware, pool.tensor_parallel) for pool in pools} == {(hardware, devices)}


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ("replicas: 3", (3, 3, 3)),
        ("max_replicas: 4", (1, 1, 4)),
        ("min_replicas: 0", (0, 1, 1)),
        ("min_replicas: 2, max_replicas: 4", (2, 2, 4)),
    ],
)
def test_bounds_that_are_left_out_follow_the_others(tmp_path, settings, size):
    (pool,) = load_text(tmp_path, with_pool(settings)).pools
    assert (pool.min_replicas, pool.replicas, pool.max_replicas) == size


def test_values_are_read_as_they_were_meant(tmp_path):
    text = "blob_options: {allow_http: true}\nbases: [{model: a/b, id: 2024-13-01, revision: 0123"
    config = load_text(tmp_path, text + ", pools: [{replicas: '2', disk_cache: 2Gi}]}]")
    (base,), (pool,) = config.bases, config.pools
    assert (base.id, base.revision) == ("2024-13-01", "0123")
    assert config.blob_options == {"allow_http": "true"}
    assert (pool.max_replicas, pool.disk_cache) == (2, 2 << 30)
