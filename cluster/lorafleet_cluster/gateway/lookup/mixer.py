"""From the adapters that a request lists to the one model that is their sum."""

import secrets
from collections.abc import Sequence

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.lookup.directory import Directory, Model
from lorafleet_cluster.gateway.lookup.memo import Memo
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_store.capabilities import why_none
from lorafleet_store.mixing import plan
from lorafleet_store.mixing.live import LIVE_S, LiveMixes
from lorafleet_store.mixing.plan import Term


class Mixer:
    def __init__(self, directory: Directory, live: LiveMixes) -> None:
        self._directory = directory
        self._live = live
        self._claims = Memo(self._claim, size=100_000, keep_s=LIVE_S / 12)

    async def resolve(
        self, tenant: str, name: str, adapters: Sequence[ScaledAdapter], user: str | None = None
    ) -> Model:
        """`name` may be a base, an adapter to add the others to, or empty."""
        user = user or secrets.token_hex(8)  # one lot for all that the request names
        if not adapters:
            return await self._directory.resolve(tenant, name, user)
        terms = await self._directory.terms(tenant, adapters, user)
        lead = await self._directory.resolve(tenant, name or terms[0].version.label, user)
        if lead.version and all(term.version != lead.version for term in terms):
            terms.insert(0, Term(lead.version, 1))
        if terms == [Term(terms[0].version, 1)] and terms[0].version.content.base == lead.base.id:
            return await self._directory.resolve(tenant, terms[0].version.label)
        plan.check_summable(terms, lead.base)

        texts = [version.content.text for version, _ in terms]
        if name and lead.version:
            texts = [lead.own_text]
        if any(text != texts[0] for text in texts):
            raise InvalidRequestError(
                "These adapters differ in their chat templates, stop tokens or defaults. Put the "
                "name of the one that is to decide in `model`."
            )
        content, source = plan.summed(terms), self._directory.sources[lead.base.id]
        if content and (reasons := why_none(source.capabilities, content)):
            raise InvalidRequestError(
                f"No pool can serve this mix, of rank {content.rank}. Mix fewer adapters, or "
                f"store it at a lower rank with `lorafleet merge --method svd`. {reasons}"
            )
        pools = [p for p in source.pools if not (content and p.capabilities.why_not(content, None))]
        label, simplified = plan.label(terms), plan.simplified(terms)
        return Model(label, lead.base, content, tuple(pools), texts[0], terms=simplified)

    async def admit(self, model: Model) -> None:
        """Counts a mix against its tenant's limit."""
        if model.content and model.content.mix:
            await self._claims.get((model.content.tenant, model.content.digest))

    async def _claim(self, key: tuple[str, str]) -> None:
        tenant, digest = key
        await self._live.claim(tenant, digest, (await self._directory.tenant(tenant)).max_mixes)
