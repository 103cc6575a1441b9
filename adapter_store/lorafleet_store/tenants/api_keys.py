"""API keys and their permissions. Only a key's hash is ever stored.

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
from lorafleet_store.database import (
    Database,
    Page,
    PageRequest,
    iter_pages,
    redis_key,
    tenant_key,
    transaction,
)
from lorafleet_store.names import DEFAULT_TENANT, check_name, quoted
from lorafleet_store.records import Record
from lorafleet_store.tenants.tenants import Tenant, Tenants, add_tenant

Scope = Literal["infer", "manage", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
ADMIN_KEY_ID = "admin"  # of the key that the fleet is started with


class Grant(Record):
    """The identity and the permissions of an API key."""

    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    tenant: str
    scopes: frozenset[Scope]
    adapter: str | None = None  # the only one that it may use
    label: str = Field("", max_length=128)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    expires: datetime | None = None

    @property
    def actor(self) -> str:
        """The key's name in the audit log."""
        return f"{self.tenant}/{self.id}"

    @property
    def is_operator(self) -> bool:
        """Whether the key may manage the fleet and other tenants."""
        return self.tenant == DEFAULT_TENANT and "admin" in self.scopes

    def may_use(self, model: str) -> bool:
        return self.adapter in (None, model.partition("@")[0])

    def check_use(self, *models: str) -> None:
        """Rejects models that the key may not use.

        Call it before any lookup, so that a refusal reveals nothing about what exists.
        """
        if not all(map(self.may_use, models)):
            raise self._restricted_error()

    def check_generation(self, model: str, mix: Sequence[tuple[str, float]]) -> None:
        """Rejects a request's model and mix unless the key may use them.

        A key for one adapter cannot scale or mix it: scaled down or cancelled out, it is the base.
        """
        model = model or (mix[0][0] if mix else "")
        self.check_use(model, *(name for name, _ in mix))
        if self.adapter and list(mix) not in ([], [(model, 1)]):
            raise PermissionDeniedError(
                f"This key is only for the adapter {self.adapter}, unscaled and unmixed. Leave "
                "`adapters` out."
            )

    def check_base_use(self) -> None:
        """Rejects a key for one adapter, even if a base's id equals that adapter's name."""
        if self.adapter:
            raise self._restricted_error()

    def target_tenant(self, tenant: str) -> str:
        """Returns the tenant that a tenant-wide call may act on. Empty means the key's own."""
        if self.adapter:
            raise self._restricted_error()
        if tenant not in ("", self.tenant) and not self.is_operator:
            raise PermissionDeniedError(
                f"This key belongs to {self.tenant}. Only an operator's key may name another."
            )
        return check_name(tenant or self.tenant, "a tenant's")

    def _restricted_error(self) -> PermissionDeniedError:
        return PermissionDeniedError(f"This key is only for the adapter {self.adapter}.")


def new_key() -> str:
    return "lf-" + secrets.token_urlsafe(32)


def hash_key(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


class ApiKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def grant(self, key_hash: str) -> Grant | None:
        """Returns the grant of the key with this hash, even if it has expired."""
        stored = await self._database.hget(redis_key("keys"), key_hash)
        return Grant.model_validate_json(stored) if stored else None

    async def page(self, tenant: str, page_request: PageRequest) -> Page[Grant]:
        # `!` comes just after the space, so this skips the token's own entry.
        entries = await self._database.zrangebylex(
            _index_key(tenant), f"[{page_request.token}!", "+", 0, page_request.size + 1
        )
        hashes = [entry.split()[1] for entry in entries[: page_request.size]]
        stored = await self._database.hmget(redis_key("keys"), hashes) if hashes else []
        grants = [Grant.model_validate_json(each) for each in stored if each]
        return Page(grants, page_request.next_token([entry.split()[0] for entry in entries]))

    async def create(self, grant: Grant, actor: str) -> str:
        """Creates a key, and returns its secret."""
        secret = new_key()

        async def create(pipe: Database) -> None:
            await Tenants(pipe).require(grant.tenant)
            pipe.multi()
            _add_key(pipe, hash_key(secret), grant)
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
            _remove_key(pipe, tenant, key_id, key_hash)
            audit.append_event(pipe, tenant, actor, "key.revoke", key_id)

        await transaction(self._database, revoke, _index_key(tenant))

    async def revoke_all(self, tenant: str, actor: str) -> None:
        async for grant in iter_pages(partial(self.page, tenant)):
            await self.revoke(tenant, grant.id, actor)

    async def hash_of(self, tenant: str, key_id: str) -> str | None:
        found = await self._database.zrangebylex(_index_key(tenant), f"[{key_id} ", f"({key_id}!")
        return str(found[0].split()[1]) if found else None

    async def drop_admin_key(self) -> None:
        """Removes the admin key of a stopped fleet, whose next start sets one."""
        if key_hash := await self.hash_of(DEFAULT_TENANT, ADMIN_KEY_ID):
            async with self._database.pipeline() as pipe:
                _remove_key(pipe, DEFAULT_TENANT, ADMIN_KEY_ID, key_hash)
                await pipe.execute()

    async def set_admin_key(self, key_hash: str) -> None:
        """Sets the key that the fleet is started with. The previous one stops working."""
        grant = Grant(
            id=ADMIN_KEY_ID, tenant=DEFAULT_TENANT, scopes=frozenset(SCOPES), label="the first key"
        )

        async def replace(pipe: Database) -> None:
            previous = await ApiKeys(pipe).hash_of(DEFAULT_TENANT, ADMIN_KEY_ID)
            pipe.multi()
            if previous == key_hash:
                return
            if previous:
                _remove_key(pipe, DEFAULT_TENANT, ADMIN_KEY_ID, previous)
                audit.append_event(pipe, DEFAULT_TENANT, grant.actor, "key.replace", ADMIN_KEY_ID)
            add_tenant(pipe, Tenant(name=DEFAULT_TENANT))
            _add_key(pipe, key_hash, grant)

        await transaction(self._database, replace, _index_key(DEFAULT_TENANT))


def _index_key(tenant: str) -> str:
    return tenant_key(tenant, "keys")


def _add_key(pipe: Database, key_hash: str, grant: Grant) -> None:
    pipe.hset(redis_key("keys"), key_hash, grant.model_dump_json())
    pipe.zadd(_index_key(grant.tenant), {f"{grant.id} {key_hash}": 0})


def _remove_key(pipe: Database, tenant: str, key_id: str, key_hash: str) -> None:
    pipe.hdel(redis_key("keys"), key_hash)
    pipe.zrem(_index_key(tenant), f"{key_id} {key_hash}")


def _describe(grant: Grant) -> str:
    """Describes a key's permissions, for the audit log."""
    parts = [
        " and ".join(scope for scope in SCOPES if scope in grant.scopes),
        f"for {grant.adapter}" if grant.adapter else "",
        f"until {grant.expires:%Y-%m-%d %H:%M:%S} UTC" if grant.expires else "",
        f"labelled {grant.label!r}" if grant.label else "",
    ]
    return ", ".join(filter(None, parts))
