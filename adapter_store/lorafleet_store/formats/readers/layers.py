"""A decoder's layers, for the formats that go by their numbers."""

import re

from lorafleet_store.records import Base

IN_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]+)\.(.+)")  # gives the number, and the rest


def num_layers(base: Base) -> int:
    return len({match[1] for match in map(IN_LAYER.search, base.modules) if match})
