"""The durable catalog: pinned bases, and each tenant's adapters with their versions.

bases                        hash: id -> Base
tenant:T:adapters            sorted set of names, for paging
tenant:T:adapter:NAME        hash: version:N -> Version, digest:D -> N, alias:A -> Alias
tenant:T:last_numbers        hash: name -> its highest version number. Outlives the adapter.
tenant:T:push:NAME           Push, expiring
"""

from collections.abc import Sequence
from typing import Any

from adapter_store.database import Database, key
from adapter_store.names import DEFAULT_ALIAS, FullName, Reference
from adapter_store.records import Alias, Base, Content, Origin, Push, Version

PUSH_KEPT_S = 24 * 3600


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def pin(self, base: Base) -> Base:
        """Record a base unless its id is taken. Returns the record that stands."""
        await self._database.hsetnx(key("bases"), base.id, base.model_dump_json())
        return Base.model_validate_json(await self._database.hget(key("bases"), base.id))

    async def base(self, base_id: str) -> Base | None:
        stored = await self._database.hget(key("bases"), base_id)
        return Base.model_validate_json(stored) if stored else None

    async def add_version(
        self, name: str, content: Content, origin: Origin, warnings: Sequence[str] = ()
    ) -> Version:
        """Point the name at this content, as a new version unless an old one has its digest."""
        adapter = _adapter_key(content.tenant, name)
        last_numbers = key("tenant", content.tenant, "last_numbers")

        async def add(pipe: Any) -> Version:
            known = await pipe.hget(adapter, f"digest:{content.digest}")
            version = await self._version(adapter, int(known)) if known else None
            last_number = int(await pipe.hget(last_numbers, name) or 0)
            pipe.multi()
            if version is None or version.content.base != content.base:  # one model, two ids
                version = Version(
                    name=name,
                    number=last_number + 1,
                    content=content,
                    origin=origin,
                    warnings=tuple(warnings),
                )
                pipe.hset(last_numbers, name, version.number)
                pipe.hset(adapter, f"version:{version.number}", version.model_dump_json())
                pipe.hset(adapter, f"digest:{content.digest}", version.number)
                pipe.zadd(key("tenant", content.tenant, "adapters"), {name: 0})
            alias = Alias(weights={version.number: 1})
            pipe.hset(adapter, f"alias:{DEFAULT_ALIAS}", alias.model_dump_json())
            return version

        added: Version = await self._database.transaction(add, adapter, value_from_callable=True)
        return added

    async def resolve(self, tenant: str, reference: Reference) -> Version | None:
        adapter = _adapter_key(tenant, reference.name)
        if isinstance(reference.selector, int):
            return await self._version(adapter, reference.selector)
        stored = await self._database.hget(adapter, f"alias:{reference.selector}")
        return await self._version(adapter, _number(stored)) if stored else None

    async def find(self, name: FullName) -> Version | None:
        return await self._version(_adapter_key(name.tenant, name.name), name.number)

    async def versions(self, tenant: str, name: str) -> list[Version]:
        fields = await self._database.hgetall(_adapter_key(tenant, name))
        stored = [value for field, value in fields.items() if field.startswith("version:")]
        return sorted(map(Version.model_validate_json, stored), key=lambda v: v.number)

    async def page(self, tenant: str, after: str, size: int) -> tuple[list[Version], str]:
        """Current versions in order of name, and the name to go on after (empty at the end)."""
        names = await self._database.zrangebylex(
            key("tenant", tenant, "adapters"), f"({after}", "+", start=0, num=size + 1
        )
        adapters = [_adapter_key(tenant, name) for name in names[:size]]
        async with self._database.pipeline(transaction=False) as pipe:
            for adapter in adapters:
                pipe.hget(adapter, f"alias:{DEFAULT_ALIAS}")
            for adapter, alias in zip(adapters, await pipe.execute(), strict=True):
                if alias:  # else deleted since the names were read
                    pipe.hget(adapter, f"version:{_number(alias)}")
            versions = [Version.model_validate_json(v) for v in await pipe.execute() if v]
        return versions, names[size - 1] if len(names) > size else ""

    async def current_versions(self, tenant: str) -> list[Version]:
        versions, after = await self.page(tenant, "", 1000)
        while after:
            more, after = await self.page(tenant, after, 1000)
            versions += more
        return versions

    async def delete(self, tenant: str, name: str) -> bool:
        async with self._database.pipeline() as pipe:
            pipe.delete(_adapter_key(tenant, name))
            pipe.delete(key("tenant", tenant, "push", name))
            pipe.zrem(key("tenant", tenant, "adapters"), name)
            existed, *_ = await pipe.execute()
        return bool(existed)

    async def note_push(self, tenant: str, push: Push, keep_s: float = PUSH_KEPT_S) -> None:
        name = key("tenant", tenant, "push", push.name)
        await self._database.set(name, push.model_dump_json(), ex=int(keep_s))

    async def last_push(self, tenant: str, name: str) -> Push | None:
        stored = await self._database.get(key("tenant", tenant, "push", name))
        return Push.model_validate_json(stored) if stored else None

    async def _version(self, adapter: str, number: int) -> Version | None:
        stored = await self._database.hget(adapter, f"version:{number}")
        return Version.model_validate_json(stored) if stored else None


def _adapter_key(tenant: str, name: str) -> str:
    return key("tenant", tenant, "adapter", name)


def _number(stored_alias: str) -> int:
    (number,) = Alias.model_validate_json(stored_alias).weights
    return number
