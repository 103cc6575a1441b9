"""Who this process is, in Ray's terms."""

import ray
from ray import serve


def cluster_id() -> str:
    """Two clusters share one Redis during an upgrade, and must not see each other's replicas."""
    return str(ray.get_runtime_context().get_session_name())


def replica_id() -> str:
    return str(serve.get_replica_context().replica_id.unique_id)
