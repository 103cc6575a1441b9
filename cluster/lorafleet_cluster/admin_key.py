"""A fleet's first key."""

import os
import re
from pathlib import Path

from lorafleet.errors import ConfigurationError
from lorafleet.local import key_file
from lorafleet_store.keys import new_key


def choose(data_dir: Path, grpc_port: int) -> tuple[str, str]:
    """The key, and where its owner finds it."""
    if key := configured():
        key_file(grpc_port).unlink(missing_ok=True)  # an earlier fleet's
        return key, "LORAFLEET_ADMIN_KEY"
    kept = data_dir / "admin.key"
    if not kept.exists() or not kept.read_text().strip():
        _write_secret(kept, new_key())
    key = kept.read_text().strip()
    _write_secret(key_file(grpc_port), key)
    return key, str(key_file(grpc_port))


def configured() -> str | None:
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
