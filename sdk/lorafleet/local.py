"""Where a local fleet keeps its data, so that a client on the same account finds its key."""

import os
from pathlib import Path


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "lorafleet"


def key_file(grpc_port: int) -> Path:
    """Returns the file with the key of the local fleet on this port, whatever its data folder."""
    return default_data_dir() / "keys" / str(grpc_port)
