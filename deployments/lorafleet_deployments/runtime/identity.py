"""The ids of this process's Ray cluster and Serve replica."""

import ray
from ray import serve


def cluster_id() -> str:
    """Return the Ray session's name.

    Two clusters share one Redis during an upgrade, and must not see each other's replicas.
    """
    return str(ray.get_runtime_context().get_session_name())


def replica_id() -> str:
    """Return Serve's id for this process, be it a gateway, an intake or a model replica."""
    return str(serve.get_replica_context().replica_id.unique_id)
