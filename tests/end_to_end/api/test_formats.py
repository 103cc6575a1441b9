"""Unusual adapters through the whole fleet, and the tools that take them out again."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import lorafleet
from lorafleet_cluster.commands import verify
from tests import models
from tests.end_to_end.test_adapters import tokens

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hello <|tool|> there"}]


@pytest.fixture(scope="module")
def rich(fleet, base, tmp_path_factory):
    """DoRA with added tokens, saved norms and its own template, pushed as an archive."""
    folder = tmp_path_factory.mktemp("rich") / "output"
    tokenizer = models.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|tool|>"]})
    tokenizer.chat_template = "{% for m in messages %}<|tool|>{{ m.content }}{% endfor %}<|start|>"
    torch.manual_seed(0)
    model = models.load_base(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    saved = ["embed_tokens", "lm_head", "input_layernorm"]
    config = LoraConfig(use_dora=True, target_modules=["q_proj", "up_proj"], modules_to_save=saved)
    model = get_peft_model(model, config).eval()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with fleet.client() as client:
        client.model("rich").push(shutil.make_archive(folder, "zip", folder.parent, folder.name))
    return model, folder


def test_its_own_tokens_template_and_weights_answer(client, rich):
    model, folder = rich
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert models.VOCAB_SIZE in prompt
    expected = models.greedy(model, prompt, 8)
    answer = client.model("rich").chat(
        CHAT, max_tokens=8, temperature=0, logprobs=0, ignore_eos=True
    )
    assert (answer.usage.prompt_tokens, answer.token_ids) == (len(prompt), expected.token_ids)
    assert [t.logprob for t in answer.logprobs] == pytest.approx(expected.logprobs, abs=1e-3)

    with pytest.raises(lorafleet.InvalidRequestError, match="outside the vocabulary"):
        client.model("support").complete(prompt)
    with pytest.raises(lorafleet.InvalidRequestError, match="cannot be scaled or summed"):
        client.model("support").chat(CHAT, adapters=[{"name": "rich", "scale": 1}])


def test_a_runaway_template_fails_only_its_own_requests(client, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'spin' %}" + loops + "{% endif %}Say hi"
    (folder / "chat_template.jinja").write_text(template)
    model = client.model("spinner")
    model.push(folder)
    with pytest.raises(lorafleet.InvalidRequestError, match="template"):
        model.chat("spin")
    assert model.chat("rest", max_tokens=1).token_ids


@pytest.mark.parametrize("format", ["peft", "gguf", "litert", "original"])
def test_a_pulled_version_can_be_pushed_again(fleet, client, base, tmp_path, format):
    attention = models.PROJECTIONS[:4]
    client.model("traveller").push(
        models.make_adapter(base, tmp_path / "in", 7, 4, target_modules=attention)
    )
    assert client.model("traveller").pull(tmp_path / "out", format)
    client.model("returned").push(tmp_path / "out")
    assert tokens(client.model("returned")) == tokens(client.model("traveller"))
    assert tokens(client.model("returned")) != tokens(client.model("tiny"))


def test_what_a_pull_refuses(fleet, client, rich, tmp_path):
    with pytest.raises(lorafleet.InvalidRequestError, match="DoRA"):
        client.model("rich").pull(tmp_path / "out", "gguf")
    assert not list(tmp_path.iterdir())
    (tmp_path / "precious").touch()
    with pytest.raises(lorafleet.InvalidRequestError, match="is in the way"):
        client.model("support").pull(tmp_path)
    with (
        fleet.client(api_key=client.tenant().create_key(["infer"]).secret) as caller,
        pytest.raises(lorafleet.PermissionDeniedError),
    ):
        caller.model("support").pull(tmp_path / "out")


def test_verify_passes_and_can_fail(client, base, rich, tmp_path):
    verdict = verify.verify(client, "rich", str(base), verify.PROMPTS)
    assert verdict.is_exact, verdict
    assert "as they were pushed" in str(verdict)
    other = models.make_base(tmp_path / "other", seed=1)
    assert "does NOT match" in str(verify.verify(client, "support", str(other), ["Hi"]))


def test_buckets_are_closed_until_the_operator_opens_one(client):
    assert client.tenant("default").update(sources=["s3://b/ours/"]).sources == ["s3://b/ours"]
    with pytest.raises(lorafleet.PermissionDeniedError, match="Its prefixes are: s3://b/ours"):
        client.model("theirs").push("s3://b/theirs/adapter")
    assert client.tenant("default").update(sources=[]).sources == []
