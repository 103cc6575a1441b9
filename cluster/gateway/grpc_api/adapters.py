"""lorafleet.v1.AdapterService."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.empty_pb2 import Empty
from ray.serve.handle import DeploymentHandle

from adapter_store.blobs import Blobs, upload_area
from adapter_store.catalog import Catalog
from adapter_store.names import NAME, Reference, check_name, quoted
from adapter_store.records import Version
from cluster.gateway import upload
from cluster.gateway.auth import Authenticator
from cluster.gateway.controls import Controls
from cluster.gateway.directory import Directory
from cluster.gateway.grpc_api.calls import Context, call
from cluster.gateway.wire import push_message, version_message
from deployments.intake.deployment import PushOrder
from deployments.settings import BaseSource
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.v1 import adapters_pb2 as pb
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceServicer

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000


class AdapterService(AdapterServiceServicer):
    def __init__(
        self,
        auth: Authenticator,
        directory: Directory,
        catalog: Catalog,
        blobs: Blobs,
        intake: DeploymentHandle[Any],
        controls: Controls,
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._catalog = catalog
        self._blobs = blobs
        self._intake = intake
        self._controls = controls

    async def PushAdapter(
        self, request_iterator: AsyncIterator[pb.PushAdapterRequest], context: Context
    ) -> pb.Version:
        async with call(self._auth, context, "manage") as tenant:
            header = (await anext(request_iterator, pb.PushAdapterRequest())).header
            self._check_header(header)
            source = await self._choose_base(tenant, header)
            base = await self._directory.base(source.id)
            upload_id = uuid.uuid4().hex
            area = upload_area(upload_id)
            files = await upload.receive(header.files, request_iterator, self._blobs, area)
            order = PushOrder(
                tenant, header.name, base, source.capabilities, upload_id, files, header.uri or None
            )
            return version_message(await asyncio.shield(self._take_in(order)))

    async def GetPush(self, request: pb.GetPushRequest, context: Context) -> pb.Push:
        async with call(self._auth, context, "manage") as tenant:
            if push := await self._catalog.last_push(tenant, check_name(request.name)):
                return push_message(push)
            raise NotFoundError(f"Nothing was pushed to {request.name} in the last day.")

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.Adapter:
        async with call(self._auth, context, "infer") as tenant:
            current = await self._catalog.resolve(tenant, Reference(check_name(request.name)))
            if current is None:
                raise await self._directory.not_found(tenant, request.name)
            versions = await self._catalog.versions(tenant, request.name)
            return pb.Adapter(
                name=request.name,
                current=version_message(current),
                versions=map(version_message, versions),
            )

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, context: Context
    ) -> pb.ListAdaptersResponse:
        async with call(self._auth, context, "infer") as tenant:
            if request.page_size < 0 or not re.fullmatch(f"({NAME})?", request.page_token):
                raise InvalidRequestError(
                    "Give a page_size of 0 or more, and no page_token but one from this call."
                )
            size = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
            versions, token = await self._catalog.page(tenant, request.page_token, size)
            adapters = [pb.Adapter(name=v.name, current=version_message(v)) for v in versions]
            return pb.ListAdaptersResponse(adapters=adapters, next_page_token=token)

    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, context: Context) -> Empty:
        async with call(self._auth, context, "manage") as tenant:
            if not await self._catalog.delete(tenant, check_name(request.name)):
                raise await self._directory.not_found(tenant, request.name)
            self._directory.forget_names()
            await self._controls.warmth.forget(tenant, request.name)
            return Empty()

    async def WarmAdapter(
        self, request: pb.WarmAdapterRequest, context: Context
    ) -> pb.WarmAdapterResponse:
        async with call(self._auth, context, "manage") as tenant:
            copies = request.copies if request.HasField("copies") else 1
            if copies < 1:
                raise InvalidRequestError("Ask for at least one copy.")
            replicas = await self._controls.warm(tenant, request.model, copies)
            return pb.WarmAdapterResponse(replicas=replicas)

    def _check_header(self, header: pb.PushHeader) -> None:
        if bool(header.files) == bool(header.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        if self._directory.find_base(check_name(header.name)):
            raise InvalidRequestError(f"{header.name} is a base model's id. Choose another name.")
        upload.check_listing(header.files)

    async def _choose_base(self, tenant: str, header: pb.PushHeader) -> BaseSource:
        sources = self._directory.sources
        choices = f"Name one of this fleet's base models: {', '.join(sources)}."
        if header.base:
            if source := self._directory.find_base(header.base):
                return source
            raise NotFoundError(f"There is no base {quoted(header.base)}. {choices}")
        if current := await self._catalog.resolve(tenant, Reference(header.name)):
            if source := sources.get(current.content.base):
                return source
            raise InvalidRequestError(
                f"{current.label} was made for {current.content.base}, which is no longer served, "
                f"so this push needs a base (--base). {choices}"
            )
        if len(sources) > 1:
            raise InvalidRequestError(f"This push needs a base (--base). {choices}")
        return next(iter(sources.values()))

    async def _take_in(self, order: PushOrder) -> Version:
        version: Version = await self._intake.push.remote(order)
        self._directory.forget_names()
        return version
