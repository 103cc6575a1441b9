"""Verbs on a tenant's adapters, versions and aliases."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from datetime import timedelta

from pydantic import BaseModel, ConfigDict

from lorafleet import types
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.management.arguments import Int32, Int64
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.management.verbs import ManagementContext, verb
from lorafleet_cluster.gateway.request import Mix, ScaledAdapter
from lorafleet_cluster.validation import validating_request
from lorafleet_store.catalog.aliases import Aliases, ExpectedAlias
from lorafleet_store.catalog.reads import AdapterEntry, Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.names import DEFAULT_ALIAS, FullName, Reference, check_name
from lorafleet_store.records import (
    MAX_AGE,
    Alias,
    Origin,
    PushOptions,
    Retention,
    TextFormat,
    Version,
)
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tensors.merge import MergeRecipe

MAX_SPLIT_VERSIONS = 16


class SeenAlias(BaseModel):
    """An alias as a caller last saw it."""

    model_config = ConfigDict(extra="forbid")

    name: str = ""  # ignored, so that an alias can be sent back as it came
    weights: dict[Int32, float] = {}
    previous: Int32 = 0  # where a rollback would go; 0 for anywhere


@verb("manage")
async def push_adapter(
    context: ManagementContext, caller: Caller, request: PushRequest, chunks: AsyncIterator[bytes]
) -> types.Version:
    """Adds a version. `chunks` has the bytes of the request's files, one file after another."""
    caller.grant.check_use(request.name)
    return _describe_version(await context.pusher.push(caller, request, chunks), caller.grant)


@verb("manage")
async def merge_adapters(
    context: ManagementContext,
    caller: Caller,
    name: str,
    adapters: Sequence[ScaledAdapter],
    method: types.MergeMethod = "sum",
    rank: Int32 | None = None,
    density: float | None = None,
    seed: Int64 | None = None,
    no_promote: bool = False,
    labels: dict[str, str] | None = None,
) -> types.Merged:
    """Adds a version that merges these adapters. It counts as a push."""
    caller.grant.check_use(name, *(each.name for each in adapters))
    settings = {"method": method, "rank": rank, "density": density, "seed": seed}
    with validating_request():
        mix = Mix(adapters=list(adapters))
        recipe = MergeRecipe.model_validate({k: v for k, v in settings.items() if v is not None})
        options = PushOptions(labels=labels or {})
    version, error = await context.pusher.merge(
        caller, name, mix.adapters, recipe, not no_promote, options
    )
    return types.Merged(_describe_version(version, caller.grant), error)


@verb("manage")
def pull_adapter(
    context: ManagementContext, caller: Caller, model: str, format: types.PullFormat = "peft"
) -> AsyncGenerator[tuple[str, bytes], None]:
    """Yields a version's files as paths and chunks. Read it inside `caller.cancel_on_revoke`."""
    caller.grant.check_use(model)
    return context.puller.pull(caller.share, model, format)


@verb("manage")
async def get_push(context: ManagementContext, caller: Caller, name: str) -> types.Push:
    """Returns the state of the latest push to a name."""
    caller.grant.check_use(name)
    push = await Catalog(context.database).pushes.last(caller.grant.tenant, check_name(name))
    if push is None:
        raise NotFoundError(f"No push to {name} is running, and none has ended in the last day.")
    return types.Push(push.name, push.state, push.version or 0, push.error or "")


@verb("infer", "manage")
async def get_adapter(context: ManagementContext, caller: Caller, name: str) -> types.Adapter:
    """Returns an adapter with all its versions and aliases."""
    caller.grant.check_use(name)
    adapter = await Catalog(context.database).adapter(caller.grant.tenant, check_name(name))
    if adapter is None:
        raise await context.resolver.not_found(caller.grant.tenant, name)
    return _describe_adapter(adapter, list(adapter.versions.values()), caller.grant)


@verb("infer", "manage")
async def list_adapters(
    context: ManagementContext, caller: Caller, page_size: int = 0, page_token: str = ""
) -> Page[types.Adapter]:
    """Lists the adapters that the key may use, without their versions."""
    page = await context.resolver.adapters(caller.grant, PageRequest.checked(page_size, page_token))
    return Page([_describe_adapter(each, [], caller.grant) for each in page.items], page.next_token)


