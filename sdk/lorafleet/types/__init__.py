"""What the SDK takes and returns. Fields are named as in the wire contract."""

# ruff: noqa: F403

from lorafleet.types.adapters import *
from lorafleet.types.fleet import *
from lorafleet.types.generation import *
from lorafleet.types.tenants import *
