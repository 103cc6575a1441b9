"""What a training loop does with versions: it pushes from memory, labels them and keeps a few."""

import json
from datetime import timedelta

import pytest
import torch
from peft import PeftModel

import lorafleet
from lorafleet import Origin, Retention
from tests.deployments.intake.answers import copy_of_base
from tests.models import make_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def model(base, adapter):
    return PeftModel.from_pretrained(copy_of_base(base), adapter, is_trainable=True)


@pytest.fixture
def lab(new_tenant, request):
    return new_tenant(request.node.name.replace("_", "-")[:40])


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * parameter.requires_grad


def test_a_push_from_memory_is_the_saved_adapter_stored_once(lab, model, tmp_path):
    policy = lab.client.model("policy")
    version = policy.push(model)
    assert lab.tenant.get().stored_bytes == version.size_bytes
    assert version.origin == Origin("memory", actor=next(lab.client.audit()).actor)
    with pytest.raises(lorafleet.InvalidRequestError, match="came from memory"):
        policy.pull(tmp_path / "original", "original")

    lab.tenant.update(quotas={"stored_bytes": version.size_bytes})
    assert policy.push(model) == version
    model.save_pretrained(tmp_path / "saved")
    assert policy.push(tmp_path / "saved") == version
    assert policy.push(model, labels={"step": 2}).number == 2
    train(model)
    with pytest.raises(lorafleet.QuotaExceededError):
        policy.push(model)

    lab.tenant.update(quotas={"stored_bytes": None})
    policy.pull(tmp_path / "pulled")
    copy = lab.client.model("copy").push(tmp_path / "pulled")
    assert (copy.digest, copy.origin.kind) == (version.digest, "upload")


def test_a_push_from_memory_brings_its_chat_template(lab, model):
    policy, tokenizer = lab.client.model("policy"), make_tokenizer()
    assert policy.push(model, tokenizer=tokenizer) == policy.push(model)
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    policy.push(model, tokenizer=tokenizer)
    answer = policy.chat("Hi", max_tokens=1, return_prompt_token_ids=True)
    assert tokenizer.decode(answer.prompt_token_ids) == "Q: Hi A:"

    model.resize_token_embeddings(len(tokenizer) + 1, mean_resizing=False)
    with pytest.raises(lorafleet.AdapterRefusedError, match="tokenizer="):
        policy.push(model)
    model.peft_config["default"].base_model_name_or_path = "elsewhere"
    with pytest.raises(lorafleet.AdapterRefusedError, match="embeddings were not sent"):
        policy.push(model, tokenizer=tokenizer)


def test_a_loop_keeps_what_its_rule_says(fleet, lab, model):
    policy, rule = lab.client.model("policy"), Retention(keep_last=2, keep_every=4)
    for step in range(1, 8):
        if step != 7:  # whose gradient is zero
            train(model)
        version = policy.push(model, labels={"run": "r", "step": step}, keep=rule)
        answer = lab.client.model(f"policy@{version.number}").complete("Hi", max_tokens=1)
        assert (version.number, answer.served.digest) == (step, version.digest)
        if step == 1:
            with fleet.client() as operator:
                operator.keep_warm("policy@1", tenant=lab.tenant.name)
    adapter = policy.get()
    assert [int(each.labels["step"]) for each in adapter.versions] == [1, 4, 6, 7]
    assert adapter.retention == next(lab.client.adapters()).retention == rule
    assert lab.tenant.get().stored_bytes == 3 * version.size_bytes
    with pytest.raises(lorafleet.NotFoundError, match="no version or alias 5"):
        lab.client.model("policy@5").complete("Hi")

    with pytest.raises(lorafleet.VersionInUseError, match="policy@7 answers for policy"):
        lab.client.model("policy@7").delete()
    lab.client.model("policy@1").delete()
    with fleet.client() as operator:
        assert [each for each in operator.status().kept if each.tenant == lab.tenant.name] == []
    merged = policy.merge([{"name": "policy@4", "scale": 2}], labels={"of": 4}).version
    assert (merged.labels, merged.origin.recipe[:10]) == ({"of": "4"}, "policy@4*2")
    assert [each.number for each in policy.get().versions] == [4, 7, 8]
    events = [(each.action, each.target) for each in lab.client.audit()]
    assert {("version.delete", "policy@1"), ("version.prune", "policy@6")} < set(events)
    assert events.count(("retention.set", "policy")) == 1


def test_over_rest(fleet, lab):
    labels, rule = {"note": "<b>é\n"}, {"keep_last": 2, "keep_every": None, "keep_for": "PT1H"}
    path, source = "/v1/adapters/a", {"uri": "hf://acme/support"}
    with fleet.http(lab.key) as http:
        query = {"labels": json.dumps(labels), "retention": json.dumps(rule)}
        first = http.post(f"{path}/versions", params=query, json=source).json()
        assert (first["labels"], first["origin"]["kind"]) == (labels, "uri")
        assert first["origin"]["uri"].startswith("hf://acme/support@")
        assert http.post(f"{path}/versions", json=source | {"labels": {"a": "b"}}).is_success
        assert http.get(path).json()["retention"] == rule
        assert lab.client.model("a").get().retention.keep_for == timedelta(hours=1)
        assert http.put(f"{path}/retention").status_code == 204
        assert http.get(path).json()["retention"] is None

        replies = [http.delete(f"{path}/versions/{n}") for n in (2, 1, 1, 0, "x", 2**31)]
        assert [each.status_code for each in replies] == [409, 204, 404, 400, 400, 400]
        assert replies[0].json()["error"]["code"] == "version_in_use"

    for narrower in {"scopes": ["infer"]}, {"adapter": "a"}:
        with fleet.client(api_key=lab.tenant.create_key(**narrower).secret) as client:
            assert client.model("a").get().current.origin == Origin("uri")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": {"a b": ""}}, "cannot be a label's key"),
        ({"labels": {"a": "x" * 257}}, "over 256 characters"),
        ({"labels": dict.fromkeys(map(str, range(17)), "")}, "at most 16 labels"),
        ({"labels": {"a": "\ud800"}}, "Cannot send"),
        ({"keep": 0}, "keep_last: Input should be greater than or equal to 1"),
        ({"keep": Retention(keep_every=0)}, "keep_every"),
        ({"keep": Retention(keep_for=timedelta(-1))}, "keep_for"),
    ],
)
def test_wrong_labels_and_rules_are_refused(client, adapter, options, cause):
    with pytest.raises(lorafleet.InvalidRequestError, match=cause):
        client.model("refused").push(adapter, **options)