@verb("manage")
async def set_alias(
    context: ManagementContext, caller: Caller, alias: str, weights: Mapping[Int32, float]
) -> types.Alias:
    """Promotes a version, or splits traffic among several, after warming them."""
    grant = caller.grant
    grant.check_use(alias)
    reference, shares = Reference.of_alias(alias), _normalize_weights(weights)
    labels = [f"{reference.name}@{number}" for number in shares]
    models = [await context.resolver.resolve(grant.tenant, label) for label in labels]
    with caller.cancel_on_revoke():
        contents = [model.content for model in models if model.content]
        await context.warmer.warm_before_alias_move(grant.tenant, reference, contents)
    moved = await Aliases(context.database).set(grant.tenant, reference, shares, grant.actor)
    context.resolver.invalidate()
    return _describe_alias(reference, moved)


@verb("manage")
async def roll_back_alias(
    context: ManagementContext, caller: Caller, alias: str, expected: SeenAlias | None = None
) -> types.Alias:
    """Ends a canary or undoes a promotion. It warms nothing first, as a rollback is urgent."""
    grant = caller.grant
    grant.check_use(alias)
    reference, seen = Reference.of_alias(alias), None
    if expected is not None:
        seen = ExpectedAlias(_normalize_weights(expected.weights), expected.previous)
    moved = await Aliases(context.database).roll_back(grant.tenant, reference, grant.actor, seen)
    context.resolver.invalidate()
    return _describe_alias(reference, moved)


@verb("manage")
async def delete_alias(context: ManagementContext, caller: Caller, alias: str) -> None:
    """Deletes an alias, and stops keeping it warm."""
    grant = caller.grant
    grant.check_use(alias)
    reference = Reference.of_alias(alias)
    await Aliases(context.database).delete(grant.tenant, reference, grant.actor)
    await _publish(context)
    await WarmAdapters(context.database).forget(grant.tenant, str(reference))


@verb("manage")
async def prune_versions(
    context: ManagementContext,
    caller: Caller,
    name: str,
    keep_last: Int32 | None = None,
    older_than: timedelta | None = None,
    dry_run: bool = False,
) -> list[types.Version]:
    """Deletes the versions that the rules allow and nothing needs, and returns them."""
    grant = caller.grant
    grant.check_use(name)
    if keep_last is None and older_than is None:
        raise InvalidRequestError("Say what to prune: give keep_last, older_than or both.")
    if (keep_last or 0) < 0 or (older_than or timedelta()) < timedelta():
        raise InvalidRequestError("Give a keep_last and an older_than of 0 or more.")
    rule = Retention(keep_last=keep_last or 1, keep_for=older_than and min(older_than, MAX_AGE))
    pinned = await context.warmer.pinned_versions(grant.tenant, check_name(name))

    def choose(adapter: AdapterEntry) -> list[Version]:
        return adapter.prunable(rule, pinned)

    pruned: Sequence[Version] | None
    if dry_run:
        adapter = await Catalog(context.database).adapter(grant.tenant, name)
        pruned = choose(adapter) if adapter else None
    else:
        pruned = await Versions(context.database).prune(grant.tenant, name, choose, grant.actor)
        await _publish(context)
    if pruned is None:
        raise await context.resolver.not_found(grant.tenant, name)
    return [_describe_version(version, grant) for version in pruned]


@verb("manage")
async def set_retention(
    context: ManagementContext,
    caller: Caller,
    name: str,
    keep_last: Int32 | None = None,
    keep_every: Int32 | None = None,
    keep_for: timedelta | None = None,
) -> None:
    """Sets which versions outlast each later push or merge. With no rule given, all of them do."""
    grant, versions = caller.grant, Versions(context.database)
    grant.check_use(name)
    with validating_request():
        rule = Retention(keep_last=keep_last, keep_every=keep_every, keep_for=keep_for)
    if not await versions.set_retention(grant.tenant, check_name(name), rule, grant.actor):
        raise await context.resolver.not_found(grant.tenant, name)
    await context.journal.sync()


