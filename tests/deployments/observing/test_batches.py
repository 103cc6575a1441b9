from lorafleet_deployments.observing.batches import Batches


def test_answers_and_distinct_adapters_are_summed_over_the_time_that_they_run():
    now = 0
    batches = Batches(lambda: now)
    now += 5
    with batches.including("a"):
        now += 1
        with batches.including("a"), batches.including("b"), batches.including(None):
            now += 2
            assert batches.counters() == {"busy_ms": 3000, "request_ms": 9000, "adapter_ms": 5000}
        now += 1
    now += 5
    assert batches.counters() == {"busy_ms": 4000, "request_ms": 10_000, "adapter_ms": 6000}
