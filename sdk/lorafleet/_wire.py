"""Converts between the SDK's types and protobuf messages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC
from typing import TypeVar

from lorafleet import types
from lorafleet.errors import InvalidRequestError
from lorafleet.options import GenerationOptions, checked, is_integer
from lorafleet.v1 import adapters_pb2, fleet_pb2, inference_pb2, tenants_pb2

Request = TypeVar("Request")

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


@contextmanager
def encoding(what: str) -> Iterator[None]:
    """Refuses what protobuf cannot carry, such as a huge integer or a lone surrogate."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"Cannot send {what}: {error}") from None


def request(kind: Callable[..., Request], **fields: object) -> Request:
    """A field that is None is left unset."""
    with encoding("the request"):
        return kind(**fields)


def model_name(name: str) -> str:
    with encoding("the model's name"):
        return inference_pb2.GenerateRequest(model=name).model


def plain_prompt(prompt: str | Sequence[int]) -> inference_pb2.Prompt:
    with encoding("the prompt"):
        if isinstance(prompt, str):
            return inference_pb2.Prompt(text=prompt)
        is_list = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        if not is_list or not all(map(is_integer, prompt)):
            raise InvalidRequestError("A prompt must be a string or a list of token ids.")
        return inference_pb2.Prompt(tokens=inference_pb2.TokenIds(ids=prompt))


def chat_prompt(messages: str | Sequence[types.Message]) -> inference_pb2.Prompt:
    turns = (
        [types.Message(role="user", content=messages)] if isinstance(messages, str) else messages
    )
    if not isinstance(messages, Sequence) or not all(map(_is_message, turns)):
        raise InvalidRequestError(
            'Messages must be a string or a list of {"role": string, "content": string}.'
        )
    with encoding("the messages"):
        chat = inference_pb2.Chat(messages=[inference_pb2.Message(**each) for each in turns])
    return inference_pb2.Prompt(chat=chat)


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and set(message) == {"role", "content"}
        and all(isinstance(value, str) for value in message.values())
    )


def generate_request(
    model: str, prompt: inference_pb2.Prompt, options: GenerationOptions
) -> inference_pb2.GenerateRequest:
    return inference_pb2.GenerateRequest(model=model, prompt=prompt, options=_options(options))


def stream_request(
    model: str, prompt: inference_pb2.Prompt, options: GenerationOptions
) -> inference_pb2.StreamGenerateRequest:
    return inference_pb2.StreamGenerateRequest(
        model=model, prompt=prompt, options=_options(options)
    )


def _options(options: GenerationOptions) -> inference_pb2.GenerationOptions:
    fields = checked(options)
    fields.pop("timeout", None)  # travels as the call's deadline
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    with encoding("the options"):
        return inference_pb2.GenerationOptions(**fields)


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
    return types.Tenant(reply.name, reply.weight)
