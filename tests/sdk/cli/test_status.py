import json


def test_status_shows_what_each_tier_holds(scripted, run):
    held = [{"model": "a@1", "tier": "TIER_SLOT"}, {"digest": "f" * 64, "tier": "TIER_DISK"}]
    scripted.fleet_status.pools.add(replicas=[{"id": "r1", "requests": 2, "adapters": held}])
    assert run("status")[1].splitlines()[-1].split() == ["r1", "2", "0", "a@1", "-", "f" * 12]


def test_status_says_first_that_redis_refuses_writes(scripted, run):
    scripted.fleet_status.pools.add()
    assert "Redis" not in run("status")[1]
    scripted.fleet_status.redis_write_refusal = "its memory is full"
    assert run("status")[1].startswith("Redis refuses writes: its memory is full.")
    assert json.loads(run("status", "--json")[1])["redis_write_refusal"] == "its memory is full"


def test_status_shows_how_starts_are_going(scripted, run):
    starts = [
        {"replica": "r3", "stage": "compiling", "age_seconds": 75, "idle_seconds": 2},
        {"replica": "r2", "stage": "loading", "age_seconds": 700, "idle_seconds": 600},
        {"replica": "r1", "stage": "loading", "idle_seconds": 9, "error": "No room.\nLower it."},
    ]
    scripted.fleet_status.pools.add(starts=starts)
    assert run("status")[1].splitlines()[1:] == [
        "No replica is running.",
        "r3 has been starting for 0:01:15, and is compiling.",
        "r2 has been starting for 0:11:40, and is loading, with no progress for 0:10:00.",
        "r1 failed to start 0:00:09 ago, while loading:",
        "  No room.",
        "  Lower it.",
    ]
