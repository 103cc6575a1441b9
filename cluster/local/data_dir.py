"""A local fleet's data folder, and its first key."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adapter_store.tenants import new_key
from lorafleet.errors import ConfigurationError


@contextmanager
def locked(data_dir: Path) -> Iterator[None]:
    try:
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (data_dir / "lock").open("w")
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write to {data_dir}: {error.strerror}. Choose another --data-dir."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(
                f"Another fleet is using {data_dir}. Stop it, or choose another --data-dir."
            ) from None
        yield


def configured_key() -> str | None:
    key = os.environ.get("LORAFLEET_ADMIN_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigurationError(
            "LORAFLEET_ADMIN_KEY must fit in a header. Use printable ASCII, without spaces."
        )
    return key or None


def kept_key(data_dir: Path) -> str:
    """Made at the first start."""
    file = data_dir / "admin.key"
    if not file.exists() or not file.read_text().strip():
        write_secret(file, new_key())
    return file.read_text().strip()


def write_secret(file: Path, secret: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    file.unlink(missing_ok=True)
    file.touch(mode=0o600)
    file.write_text(secret + "\n")
