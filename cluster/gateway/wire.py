"""The catalog's records, as the contract's messages."""

from adapter_store.placement import Tier
from adapter_store.records import Push, Version
from lorafleet.v1 import adapters_pb2, inference_pb2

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


def version_message(version: Version) -> adapters_pb2.Version:
    message = adapters_pb2.Version(
        name=version.name,
        number=version.number,
        base=version.content.base,
        digest=version.content.digest,
        rank=version.content.rank,
        size_bytes=version.content.size_bytes,
        warnings=version.warnings,
    )
    message.create_time.FromDatetime(version.created)
    return message


def push_message(push: Push) -> adapters_pb2.Push:
    return adapters_pb2.Push(
        name=push.name,
        state=PUSH_STATES[push.state],
        version=push.version or 0,
        error=push.error or "",
    )
