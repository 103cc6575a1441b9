"""Finds the fleet's address, key and TLS roots: in arguments, the environment or a local fleet."""

import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from lorafleet.errors import AuthenticationError, InvalidRequestError
from lorafleet.local import key_file

DEFAULT_ADDRESS = "127.0.0.1:50051"
PING_INTERVAL_MS = 60_000  # well inside the time for which routers keep an idle connection
PING_TIMEOUT_MS = 60_000

Tls = bool | str | os.PathLike[str]  # off, the system's roots, or a PEM file of roots


@dataclass(frozen=True)
class Endpoint:
    """Where a fleet is, and how to connect and authenticate to it."""

    address: str
    is_loopback: bool
    key: str = field(repr=False)
    credentials: grpc.ChannelCredentials | None  # None without TLS

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.key}"),) if self.key else ()

    @property
    def channel_options(self) -> list[tuple[str, int]]:
        return [
            ("grpc.enable_http_proxy", int(not self.is_loopback)),
            # A long answer with log-probabilities outgrows the default of 4 MiB.
            ("grpc.max_receive_message_length", -1),
            # Without pings, a call with no timeout waits for ever on a host that has vanished.
            ("grpc.keepalive_time_ms", PING_INTERVAL_MS),
            ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
            ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),  # which some versions read instead
            ("grpc.http2.max_pings_without_data", 0),  # no limit: a merge may be silent for an hour
            # Notice a restarted fleet soon. By default the wait grows to two minutes, and a new
            # client inherits it from the old ones.
            ("grpc.initial_reconnect_backoff_ms", 100),  # or retries would fail without trying
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.use_local_subchannel_pool", 1),
        ]


def find_endpoint(address: str | None, api_key: str | None, tls: Tls | None = None) -> Endpoint:
    """Returns the endpoint, with what is None taken from the environment or a local fleet."""
    address = address or os.environ.get("LORAFLEET_ADDRESS") or DEFAULT_ADDRESS
    parts = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 65536:
        raise InvalidRequestError(
            f"The fleet's address must be the host:port of its gRPC service, such as "
            f"{DEFAULT_ADDRESS}, not {address!r}."
        )
    is_loopback = is_loopback_host(parts[1])
    if api_key is None:  # an empty one is a script's mistake, and must not become the operator's
        api_key = os.environ.get("LORAFLEET_API_KEY")
    if api_key is None and is_loopback:  # a local fleet's key must never leave this machine
        api_key = _local_key(int(parts[2]))
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationError(
            "The API key may hold only printable ASCII characters. Check how it was copied."
        )
    return Endpoint(address, is_loopback, key, _tls_credentials(tls))


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _local_key(port: int) -> str | None:
    try:
        return key_file(port).read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AuthenticationError(
            f"Cannot read the local fleet's key ({error}). Set LORAFLEET_API_KEY instead."
        ) from None


def _tls_credentials(tls: Tls | None) -> grpc.ChannelCredentials | None:
    if tls is None:
        setting = os.environ.get("LORAFLEET_TLS") or "false"
        tls = {"true": True, "false": False}.get(setting.lower(), setting)
    if tls is False:
        return None
    return grpc.ssl_channel_credentials(_system_roots() if tls is True else _file_roots(tls))


def _system_roots() -> bytes | None:
    """Returns the system's roots as PEM. gRPC's own list lacks a company's authorities."""
    roots = ssl.create_default_context().get_ca_certs(binary_form=True)
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode() or None


def _file_roots(path: str | os.PathLike[str]) -> bytes:
    file = Path(path).expanduser()
    remedy = "LORAFLEET_TLS, or `tls`, must be true, false or the path of a PEM certificate."
    try:
        # gRPC would take any bytes, and then fail each call without saying why.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        return file.read_bytes()
    except ssl.SSLError:
        raise InvalidRequestError(f"{file} is damaged or holds no certificate. {remedy}") from None
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {file}: {error.strerror}. {remedy}") from None
