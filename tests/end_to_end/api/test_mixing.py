"""Mixes and merges through the whole fleet."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import lorafleet
from tests import models
from tests.end_to_end.mixes import OPTIONS, PROMPT, listed, matches, pefts_mix

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(fleet, base, tmp_path_factory):
    settings = {"x": {"rank": 4}, "y": {"rank": 3, "target_modules": ["q_proj", "down_proj"]}}
    folders = {}
    with fleet.client() as client:
        for seed, (name, overrides) in enumerate(settings.items()):
            folders[name] = models.make_adapter(
                base, tmp_path_factory.mktemp(name), seed, **overrides
            )
            client.model(name).push(folders[name])
    return folders


@pytest.fixture
def expect(base, folders):
    def expect(**scales):
        model = pefts_mix(base, [(folders[name], scale) for name, scale in scales.items()])
        return models.greedy(model, PROMPT, OPTIONS["max_tokens"])

    return expect


def test_mixes_at_once_are_pefts_sums(client, expect):
    mixes = [{"x": x, "y": y} for x, y in [(0.7, 0.3), (1, -1.5), (0, 2), (0, 0), (1, 0), (-1, 1)]]
    with ThreadPoolExecutor(len(mixes)) as pool:
        ask = client.model("tiny").complete
        answers = list(pool.map(lambda mix: ask(PROMPT, adapters=listed(**mix), **OPTIONS), mixes))
    expected = [expect(**mix) for mix in mixes]
    for answer, own in zip(answers, expected, strict=True):
        assert [matches(answer, each) for each in expected] == [each is own for each in expected]


def test_a_mix_is_built_once_and_then_routed_to(client, http, folders):
    first = client.model("x").complete(PROMPT, adapters=listed(y=0.25), **OPTIONS)
    body = {"model": "tiny", "prompt": PROMPT, "adapters": listed(y=0.25, x=1)} | OPTIONS
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == first.text
    again = client.model("x").complete(PROMPT, adapters=listed(y=0.25), **OPTIONS)
    assert (first.model, first.served.tier) == ("x@1*1+y@1*0.25", "store")
    assert (again.served.digest, again.served.tier) == (first.served.digest, "slot")


@pytest.mark.parametrize("adapters", [listed(x=101), listed(x=float("nan")), listed(x=1) * 17])
def test_a_bad_list_is_refused(client, folders, adapters):
    with pytest.raises(lorafleet.InvalidRequestError, match="adapters"):
        client.model("tiny").complete(PROMPT, adapters=adapters)


def test_the_cap_on_live_mixes(fleet, client, folders):
    with fleet.new_tenant("mixer") as tenant:
        assert client.tenant("mixer").update(max_mixes=1).max_mixes == 1
        tenant.model("x").push(folders["x"])
        tenant.model("tiny").complete(PROMPT, adapters=listed(x=0.1), max_tokens=1)
        with pytest.raises(lorafleet.QuotaExceededError, match="max_mixes"):
            tenant.model("tiny").complete(PROMPT, adapters=listed(x=0.2), max_tokens=1)


def test_merges_become_versions(fleet, client, expect):
    merged = client.model("merged")
    exact = merged.merge(listed(x=0.5, y=-1))
    assert (exact.version.number, exact.version.rank, exact.relative_error) == (1, 7, 0)
    assert matches(merged.complete(PROMPT, **OPTIONS), expect(x=0.5, y=-1))

    done = fleet.cli("merge", "merged", "x=0.5", "y=-1", "--method", "svd", "--rank", 2)
    assert "merged@2 is ready: rank 2" in done.stdout, done.stderr
    assert "by 0.00%" not in done.stdout
    assert not matches(merged.complete(PROMPT, **OPTIONS), expect(x=0.5, y=-1))
    with pytest.raises(lorafleet.InvalidRequestError, match="svd takes no density"):
        merged.merge(listed(x=1), "svd", density=0.1)
