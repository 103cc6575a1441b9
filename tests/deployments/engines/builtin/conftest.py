import gc

import pytest

from tests.deployments.engines.harness import engine_settings
from tests.models import make_base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
async def start():
    """Start engines, and close them afterwards."""
    from lorafleet_deployments.engines.builtin.engine import BuiltinEngine  # compiles the kernels

    engines = []

    def start(base, **overrides):
        # An engine collects garbage as it starts. In this process, that would take a second.
        gc.freeze()
        try:
            engines.append(BuiltinEngine(engine_settings(base, **overrides)))
        finally:
            gc.unfreeze()
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
