import pytest

pytestmark = pytest.mark.slow


@pytest.mark.ends_fleet
def test_it_stops_on_any_threads_signal(fleet):
    assert fleet.interrupt_another_thread() == 0
