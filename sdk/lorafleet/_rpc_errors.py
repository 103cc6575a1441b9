"""Turns a failed call back into the error that the fleet raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from lorafleet import errors

# Reversed, so that a class wins over the later, narrower ones that share its code.
_BY_CODE = {each.grpc_code: each for each in reversed(errors.BY_REASON.values())}
del _BY_CODE["RESOURCE_EXHAUSTED"]  # from gRPC itself, it means that a message is too long


@contextmanager
def translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise _rebuild(failure, address) from None


def cut_short(address: str) -> errors.UnavailableError:
    return errors.UnavailableError(
        f"The stream from {address} ended before the answer was complete. Try again."
    )


def _rebuild(failure: grpc.RpcError, address: str) -> errors.LorafleetError:
    code = failure.code()
    message = failure.details() or code.name
    reason = _reason(failure.trailing_metadata())
    if reason is None:  # gRPC itself or a proxy is speaking, and needs putting in context
        if code is grpc.StatusCode.UNAVAILABLE:
            message = (
                f"Cannot reach a fleet at {address}. Start one with `lorafleet serve`, or set "
                f"LORAFLEET_ADDRESS to the host:port of its gRPC service. ({message})"
            )
        elif code is grpc.StatusCode.DEADLINE_EXCEEDED:
            message = f"The call to {address} ran past its timeout."
    kind = errors.BY_REASON.get(reason or "") or _BY_CODE.get(code.name, errors.LorafleetError)
    return kind(message)


def _reason(trailers: Any) -> str | None:
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            info = error_details_pb2.ErrorInfo()
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(info):
                    return str(info.reason)
    return None
