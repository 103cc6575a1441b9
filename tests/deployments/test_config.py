"""What a pool says that it can serve."""

import pytest

from lorafleet_deployments.config import Pool
from lorafleet_store.records import Content, Feature

ON_THE_HEAD = {Feature.HEAD}


def why_not(features, **settings):
    content = Content.model_construct(features=frozenset(features), rank=8, size_bytes=1)
    return Pool(name="pool", **settings).capabilities.why_not(content, None)


@pytest.mark.parametrize("settings", [{"hardware": "cuda", "lora_on": ["head"]}, {}])
def test_lora_on_or_the_builtin_engine_serves_lora_on_the_head(settings):
    assert why_not(ON_THE_HEAD, **settings) is None


def test_a_refusal_gives_the_whole_setting():
    reason = why_not({Feature.EXPERTS, Feature.EMBEDDING}, hardware="cuda", lora_on=["head"])
    assert reason.endswith("set `lora_on: [embedding, head, experts]`")


@pytest.mark.parametrize(
    ("features", "hardware"), [(ON_THE_HEAD, "hpu"), (ON_THE_HEAD | {Feature.GAIN}, "cuda")]
)
def test_a_refusal_names_no_setting_that_would_not_help(features, hardware):
    assert why_not(features, hardware=hardware).endswith("add one that does")
