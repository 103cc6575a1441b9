import pytest

from lorafleet_cluster.gateway.access import cache


@pytest.fixture
def quick_polls(monkeypatch):
    """Polls Redis more often, and waits as long as ever before taking it for down."""
    monkeypatch.setattr(cache, "POLL_S", cache.POLL_S / 25)
    monkeypatch.setattr(cache, "MAX_MISSED_POLLS", cache.MAX_MISSED_POLLS * 25)
