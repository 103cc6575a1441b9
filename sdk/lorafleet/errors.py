"""The one family of errors, raised by the fleet and raised again by the SDK."""

from typing import ClassVar


class LorafleetError(Exception):
    """Any failure. The message names the cause and, where there is one, the remedy."""

    reason: ClassVar[str] = "INTERNAL"  # stable: ErrorInfo.reason in gRPC, error.code in HTTP
    grpc_code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500

    def __init__(
        self,
        message: str = "",
        *,
        param: str | None = None,
        quota: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is wrong
        self.quota = quota  # the name of the quota that was reached
        self.retry_after = retry_after  # seconds. None: waiting is not known to help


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
    """The key is missing, unknown, revoked or expired."""

    reason = "INVALID_API_KEY"
    grpc_code = "UNAUTHENTICATED"
    http_status = 401


class PermissionDeniedError(LorafleetError):
    """The key may not do this."""

    reason = "PERMISSION_DENIED"
    grpc_code = "PERMISSION_DENIED"
    http_status = 403


class TenantSuspendedError(PermissionDeniedError):
    """The fleet's operator has suspended the key's tenant."""

    reason = "TENANT_SUSPENDED"


class AlreadyExistsError(LorafleetError):
    """The name is taken."""

    reason = "ALREADY_EXISTS"
    grpc_code = "ALREADY_EXISTS"
    http_status = 409


class AliasMovedError(LorafleetError):
    """The alias is no longer as the caller expected, so nothing was done."""

    reason = "ALIAS_MOVED"
    grpc_code = "ABORTED"
    http_status = 409


class VersionInUseError(LorafleetError):
    """An alias points at the version, so it was not deleted."""

    reason = "VERSION_IN_USE"
    grpc_code = "FAILED_PRECONDITION"
    http_status = 409


class NotFoundError(LorafleetError):
    """There is no such adapter, version, alias, key, tenant or base model for this caller."""

    reason = "NOT_FOUND"
    grpc_code = "NOT_FOUND"
    http_status = 404


class QuotaExceededError(LorafleetError):
    """The tenant has reached one of its limits. `quota` and `retry_after` say more."""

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


class OverloadedError(UnavailableError):
    """The queue is full. `retry_after` says when there should be room."""

    reason = "OVERLOADED"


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
