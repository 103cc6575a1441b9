"""All that a fleet is built from: its configuration, and the secrets that are kept out of that."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import FleetConfig
from lorafleet_deployments.settings import Storage
from lorafleet_store.keys import hash_key

DEFAULT_CACHE_DIR = Path("/var/tmp/lorafleet")


@dataclass(frozen=True)
class Plan:
    config: FleetConfig
    storage: Storage
    admin_key_hash: str = field(repr=False)
    hub_tokens: dict[str, str | None] = field(repr=False)  # by the base's id
    certificate: str | None = None  # its fingerprint
    build_id: str = ""  # new each time that Serve builds the application from its own config

    @classmethod
    def of(cls, config: FleetConfig, storage: Storage, admin_key: str) -> Self:
        """Takes the hub's tokens and the certificate from this process and its machine."""
        tokens = {base.id: base.read_token() for base in config.bases}
        certificate = config.tls.fingerprint() if config.tls else None
        return cls(config, storage, hash_key(admin_key), tokens, certificate)


def shared_storage(config: FleetConfig) -> Storage:
    if not (config.redis_url and config.blob_store):
        raise ConfigurationError(
            "On a cluster, every node must reach the fleet's data. Set `redis_url` (or "
            "LORAFLEET_REDIS_URL) and `blob_store` in the configuration."
        )
    cache_dir = config.cache_dir or DEFAULT_CACHE_DIR
    if not cache_dir.is_absolute():
        raise ConfigurationError("`cache_dir` is on each node, so give it as an absolute path.")
    return Storage(config.redis_url, config.blob_store, config.blob_options, cache_dir)
