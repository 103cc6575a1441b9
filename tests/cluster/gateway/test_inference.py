from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from adapter_store.keys import Grant
from adapter_store.records import Base
from adapter_store.tenants import Tenant
from cluster.gateway.directory import Model
from cluster.gateway.dispatcher import Dispatch
from cluster.gateway.inference import Inference
from cluster.gateway.openai_api.bodies import CompletionBody
from cluster.gateway.openai_api.replies import Replies
from deployments.engines.contract import Output, Token
from deployments.replica import Reply
from deployments.settings import Pool
from tests.cluster.gateway.test_answer import byte_level


@pytest.mark.parametrize(
    ("checkpoint", "options", "named"),
    [
        (None, {}, None),
        ("awq", {}, "awq"),
        (None, {"quantization": "fp8"}, "fp8"),
        ("awq", {"kv_cache_dtype": "fp8"}, "awq, fp8 KV cache"),
    ],
)
async def test_a_quantized_pool_is_named_in_replies(checkpoint, options, named):
    """No quantized kernel runs on a CPU, so a replica's reply is scripted here."""
    codec, pool = byte_level(), Pool(name="p", hardware="cuda", engine_options=options)
    shape = {"context_length": 99, "vocab_size": 256, "modules": {}, "text": codec.text}
    base = Base(
        id="b", commit=None, fingerprint="", architecture="", quantization=checkpoint, **shape
    )

    async def resolve(*_):
        return Model("b", base, None, (pool,))

    async def codec_for(*_):
        return codec

    async def generate(*_):
        yield Reply("r", None, Output((Token(1),), "length"), {"queued": 1, "fetch": 4})

    async def tenant(name):
        return Tenant(name=name)

    inference = Inference(
        SimpleNamespace(tenant=tenant),
        SimpleNamespace(resolve=resolve, admit=AsyncMock()),
        SimpleNamespace(get=codec_for),
        SimpleNamespace(admit=lambda *_: nullcontext(Mock())),
        SimpleNamespace(dispatch=lambda *_: nullcontext(Dispatch(pool, generate(), None, 2))),
    )
    body = CompletionBody(model="b", prompt="Hi")
    grant = Grant(tenant="t", scopes={"infer"})
    (answer,) = await (await inference.start(grant, body.to_order("r"))).whole()
    assert (answer.served.timings.queued_seconds, answer.served.timings.fetch_seconds) == (3, 4)
    assert answer.served.quantization == (named or "")
    assert Replies(body, [[]]).whole([answer])["served"]["quantization"] == named
