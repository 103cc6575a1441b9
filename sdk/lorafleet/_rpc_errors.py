"""Turns a failed call back into the error that the fleet raised."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from lorafleet import errors
from lorafleet._endpoint import DEFAULT_ADDRESS, Endpoint

# Reversed, so that a class wins over the later, narrower ones that share its code.
_BY_CODE = {each.grpc_code: each for each in reversed(errors.BY_REASON.values())}
del _BY_CODE["RESOURCE_EXHAUSTED"]  # from gRPC itself, it means that a message is too long
del _BY_CODE["ABORTED"]  # from a proxy, it says nothing of an alias

# gRPC tells of a failed connection only in words.
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer cert", re.I)
_NOT_TLS = re.compile("WRONG_VERSION_NUMBER")
_HUNG_UP = re.compile("failed to connect.*(closed|reset by peer|broken pipe|end of)", re.I)
_NOT_GRPC = re.compile("http1.x server")
_LOST = re.compile("socket closed|by peer|broken pipe|ping timeout|keepalive|all calls", re.I)


@contextmanager
def translate_rpc_errors(endpoint: Endpoint) -> Iterator[None]:
    """Raises a `LorafleetError` in place of a gRPC error."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _rebuild(failure, endpoint) from None


def truncated_stream_error(endpoint: Endpoint) -> errors.UnavailableError:
    return errors.UnavailableError(
        f"The stream from {endpoint.address} ended before the answer was complete. Try again."
    )


def _rebuild(failure: grpc.RpcError, endpoint: Endpoint) -> errors.LorafleetError:
    code = failure.code()
    message = failure.details() or code.name
    info = _detail(failure.trailing_metadata(), error_details_pb2.ErrorInfo())
    retry = _detail(failure.trailing_metadata(), error_details_pb2.RetryInfo())
    if not info.reason:  # gRPC itself or a proxy is speaking, and needs putting in context
        if code is grpc.StatusCode.UNAVAILABLE:
            return _unreachable(endpoint, message)
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            message = f"The call to {endpoint.address} ran past its timeout."
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
            return errors.InvalidRequestError(
                f"The request is too large. Send fewer or shorter prompts at a time. ({message})"
            )
    kind = errors.BY_REASON.get(info.reason) or _BY_CODE.get(code.name, errors.LorafleetError)
    delay = retry.retry_delay.ToNanoseconds() / 1e9 if retry.HasField("retry_delay") else None
    return kind(
        message,
        param=info.metadata.get("param") or None,
        quota=info.metadata.get("quota") or None,
        retry_after=delay,
    )


def _detail(trailers: Any, detail: Any) -> Any:
    """Fills in `detail`, if the status has one of its kind."""
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            for packed in status_pb2.Status.FromString(value).details:
                packed.Unpack(detail)
    return detail


def _unreachable(endpoint: Endpoint, cause: str) -> errors.LorafleetError:
    """Explains a failed connection, with the likely remedy."""
    address = endpoint.address
    if _UNTRUSTED.search(cause):
        return errors.ConfigurationError(
            f"The certificate of {address} is not trusted, has expired or is for another host. "
            "Set LORAFLEET_TLS, or `tls`, to the PEM file of the authority that signed it, and "
            f"call the fleet by a name that it lists. ({cause})"
        )
    if _NOT_TLS.search(cause):
        return errors.ConfigurationError(
            f"{address} does not speak TLS. Check the address, or set LORAFLEET_TLS, or `tls`, "
            f"to false. ({cause})"
        )
    if _NOT_GRPC.search(cause):
        return errors.ConfigurationError(
            f"{address} speaks HTTP, not gRPC. Set LORAFLEET_ADDRESS, or `address`, to the fleet's "
            f"gRPC port, as in {DEFAULT_ADDRESS}."
        )
    if _HUNG_UP.search(cause):  # a fleet that is restarting may do the same
        remedy = (
            "If it does not use TLS, set LORAFLEET_TLS, or `tls`, to false"
            if endpoint.credentials
            else "If it uses TLS, set LORAFLEET_TLS, or `tls`, to true or to a PEM file of roots"
        )
        return errors.UnavailableError(f"{address} closed the connection. {remedy}. ({cause})")
    if _LOST.search(cause):
        return errors.UnavailableError(
            f"The connection to {address} was lost before the call ended. Try again. ({cause})"
        )
    return errors.UnavailableError(
        f"Cannot reach a fleet at {address}. Set LORAFLEET_ADDRESS to the host:port of your "
        "fleet's gRPC service. Where the server is installed, `lorafleet serve` starts a local "
        f"one. ({cause})"
    )
