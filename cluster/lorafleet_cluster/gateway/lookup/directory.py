"""From the name in a request to a base and a version."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from lorafleet.errors import (
    ConfigurationError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from lorafleet_cluster.gateway.lookup import splitting
from lorafleet_cluster.gateway.lookup.contact import Contact
from lorafleet_cluster.gateway.lookup.known import Known
from lorafleet_cluster.gateway.lookup.memo import Memo
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_deployments.settings import BaseSource, Pool
from lorafleet_store.capabilities import why_none
from lorafleet_store.catalog import Adapter, Catalog, Split
from lorafleet_store.keys import Grant
from lorafleet_store.mixing.plan import Term, label
from lorafleet_store.names import DEFAULT_ALIAS, Reference, quoted
from lorafleet_store.paging import Page, PageRequest
from lorafleet_store.records import Base, Content, TextFormat, Version
from lorafleet_store.tenants import Tenant, Tenants


@dataclass(frozen=True)
class Model:
    """What a request's `model` stands for, fixed for the whole of that request."""

    label: str
    base: Base
    content: Content | None  # None: the base itself
    pools: tuple[Pool, ...]  # those that serve it exactly; never empty
    own_text: TextFormat | None = None
    version: Version | None = None  # None: a base or a mix
    terms: tuple[Term, ...] = ()  # a mix's, simplified

    @cached_property
    def billed_as(self) -> tuple[str, int]:
        """The ledger's adapter and version, which are the same however a mix was written."""
        match self.terms or ([Term(self.version, 1)] if self.version else []):
            case [Term(version, 1)]:
                return version.name, version.number
            case terms:
                return label(terms), 0

    @property
    def text(self) -> TextFormat:
        return self.own_text or self.base.text

    @property
    def vocab_size(self) -> int:
        return (self.content and self.content.vocab_size) or self.base.vocab_size

    @property
    def largest_context(self) -> int:
        return max(pool.context_for(self.base) for pool in self.pools)


class Directory:
    def __init__(
        self, sources: Sequence[BaseSource], catalog: Catalog, tenants: Tenants, contact: Contact
    ) -> None:
        self.sources = {source.id: source for source in sources}
        self._catalog = catalog
        self._contact = contact
        self._pinned: dict[str, Base] = {}
        self._bases = Memo(self._look_up_base, size=len(sources), keep_s=1)
        names = Known(contact, self._look_up_name, lambda key, _: (key[0], key[1].split("@")[0]))
        self._names = Memo(names.get, size=100_000, keep_s=1)
        settings = Known(contact, tenants.get, lambda name, _: (name, name))
        self._tenants = Memo(settings.get, size=100_000, keep_s=1)

    async def resolve(self, tenant: str, name: str, user: str = "") -> Model:
        """`user` decides between the versions of a split alias."""
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            return Model(found.id, await self.base(found.id), None, self.sources[found.id].pools)
        version = splitting.choose(found, user)
        content, pools = version.content, self.pools_for(version)
        base = await self.base(content.base)
        return Model(version.label, base, content, pools, content.text, version)

    async def split(self, tenant: str, name: str) -> Split:
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            raise InvalidRequestError(f"{found.id} is a base model. Name an adapter.")
        return found

    async def version(self, tenant: str, name: str, user: str | None = None) -> Version:
        """With no user to decide, a split alias is refused."""
        split = await self.split(tenant, name)
        if user is None and len(split) > 1:
            labels = " and ".join(version.label for version, _ in split)
            raise InvalidRequestError(f"{name} is split between {labels}. Name one of those.")
        return splitting.choose(split, user or "")

    async def terms(
        self, tenant: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> list[Term]:
        return [Term(await self.version(tenant, each.name, user), each.scale) for each in adapters]

    async def adapters(self, grant: Grant, wanted: PageRequest) -> Page[Adapter]:
        """Those that the key may use."""
        if grant.adapter:
            return Page(await self._catalog.summaries(grant.tenant, [grant.adapter]), "")
        return await self._catalog.page(grant.tenant, wanted)

    def find_base(self, name: str) -> BaseSource | None:
        """A base answers to its id, and to the hub id or folder that it was configured with."""
        by_model = (source for source in self.sources.values() if source.model == name)
        return self.sources.get(name) or next(by_model, None)

    async def base(self, base_id: str) -> Base:
        return await self._bases.get(base_id)

    async def tenant(self, name: str) -> Tenant:
        return await self._tenants.get(name) or Tenant(name=name, state="deleted")

    def forget(self) -> None:
        """After a write through this gateway. Other gateways catch up within a second."""
        self._names.clear()
        self._tenants.clear()

    async def not_found(self, tenant: str, name: str) -> NotFoundError:
        reference = Reference.parse(name)
        if reference and await self._catalog.summaries(tenant, [reference.name]):
            see = f"See `lorafleet versions {reference.name}`."
            if reference.selector == DEFAULT_ALIAS:
                return NotFoundError(
                    f"No version of {reference.name} has been promoted. Promote one, or call it "
                    f"by its number. {see}"
                )
            return NotFoundError(
                f"The adapter {reference.name} has no version or alias {reference.selector}. {see}"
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

    def pools_for(self, version: Version) -> tuple[Pool, ...]:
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
        known = self._pinned.get(base_id)
        if known is None:
            return await self._learn_base(base_id)
        if known.text.sampling is None:  # its next replica will complete it. No other changes
            return await self._contact.ask(partial(self._learn_base, base_id), lambda: known)
        return known

    async def _learn_base(self, base_id: str) -> Base:
        if base := await self._catalog.base(base_id) or self._pinned.get(base_id):
            self._pinned[base_id] = base
            return base
        raise UnavailableError(f"The first replica of {base_id} is starting. Try again shortly.")

    async def _look_up_name(self, key: tuple[str, str]) -> Split | BaseSource:
        """Adapters come first, so that a base added later never answers in one's place."""
        tenant, name = key
        reference = Reference.parse(name)
        if reference and (split := await self._catalog.resolve(tenant, reference)):
            return split
        if source := self.find_base(name):
            return source
        raise await self.not_found(tenant, name)
