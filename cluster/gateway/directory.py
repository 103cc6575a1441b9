"""From the name in a request to a base and a version."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from adapter_store.capabilities import why_none
from adapter_store.catalog import Catalog
from adapter_store.names import Reference, quoted
from adapter_store.records import Base, Content, TextFormat, Version
from adapter_store.tenants import Tenant, Tenants
from cluster.gateway.memo import Memo
from deployments.settings import BaseSource, Pool
from lorafleet.errors import (
    ConfigurationError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)


@dataclass(frozen=True)
class Model:
    """What a request's `model` stands for, fixed for the whole of that request."""

    label: str
    base: Base
    content: Content | None  # None: the base itself
    pools: tuple[Pool, ...]  # those that serve it exactly; never empty
    own_text: TextFormat | None = None
    version: Version | None = None  # None: a base or a mix

    @property
    def text(self) -> TextFormat:
        return self.own_text or self.base.text

    @property
    def vocab_size(self) -> int:
        return (self.content and self.content.vocab_size) or self.base.vocab_size


class Directory:
    def __init__(self, sources: Sequence[BaseSource], catalog: Catalog, tenants: Tenants) -> None:
        self.sources = {source.id: source for source in sources}
        self._catalog = catalog
        self._bases = Memo(self._look_up_base, size=len(sources), keep_s=math.inf)
        self._names = Memo(self._look_up_name, size=100_000, keep_s=1)
        self._tenants = Memo(tenants.get, size=100_000, keep_s=1)

    async def resolve(self, tenant: str, name: str) -> Model:
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            return Model(found.id, await self.base(found.id), None, found.pools)
        content, pools = found.content, self._pools_for(found)
        base = await self.base(content.base)
        return Model(found.label, base, content, pools, content.text, found)

    async def version(self, tenant: str, name: str) -> Version:
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            raise InvalidRequestError(f"{found.id} is a base model. Name an adapter.")
        return found

    def find_base(self, name: str) -> BaseSource | None:
        """A base answers to its id, and to the hub id or folder that it was configured with."""
        by_model = (source for source in self.sources.values() if source.model == name)
        return self.sources.get(name) or next(by_model, None)

    async def base(self, base_id: str) -> Base:
        return await self._bases.get(base_id)

    async def tenant(self, name: str) -> Tenant:
        return await self._tenants.get(name) or Tenant(name=name)

    def forget_names(self) -> None:
        """After a write through this gateway. Other gateways catch up within a second."""
        self._names.clear()

    async def not_found(self, tenant: str, name: str) -> NotFoundError:
        reference = Reference.parse(name)
        if reference and (
            current := await self._catalog.resolve(tenant, Reference(reference.name))
        ):
            return NotFoundError(
                f"The adapter {reference.name} has no version or alias {reference.selector}. "
                f"Its current version is {current.label}."
            )
        push = reference and await self._catalog.last_push(tenant, reference.name)
        if push and push.state == "failed":
            return NotFoundError(f"There is no adapter {push.name}: its push failed. {push.error}")
        if push and push.state == "running":
            return NotFoundError(f"There is no adapter {push.name} yet: its push is still running.")
        return NotFoundError(
            f"There is no adapter {quoted(name)}. Push it first, or see `lorafleet adapters`. "
            f"The base models are: {', '.join(self.sources)}."
        )

    def _pools_for(self, version: Version) -> tuple[Pool, ...]:
        """The configuration may have changed since the push."""
        source = self.sources.get(version.content.base)
        if source is None:
            raise ConfigurationError(
                f"{version.label} was made for {version.content.base}, which this fleet is not "
                "serving. Its operator can add that base."
            )
        content, name = version.content, version.full_name
        if reasons := why_none(source.capabilities, content, name):
            raise ConfigurationError(f"No pool can serve {version.label} any more. {reasons}")
        return tuple(pool for pool in source.pools if not pool.capabilities.why_not(content, name))

    async def _look_up_base(self, base_id: str) -> Base:
        if base := await self._catalog.base(base_id):
            return base
        raise UnavailableError(f"The first replica of {base_id} is starting. Try again shortly.")

    async def _look_up_name(self, key: tuple[str, str]) -> Version | BaseSource:
        """Adapters come first, so that a base added later never answers in one's place."""
        tenant, name = key
        reference = Reference.parse(name)
        if reference and (version := await self._catalog.resolve(tenant, reference)):
            return version
        if source := self.find_base(name):
            return source
        raise await self.not_found(tenant, name)
