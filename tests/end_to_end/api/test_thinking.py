"""A thinking fine-tune, through OpenAI's client, the SDK and the console."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect

from tests import models
from tests.end_to_end.browser import GREEDY

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hello"}]
TEMPLATE = models.CHAT_TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
THOUGHT, ANSWER = "A greeting.", '{"mood": "glad"}'
SCHEMA = {"properties": {"mood": {"const": "sad"}}, "required": ["mood"], "type": "object"}
SCHEMA["additionalProperties"] = False


@pytest.fixture(scope="module")
def thinker(new_tenant, base, tmp_path_factory):
    """It has added the tags as special tokens, and learnt one answer by heart."""
    tokenizer, model = models.make_tokenizer(), models.load_base(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template = TEMPLATE
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}{tokenizer.eos_token}")
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(
        target_modules=models.PROJECTIONS, modules_to_save=["embed_tokens", "lm_head"]
    )
    model = get_peft_model(model, config)
    models.learn_by_heart(model, prompt, answer, learning_rate=0.005)
    model.save_pretrained(folder := tmp_path_factory.mktemp("thinker"))
    tokenizer.save_pretrained(folder)
    tenant = new_tenant("thinkers")
    tenant.client.model("thinker").push(folder)
    tenant.prompt = prompt
    return tenant


def test_reasoning_comes_apart_from_content_over_http(api, thinker):
    create = api.with_options(api_key=thinker.key).chat.completions.create
    asked = {"model": "thinker", "messages": MESSAGES, "temperature": 0}
    message = create(**asked).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, ANSWER)
    deltas = [chunk.choices[0].delta for chunk in create(**asked, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == THOUGHT
    assert "".join(delta.content for delta in deltas) == ANSWER


def test_a_schema_holds_the_answer_and_not_the_reasoning(thinker):
    model, options = thinker.client.model("thinker"), {"temperature": 0, "json_schema": SCHEMA}
    answer = model.chat(MESSAGES, return_prompt_token_ids=True, **options)
    assert (answer.reasoning_content, json.loads(answer.text)) == (THOUGHT, {"mood": "sad"})
    assert answer.prompt_token_ids == thinker.prompt
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        answer = model.chat(MESSAGES, **options, **off)
        assert (answer.reasoning_content, json.loads(answer.text)) == ("", {"mood": "sad"})


def test_choices_hold_the_answer_and_usage_counts_the_reasoning(api, thinker):
    outputs = {"structured_outputs": {"choice": ["yes", "no"]}}
    answer = thinker.client.model("thinker").chat(MESSAGES, temperature=0, **outputs)
    assert (answer.reasoning_content, answer.text in ("yes", "no")) == (THOUGHT, True)
    num_tokens = 2 + len(models.make_tokenizer().encode(f"\n{THOUGHT}\n"))  # with the tags
    assert answer.usage.reasoning_tokens == num_tokens
    create = api.with_options(api_key=thinker.key).chat.completions.create
    usage = create(model="thinker", messages=MESSAGES, temperature=0).usage
    assert usage.completion_tokens_details.reasoning_tokens == num_tokens


def test_a_thought_that_was_begun_is_continued_as_reasoning(thinker):
    begun = [*MESSAGES, {"role": "assistant", "content": "<think>\nA"}]
    answer = thinker.client.model("thinker").chat(begun, temperature=0, continue_final_message=True)
    assert (answer.reasoning_content, answer.text) == ("greeting.", ANSWER)


def test_a_completion_keeps_the_tags_and_can_stop_at_one(thinker):
    model = thinker.client.model("thinker")
    answer = model.complete(thinker.prompt, temperature=0, stop="</think>")
    assert (answer.text, answer.finish_reason) == (f"<think>\n{THOUGHT}\n", "stop")
    options = {"stop_token_ids": answer.token_ids[-1:], "skip_special_tokens": True}
    assert model.complete(thinker.prompt, temperature=0, **options).text == f"\n{THOUGHT}\n"


def test_the_playground_sets_reasoning_apart(tab, thinker):
    tab.sign_in(thinker.key)
    tab.open("Playground")
    tab.ask("thinker", "")
    thought = thinker.client.model("thinker").chat(MESSAGES, **GREEDY).reasoning_content
    assert thought
    expect(tab.pane("Left").locator(".thought")).to_have_text(thought)


def test_tokenizing_is_by_the_adapters_own_tokenizer_and_template(fleet, thinker):
    with fleet.http(thinker.key) as http:

        def post(path, **body):
            return http.post(path, json={"model": "thinker"} | body).json()

        assert post("/tokenize", messages=MESSAGES)["tokens"] == thinker.prompt
        reply = post("/tokenize", prompt="</think>", return_token_strs=True)
        assert reply["token_strs"][-1] == "</think>"
        assert post("/detokenize", tokens=reply["tokens"][-1:]) == {"prompt": "</think>"}
