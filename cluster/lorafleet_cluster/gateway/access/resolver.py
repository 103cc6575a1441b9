"""Resolves the model in a request to a base, an adapter's version or a mix of adapters."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from lorafleet.errors import (
    ConfigurationError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from lorafleet_cluster.gateway.access.cache import (
    AsyncTTLCache,
    FallbackCache,
    RedisMonitor,
    Subject,
)
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_store.catalog.reads import AdapterEntry, Catalog, TrafficSplit
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.fleet.capabilities import why_no_pool_serves
from lorafleet_store.names import DEFAULT_ALIAS, Reference, quoted
from lorafleet_store.records import Base, Content, Feature, TextFormat, Version
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tenants.rate_limits import MIX_WINDOW_S, MixLimiter
from lorafleet_store.tenants.tenants import Tenant, Tenants
from lorafleet_store.tensors.mix import MixTerm, check_mixable, mix_content, mix_label, simplify_mix


@dataclass(frozen=True)
class ResolvedModel:
    """What a request's `model` stands for, fixed for the whole of that request."""

    label: str
    base: Base
    content: Content | None  # None: the base itself
    pools: tuple[Pool, ...]  # those that serve it exactly; never empty
    own_text: TextFormat | None = None  # the adapter's tokenizer and template, if it has its own
    version: Version | None = None  # None: a base or a mix
    terms: tuple[MixTerm, ...] = ()  # a mix's, simplified

    @cached_property
    def billed_as(self) -> tuple[str, int]:
        """The adapter and version in the usage ledger: the same however a mix was written."""
        match self._as_terms:
            case [MixTerm(version, 1)]:
                return version.name, version.number
            case terms:
                return mix_label(terms), 0

    @property
    def other_base(self) -> str:
        """How the bases that its adapters were trained on differ from this one, if any does."""
        return "; ".join(sorted({term.version.other_base for term in self._as_terms} - {""}))

    @property
    def text(self) -> TextFormat:
        return self.own_text or self.base.text

    @property
    def vocab_size(self) -> int:
        return (self.content and self.content.vocab_size) or self.base.vocab_size

    @property
    def largest_context(self) -> int:
        return max(pool.context_for(self.base) for pool in self.pools)

    def pools_with_token(self, token_id: int) -> tuple[Pool, ...]:
        """Return the pools whose vocabulary has a token. Some leave unused added tokens out."""
        if token_id < self.base.vocab_size:
            return self.pools
        return tuple(pool for pool in self.pools if Feature.ROWS in pool.capabilities.features)

    @property
    def _as_terms(self) -> tuple[MixTerm, ...]:
        return self.terms or ((MixTerm(self.version, 1),) if self.version else ())


