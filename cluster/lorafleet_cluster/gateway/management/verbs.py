"""Defines a management verb, and the parts of the gateway that verbs work with.

A verb is a function of the context, the caller and its own arguments. It returns None, a record of
`lorafleet.types`, or a list or a `Page` of values. To add one:

1. Add its RPC to the service in `proto/`, and run `make stubs`.
2. Write the function in that service's module, such as `adapters.py` or `tenants.py`. Its name
   is the RPC's in snake case, and its parameters are the request's fields. gRPC then mounts it
   by itself (`api/grpc/management.py`).
3. Give it a method and a path in `api/rest/routes.py`, or in `api/openai/batches.py`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pydantic import BaseModel, create_model

from lorafleet_cluster.gateway.access.auth import Authenticator, Caller, RequiredAccess, check_scope
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.batches.runner import BatchRunner
from lorafleet_cluster.gateway.management.batch_files import FileTransfers
from lorafleet_cluster.gateway.management.pull import AdapterPuller
from lorafleet_cluster.gateway.management.push import AdapterPusher
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.routing.mirror import PlacementMirror
from lorafleet_cluster.gateway.telemetry.fleet_metrics import WriteProbe
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.view import PoolView
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.database import Database
from lorafleet_store.fleet.starts import Starts

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class ManagementContext:
    """The parts of a gateway that verbs work with."""

    database: Database
    auth: Authenticator
    resolver: ModelResolver
    pusher: AdapterPusher
    puller: AdapterPuller
    file_transfers: FileTransfers
    batch_runner: BatchRunner
    warmer: AdapterWarmer
    mirror: PlacementMirror
    views: Mapping[str, PoolView]  # by pool
    handles: Mapping[str, PoolHandle]  # by pool
    starts: Starts
    meter: UsageMeter
    archiver: Archiver
    journal: AuditJournal
    write_probe: WriteProbe
    # Limits listings of usage and audit events. Each takes threads, and may read many files.
    archive_reads: FairSemaphore = field(
        default_factory=lambda: FairSemaphore(total=2, per_tenant=1)
    )


VerbFunction = Callable[Concatenate[ManagementContext, Caller, Arguments], Result]


class Verb(Generic[Arguments, Result_co]):
    """A function that first checks that its caller's key has one of `scopes`.

    The function itself checks which adapters and tenants that key may name.
    """

    def __init__(
        self, function: VerbFunction[Arguments, Result_co], scopes: tuple[RequiredAccess, ...]
    ) -> None:
        self.name = function.__name__
        self.description = inspect.getdoc(function) or ""
        self.result_type = inspect.signature(function).return_annotation
        self.scopes = scopes
        self._function = function

    def __call__(
        self,
        context: ManagementContext,
        caller: Caller,
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result_co:
        check_scope(caller.grant, self.scopes)
        return self._function(context, caller, *args, **kwargs)

    async def authenticate(self, context: ManagementContext, authorization: str | None) -> Caller:
        """Returns the header's caller, so that a transport can refuse a key before it parses."""
        return await context.auth.authenticate(authorization, *self.scopes)

    def parse_arguments(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Converts plain values, as JSON has them, to the types of the function's parameters."""
        with validating_request():
            return dict(self.arguments_model.model_validate(fields))

    @cached_property
    def arguments_model(self) -> type[BaseModel]:
        """A model with a field for each parameter after the context and the caller."""
        _, _, *parameters = inspect.signature(self._function).parameters.values()
        fields: dict[str, Any] = {
            each.name: (each.annotation, ... if each.default is each.empty else each.default)
            for each in parameters
        }
        return create_model(self.name, **fields)


def verb(
    *scopes: RequiredAccess,
) -> Callable[[VerbFunction[Arguments, Result]], Verb[Arguments, Result]]:
    """Makes a function a verb that needs any one of these scopes, or else an operator's key."""
    return lambda function: Verb(function, scopes)
