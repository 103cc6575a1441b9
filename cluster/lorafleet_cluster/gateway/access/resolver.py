"""Resolves the model in a request to a base, an adapter's version or a mix of adapters."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from lorafleet.errors import (
    ConfigurationError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from lorafleet_cluster.gateway.access.cache import AsyncTTLCache, FallbackCache, RedisMonitor
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_store.catalog.reads import AdapterEntry, Catalog, TrafficSplit
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.fleet.capabilities import why_no_pool_serves
from lorafleet_store.names import DEFAULT_ALIAS, Reference, quoted
from lorafleet_store.records import Base, Content, TextFormat, Version
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tenants.rate_limits import MIX_WINDOW_S, MixLimiter
from lorafleet_store.tenants.tenants import Tenant, Tenants
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.mix import MixTerm, mix_label

# Which of an alias's versions answers a user.


def choose_version(split: TrafficSplit, user: str) -> Version:
    """Weighted rendezvous hashing: every gateway agrees, and a canary that grows loses no user."""

    def score(entry: tuple[Version, float]) -> float:
        version, share = entry
        digest = hashlib.sha256(f"{version.full_name} {user}".encode(errors="replace")).digest()
        lot = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return share / -math.log(lot)

    return (max(split, key=score) if len(split) > 1 else split[0])[0]


# From the name in a request to a base and a version.


@dataclass(frozen=True)
class ResolvedModel:
    """What a request's `model` stands for, fixed for the whole of that request."""

    label: str
    base: Base
    content: Content | None  # None: the base itself
    pools: tuple[Pool, ...]  # those that serve it exactly; never empty
    own_text: TextFormat | None = None
    version: Version | None = None  # None: a base or a mix
    terms: tuple[MixTerm, ...] = ()  # a mix's, simplified

    @cached_property
    def billed_as(self) -> tuple[str, int]:
        """The ledger's adapter and version, which are the same however a mix was written."""
        match self.terms or ([MixTerm(self.version, 1)] if self.version else []):
            case [MixTerm(version, 1)]:
                return version.name, version.number
            case terms:
                return mix_label(terms), 0

    @property
    def text(self) -> TextFormat:
        return self.own_text or self.base.text

    @property
    def vocab_size(self) -> int:
        return (self.content and self.content.vocab_size) or self.base.vocab_size

    @property
    def largest_context(self) -> int:
        return max(pool.context_for(self.base) for pool in self.pools)


