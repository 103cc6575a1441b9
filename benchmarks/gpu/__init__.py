"""Checks and times the built-in engine on a GPU, with only torch, Triton, transformers and peft."""

import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]

# Nothing of ours need be installed.
sys.path += [str(ROOT / folder) for folder in ("adapter_store", "deployments", "cluster")]

# The engine needs only the SDK's errors and types, and the SDK's `__init__` would import gRPC.
_sdk = ModuleType("lorafleet")
_sdk.__path__ = [str(ROOT / "sdk" / "lorafleet")]
sys.modules.setdefault("lorafleet", _sdk)
