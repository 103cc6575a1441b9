"""Whether to use TLS, and whose certificates to trust."""

import os
import ssl
from pathlib import Path

import grpc

from lorafleet.errors import InvalidRequestError

Tls = bool | str | os.PathLike[str]  # off, the system's roots, or a PEM file of roots


def find_credentials(tls: Tls | None) -> grpc.ChannelCredentials | None:
    if tls is None:
        setting = os.environ.get("LORAFLEET_TLS") or "false"
        tls = {"true": True, "false": False}.get(setting.lower(), setting)
    if tls is False:
        return None
    return grpc.ssl_channel_credentials(_system_roots() if tls is True else _file_roots(tls))


def _system_roots() -> bytes | None:
    """Left to itself, gRPC trusts a list of its own, which lacks a company's authorities."""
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
