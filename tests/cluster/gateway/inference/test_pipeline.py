import pytest

from lorafleet.errors import PermissionDeniedError
from tests.cluster.gateway.scripted import running_gateway

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("checkpoint", "settings", "named"),
    [
        (None, {}, None),
        ("awq", {}, "awq"),
        (None, {"engine_options": {"quantization": "fp8"}}, "fp8"),
        ("awq", {"engine_options": {"kv_cache_dtype": "fp8"}}, "awq, fp8 KV cache"),
        (None, {"hardware": "cpu", "quantization": "int8"}, "int8"),
        ("gguf", {"hardware": "cpu", "quantization": "int4"}, "gguf, int4"),
    ],
)
async def test_a_quantized_pool_is_named_in_replies(store, tmp_path, checkpoint, settings, named):
    pool = {"hardware": "cuda"} | settings
    async with (
        running_gateway(store, tmp_path, pool, quantization=checkpoint) as gateway,
        gateway.http() as http,
    ):
        body = {"model": "b", "prompt": "Hi", "max_tokens": 1}
        served = (await http.post("/v1/completions", json=body)).json()["served"]
    assert served["quantization"] == named


@pytest.mark.parametrize(("old", "new"), [("int4", None), (None, "int8")])
async def test_a_replica_that_a_deploy_has_yet_to_replace_names_its_own(store, tmp_path, old, new):
    pool = {"hardware": "cpu", "quantization": new}
    async with running_gateway(store, tmp_path, pool) as gateway, gateway.http() as http:
        gateway.replicas.quantization = old or ""
        body = {"model": "b", "prompt": "Hi", "max_tokens": 1}
        served = (await http.post("/v1/completions", json=body)).json()["served"]
    assert served["quantization"] == old


async def test_a_key_for_one_adapter_does_not_reach_a_base_of_that_name(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as operator:
        key = await operator.tenant("default").create_key(scopes=["infer"], adapter="b")
        async with gateway.client(key.secret) as limited:
            with pytest.raises(PermissionDeniedError):
                await limited.model("b").complete("Hi", max_tokens=1)


async def test_a_top_p_of_0_leaves_the_likeliest_token(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        await client.model("b").complete("Hi", max_tokens=1, top_p=0, top_k=5)
    ((_, request),) = gateway.replicas.attempts
    assert (request.sampling.top_k, request.sampling.top_p) == (1, 1)
