"""Each deployment's version. Serve replaces its replicas when that changes, and only then."""

import hashlib
import json
import uuid
from dataclasses import asdict
from importlib import metadata

from lorafleet_cluster.plan import Plan
from lorafleet_cluster.ray_internals import Deployed
from lorafleet_deployments.settings import BaseSource, Pool, Scaled


def of_pool(plan: Plan, base: BaseSource, pool: Pool, before: Deployed) -> str:
    settings = pool.model_dump(exclude={*Scaled.model_fields, "start_first"})
    return _version(plan, before, _without_pools(base), settings, plan.hub_tokens[base.id])


def of_intake(plan: Plan, before: Deployed) -> str:
    bases = {base.id: _without_pools(base) for base in plan.config.bases}
    return _version(plan, before, bases, plan.hub_tokens)


def of_gateways(plan: Plan, before: Deployed) -> str:
    """A running gateway takes new settings for its pools, but has a handle for each from birth."""
    settings = plan.config.model_dump(exclude={"bases", "retired_bases", "intake", "data_dir"})
    pools = [(base.id, [pool.name for pool in base.pools]) for base in plan.config.bases]
    return _version(plan, before, settings, pools, plan.admin_key_hash, plan.certificate)


def _without_pools(base: BaseSource) -> object:
    return base.model_dump(exclude={"pools", "known_as", "accept"})  # only gateways read those two


def _version(plan: Plan, before: Deployed, *identity: object) -> str:
    identity = (metadata.version("lorafleet"), asdict(plan.storage), *identity)
    text = json.dumps(identity, sort_keys=True, default=str)
    version = hashlib.sha256(text.encode()).hexdigest()[:16]
    if not before.version.startswith(version):
        return version
    # Serve tries a version that has failed no more, even if the cause has been mended.
    return f"{version}-{uuid.uuid4().hex[:8]}" if before.has_failed else before.version
