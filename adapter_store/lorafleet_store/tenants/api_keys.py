"""API keys, and what each may do. Only a key's hash is ever stored.

keys             hash: a key's hash -> Grant
tenant:T:keys    sorted set of `ID HASH`, for paging
"""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Literal, get_args

from pydantic import Field

from lorafleet.errors import InvalidRequestError, NotFoundError, PermissionDeniedError
from lorafleet_store import audit
from lorafleet_store.database import Database, Page, PageRequest, iter_pages, redis_key, transaction
from lorafleet_store.names import DEFAULT_TENANT, check_name, quoted
from lorafleet_store.records import Record
from lorafleet_store.tenants.tenants import Tenant, Tenants, add_tenant, tenant_key

Scope = Literal["infer", "manage", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
ADMIN_KEY_ID = "admin"  # the id of the one that the fleet is started with


class Grant(Record):
    """What a key stands for."""

    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    tenant: str
    scopes: frozenset[Scope]
    adapter: str | None = None  # the only one that it may use
    label: str = Field("", max_length=128)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    expires: datetime | None = None

    @property
    def actor(self) -> str:
        return f"{self.tenant}/{self.id}"

    @property
    def is_operator(self) -> bool:
        return self.tenant == DEFAULT_TENANT and "admin" in self.scopes

    def may_use(self, model: str) -> bool:
        return self.adapter in (None, model.partition("@")[0])

    def check_use(self, *models: str) -> None:
        """Call it before looking, so that a refusal says nothing of what exists."""
        if not all(map(self.may_use, models)):
            raise self._limited()

    def check_generation(self, model: str, mix: Sequence[tuple[str, float]]) -> None:
        """A key for one adapter gets it whole: scaled down or cancelled out, it is the base."""
        model = model or (mix[0][0] if mix else "")
        self.check_use(model, *(name for name, _ in mix))
        if self.adapter and list(mix) not in ([], [(model, 1)]):
            raise PermissionDeniedError(
                f"This key is only for the adapter {self.adapter}, unscaled and unmixed. Leave "
                "`adapters` out."
            )

    def check_base_use(self) -> None:
        """One may have the name of the key's adapter as its id."""
        if self.adapter:
            raise self._limited()

    def target_tenant(self, tenant: str) -> str:
        """The tenant that a call about a whole tenant is for. Empty means the key's own."""
        if self.adapter:
            raise self._limited()
        if tenant not in ("", self.tenant) and not self.is_operator:
            raise PermissionDeniedError(
                f"This key belongs to {self.tenant}. Only an operator's key may name another."
            )
        return check_name(tenant or self.tenant, "a tenant's")

    def _limited(self) -> PermissionDeniedError:
        return PermissionDeniedError(f"This key is only for the adapter {self.adapter}.")


def new_key() -> str:
    return "lf-" + secrets.token_urlsafe(32)


def hash_key(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


class ApiKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def grant(self, key_hash: str) -> Grant | None:
        stored = await self._database.hget(redis_key("keys"), key_hash)
        return Grant.model_validate_json(stored) if stored else None

    async def page(self, tenant: str, wanted: PageRequest) -> Page[Grant]:
        # `!` comes just after the space, so this skips the token's own entry.
        entries = await self._database.zrangebylex(
            _index(tenant), f"[{wanted.token}!", "+", 0, wanted.size + 1
        )
        hashes = [entry.split()[1] for entry in entries[: wanted.size]]
        stored = await self._database.hmget(redis_key("keys"), hashes) if hashes else []
        grants = [Grant.model_validate_json(each) for each in stored if each]
        return Page(grants, wanted.next_token([entry.split()[0] for entry in entries]))

    async def create(self, grant: Grant, actor: str) -> str:
        """Returns the secret."""
        secret = new_key()

        async def create(pipe: Database) -> None:
            await Tenants(pipe).require(grant.tenant)
            pipe.multi()
            _add(pipe, hash_key(secret), grant)
            audit.append_event(pipe, grant.tenant, actor, "key.create", grant.id, _describe(grant))

        await transaction(self._database, create, tenant_key(grant.tenant))
        return secret

    async def revoke(self, tenant: str, key_id: str, actor: str) -> None:
        if (tenant, key_id) == (DEFAULT_TENANT, ADMIN_KEY_ID):
            raise InvalidRequestError(
                "The fleet is started with this key. To end it, start the fleet with another "
                "LORAFLEET_ADMIN_KEY."
            )

        async def revoke(pipe: Database) -> None:
            if not (key_hash := await ApiKeys(pipe).hash_of(tenant, key_id)):
                raise NotFoundError(
                    f"{tenant} has no key with the id {quoted(key_id)}. See `lorafleet keys list`."
                )
            pipe.multi()
            _remove(pipe, tenant, key_id, key_hash)
            audit.append_event(pipe, tenant, actor, "key.revoke", key_id)

        await transaction(self._database, revoke, _index(tenant))

    async def revoke_all(self, tenant: str, actor: str) -> None:
        async for grant in iter_pages(partial(self.page, tenant)):
            await self.revoke(tenant, grant.id, actor)

    async def hash_of(self, tenant: str, key_id: str) -> str | None:
        found = await self._database.zrangebylex(_index(tenant), f"[{key_id} ", f"({key_id}!")
        return str(found[0].split()[1]) if found else None

    async def drop_admin_key(self) -> None:
        """For a stopped fleet, whose next start sets one."""
        if key_hash := await self.hash_of(DEFAULT_TENANT, ADMIN_KEY_ID):
            async with self._database.pipeline() as pipe:
                _remove(pipe, DEFAULT_TENANT, ADMIN_KEY_ID, key_hash)
                await pipe.execute()

    async def set_admin_key(self, key_hash: str) -> None:
        """The key that was configured before this one stops working."""
        grant = Grant(
            id=ADMIN_KEY_ID, tenant=DEFAULT_TENANT, scopes=frozenset(SCOPES), label="the first key"
        )

        async def replace(pipe: Database) -> None:
            previous = await ApiKeys(pipe).hash_of(DEFAULT_TENANT, ADMIN_KEY_ID)
            pipe.multi()
            if previous == key_hash:
                return
            if previous:
                _remove(pipe, DEFAULT_TENANT, ADMIN_KEY_ID, previous)
                audit.append_event(pipe, DEFAULT_TENANT, grant.actor, "key.replace", ADMIN_KEY_ID)
            add_tenant(pipe, Tenant(name=DEFAULT_TENANT))
            _add(pipe, key_hash, grant)

        await transaction(self._database, replace, _index(DEFAULT_TENANT))


def _index(tenant: str) -> str:
    return redis_key("tenant", tenant, "keys")


def _add(pipe: Database, key_hash: str, grant: Grant) -> None:
    pipe.hset(redis_key("keys"), key_hash, grant.model_dump_json())
    pipe.zadd(_index(grant.tenant), {f"{grant.id} {key_hash}": 0})


def _remove(pipe: Database, tenant: str, key_id: str, key_hash: str) -> None:
    pipe.hdel(redis_key("keys"), key_hash)
    pipe.zrem(_index(tenant), f"{key_id} {key_hash}")


def _describe(grant: Grant) -> str:
    parts = [
        " and ".join(scope for scope in SCOPES if scope in grant.scopes),
        f"for {grant.adapter}" if grant.adapter else "",
        f"until {grant.expires:%Y-%m-%d %H:%M:%S} UTC" if grant.expires else "",
        f"labelled {grant.label!r}" if grant.label else "",
    ]
    return ", ".join(filter(None, parts))
