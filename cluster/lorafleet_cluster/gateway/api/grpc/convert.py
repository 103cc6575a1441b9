"""Converts between protobuf messages and plain values."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from google.protobuf.message import Message

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import adapters_pb2, inference_pb2
from lorafleet_cluster.scheduling.routing import COST_TERMS, ReplicaCost
from lorafleet_cluster.scheduling.view import ReplicaView, ScheduledRequest
from lorafleet_deployments.runtime.tracing import Stage
from lorafleet_store.catalog.reads import AdapterEntry
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.names import DEFAULT_ALIAS, Reference
from lorafleet_store.records import Alias, Push, TextFormat, Version

# Our own records, as the contract's messages.


OFFERS_SHOWN = 5
TIERS = {
    None: inference_pb2.TIER_UNSPECIFIED,
    Tier.SLOT: inference_pb2.TIER_SLOT,
    Tier.HOST: inference_pb2.TIER_HOST,
    Tier.DISK: inference_pb2.TIER_DISK,
    Tier.STORE: inference_pb2.TIER_STORE,
}
PUSH_STATES = {
    "running": adapters_pb2.Push.STATE_RUNNING,
    "succeeded": adapters_pb2.Push.STATE_SUCCEEDED,
    "failed": adapters_pb2.Push.STATE_FAILED,
}


def set_fields(message: Message) -> dict[str, Any]:
    """The fields that are set."""
    return {field.name: value for field, value in message.ListFields()}


def version_message(version: Version) -> adapters_pb2.Version:
    message = adapters_pb2.Version(
        name=version.name,
        number=version.number,
        base=version.content.base,
        digest=version.content.digest,
        rank=version.content.rank,
        size_bytes=version.content.size_bytes,
        warnings=version.warnings,
        other_base=version.other_base,
        defaults=_defaults_message(version.content.text) if version.content.text else None,
    )
    message.create_time.FromDatetime(version.created)
    return message


def _defaults_message(text: TextFormat) -> adapters_pb2.Defaults:
    variables = text.template_variables
    return adapters_pb2.Defaults(
        **(text.sampling.given() if text.sampling else {}),
        chat_template_kwargs=json.dumps(variables) if variables else "",
        system_prompt=text.system_prompt,
    )


def alias_message(reference: Reference, alias: Alias) -> adapters_pb2.Alias:
    previous = alias.history[-1] if alias.history else 0
    return adapters_pb2.Alias(name=str(reference), weights=alias.weights, previous=previous)


def adapter_message(adapter: AdapterEntry) -> adapters_pb2.Adapter:
    """Without its versions."""
    names = sorted(adapter.aliases, key=lambda name: (name != DEFAULT_ALIAS, name))
    return adapters_pb2.Adapter(
        name=adapter.name,
        current=version_message(adapter.current) if adapter.current else None,
        aliases=[alias_message(Reference(adapter.name, n), adapter.aliases[n]) for n in names],
    )


def push_message(push: Push) -> adapters_pb2.Push:
    return adapters_pb2.Push(
        name=push.name,
        state=PUSH_STATES[push.state],
        version=push.version or 0,
        error=push.error or "",
    )


def timings_message(seconds: Mapping[Stage, float]) -> inference_pb2.Timings:
    return inference_pb2.Timings(**{f"{stage}_seconds": s for stage, s in seconds.items()})


def route_message(
    job: ScheduledRequest, quotes: Iterable[ReplicaCost], chosen: ReplicaView
) -> inference_pb2.Route:
    offers = [
        inference_pb2.Offer(
            pool=replica.pool,
            replica=replica.id,
            cost=cost,
            terms=dict(zip(COST_TERMS, terms, strict=True)),
            is_full=not replica.accepts(job.digest),
        )
        for cost, replica, terms in quotes
    ]
    best, *others = sorted(offers, key=lambda offer: (offer.replica != chosen.id, offer.cost))
    rival = next((offer for offer in others if not offer.is_full), best)
    lead, term = max((rival.terms[name] - best.terms[name], name) for name in COST_TERMS)
    return inference_pb2.Route(
        replica=chosen.id,
        deciding_term=term if lead > 0 else "",
        offers=[best, *others][:OFFERS_SHOWN],
    )


# Times in a request. Protobuf can carry some that Python cannot hold.


EPOCH = datetime.fromtimestamp(0, UTC)


def timestamp(request: Message, field: str) -> datetime | None:
    with _in_range(field):
        time = getattr(request, field).ToDatetime(UTC) if request.HasField(field) else None
    return time and max(time, EPOCH)


def duration(request: Message, field: str) -> timedelta | None:
    with _in_range(field):
        return getattr(request, field).ToTimedelta() if request.HasField(field) else None


@contextmanager
def _in_range(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError):
        raise InvalidRequestError(
            f"{field} is out of range. Check its unit.", param=field
        ) from None
