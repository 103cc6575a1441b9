"""The one family of errors, raised by the fleet and raised again by the SDK."""

from typing import ClassVar


class LorafleetError(Exception):
    """Any failure. The message names the cause and, where there is one, the remedy."""

    reason: ClassVar[str] = "INTERNAL"  # stable: ErrorInfo.reason in gRPC, error.code in HTTP
    grpc_code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500


class InvalidRequestError(LorafleetError):
    """The request is wrong, and will fail again as it stands."""

    reason = "INVALID_REQUEST"
    grpc_code = "INVALID_ARGUMENT"
    http_status = 400


class ContextLengthError(InvalidRequestError):
    """The prompt and the tokens asked for do not fit the model's context."""

    reason = "CONTEXT_LENGTH_EXCEEDED"


class AdapterRefusedError(InvalidRequestError):
    """A pushed adapter is damaged, does not fit its base, or cannot be served exactly."""

    reason = "ADAPTER_REFUSED"


class AuthenticationError(LorafleetError):
    """The key is missing or unknown."""

    reason = "INVALID_API_KEY"
    grpc_code = "UNAUTHENTICATED"
    http_status = 401


class PermissionDeniedError(LorafleetError):
    """The key may not do this."""

    reason = "PERMISSION_DENIED"
    grpc_code = "PERMISSION_DENIED"
    http_status = 403


class NotFoundError(LorafleetError):
    """This tenant has no such adapter or version, or the fleet has no such base model."""

    reason = "NOT_FOUND"
    grpc_code = "NOT_FOUND"
    http_status = 404


class QuotaExceededError(LorafleetError):
    """The tenant has reached one of its limits. The message says which, and when to try again."""

    reason = "QUOTA_EXCEEDED"
    grpc_code = "RESOURCE_EXHAUSTED"
    http_status = 429


class ConfigurationError(LorafleetError):
    """The fleet is not set up to do this. Its operator can change that."""

    reason = "CONFIGURATION"
    grpc_code = "FAILED_PRECONDITION"
    http_status = 409


class CorruptDataError(LorafleetError):
    """Stored bytes are missing or do not match their digest."""

    reason = "CORRUPT_DATA"
    grpc_code = "DATA_LOSS"
    http_status = 500


class UnavailableError(LorafleetError):
    """The fleet cannot be reached or cannot serve just now. The call may be tried again."""

    reason = "UNAVAILABLE"
    grpc_code = "UNAVAILABLE"
    http_status = 503


class DeadlineExceededError(LorafleetError):
    """The call ran past its timeout."""

    reason = "DEADLINE_EXCEEDED"
    grpc_code = "DEADLINE_EXCEEDED"
    http_status = 504


BY_REASON: dict[str, type[LorafleetError]] = {
    each.reason: each
    for each in list(globals().values())
    if isinstance(each, type) and issubclass(each, LorafleetError)
}
