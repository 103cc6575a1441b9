"""Mounts the management verbs as AdapterService, FleetService and TenantService."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from google.protobuf.empty_pb2 import Empty

from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import PullFormat
from lorafleet.v1 import adapters_pb2 as pb
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceServicer
from lorafleet_cluster.gateway.access.auth import Authenticator, Caller
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.api.grpc.calls import Context, granted, permitted, write_all
from lorafleet_cluster.gateway.api.grpc.convert import (
    adapter_message,
    alias_message,
    duration,
    push_message,
    set_fields,
    version_message,
)
from lorafleet_cluster.gateway.management.adapters import Releases, shares_of
from lorafleet_cluster.gateway.management.pull import Pulls
from lorafleet_cluster.gateway.management.push import Pushes, header_of
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.request import Mix
from lorafleet_cluster.validation import validating_request
from lorafleet_store.catalog.aliases import ExpectedAlias
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import RetentionPolicy
from lorafleet_store.database import PageRequest
from lorafleet_store.names import Reference, check_name
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tensors.merge import MergeRecipe

METHODS = {
    pb.MergeAdaptersRequest.METHOD_UNSPECIFIED: "sum",
    pb.MergeAdaptersRequest.METHOD_SUM: "sum",
    pb.MergeAdaptersRequest.METHOD_SVD: "svd",
    pb.MergeAdaptersRequest.METHOD_TIES: "ties",
    pb.MergeAdaptersRequest.METHOD_DARE: "dare",
}
FORMATS: dict[int, PullFormat] = {
    pb.PullAdapterRequest.FORMAT_UNSPECIFIED: "peft",
    pb.PullAdapterRequest.FORMAT_PEFT: "peft",
    pb.PullAdapterRequest.FORMAT_GGUF: "gguf",
    pb.PullAdapterRequest.FORMAT_LITERT: "litert",
    pb.PullAdapterRequest.FORMAT_ORIGINAL: "original",
}


@dataclass
class AdapterService(AdapterServiceServicer):
    auth: Authenticator
    resolver: ModelResolver
    catalog: Catalog
    pushes: Pushes
    pulls: Pulls
    releases: Releases
    controls: AdapterWarmer

    async def PushAdapter(
        self, request_iterator: AsyncIterator[pb.PushAdapterRequest], context: Context
    ) -> pb.Version:
        async with self._working(context) as caller:
            with caller.cancel_on_revoke():
                header = await header_of(request_iterator)
            caller.grant.check_use(header.name)
            return version_message(await self.pushes.push(caller, header, request_iterator))

    async def MergeAdapters(
        self, request: pb.MergeAdaptersRequest, context: Context
    ) -> pb.MergeAdaptersResponse:
        parts = [each.name for each in request.adapters]
        async with self._working(context, request.name, *parts) as caller:
            settings = {
                k: v for k, v in set_fields(request).items() if k in MergeRecipe.model_fields
            }
            with validating_request():
                mix = Mix.model_validate({"adapters": list(map(set_fields, request.adapters))})
                recipe = MergeRecipe.model_validate(
                    settings | {"method": METHODS.get(request.method)}
                )
            version, error = await self.pushes.merge(
                caller, request.name, mix.adapters, recipe, not request.no_promote
            )
            return pb.MergeAdaptersResponse(version=version_message(version), relative_error=error)

    async def PullAdapter(  # type: ignore[override]
        self, request: pb.PullAdapterRequest, context: Context
    ) -> None:
        async with self._working(context, request.model) as caller:
            if request.format not in FORMATS:
                raise InvalidRequestError("This fleet does not know that format. Choose another.")
            pulling = self.pulls.pull(caller.share, request.model, FORMATS[request.format])
            async with aclosing(pulling) as chunks:
                with caller.cancel_on_revoke():
                    replies = (pb.PullAdapterResponse(path=p, chunk=c) async for p, c in chunks)
                    await write_all(context, replies)

    async def GetPush(self, request: pb.GetPushRequest, context: Context) -> pb.Push:
        async with self._managing(context, request.name) as grant:
            if push := await self.catalog.last_push(grant.tenant, check_name(request.name)):
                return push_message(push)
            raise NotFoundError(
                f"No push to {request.name} is running, and none has ended in the last day."
            )

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.Adapter:
        async with granted(self.auth, context, "infer", "manage") as grant:
            grant.check_use(request.name)
            if not (adapter := await self.catalog.adapter(grant.tenant, check_name(request.name))):
                raise await self.resolver.not_found(grant.tenant, request.name)
            message = adapter_message(adapter)
            message.versions.extend(map(version_message, adapter.versions.values()))
            return message

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, context: Context
    ) -> pb.ListAdaptersResponse:
        async with granted(self.auth, context, "infer", "manage") as grant:
            wanted = PageRequest.checked(request.page_size, request.page_token)
            page = await self.resolver.adapters(grant, wanted)
            adapters = map(adapter_message, page.items)
            return pb.ListAdaptersResponse(adapters=adapters, next_page_token=page.next_token)

    async def SetAlias(self, request: pb.SetAliasRequest, context: Context) -> pb.Alias:
        async with self._working(context, request.alias) as caller:
            alias = Reference.of_alias(request.alias)
            moved = await self.releases.set_alias(caller, alias, request.weights)
            return alias_message(alias, moved)

    async def RollBackAlias(self, request: pb.RollBackAliasRequest, context: Context) -> pb.Alias:
        async with self._managing(context, request.alias) as grant:
            alias, expected = Reference.of_alias(request.alias), None
            if request.HasField("expected"):
                expected = ExpectedAlias(
                    shares_of(request.expected.weights), request.expected.previous
                )
            return alias_message(alias, await self.releases.roll_back(grant, alias, expected))

    async def DeleteAlias(self, request: pb.DeleteAliasRequest, context: Context) -> Empty:
        async with self._managing(context, request.alias) as grant:
            await self.releases.delete_alias(grant, Reference.of_alias(request.alias))
            return Empty()

    async def PruneVersions(
        self, request: pb.PruneVersionsRequest, context: Context
    ) -> pb.PruneVersionsResponse:
        async with self._managing(context, request.name) as grant:
            rule = RetentionPolicy(
                set_fields(request).get("keep_last"), duration(request, "older_than")
            )
            pruned = await self.releases.prune(grant, request.name, rule, request.dry_run)
            return pb.PruneVersionsResponse(versions=map(version_message, pruned))

    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, context: Context) -> Empty:
        async with self._managing(context, request.name) as grant:
            await self.releases.delete(grant, request.name)
            return Empty()

    async def WarmAdapter(
        self, request: pb.WarmAdapterRequest, context: Context
    ) -> pb.WarmAdapterResponse:
        async with self._working(context, request.model) as caller:
            copies = set_fields(request).get("copies", 1)
            if copies < 1:
                raise InvalidRequestError("Ask for at least one copy.")
            with caller.cancel_on_revoke():
                replicas = await self.controls.warm(caller.grant.tenant, request.model, copies)
            return pb.WarmAdapterResponse(replicas=replicas)

    @asynccontextmanager
    async def _managing(self, context: Context, *adapters: str) -> AsyncIterator[Grant]:
        async with self._working(context, *adapters) as caller:
            yield caller.grant

    @asynccontextmanager
    async def _working(self, context: Context, *adapters: str) -> AsyncIterator[Caller]:
        async with permitted(self.auth, context, "manage") as caller:
            caller.grant.check_use(*adapters)
            yield caller
