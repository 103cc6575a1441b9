"""Finds the HTTP API of the fleet that the SDK calls, and checks that the key may go there."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from lorafleet._endpoint import DEFAULT_ADDRESS, Endpoint, find_endpoint
from lorafleet.errors import InvalidRequestError


@dataclass(frozen=True)
class HttpEndpoint:
    url: str  # ends in /v1, or has no path
    key: str = field(repr=False)
    ssl_context: ssl.SSLContext | None  # None: https trusts the system's roots


def find_http_endpoint(url: str | None) -> HttpEndpoint:
    """Returns the endpoint at `url`, or else the one beside the environment's gRPC address."""
    grpc = find_endpoint(None, None)
    url = url or default_url(grpc)
    if grpc.credentials and not url.startswith("https:"):
        raise InvalidRequestError("LORAFLEET_TLS is set, so --url must start with https.")
    host = grpc.address.rpartition(":")[0]
    if host_of(url) != host.strip("[]").lower() and "LORAFLEET_API_KEY" not in os.environ:
        raise InvalidRequestError(
            f"The local fleet's key goes only to {host}. Use that in --url, or set "
            "LORAFLEET_API_KEY."
        )
    return HttpEndpoint(url, grpc.key, _ssl_context())


def default_url(endpoint: Endpoint) -> str:
    """Returns the HTTP URL of a fleet on the default ports.

    For any other fleet it raises, since the key would go to whatever listens on that port.
    """
    host, _, port = endpoint.address.rpartition(":")
    scheme = "https" if endpoint.credentials else "http"
    if not DEFAULT_ADDRESS.endswith(f":{port}"):
        raise InvalidRequestError(
            f"This fleet is not on the usual ports. Give --url, as in {scheme}://{host}:PORT/v1."
        )
    return f"{scheme}://{host}:8080/v1"


def host_of(url: str) -> str:
    """Returns an HTTP URL's host, or refuses a URL that is malformed."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    raise InvalidRequestError(f"The URL must be like http://127.0.0.1:8080/v1, not {url!r}.")


def _ssl_context() -> ssl.SSLContext | None:
    setting = os.environ.get("LORAFLEET_TLS", "")
    if setting.lower() in ("", "true", "false"):
        return None
    return ssl.create_default_context(cafile=Path(setting).expanduser())