@verb("manage")
async def delete_version(
    context: ManagementContext, caller: Caller, name: str, number: Int32
) -> None:
    """Deletes one version that no alias points at, and stops keeping it warm."""
    grant, label = caller.grant, f"{name}@{number}"
    grant.check_use(name)
    if number < 1:
        raise InvalidRequestError("Give a version's number, which is 1 or more.", param="number")
    version = FullName(grant.tenant, check_name(name), number)
    if not await Versions(context.database).delete(version, grant.actor):
        raise await context.resolver.not_found(grant.tenant, label)
    await _publish(context)
    has_others = await Catalog(context.database).summaries(grant.tenant, [name])
    await WarmAdapters(context.database).forget(grant.tenant, label if has_others else name)


@verb("manage")
async def delete_adapter(context: ManagementContext, caller: Caller, name: str) -> None:
    """Deletes an adapter with all its versions, and stops keeping it warm."""
    grant, versions = caller.grant, Versions(context.database)
    grant.check_use(name)
    if not await versions.delete_adapter(grant.tenant, check_name(name), grant.actor):
        raise await context.resolver.not_found(grant.tenant, name)
    await _publish(context)
    await WarmAdapters(context.database).forget(grant.tenant, name)


@verb("manage")
async def warm_adapter(
    context: ManagementContext, caller: Caller, model: str, copies: Int32 = 1
) -> list[str]:
    """Brings an adapter to replicas now, and returns their ids."""
    caller.grant.check_use(model)
    if copies < 1:
        raise InvalidRequestError("Ask for at least one copy.")
    with caller.cancel_on_revoke():
        return await context.warmer.warm(caller.grant.tenant, model, copies)


async def _publish(context: ManagementContext) -> None:
    """Makes a change hold on this gateway and after a restore, before it is acknowledged."""
    context.resolver.invalidate()
    await context.journal.sync()


def _normalize_weights(weights: Mapping[int, float]) -> dict[int, float]:
    """Returns each version's share of the traffic, without those that get none."""
    total = sum(weights.values())
    if not 0 < total < math.inf or min(weights.values()) < 0 or len(weights) > MAX_SPLIT_VERSIONS:
        raise InvalidRequestError(
            f"Give up to {MAX_SPLIT_VERSIONS} versions a weight of 0 or more, and at least one "
            "more than 0."
        )
    return {number: weight / total for number, weight in weights.items() if weight}


def _describe_adapter(
    adapter: AdapterEntry, versions: Sequence[Version], grant: Grant
) -> types.Adapter:
    names = sorted(adapter.aliases, key=lambda name: (name != DEFAULT_ALIAS, name))
    rule = adapter.retention
    return types.Adapter(
        name=adapter.name,
        current=_describe_version(adapter.current, grant) if adapter.current else None,
        versions=[_describe_version(version, grant) for version in versions],
        aliases=[_describe_alias(Reference(adapter.name, n), adapter.aliases[n]) for n in names],
        retention=None if rule.keeps_all else types.Retention(**dict(rule)),
    )


def _describe_alias(reference: Reference, alias: Alias) -> types.Alias:
    previous = alias.history[-1] if alias.history else 0
    return types.Alias(str(reference), alias.weights, previous)


def _describe_version(version: Version, grant: Grant) -> types.Version:
    content = version.content
    return types.Version(
        name=version.name,
        number=version.number,
        base=content.base,
        digest=content.digest,
        rank=content.rank,
        size_bytes=content.size_bytes,
        warnings=list(version.warnings),
        create_time=version.created,
        other_base=version.other_base,
        defaults=_describe_defaults(content.text) if content.text else types.Defaults(),
        labels=version.labels,
        origin=_describe_origin(version.origin, grant),
    )


def _describe_origin(origin: Origin, grant: Grant) -> types.Origin:
    """The details name other adapters, buckets and keys, so a narrower key gets only the kind."""
    if grant.adapter or not ("manage" in grant.scopes or grant.is_operator):
        return types.Origin(origin.kind)
    return types.Origin(origin.kind, origin.uri or "", origin.recipe or "", origin.actor)


def _describe_defaults(text: TextFormat) -> types.Defaults:
    return types.Defaults(
        **(text.sampling.given() if text.sampling else {}),
        chat_template_kwargs=text.template_variables,
        system_prompt=text.system_prompt,
    )