class ModelResolver:
    """Looks up bases, adapters' names and tenants, through caches that outlast a Redis outage."""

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
        names = FallbackCache(monitor, self._look_up_name, lambda key, _: _subject_of_name(*key))
        self._names = AsyncTTLCache(names.get, size=100_000, ttl_s=1)
        settings = FallbackCache(monitor, tenants.get, lambda name, _: (name, name))
        self._tenants = AsyncTTLCache(settings.get, size=100_000, ttl_s=1)
        monitor.listeners.append(self._forget_names)

    async def resolve(self, tenant: str, name: str, user: str = "") -> ResolvedModel:
        """Resolve a name to a base or a version. `user` chooses among a split alias's versions."""
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            base = await self.base(found.id)
            return ResolvedModel(found.id, base, None, self.sources[found.id].pools)
        version = choose_version(found, user)
        content, pools = version.content, self.pools_for(version)
        base = await self.base(content.base)
        return ResolvedModel(version.label, base, content, pools, content.text, version)

    def with_names(self, look_up: Callable[[str], TrafficSplit]) -> Self:
        """Return a resolver that finds adapters with `look_up`, which raises for an unknown one."""

        async def find(key: tuple[str, str]) -> TrafficSplit | BaseSource:
            try:
                return look_up(key[1])
            except NotFoundError:
                if source := self.find_base(key[1]):
                    return source
                raise

        fixed = copy(self)
        fixed._names = AsyncTTLCache(find, size=1000, ttl_s=math.inf)
        return fixed

    async def split(self, tenant: str, name: str) -> TrafficSplit:
        """Return the versions that an adapter's name stands for, with their shares of traffic."""
        found = await self._names.get((tenant, name))
        if isinstance(found, BaseSource):
            raise InvalidRequestError(f"{found.id} is a base model. Name an adapter.")
        return found

    async def version(self, tenant: str, name: str, user: str | None = None) -> Version:
        """Resolve an adapter's name to one version. Without a user, reject a split alias."""
        split = await self.split(tenant, name)
        if user is None and len(split) > 1:
            labels = " and ".join(version.label for version, _ in split)
            raise InvalidRequestError(f"{name} is split between {labels}. Name one of those.")
        return choose_version(split, user or "")

    async def terms(
        self, tenant: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> list[MixTerm]:
        """Resolve each adapter of a mix, as `version` does."""
        return [
            MixTerm(await self.version(tenant, each.name, user), each.scale) for each in adapters
        ]

    async def adapters(self, grant: Grant, wanted: PageRequest) -> Page[AdapterEntry]:
        """List the adapters that a key may use."""
        if grant.adapter:
            return Page(await self._catalog.summaries(grant.tenant, [grant.adapter]), "")
        return await self._catalog.page(grant.tenant, wanted)

    def find_base(self, name: str) -> BaseSource | None:
        """Find a base by its id, or by the hub id or folder that it was configured with."""
        by_model = (source for source in self.sources.values() if source.model == name)
        return self.sources.get(name) or next(by_model, None)

    async def base(self, base_id: str) -> Base:
        """Return a base's pinned record, or raise if its first replica has yet to pin it."""
        return await self._bases.get(base_id)

    async def tenant(self, name: str) -> Tenant:
        """Return a tenant's settings. An unknown tenant counts as deleted."""
        return await self._tenants.get(name) or Tenant(name=name, state="deleted")

    def invalidate(self) -> None:
        """Clear the caches after a write through this gateway. Others catch up within a second."""
        self._names.clear()
        self._tenants.clear()

    async def _forget_names(self, changed: set[Subject]) -> None:
        """Follow another gateway's push as soon as Redis tells of it, well within that second."""
        if changed:
            self._names.forget(lambda key: _subject_of_name(*key) in changed)

    async def not_found(self, tenant: str, name: str) -> NotFoundError:
        """Return the error that says why a name does not resolve."""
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
        push = reference and await self._catalog.pushes.last(tenant, reference.name)
        if push and push.state == "failed":
            return NotFoundError(f"There is no adapter {push.name}: its push failed. {push.error}")
        if push and push.state == "running":
            return NotFoundError(f"There is no adapter {push.name} yet: its push is still running.")
        return NotFoundError(
            f"There is no adapter {quoted(name)}. Push it first, or see `lorafleet adapters`. "
            f"The base models are: {', '.join(self.sources)}."
        )

    def pools_for(self, version: Version) -> tuple[Pool, ...]:
        """Return the pools that can serve a version.

        Raise if there are none, since the configuration may have changed after its push.
        """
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
        pinned, read = self._pinned.get(base_id), partial(self._read_base, base_id)
        if pinned is None:
            return await read()
        # A pinned base never changes, except that a replica may add missing sampling defaults.
        if pinned.text.sampling is None:
            return await self._monitor.with_fallback(read, lambda: pinned)
        return pinned

    async def _read_base(self, base_id: str) -> Base:
        if base := await self._catalog.base(base_id) or self._pinned.get(base_id):
            self._pinned[base_id] = base
            return base
        raise UnavailableError(f"The first replica of {base_id} is starting. Try again shortly.")

    async def _look_up_name(self, key: tuple[str, str]) -> TrafficSplit | BaseSource:
        """Find an adapter, or else a base. So a base added later never takes an adapter's name."""
        tenant, name = key
        reference = Reference.parse(name)
        if reference and (split := await self._catalog.resolve(tenant, reference)):
            return split
        if source := self.find_base(name):
            return source
        raise await self.not_found(tenant, name)


class MixResolver:
    """Resolves a name and a list of scaled adapters to the one model that is their sum."""

    def __init__(self, resolver: ModelResolver, limiter: MixLimiter) -> None:
        self._resolver = resolver
        self._limiter = limiter
        self._claims = AsyncTTLCache(self._claim, size=100_000, ttl_s=MIX_WINDOW_S / 12)

    async def resolve(
        self, tenant: str, name: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> ResolvedModel:
        """Resolve a model. `name` is a base, an adapter to add the others to, or empty."""
        user = user or secrets.token_hex(8)  # so all of a request's split aliases get one user
        if not adapters:
            return await self._resolver.resolve(tenant, name, user)
        terms = await self._resolver.terms(tenant, adapters, user)
        lead = await self._resolver.resolve(tenant, name or terms[0].version.label, user)
        if lead.version and all(term.version != lead.version for term in terms):
            terms.insert(0, MixTerm(lead.version, 1))
        first = terms[0].version
        if terms == [MixTerm(first, 1)] and first.content.base == lead.base.id:  # no mix at all
            return await self._resolver.resolve(tenant, first.label)
        check_mixable(terms, lead.base)

        texts = [version.content.text for version, _ in terms]
        if name and lead.version:
            texts = [lead.own_text]
        if any(text != texts[0] for text in texts):
            raise InvalidRequestError(
                "These adapters differ in their chat templates, stop tokens or defaults. Put the "
                "name of the one that is to decide in `model`."
            )
        content, source = mix_content(terms), self._resolver.sources[lead.base.id]
        if content and (reasons := why_no_pool_serves(source.capabilities, content)):
            raise InvalidRequestError(
                f"No pool can serve this mix, of rank {content.rank}. Mix fewer adapters, or "
                f"store it at a lower rank with `lorafleet merge --method svd`. {reasons}"
            )
        pools = [p for p in source.pools if not (content and p.capabilities.why_not(content, None))]
        label, simplified = mix_label(terms), simplify_mix(terms)
        return ResolvedModel(label, lead.base, content, tuple(pools), texts[0], terms=simplified)

    async def admit(self, model: ResolvedModel) -> None:
        """Count a mix against its tenant's `max_mixes`, or reject it."""
        if model.content and model.content.mix:
            await self._claims.get((model.content.tenant, model.content.digest))

    async def _claim(self, key: tuple[str, str]) -> None:
        tenant, digest = key
        await self._limiter.claim(tenant, digest, (await self._resolver.tenant(tenant)).max_mixes)


def choose_version(split: TrafficSplit, user: str) -> Version:
    """Choose which version of a split alias answers a user, by weighted rendezvous hashing.

    Every gateway thus agrees, and a canary that grows loses no user.
    """

    def score(entry: tuple[Version, float]) -> float:
        version, share = entry
        digest = hashlib.sha256(f"{version.full_name} {user}".encode(errors="replace")).digest()
        uniform = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return share / -math.log(uniform)

    return (max(split, key=score) if len(split) > 1 else split[0])[0]


def _subject_of_name(tenant: str, name: str) -> Subject:
    """A version is its own subject, or each push would look up all the earlier ones again."""
    reference = Reference.parse(name)
    if reference and isinstance(reference.selector, int):
        return tenant, str(reference)
    return tenant, name.partition("@")[0]
