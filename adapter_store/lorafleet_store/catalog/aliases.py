"""Sets, rolls back and deletes aliases. Each change is one transaction, with its audit event."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lorafleet.errors import AliasMovedError, InvalidRequestError, NotFoundError
from lorafleet_store import audit
from lorafleet_store.catalog.reads import ALIASES, Catalog, adapter_key
from lorafleet_store.database import Database, transaction
from lorafleet_store.names import DEFAULT_ALIAS, Reference
from lorafleet_store.records import Alias

MAX_ALIASES = 32  # of one adapter


@dataclass(frozen=True)
class ExpectedAlias:
    """The precondition of a rollback: the alias as its caller last saw it."""

    shares: Mapping[int, float]
    previous: int = 0  # where a rollback would go; 0 for anywhere

    def matches(self, alias: Alias) -> bool:
        # Shares are quotients, so the same split can differ in its last bits.
        return (
            self.shares.keys() == alias.weights.keys()
            and all(math.isclose(share, alias.weights[n]) for n, share in self.shares.items())
            and self.previous in (0, *alias.history[-1:])
        )


class Aliases:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def set(
        self, tenant: str, reference: Reference, weights: Mapping[int, float], actor: str
    ) -> Alias:
        """Points an alias at one version, or splits its traffic between several."""

        def point(old: Alias | None) -> Alias:
            return Alias.after(old, weights)

        alias = await self._update(tenant, reference, point, actor, "alias.set")
        assert alias
        return alias

    async def roll_back(
        self, tenant: str, reference: Reference, actor: str, expected: ExpectedAlias | None = None
    ) -> Alias:
        """Points an alias at its previous version, unless it differs from `expected`."""

        def roll_back(old: Alias | None) -> Alias:
            if old is None:
                raise _alias_not_found(reference)
            if expected and not expected.matches(old):
                raise _alias_moved(reference, old)
            if not old.history:
                raise InvalidRequestError(
                    f"{reference} has no earlier version to go back to. Promote one by its number."
                )
            return Alias(weights={old.history[-1]: 1}, history=old.history[:-1])

        alias = await self._update(tenant, reference, roll_back, actor, "alias.rollback")
        assert alias
        return alias

    async def delete(self, tenant: str, reference: Reference, actor: str) -> None:
        """Deletes an alias other than the default one."""

        def delete(old: Alias | None) -> None:
            if old is None:
                raise _alias_not_found(reference)

        if reference.selector == DEFAULT_ALIAS:
            raise InvalidRequestError(
                f"{reference} is the adapter's own name. Name an alias, such as "
                f"{reference.name}@canary, or delete the adapter."
            )
        await self._update(tenant, reference, delete, actor, "alias.delete")

    async def _update(
        self,
        tenant: str,
        reference: Reference,
        change: Callable[[Alias | None], Alias | None],
        actor: str,
        action: str,
    ) -> Alias | None:
        """Replaces an alias with what `change` makes of it. None stands for no alias."""
        adapter = adapter_key(tenant, reference.name)

        async def attempt(pipe: Database) -> Alias | None:
            aliases = await Catalog(pipe).aliases(tenant, reference.name)
            new = change(aliases.get(str(reference.selector)))
            for number in new.weights if new else ():
                if not await pipe.hexists(adapter, f"version:{number}"):
                    raise NotFoundError(f"There is no version {reference.name}@{number}.")
            pipe.multi()
            write_alias(pipe, tenant, reference, aliases, new, actor, action)
            return new

        return await transaction(self._database, attempt, adapter)


def write_alias(
    pipe: Database,
    tenant: str,
    reference: Reference,
    aliases: Mapping[str, Alias],
    new: Alias | None,
    actor: str,
    action: str,
) -> None:
    """Queues an alias's change and its audit event. `aliases` are all the adapter's now."""
    name = str(reference.selector)
    if new == (old := aliases.get(name)):
        return
    changed = {each: alias for each, alias in {**aliases, name: new}.items() if alias}
    if len(changed.keys() - {DEFAULT_ALIAS}) > MAX_ALIASES:
        raise InvalidRequestError(f"{reference.name} has {MAX_ALIASES} aliases. Delete one first.")
    pipe.hset(adapter_key(tenant, reference.name), "aliases", ALIASES.dump_json(changed))
    audit.append_event(
        pipe, tenant, actor, action, str(reference), f"{old or 'none'} -> {new or 'none'}"
    )


def _alias_moved(reference: Reference, alias: Alias) -> AliasMovedError:
    back = f", and a rollback would go to version {alias.history[-1]}" if alias.history else ""
    return AliasMovedError(
        f"{reference} has moved meanwhile, so nothing was done. It now points at version "
        f"{alias}{back}. Look at it again before you roll it back."
    )


def _alias_not_found(reference: Reference) -> NotFoundError:
    return NotFoundError(
        f"{reference} points at no version. See `lorafleet versions {reference.name}`."
    )