class ModelResolver:
    def __init__(
        self,
        sources: Sequence[BaseSource],
        catalog: Catalog,
        tenants: Tenants,
        monitor: RedisMonitor,
    ) -> None:
        self.sources = {source.id: source for source in sources}
        self._catalog = catalog
        self._monitor = monitor
        self._pinned: dict[str, Base] = {}
        self._bases = AsyncTTLCache(self._look_up_base, size=len(sources), ttl_s=1)
        names = FallbackCache(
            monitor, self._look_up_name, lambda key, _: (key[0], key[1].split("@")[0])
        )
        self._names = AsyncTTLCache(names.get, size=100_000, ttl_s=1)
        settings = FallbackCache(monitor, tenants.get, lambda name, _: (name, name))
        self._tenants = AsyncTTLCache(settings.get, size=100_000, ttl_s=1)

    async def resolve(self, tenant: str, name: str, user: str = "") -> ResolvedModel:
        """`user` decides between the versions of a split alias."""
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            return ResolvedModel(
                found.id, await self.base(found.id), None, self.sources[found.id].pools
            )
        version = choose_version(found, user)
        content, pools = version.content, self.pools_for(version)
        base = await self.base(content.base)
        return ResolvedModel(version.label, base, content, pools, content.text, version)

    async def split(self, tenant: str, name: str) -> TrafficSplit:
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
        return choose_version(split, user or "")

    async def terms(
        self, tenant: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> list[MixTerm]:
        return [
            MixTerm(await self.version(tenant, each.name, user), each.scale) for each in adapters
        ]

    async def adapters(self, grant: Grant, wanted: PageRequest) -> Page[AdapterEntry]:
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

    def invalidate(self) -> None:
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
        if reasons := why_no_pool_serves(source.capabilities, content, name):
            raise ConfigurationError(f"No pool can serve {version.label} any more. {reasons}")
        return tuple(pool for pool in source.pools if not pool.capabilities.why_not(content, name))

    async def _look_up_base(self, base_id: str) -> Base:
        known = self._pinned.get(base_id)
        if known is None:
            return await self._learn_base(base_id)
        if known.text.sampling is None:  # its next replica will complete it. No other changes
            return await self._monitor.with_fallback(
                partial(self._learn_base, base_id), lambda: known
            )
        return known

    async def _learn_base(self, base_id: str) -> Base:
        if base := await self._catalog.base(base_id) or self._pinned.get(base_id):
            self._pinned[base_id] = base
            return base
        raise UnavailableError(f"The first replica of {base_id} is starting. Try again shortly.")

    async def _look_up_name(self, key: tuple[str, str]) -> TrafficSplit | BaseSource:
        """Adapters come first, so that a base added later never answers in one's place."""
        tenant, name = key
        reference = Reference.parse(name)
        if reference and (split := await self._catalog.resolve(tenant, reference)):
            return split
        if source := self.find_base(name):
            return source
        raise await self.not_found(tenant, name)


# From the adapters that a request lists to the one model that is their sum.


class MixResolver:
    def __init__(self, resolver: ModelResolver, live: MixLimiter) -> None:
        self._resolver = resolver
        self._live = live
        self._claims = AsyncTTLCache(self._claim, size=100_000, ttl_s=MIX_WINDOW_S / 12)

    async def resolve(
        self, tenant: str, name: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> ResolvedModel:
        """`name` may be a base, an adapter to add the others to, or empty."""
        user = user or secrets.token_hex(8)  # one lot for all that the request names
        if not adapters:
            return await self._resolver.resolve(tenant, name, user)
        terms = await self._resolver.terms(tenant, adapters, user)
        lead = await self._resolver.resolve(tenant, name or terms[0].version.label, user)
        if lead.version and all(term.version != lead.version for term in terms):
            terms.insert(0, MixTerm(lead.version, 1))
        if (
            terms == [MixTerm(terms[0].version, 1)]
            and terms[0].version.content.base == lead.base.id
        ):
            return await self._resolver.resolve(tenant, terms[0].version.label)
        mix.check_mixable(terms, lead.base)

        texts = [version.content.text for version, _ in terms]
        if name and lead.version:
            texts = [lead.own_text]
        if any(text != texts[0] for text in texts):
            raise InvalidRequestError(
                "These adapters differ in their chat templates, stop tokens or defaults. Put the "
                "name of the one that is to decide in `model`."
            )
        content, source = mix.mix_content(terms), self._resolver.sources[lead.base.id]
        if content and (reasons := why_no_pool_serves(source.capabilities, content)):
            raise InvalidRequestError(
                f"No pool can serve this mix, of rank {content.rank}. Mix fewer adapters, or "
                f"store it at a lower rank with `lorafleet merge --method svd`. {reasons}"
            )
        pools = [p for p in source.pools if not (content and p.capabilities.why_not(content, None))]
        label, simplified = mix.mix_label(terms), mix.simplify_mix(terms)
        return ResolvedModel(label, lead.base, content, tuple(pools), texts[0], terms=simplified)

    async def admit(self, model: ResolvedModel) -> None:
        """Counts a mix against its tenant's limit."""
        if model.content and model.content.mix:
            await self._claims.get((model.content.tenant, model.content.digest))

    async def _claim(self, key: tuple[str, str]) -> None:
        tenant, digest = key
        await self._live.claim(tenant, digest, (await self._resolver.tenant(tenant)).max_mixes)
