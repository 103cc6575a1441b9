"""Request ids and CORS, on a gateway's real HTTP port."""

from contextlib import asynccontextmanager

import pytest
from pydantic import ValidationError

from lorafleet_cluster.gateway.api.http import serve_http
from tests.cluster.gateway.api.test_drain import bare_app, configuration, http_client

pytestmark = pytest.mark.slow

ORIGIN = "https://app.example.com"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


@asynccontextmanager
async def gateway(**settings):
    config = configuration(**settings)
    async with serve_http(config, bare_app(), False), http_client(config) as http:
        yield http


async def test_a_callers_request_id_comes_back_if_it_is_fit_to():
    async def answer_to(sent):
        return (await http.get("/none", headers={"x-request-id": sent})).headers["x-request-id"]

    async with gateway() as http:
        assert await answer_to("order/17") == "order/17"
        for unfit in ("", "two words", "x" * 129, "é".encode()):
            assert len(await answer_to(unfit)) == 32


@pytest.mark.parametrize(
    ("origins", "origin", "is_allowed"),
    [([], ORIGIN, False), ([ORIGIN], ORIGIN, True), ([ORIGIN], f"{ORIGIN}.test", False)],
)
async def test_only_named_origins_may_call(origins, origin, is_allowed):
    async with gateway(cors_origins=origins) as http:
        preflight = await http.options("/v1/completions", headers=PREFLIGHT | {"origin": origin})
        refusal = await http.get("/none", headers={"origin": origin})
    assert preflight.is_success == is_allowed
    for response in (preflight, refusal):
        assert response.headers.get("access-control-allow-origin") == (
            origin if is_allowed else None
        )
        assert "access-control-allow-credentials" not in response.headers
    if is_allowed:
        assert "authorization" in preflight.headers["access-control-allow-headers"]
        assert "retry-after" in refusal.headers["access-control-expose-headers"]


@pytest.mark.parametrize("origin", ["*", "example.com", f"{ORIGIN}/", f"{ORIGIN}:443", "http://A"])
def test_what_no_browser_sends_is_no_origin(origin):
    with pytest.raises(ValidationError, match="is no origin"):
        configuration(cors_origins=[origin])
