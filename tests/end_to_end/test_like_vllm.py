"""vLLM's own server and a fleet get the same requests, for the same adapter.

docs/generation.md lists where they differ on purpose.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from tokenizers.processors import TemplateProcessing

from lorafleet_deployments.engines.vllm.arguments import environment
from tests import models
from tests.deployments.engines.harness import engine_settings
from tests.fleet import Fleet, free_ports, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

END, START = 0, 1
TEXT = "The quick brown fox jumps over the lazy dog, and then it naps."
QUESTION = {"role": "user", "content": TEXT}
BEGUN = [QUESTION, {"role": "assistant", "content": "It is "}]
A, B, C = models.make_tokenizer().convert_tokens_to_ids(list("abc"))
ABC = {"logit_bias": dict.fromkeys([A, B, C], 100), "frequency_penalty": 2}
ENDING = {"logit_bias": {END: 100}}
SCHEMA = {"enum": ["north", "south", 7]}

FOR_BOTH = {
    "nothing": {},
    "penalties": {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.5},
    "top_k": {"temperature": 1, "top_k": 1},
    "top_p": {"temperature": 1, "top_p": 1e-6},
    "min_p": {"temperature": 1, "min_p": 1},
    "logit_bias": ENDING,
    "ignore_eos": ENDING | {"ignore_eos": True},
    "skip_special_tokens": {"logit_bias": {START: 100}, "skip_special_tokens": False},
    "stop": ABC | {"stop": ["ab", "ac"]},
    "stop_token_ids": ABC | {"stop_token_ids": [B]},
    "min_tokens": ENDING | {"min_tokens": 5},
    "min_tokens, stop": ABC | {"min_tokens": 6, "stop": ["a"]},
    "min_tokens, longer stop": {"logit_bias": {A: 100}, "min_tokens": 4, "stop": ["aaa"]},
    "min_tokens, stop_token_ids": ABC | {"min_tokens": 5, "stop_token_ids": [A, B]},
    "min_tokens, choice": {"min_tokens": 9, "structured_outputs": {"choice": ["x", "y"]}},
    "min_tokens, regex": ENDING | {"min_tokens": 4, "structured_outputs": {"regex": "[0-9]+"}},
    "included stop": ABC | {"stop": ["b"], "include_stop_str_in_output": True},
    "included stop token": ABC | {"stop_token_ids": [B], "include_stop_str_in_output": True},
    "included end": ENDING | {"include_stop_str_in_output": True, "skip_special_tokens": False},
    "add_special_tokens": {"add_special_tokens": True},
    "no add_special_tokens": {"add_special_tokens": False},
    "truncate_prompt_tokens": {"truncate_prompt_tokens": 7},
    "truncate_prompt_tokens, BOS": {"truncate_prompt_tokens": 7, "add_special_tokens": True},
    "truncate_prompt_tokens, short": {"truncate_prompt_tokens": -1},
    "prompt_logprobs": {"prompt_logprobs": 2},
    "prompt_logprobs, no alternatives": {"prompt_logprobs": 0},
    "priority": {"priority": 3},
    "regex": {"structured_outputs": {"regex": r"\d{3}-[x-z]{2}"}},
    "choice": {"structured_outputs": {"choice": ["xyz", "zyx", "123"]}},
    "grammar": {"structured_outputs": {"grammar": 'root ::= "(" root ")" | n\nn ::= [0-9]{2}'}},
    "json": {"structured_outputs": {"json": SCHEMA}},
}
AS_IDS = {"return_tokens_as_token_ids": True}
FOR_COMPLETIONS = {
    "token ids": {"prompt": list(range(5, 25)), "truncate_prompt_tokens": 7},
    "too long": {"prompt": TEXT * 12, "truncate_prompt_tokens": -1, "max_tokens": 1},
    "return_tokens_as_token_ids": AS_IDS | {"logprobs": 2},
}
FOR_CHATS = {
    "add_generation_prompt": {"add_generation_prompt": False},
    "continue_final_message": {
        "messages": BEGUN,
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "return_tokens_as_token_ids": AS_IDS | {"logprobs": True, "top_logprobs": 2},
}
CASES = {f"completion, {k}": {"prompt": TEXT} | v for k, v in (FOR_BOTH | FOR_COMPLETIONS).items()}
CASES |= {f"chat, {k}": {"messages": [QUESTION]} | v for k, v in (FOR_BOTH | FOR_CHATS).items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = models.make_base(tmp_path_factory.mktemp("models") / "tiny")
    tokenizer = models.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return models.make_adapter(base, tmp_path_factory.mktemp("adapter"), seed=100)


@pytest.fixture(scope="module")
def vllm(base, adapter):
    (port,) = free_ports(1)
    flags = f"""
        --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-num-seqs 4
        --enable-lora --lora-modules support={adapter} --kv-cache-memory-bytes {2**22}
        --enable-prompt-tokens-details --scheduling-policy priority
    """
    command = [Path(sys.executable).with_name("vllm"), "serve", base, *flags.split()]
    env = os.environ | environment(engine_settings(base, threads=1)) | {"LORAFLEET_VLLM_CPU": "1"}

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    with (
        subprocess.Popen(command, env=env, process_group=0) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
    ):
        try:
            wait_until(is_up, 600)
            yield http
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def fleet(base, adapter, tmp_path_factory):
    program = [sys.executable, "-P", Path(__file__).parent / "api" / "without_ray.py"]
    config = {"bases": [{"model": str(base), "pools": [{"replicas": 1, "cpus": 1}]}]}
    with Fleet(tmp_path_factory.mktemp("fleet"), config, {}, program).serving() as fleet:
        with fleet.client() as client:
            client.model("support").push(adapter)
        yield fleet


def send(http, options):
    body = {"model": "support", "max_tokens": 16, "temperature": 0, "return_token_ids": True}
    body["logit_bias"] = {END: -100}  # so that there is much to compare
    route = "/v1/completions" if "prompt" in options else "/v1/chat/completions"
    return http.post(route, json=body | options)


def ask(http, options):
    response = send(http, options)
    assert response.is_success, response.text
    reply = response.json()
    return reply | reply["choices"][0]


def exact_part(reply):
    text = reply["text"] if "text" in reply else reply["message"]["content"] or ""
    return {
        "prompt": reply["prompt_token_ids"],
        "tokens": reply["token_ids"],
        "text": text.rstrip("\N{REPLACEMENT CHARACTER}"),  # vLLM drops an unfinished character
        "finish_reason": reply["finish_reason"],
        "usage": (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]),
    }


def logprobs_of(reply):
    """Each log-probability in a reply, by all that is said of its token."""
    answer = reply["logprobs"] or {}
    tops = answer.get("top_logprobs") or [
        {each["token"]: each["logprob"] for each in [token, *token["top_logprobs"]]}
        for token in answer.get("content", ())
    ]
    return {(at, name): value for at, top in enumerate(tops) for name, value in top.items()} | {
        (at, token_id, each["rank"]): each["logprob"]
        for at, top in enumerate(reply.get("prompt_logprobs") or ())
        for token_id, each in (top or {}).items()
    }


@pytest.mark.parametrize("name", CASES)
def test_an_option_means_what_it_does_to_vllm(http, vllm, name):
    ours, theirs = ask(http, CASES[name]), ask(vllm, CASES[name])
    assert exact_part(ours) == exact_part(theirs)
    assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 17},
        {"truncate_prompt_tokens": models.CONTEXT_LENGTH + 1},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"prompt_logprobs": 21},
        {"structured_outputs": {}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"regex": "(a"}},
    ],
    ids=str,
)
def test_both_refuse(http, vllm, options):
    statuses = [send(each, {"messages": BEGUN} | options).status_code for each in (http, vllm)]
    assert statuses == [400, 400]


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": TEXT},
        {"prompt": TEXT, "add_special_tokens": False},
        {"messages": [QUESTION], "add_special_tokens": True},
        FOR_CHATS["continue_final_message"],
    ],
)
def test_both_tokenize_alike(http, vllm, options):
    ours, theirs = (s.post("/tokenize", json={"model": "support"} | options) for s in (http, vllm))
    assert ours.json()["tokens"] == theirs.json()["tokens"]


def test_a_salt_decides_which_tokens_count_as_cached(http, vllm):
    def cached(server):
        requests = [{"prompt": [7] * 40, "cache_salt": salt} for salt in ("a", "b", "a")]
        return [ask(server, r)["usage"]["prompt_tokens_details"]["cached_tokens"] for r in requests]

    assert cached(http) == cached(vllm) == [0, 0, 32]
