"""Orders and groups the tests for `make test`, which runs them in parallel processes.

Each lane takes the next group when it is free. A group is a file, or the files that share a fleet
or engines. The tests that hold a fleet to deadlines are all one group, so they never run beside
each other.
"""

import pytest

DEADLINES = "deadlines"
ON_THE_SHARED_FLEET = "tests/end_to_end/shared"
GROUPS = {
    "tests/chaos/test_short_run.py": DEADLINES,
    "tests/end_to_end/test_floods.py": DEADLINES,
    "tests/end_to_end/two_gateways/": DEADLINES,
    "tests/end_to_end/api/": "tests/end_to_end/api",
    "tests/deployments/engines/conformance/": "tests/deployments/engines/conformance",
}
ORDER = (
    DEADLINES,
    "tests/deployments/",  # few processes, and so the gentlest neighbour for chaos
    "tests/end_to_end/",
    "tests/helm/",
    "tests/docs/",
    "",  # short files come last, so that the lanes end together
)
SHARED_FLEET = pytest.StashKey()


def group_of(test):
    if uses_the_shared_fleet(test):
        return ON_THE_SHARED_FLEET
    file = test.nodeid.partition("::")[0]
    return next((group for start, group in GROUPS.items() if file.startswith(start)), file)


def uses_the_shared_fleet(test):
    return "fleet" in test.fixturenames and test.path.parent.name == "end_to_end"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(test):
        stage = next(n for n, start in enumerate(ORDER) if group_of(test).startswith(start))
        return stage, uses_the_shared_fleet(test), bool(test.get_closest_marker("ends_fleet"))

    items.sort(key=place)
    if config.getoption("loadgroup", default=False):
        for test in items:
            test.add_marker(pytest.mark.xdist_group(group_of(test)))


def pytest_fixture_setup(fixturedef, request):
    if (fixturedef.argname, fixturedef.scope) == ("fleet", "session"):
        request.config.stash[SHARED_FLEET] = lambda: fixturedef.finish(request)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops the shared fleet after its last test. Even idle, it takes a share of a core."""
    yield
    stop = item.config.stash.get(SHARED_FLEET, None)
    if stop and nextitem and not uses_the_shared_fleet(nextitem):
        stop()
