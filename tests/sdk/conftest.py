import random
import socket
from inspect import isawaitable

import pytest

import lorafleet
from lorafleet import _transport
from lorafleet.cli import main
from tests.sdk.scripted import serving


@pytest.fixture(autouse=True)
def no_ambient_fleet(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))
    monkeypatch.delenv("LORAFLEET_ADDRESS", raising=False)
    monkeypatch.delenv("LORAFLEET_API_KEY", raising=False)
    monkeypatch.delenv("LORAFLEET_TLS", raising=False)
    monkeypatch.setattr(_transport, "FIRST_BACKOFF", 0.001)


@pytest.fixture
def scripted(no_ambient_fleet, monkeypatch):
    """A running ScriptedFleet, which LORAFLEET_ADDRESS points at."""
    with serving() as fleet:
        monkeypatch.setenv("LORAFLEET_ADDRESS", fleet.address)
        yield fleet


@pytest.fixture(params=[lorafleet.Client, lorafleet.AsyncClient])
def ask(request):
    """Runs a verb to its end on a new client, once for each kind of client."""

    async def ask(verb, **settings):
        client = request.param(**{"timeout": 30, **settings})
        try:
            result = verb(client)
            if hasattr(result, "__anext__"):
                return [item async for item in result]
            if hasattr(result, "__next__"):
                return list(result)
            return await result if isawaitable(result) else result
        finally:
            if isawaitable(closing := client.close()):
                await closing

    return ask


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(each) for each in arguments])
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def client(scripted):
    with lorafleet.Client(timeout=30) as client:
        yield client


@pytest.fixture
def dead_address():
    """A port that is ours, and that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def folder(tmp_path):
    """A trainer's output, with weights of two and a half chunks."""
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(random.Random(0).randbytes(5 << 19))
    (folder / "optimizer.pt").write_text("large")
    return folder
