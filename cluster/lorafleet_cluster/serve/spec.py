"""What a fleet is built from: its configuration, its storage and its secrets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lorafleet.errors import ConfigurationError
from lorafleet.local import key_file
from lorafleet_cluster.config import FleetConfig
from lorafleet_deployments.config import Storage
from lorafleet_store.tenants.api_keys import hash_key, new_key

DEFAULT_CACHE_DIR = Path("/var/tmp/lorafleet")


@dataclass(frozen=True)
class FleetSpec:
    """A fleet's configuration, plus the secrets that are kept out of that."""

    config: FleetConfig
    storage: Storage
    admin_key_hash: str = field(repr=False)
    hub_tokens: dict[str, str | None] = field(repr=False)  # by the base's id
    certificate: str | None = None  # its fingerprint
    build_id: str = ""  # new each time that Serve builds the application from its own config

    @classmethod
    def of(cls, config: FleetConfig, storage: Storage, admin_key: str) -> Self:
        """Read the hub tokens from this process's environment, and the certificate from disk."""
        tokens = {base.id: base.read_token() for base in config.bases}
        certificate = config.tls.fingerprint() if config.tls else None
        return cls(config, storage, hash_key(admin_key), tokens, certificate)


def shared_storage(config: FleetConfig) -> Storage:
    """Return the storage for a cluster, where every node must be able to reach it."""
    if not (config.redis_url and config.blob_store):
        raise ConfigurationError(
            "On a cluster, every node must reach the fleet's data. Set `redis_url` (or "
            "LORAFLEET_REDIS_URL) and `blob_store` in the configuration."
        )
    cache_dir = config.cache_dir or DEFAULT_CACHE_DIR
    if not cache_dir.is_absolute():
        raise ConfigurationError("`cache_dir` is on each node, so give it as an absolute path.")
    return Storage(config.redis_url, config.blob_store, config.blob_options, cache_dir)


def resolve_admin_key(data_dir: Path, grpc_port: int) -> tuple[str, str]:
    """Return the admin key, and where its owner can find it.

    It is LORAFLEET_ADMIN_KEY if that is set. Otherwise it is generated once, kept in `data_dir`,
    and copied to where local clients look for it.
    """
    if key := admin_key_from_env():
        key_file(grpc_port).unlink(missing_ok=True)  # an earlier fleet's
        return key, "LORAFLEET_ADMIN_KEY"
    stored = data_dir / "admin.key"
    if not stored.exists() or not stored.read_text().strip():
        _write_secret(stored, new_key())
    key = stored.read_text().strip()
    _write_secret(key_file(grpc_port), key)
    return key, str(key_file(grpc_port))


def admin_key_from_env() -> str | None:
    key = os.environ.get("LORAFLEET_ADMIN_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigurationError(
            "LORAFLEET_ADMIN_KEY must fit in a header. Use printable ASCII, without spaces."
        )
    return key or None


def _write_secret(file: Path, secret: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    file.unlink(missing_ok=True)
    file.touch(mode=0o600)
    file.write_text(secret + "\n")
