"""Which of an alias's versions answers a user."""

import hashlib
import math

from lorafleet_store.catalog import Split
from lorafleet_store.records import Version


def choose(split: Split, user: str) -> Version:
    """Weighted rendezvous hashing: every gateway agrees, and a canary that grows loses no user."""

    def score(entry: tuple[Version, float]) -> float:
        version, share = entry
        digest = hashlib.sha256(f"{version.full_name} {user}".encode(errors="replace")).digest()
        lot = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return share / -math.log(lot)

    return (max(split, key=score) if len(split) > 1 else split[0])[0]
