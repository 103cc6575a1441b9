"""From protobuf messages to the SDK's types."""

from datetime import UTC

from lorafleet import types
from lorafleet.v1 import adapters_pb2, fleet_pb2, inference_pb2, tenants_pb2

# Read with `get`: a value that is unspecified, or newer than this SDK, becomes None.
_FINISH_REASONS: dict[int, types.FinishReason] = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
}
_TIERS: dict[int, types.Tier] = {
    inference_pb2.TIER_SLOT: "slot",
    inference_pb2.TIER_HOST: "host",
    inference_pb2.TIER_DISK: "disk",
    inference_pb2.TIER_STORE: "store",
}
_PUSH_STATES: dict[int, types.PushState] = {
    adapters_pb2.Push.STATE_RUNNING: "running",
    adapters_pb2.Push.STATE_SUCCEEDED: "succeeded",
    adapters_pb2.Push.STATE_FAILED: "failed",
}


def generation(reply: inference_pb2.Generation) -> types.Generation:
    usage = types.Usage(reply.usage.prompt_tokens, reply.usage.output_tokens)
    return types.Generation(
        request_id=reply.request_id,
        model=reply.model,
        text=reply.text,
        token_ids=list(reply.token_ids),
        logprobs=[_logprob(each) for each in reply.logprobs],
        finish_reason=_FINISH_REASONS.get(reply.finish_reason),
        usage=usage if reply.HasField("usage") else None,
        served=_served(reply.served) if reply.HasField("served") else None,
    )


def _logprob(reply: inference_pb2.TokenLogprob) -> types.TokenLogprob:
    top = [_logprob(each) for each in reply.top]
    return types.TokenLogprob(reply.token_id, reply.text, reply.logprob, top)


def _served(reply: inference_pb2.Served) -> types.Served:
    tier = _TIERS.get(reply.tier)
    route = _route(reply.route) if reply.HasField("route") else None
    return types.Served(reply.pool, reply.replica, reply.digest, tier, reply.quantization, route)


def _route(reply: inference_pb2.Route) -> types.Route:
    offers = [
        types.Offer(o.pool, o.replica, o.cost, dict(o.terms), o.is_full) for o in reply.offers
    ]
    return types.Route(
        reply.gateway, reply.queued_seconds, reply.replica, reply.deciding_term, offers
    )


def version(reply: adapters_pb2.Version) -> types.Version:
    return types.Version(
        name=reply.name,
        number=reply.number,
        base=reply.base,
        digest=reply.digest,
        rank=reply.rank,
        size_bytes=reply.size_bytes,
        warnings=list(reply.warnings),
        create_time=reply.create_time.ToDatetime(tzinfo=UTC),
    )


def adapter(reply: adapters_pb2.Adapter) -> types.Adapter:
    versions = [version(each) for each in reply.versions]
    return types.Adapter(reply.name, version(reply.current), versions)


def merged(reply: adapters_pb2.MergeAdaptersResponse) -> types.Merged:
    return types.Merged(version(reply.version), reply.relative_error)


def push(reply: adapters_pb2.Push) -> types.Push:
    return types.Push(reply.name, _PUSH_STATES.get(reply.state), reply.version, reply.error)


def base(reply: fleet_pb2.Base) -> types.Base:
    return types.Base(reply.id, reply.commit, [_limits(each) for each in reply.pools])


def _limits(reply: fleet_pb2.PoolLimits) -> types.PoolLimits:
    return types.PoolLimits(
        name=reply.name,
        max_rank=reply.max_rank,
        max_adapter_bytes=reply.max_adapter_bytes,
        context_length=reply.context_length,
        dtype=reply.dtype,
        quantization=reply.quantization,
        has_fixed_set=reply.has_fixed_set,
    )


def fleet_status(reply: fleet_pb2.FleetStatus) -> types.FleetStatus:
    kept = [types.KeptAdapter(k.tenant, k.model, k.copies, k.warm_copies) for k in reply.kept]
    return types.FleetStatus([_pool(each) for each in reply.pools], kept)


def _pool(reply: fleet_pb2.PoolStatus) -> types.PoolStatus:
    return types.PoolStatus(
        name=reply.name,
        base=reply.base,
        hardware=reply.hardware,
        engine=reply.engine,
        min_replicas=reply.min_replicas,
        max_replicas=reply.max_replicas,
        replicas=[_replica(each) for each in reply.replicas],
    )


def _replica(reply: fleet_pb2.ReplicaStatus) -> types.ReplicaStatus:
    return types.ReplicaStatus(
        id=reply.id,
        requests=reply.requests,
        adapters=[
            types.HeldAdapter(each.digest, each.model, _TIERS.get(each.tier), each.requests)
            for each in reply.adapters
        ],
        counters=dict(reply.counters),
        slots=reply.slots,
        is_cordoned=reply.is_cordoned,
    )


def tenant(reply: tenants_pb2.Tenant) -> types.Tenant:
    return types.Tenant(reply.name, reply.weight, list(reply.sources), reply.max_mixes)
