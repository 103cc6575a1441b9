"""What the chart accepts, and what it says of the rest."""

import json
import re

import pytest
import yaml

from lorafleet_cluster.config import FleetConfig, GatewayConfig
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_store.records import SamplingDefaults
from tests.helm.chart import CHART, EXTRAS, RefusedError, example, helm, needs, render, with_pools

pytestmark = needs("helm")

DEFINITIONS = json.loads((CHART / "values.schema.json").read_text())["definitions"]
PORTS = ["grpc_port", "http_port", "metrics_port"]


@pytest.mark.parametrize(
    ("name", "model", "the_charts_own"),
    [
        ("fleet", FleetConfig, {"data_dir", "intake", "redis_url", "tls", "cache_dir", *PORTS}),
        ("gateway", GatewayConfig, {"node_labels", "host"}),
        ("base", BaseSource, set()),
        ("sampling", SamplingDefaults, set()),
        ("pool", Pool, {"node_labels"}),
    ],
)
def test_the_schema_has_every_setting(name, model, the_charts_own):
    assert set(DEFINITIONS[name]["properties"]) == set(model.model_fields) - the_charts_own
    assert DEFINITIONS[name]["additionalProperties"] is False


def test_the_schema_has_every_choice():
    pool = DEFINITIONS["pool"]["properties"]
    assert set(pool["hardware"]["enum"]) == set(HARDWARE)
    assert set(pool["engine"]["enum"]) == set(ENGINES)
    assert set(pool["dtype"]["enum"]) == {t for each in HARDWARE.values() for t in each.dtypes}


def test_the_chart_passes_strict_lint():
    assert "0 chart(s) failed" in helm(
        "lint", "--strict", CHART, "-f", example("cuda"), values=EXTRAS
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"imgae": {}}, "imgae"),
        ({"pods": {"head": {"nodeSelecter": {}}}}, "nodeSelecter"),
        (with_pools({"name": "a", "slot": 4}), "slot"),
        (with_pools({"slots": 4}), "name"),
        (with_pools({"name": "a"}, {"name": "a"}), 'Two pools have the name "a"'),
        (with_pools({"name": "a"}, token_env="TOKEN"), "Set secrets.hubTokens"),
        ({"pods": {"pools": {"mian": {}}}}, "The pools are: main"),
        ({"fleet": {"bases": []}}, "fleet.bases"),
        ({"fleet": {"grpc_port": 50051}}, "grpc_port"),
        ({"fleet": {"redis_url": "redis://:hush@host"}}, "redis_url"),
        ({"fleet": {"blob_options": {"secret_access_key": "hush"}}}, "secret_access_key"),
        ({"image": {"repository": ""}}, "No image is published"),
        (
            {"redis": {"external": {"host": "redis.test"}}, "secrets": {"redisPassword": ""}},
            "needs secrets.redisPassword",
        ),
        ({"secrets": {"adminKey": ""}}, "cannot read the cluster"),
        ({"secrets": {"redisPassword": ""}}, "cannot read the cluster"),
        ({"redis": {"external": {"tls": True}}}, "Set redis.external.host"),
        ({"restorePod": True}, "Set suspend"),
        ({"routes": {"httpHost": "a.test"}}, "needs routes.parentRefs"),
    ],
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(RefusedError, match=message):
        render(values=values)


def test_a_release_name_leaves_room_for_what_kubernetes_adds():
    (redis,) = render(release="a" * 44).every("StatefulSet")
    revision = redis["metadata"]["name"] + "-" + "h" * 10  # its pods have this as a label
    assert len(revision) <= 63
    with pytest.raises(RefusedError, match="up to 44"):
        render(release="a" * 45)


def test_without_a_cluster_the_refusal_gives_values_with_which_nothing_is_random():
    template = ["template", "fleet", CHART, "-f", example("cpu")]
    with pytest.raises(RefusedError, match="create secret generic fleet-keys") as refusal:
        helm(*template)
    values = yaml.safe_load(re.search("secrets: {.*}", str(refusal.value))[0])
    rendered = helm(*template, values=values)
    assert rendered == helm(*template, values=values)
    assert "kind: Secret" not in rendered
    assert set(re.findall('secretKeyRef: {name: "(.*?)"', rendered)) == {"fleet-keys"}
