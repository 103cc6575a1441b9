"""Preparing adapters for vLLM, and rate limiting their loads."""

import asyncio

import numpy as np
import pytest

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.vllm.adapters import AdapterPreparer, read_kept_tokens
from lorafleet_deployments.engines.vllm.load_throttle import LoadThrottle
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, ModuleUpdate
from tests.deployments.engines.harness import HEADER, engine_settings, write_canonical
from tests.models import VOCAB_SIZE

HOUR_S = 3600
QUERY = "model.layers.0.self_attn.q_proj"


def factors(rank=4, inputs=128, outputs=128, value=1.0, **parts):
    return ModuleUpdate(
        np.full((rank, inputs), value, "f4"), np.ones((outputs, rank), "f4"), **parts
    )


@pytest.mark.parametrize(
    ("updates", "reason"),
    [
        ({}, "changes no module"),
        ({f"model.{QUERY}": factors()}, "is not one"),
        ({"lm_head": factors(outputs=VOCAB_SIZE)}, "lm_head is not one"),
        ({"model.embed_tokens": factors(inputs=VOCAB_SIZE)}, "embed_tokens is not one"),
        ({QUERY: factors(inputs=127)}, "do not fit"),
        ({QUERY: factors(outputs=127)}, "do not fit"),
        ({QUERY: ModuleUpdate(a=factors().a)}, "only one of its two factors"),
        ({QUERY: factors(gain=np.ones(128, "f4"))}, "does not apply the gain"),
        ({QUERY: factors(rank=13)}, "max_rank is 12"),
        ({QUERY: factors(value=np.nan)}, "not finite"),
    ],
)
def test_what_vllm_would_get_wrong_is_refused(updates, reason, base, tmp_path):
    """vLLM would take most of these without complaint, and answer wrongly."""
    preparer = AdapterPreparer(engine_settings(base, max_rank=12))
    with pytest.raises(AdapterRefusedError, match=reason):
        preparer.prepare("digest", write_canonical(updates, tmp_path))


def test_only_a_resizing_may_bring_rows_or_a_bias(base, tmp_path):
    def prepare(updates, has_unused_tokens=True, **settings):
        header = HEADER.model_copy(update={"has_unused_tokens": has_unused_tokens})
        file = write_canonical({QUERY: factors()} | updates, tmp_path, header)
        preparer = AdapterPreparer(engine_settings(base, **settings))
        return read_kept_tokens(preparer.prepare("digest", file))

    def rows(*ids):
        update = ModuleUpdate(row_ids=np.array(ids), rows=np.ones((len(ids), 128), "f4"))
        return {"model.embed_tokens": update, "lm_head": update}

    def cut(first_bias=0):
        bias = np.r_[first_bias, np.zeros(VOCAB_SIZE - 2), MASKED_LOGIT_BIAS]
        return {"lm_head": ModuleUpdate(bias_delta=bias.astype("f4"))}

    assert (prepare(rows(VOCAB_SIZE)), prepare(cut())) == (None, VOCAB_SIZE - 1)
    for updates, settings in [
        (rows(VOCAB_SIZE), {"has_unused_tokens": False}),
        (rows(7, VOCAB_SIZE), {}),
        (cut(first_bias=1), {}),
        (cut(), {"device": "hpu"}),
    ]:
        with pytest.raises(AdapterRefusedError, match="is not one"):
            prepare(updates, **settings)


def test_activation_tokens_are_refused(base, tmp_path):
    header = HEADER.model_copy(update={"activation_tokens": (5,)})
    file = write_canonical({QUERY: factors()}, tmp_path, header)
    with pytest.raises(AdapterRefusedError, match="activation tokens"):
        AdapterPreparer(engine_settings(base)).prepare("digest", file)


@pytest.mark.parametrize(("device", "dtype"), [("cuda", "float16"), ("hpu", "bfloat16")])
def test_how_large_a_value_may_be_depends_on_the_pool(device, dtype, base, tmp_path):
    file = write_canonical({QUERY: factors(value=1e5)}, tmp_path)
    AdapterPreparer(engine_settings(base, device="cuda", dtype="bfloat16")).prepare("digest", file)
    with pytest.raises(AdapterRefusedError, match="above this pool's"):
        AdapterPreparer(engine_settings(base, device=device, dtype=dtype)).prepare("digest", file)


async def may_load_at_once(throttle):
    async def load():
        async with throttle.acquire():
            pass

    task = asyncio.create_task(load())
    await asyncio.sleep(0)
    return not task.cancel()


async def test_loads_go_one_at_a_time():
    throttle = LoadThrottle(is_decoding=lambda: False)
    async with throttle.acquire():
        assert not await may_load_at_once(throttle)
    assert await may_load_at_once(throttle)


@pytest.mark.parametrize("is_decoding", [True, False])
async def test_a_load_delays_the_next_only_while_requests_run(is_decoding):
    throttle = LoadThrottle(lambda: is_decoding)
    async with throttle.acquire():
        throttle.record_load(HOUR_S)

    assert await may_load_at_once(throttle) is not is_decoding
    assert throttle.counters()["load_stall_ms"] == (1000 * HOUR_S if is_decoding else 0)
