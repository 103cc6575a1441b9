import itertools
import time

from lorafleet_deployments.runtime.tracing import StageTimer


def test_periods_follow_each_other_with_one_for_each_stay_in_a_stage():
    before, timer = time.time_ns(), StageTimer()
    for stage in ["load", "slot_wait", "load", "load", "decode", "decode", "decode"]:
        timer.end(stage)
    periods = list(timer.periods())
    assert [stage for stage, _, _ in periods] == ["load", "slot_wait", "load", "decode"]
    assert all(first[2] == second[1] for first, second in itertools.pairwise(periods))
    assert abs(periods[0][1] - before) < 3600e9  # Unix time, not the monotonic clock's
