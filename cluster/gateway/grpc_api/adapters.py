"""lorafleet.v1.AdapterService."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing

from google.protobuf.empty_pb2 import Empty

from adapter_store.catalog import Catalog
from adapter_store.mixing.recipe import Recipe
from adapter_store.names import NAME, Reference, check_name
from cluster.gateway.auth import Authenticator
from cluster.gateway.controls import Controls
from cluster.gateway.directory import Directory
from cluster.gateway.grpc_api.calls import Context, call
from cluster.gateway.pushes import Pushes
from cluster.gateway.request import Mix
from cluster.gateway.wire import given, push_message, version_message
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import PullFormat
from lorafleet.v1 import adapters_pb2 as pb
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceServicer

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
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


class AdapterService(AdapterServiceServicer):
    def __init__(
        self,
        auth: Authenticator,
        directory: Directory,
        catalog: Catalog,
        pushes: Pushes,
        controls: Controls,
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._catalog = catalog
        self._pushes = pushes
        self._controls = controls

    async def PushAdapter(
        self, request_iterator: AsyncIterator[pb.PushAdapterRequest], context: Context
    ) -> pb.Version:
        async with call(self._auth, context, "manage") as tenant:
            header = (await anext(request_iterator, pb.PushAdapterRequest())).header
            return version_message(await self._pushes.push(tenant, header, request_iterator))

    async def MergeAdapters(
        self, request: pb.MergeAdaptersRequest, context: Context
    ) -> pb.MergeAdaptersResponse:
        async with call(self._auth, context, "manage") as tenant:
            settings = {k: v for k, v in given(request).items() if k in Recipe.model_fields}
            with checking_a_request():
                mix = Mix.model_validate({"adapters": list(map(given, request.adapters))})
                recipe = Recipe.model_validate(settings | {"method": METHODS.get(request.method)})
            version, error = await self._pushes.merge(tenant, request.name, mix.adapters, recipe)
            return pb.MergeAdaptersResponse(version=version_message(version), relative_error=error)

    async def PullAdapter(
        self, request: pb.PullAdapterRequest, context: Context
    ) -> AsyncIterator[pb.PullAdapterResponse]:
        async with call(self._auth, context, "manage") as tenant:
            if request.format not in FORMATS:
                raise InvalidRequestError("This fleet does not know that format. Choose another.")
            pulling = self._pushes.pull(tenant, request.model, FORMATS[request.format])
            async with aclosing(pulling) as chunks:
                async for path, chunk in chunks:
                    yield pb.PullAdapterResponse(path=path, chunk=chunk)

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
