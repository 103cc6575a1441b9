"""Ray's groups, held to what the code asks of them."""

import re
import tomllib

import pytest
import yaml

from lorafleet_cluster.chart_values import ChartValues, pod_values
from lorafleet_cluster.config import load_config
from lorafleet_cluster.environment import LOG_ROTATION, NO_TELEMETRY
from lorafleet_deployments.hardware import GIB, HARDWARE
from tests.helm.chart import (
    EXAMPLES,
    EXTRAS,
    ROOT,
    container,
    environment,
    needs,
    render,
    with_pools,
)
from tests.helm.pods import containers, pods_of

pytestmark = needs("helm")

DEVICES = {"GPU": "nvidia.com/gpu", "HPU": "habana.ai/gaudi"}
AWKWARD = with_pools(
    *({"name": f"on-{name}", "hardware": name} for name in HARDWARE),
    {"name": "A.b", "cpus": 7, "drain_s": 2000, "disk_cache": 17_179_869_184},
    {"name": "a-b", "min_replicas": 3, "max_replicas": 5},
    {"name": "a_b.", "min_replicas": 0, "env": {"N": "0123"}},
    {"name": "X" * 64},
    {"name": "123", "hardware": "hpu", "tensor_parallel": 8},
)
CASES = [*((name, {}) for name in EXAMPLES), ("cpu", AWKWARD), ("cpu", EXTRAS)]


def as_serve_reads_it(manifests, folder):
    text = manifests.one("ConfigMap", "fleet-config")["data"]["fleet.yaml"]
    assert yaml.safe_load(text) == manifests.settings
    (file := folder / "fleet.yaml").write_text(text)
    return load_config(file, None, {}, {})


def only_group_for(manifests, settings):
    groups = manifests.groups.values()
    (group,) = [g for g in groups if settings.node_labels.items() <= g.get("labels", {}).items()]
    return group


@pytest.mark.parametrize(("name", "values"), CASES)
def test_each_pool_has_pods_that_fit_one_replica(name, values, tmp_path):
    manifests = render(name, values)
    for pool in as_serve_reads_it(manifests, tmp_path).pools:
        group, device = only_group_for(manifests, pool), HARDWARE[pool.hardware].resource
        asked = {"CPU": pool.num_cpus} | ({device: pool.tensor_parallel} if device else {})
        assert group["resources"] == {name: str(count) for name, count in asked.items()}
        assert group["replicas"] == pool.replicas
        assert re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", group["groupName"])

        ray = container(group)
        assert ray["image"].endswith(f"-{pool.hardware}")
        assert ray["resources"]["requests"]["cpu"] == pool.num_cpus
        limits = {k: v for k, v in ray["resources"]["limits"].items() if k != "memory"}
        assert limits == ({DEVICES[device]: pool.tensor_parallel} if device else {})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "values"), CASES)
