"""Calls the fleet's HTTP API with the key."""

import urllib.request
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import aiohttp

from lorafleet._endpoint import is_loopback_host
from lorafleet._http_endpoint import HttpEndpoint
from lorafleet.errors import InvalidRequestError, UnavailableError
from lorafleet.proxy.guard import Json

CONNECT_TIMEOUT_S = 30


class Gateway:
    """It follows no redirect, so the key goes only to the URL that was given."""

    def __init__(self, endpoint: HttpEndpoint) -> None:
        self._root = endpoint.url.rstrip("/").removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            # The fleet queues requests, and the trainer decides how long to wait for one.
            connector=aiohttp.TCPConnector(limit=0, ssl=endpoint.ssl_context or True),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
            headers={"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else None,
            proxy=_http_proxy_for(self._root),
        )

    async def require_health(self) -> None:
        with self.translating_errors():
            async with self._session.get(f"{self._root}/healthz", allow_redirects=False) as reply:
                if reply.status != 200:
                    raise InvalidRequestError(
                        f"{self._root} answers {reply.status} at /healthz. Give --url the address "
                        "of the fleet's HTTP API."
                    )

    @asynccontextmanager
    async def post(
        self, path: str, body: Json, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the reply. Leaving before its end closes the connection, which aborts the work."""
        with self.translating_errors():
            async with self._session.post(
                self._root + path, json=body, headers=headers, allow_redirects=False
            ) as reply:
                yield reply

    async def aclose(self) -> None:
        await self._session.close()

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"Cannot reach the fleet at {self._root}: {error}") from None


def _http_proxy_for(url: str) -> str | None:
    """Returns the environment's. aiohttp's own `trust_env` would send ~/.netrc's password too."""
    parts = urlsplit(url)
    if is_loopback_host(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
