"""Each pod's default resources give way to those that the values state."""

import pytest

from tests.helm.chart import RESTORING, RefusedError, container, needs, render, with_pools

pytestmark = needs("helm")

DISK, GPU = "ephemeral-storage", "nvidia.com/gpu"
POOLS = with_pools({"name": "main"}, {"name": "gpu", "hardware": "cuda", "tensor_parallel": 2})


def every_pod_with(**resources):
    """State these for each pod that takes any, and return what each is given."""
    entry = {"resources": resources}
    pods = dict.fromkeys(["head", "gateway", "intake", "cpu"], entry) | {"pools": {"gpu": entry}}
    manifests = render(values=POOLS | RESTORING | {"pods": pods, "redis": entry})
    redis = manifests.one("StatefulSet", "fleet-redis")["spec"]
    restore = {"template": manifests.one("Pod", "fleet-restore")}
    return [container(each)["resources"] for each in [*manifests.groups.values(), redis, restore]]


@pytest.mark.parametrize(("cpu", "disk"), [("100m", "900Mi"), (0.2, 10**9), ("0.1", "1e9")])
def test_a_request_falls_to_a_stated_limit(cpu, disk):
    for given in every_pod_with(limits={"cpu": cpu, DISK: disk}):
        assert (given["limits"]["cpu"], given["limits"][DISK]) == (cpu, disk)
        assert given["requests"]["cpu"] == cpu
        assert given["requests"].get(DISK, disk) == disk  # Redis asks for none


@pytest.mark.parametrize("memory", ["73Gi", "0.5T", 10**11])
def test_a_limit_rises_to_a_stated_request(memory):
    for given in every_pod_with(requests={"memory": memory}):
        assert given["requests"]["memory"] == given["limits"]["memory"] == memory


def test_a_default_that_fits_is_kept():
    stated = every_pod_with(requests={"memory": "3000Mi"}, limits={"cpu": "9000m", DISK: "1T"})
    for given, default in zip(stated, every_pod_with(), strict=True):
        assert default["requests"].items() < given["requests"].items()
        assert default["limits"].items() < given["limits"].items()


@pytest.mark.parametrize("count", [1, 4])
def test_a_devices_limit_equals_its_stated_request(count):
    pods = {"cuda": {"resources": {"requests": {GPU: count}}}}
    given = container(render(values=POOLS | {"pods": pods}).groups["pool-gpu"])["resources"]
    assert given["requests"][GPU] == given["limits"][GPU] == count


@pytest.mark.parametrize("limits", [None, {"memory": None}])
def test_a_null_removes_a_default_but_no_device(limits):
    given = [each["limits"] for each in every_pod_with(limits=limits)]
    assert [each for each in given if each] == [{GPU: 2}]


@pytest.mark.parametrize(
    ("limit", "reason"), [("2G", "request of 2Gi and a limit of 2G"), ("4GB", "no quantity")]
)
def test_stated_resources_that_kubernetes_would_refuse_fail_at_once(limit, reason):
    with pytest.raises(RefusedError, match=reason):
        every_pod_with(requests={"memory": "2Gi"}, limits={"memory": limit})
