"""Starts an engine by name. Engines are imported here, late, so that only replicas load torch."""

from typing import Any

from deployments.engines.contract import Engine, EngineSettings


def start_engine(name: str, settings: EngineSettings) -> Engine[Any]:
    """Blocks until the engine can serve."""
    from deployments.engines.builtin.engine import BuiltinEngine

    return BuiltinEngine(settings)