def test_a_pod_outlasts_its_drain(name, values, tmp_path):
    from lorafleet_cluster.serve.app import CLEANUP_S  # which imports Ray

    manifests = render(name, values)
    config = as_serve_reads_it(manifests, tmp_path)
    gateway = config.gateway
    drains = [(gateway, gateway.notice_s + gateway.drain_s), (config.intake, gateway.drain_s)]
    for settings, drain_s in [*drains, *((pool, pool.drain_s) for pool in config.pools)]:
        group = only_group_for(manifests, settings)
        rays = int(environment(container(group))["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert drain_s + CLEANUP_S <= rays < grace

    probe = container(manifests.groups["gateway"])["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] < gateway.notice_s


@pytest.mark.parametrize("name", EXAMPLES)
def test_ray_is_locked_and_quiet(name):
    manifests = render(name)
    assert manifests.cluster["authOptions"] == {"mode": "token"}
    pods = pods_of(manifests)
    for group in [*manifests.groups, "redis-cleanup"]:
        for each in containers(pods[group]):
            assert (NO_TELEMETRY | LOG_ROTATION).items() <= environment(each).items()

        ray = pods[group]["spec"]["containers"][0]
        marker = environment(ray)["HOME"] + "/ray_bootstrap_config.yaml"
        (mount,) = [each for each in ray["volumeMounts"] if each["mountPath"] == marker]
        (volume,) = [
            each for each in pods[group]["spec"]["volumes"] if each["name"] == mount["name"]
        ]
        content = manifests.one("ConfigMap", volume["configMap"]["name"])["data"][mount["subPath"]]
        assert yaml.safe_load(content) == {"provider": {"type": "local"}}


def test_only_the_head_has_the_keys():
    for name, group in render("cuda").groups.items():
        held = {"LORAFLEET_ADMIN_KEY", "LLAMA_TOKEN"} & set(environment(container(group)))
        has_account = group["template"]["spec"]["automountServiceAccountToken"]
        assert (len(held), has_account) == ((2, True) if name == "headgroup" else (0, False))


def test_tls_reaches_the_gateways_and_their_probe():
    manifests = render(values=EXTRAS)
    gateway = container(manifests.groups["gateway"])
    (folder,) = [each["mountPath"] for each in gateway["volumeMounts"] if each["name"] == "tls"]
    files = {"cert_file": f"{folder}/tls.crt", "key_file": f"{folder}/tls.key"}
    assert manifests.settings["tls"] == files
    assert gateway["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"


SIZED = with_pools(
    {"name": "a", "host_cache": "1500MB", "kv_cache": "2.5 GiB", "disk_cache": "1t"},
    {"name": "b", "engine": "vllm", "tensor_parallel": 2, "kv_cache": 3_000_000_000},
    {"name": "c", "hardware": "cuda", "tensor_parallel": 8, "disk_cache": "200Gi"},
    {"name": "d", "hardware": "cuda", "engine": "builtin", "host_cache": "64GiB"},
    {"name": "e", "hardware": "hpu", "tensor_parallel": 2, "disk_cache": "5000000000b"},
)
OWN_SIZES = {"cuda": pod_values(70 * GIB, 80 * GIB), "pools": {"d": pod_values(GIB, 2 * GIB)}}
OTHER_SIDES = {
    "resources": {"requests": {"memory": "100Gi"}, "limits": {"ephemeral-storage": "30Gi"}}
}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"modelCache": {"size": "1Ti"}},
        {"pods": OWN_SIZES},
        {"pods": OWN_SIZES | {"cpu": OTHER_SIDES, "hpu": OTHER_SIDES, "pools": {"c": OTHER_SIDES}}},
        {"pods": OWN_SIZES | {"cuda": OTHER_SIDES}},
    ],
)
def test_a_pod_has_the_memory_and_disk_that_a_plan_counts_on(values):
    groups, chart = render(values=SIZED | values).groups, ChartValues.parse(SIZED | values)
    for pool in chart.fleet.pools:
        resources = container(groups[f"pool-{pool.name}"])["resources"]
        assert resources["limits"]["memory"] == f"{chart.memory(pool) // GIB}Gi"
        assert resources["requests"]["ephemeral-storage"] == f"{chart.disk(pool) // GIB}Gi"


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_pod_asks_for_its_disk(name):
    for group in render(name).groups.values():
        assert container(group)["resources"]["requests"]["ephemeral-storage"]


def test_a_pools_own_entry_changes_no_other():
    own = {"resources": {"limits": {"memory": "1Ti"}}, "tolerations": []}
    groups = render("cuda", {"pods": {"pools": {"rank-16": own}}}).groups
    changed, other = groups["pool-rank-16"], groups["pool-rank-64"]
    assert container(changed)["resources"]["limits"] == {"memory": "1Ti", "nvidia.com/gpu": 4}
    assert not changed["template"]["spec"]["tolerations"]
    assert other == render("cuda").groups["pool-rank-64"]


def builds_a_second_cluster(before, after):
    """KubeRay's rule: sizes, tolerations and groups added at the end do not count."""
    specs = [before.cluster, after.cluster]
    for spec in specs:
        del spec["workerGroupSpecs"][len(before.cluster["workerGroupSpecs"]) :]
        for group in spec["workerGroupSpecs"]:
            del group["replicas"]  # it ignores the bounds too, so a change of those would be lost
            group["template"]["spec"].pop("tolerations", None)
    return specs[0] != specs[1]


MAIN = {"name": "main"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (with_pools(MAIN | {"replicas": 9, "slots": 3, "startup_s": 5}, revision="v2"), False),
        (with_pools(MAIN, {"name": "added", "hardware": "cuda"}), False),
        ({"fleet": {"gateway": {"min_replicas": 3, "max_replicas": 4}}}, False),
        ({"networkPolicy": {"enabled": False}, "ingress": {"http": {"host": "a.test"}}}, False),
        (with_pools({"name": "added"}, MAIN), True),
        (with_pools(MAIN | {"cpus": 3}), True),
        (with_pools(MAIN | {"host_cache": "8GiB"}), True),
        (with_pools(MAIN | {"drain_s": 60}), True),
        ({"image": {"version": "0.2.0"}}, True),
        ({"pods": {"cpu": {"tolerations": [{"operator": "Exists"}]}}}, True),
    ],
)
def test_which_changes_build_a_second_cluster(values, expected):
    assert builds_a_second_cluster(render(), render(values=values)) == expected


def test_caches_change_in_place_within_a_pods_stated_size():
    sized = {"pods": {"pools": {"main": pod_values(32 * GIB, 64 * GIB)}}}
    larger = with_pools(MAIN | {"host_cache": "8GiB", "kv_cache": "8GiB", "disk_cache": "32GiB"})
    assert not builds_a_second_cluster(render(values=sized), render(values=sized | larger))


def test_the_chart_and_the_images_agree_with_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    manifests = render()
    ray, head = manifests.cluster["rayVersion"], manifests.groups["headgroup"]
    assert f"ray[serve]=={ray}" in project["dependencies"]
    assert container(head)["image"].endswith(f":{project['version']}-cpu")

    assert f'"Python 3.12.3, Ray {ray}"' in (ROOT / "docker/finish.sh").read_text()
    user = head["template"]["spec"]["securityContext"]["runAsUser"]
    for hardware in HARDWARE:
        dockerfile = (ROOT / f"docker/{hardware}.Dockerfile").read_text()
        assert re.search(r"^FROM \S*ubuntu:?24\.04", dockerfile, re.MULTILINE)
        assert "&& docker/finish.sh\n" in dockerfile
        assert f"\nUSER {user}\n" in dockerfile
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yaml").read_text())
    assert workflow["jobs"]["image"]["strategy"]["matrix"]["hardware"] == list(HARDWARE)


def test_what_a_start_has_made_is_kept_on_the_volume_for_models():
    def cache_of(manifests):
        group = next(group for name, group in manifests.groups.items() if "pool" in name)
        return environment(container(group)).get("LORAFLEET_STARTUP_CACHE"), group

    assert cache_of(render("cpu", {"modelCache": {"size": ""}}))[0] is None
    folder, group = cache_of(render("cpu", {"modelCache": {"size": "1Gi"}}))
    mounts = container(group)["volumeMounts"]
    (name,) = (mount["name"] for mount in mounts if folder.startswith(mount["mountPath"] + "/"))
    (volume,) = (each for each in group["template"]["spec"]["volumes"] if each["name"] == name)
    assert "persistentVolumeClaim" in volume
