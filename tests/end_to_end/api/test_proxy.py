"""`lorafleet proxy`, called as ART, prime-rl and SkyRL call vLLM. TRL is in the folder above."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TopKLogitsWarper, TopPLogitsWarper

from lorafleet import Retention
from tests import models
from tests.end_to_end.proxying import logprob_error, running_proxy
from tests.fleet import free_ports, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def other(base, tmp_path_factory):
    return models.make_adapter(base, tmp_path_factory.mktemp("other"), seed=101)


@pytest.fixture(scope="module")
def owner(new_tenant):
    return new_tenant("learner")


@pytest.fixture(scope="module")
def proxy(fleet, owner, adapter):
    with running_proxy(fleet, "run", key=owner.key) as proxy:
        proxy.load("policy", adapter).raise_for_status()
        yield proxy


def message(reply):
    return reply.json()["error"]["message"]


def test_art_starts_it_and_trains(fleet, owner, base, adapter, tmp_path):
    """The flags, calls and parsing are those of ART 0.5.18. Its step 0 has a B of zeros."""
    first = shutil.copytree(adapter, tmp_path / "0000")
    weights = load_file(first / "adapter_model.safetensors")
    untrained = {key: value * ("lora_B" not in key) for key, value in weights.items()}
    save_file(untrained, first / "adapter_model.safetensors")
    server = {"return_tokens_as_token_ids": True, "tool_call_parser": "hermes"}
    flags = [
        "--model=acme/tiny",
        "--host=127.0.0.1",
        "--cuda-visible-devices=0",
        f"--lora-path={first}",
        "--served-model-name=agent@0",
        "--rollout-weights-mode=lora",
        '--engine-args-json={"generation_config": "vllm", "enable_lora": true}',
        f"--server-args-json={json.dumps(server)}",
    ]
    chat = [{"role": "user", "content": "Hi"}]
    prompt = models.make_tokenizer().apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )

    def rollout_error(name, folder):
        with api.chat.completions.stream(
            model=name, messages=chat, logprobs=True, max_tokens=8, temperature=1.3
        ) as stream:
            assert {e.chunk.model for e in stream if e.type == "chunk"} == {name}
            tokens = stream.current_completion_snapshot.choices[0].logprobs.content
        answer = [int(token.token.split(":")[1]) for token in tokens]
        logprobs = [token.logprob for token in tokens]
        return logprob_error(models.load_peft(base, folder), prompt, answer, logprobs, 1.3)

    with running_proxy(fleet, "art", *flags, key=owner.key) as proxy:
        api = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="default", max_retries=0)
        proxy.get("/health").raise_for_status()
        assert rollout_error("agent@0", None) < 1e-3
        proxy.post("/sleep", params={"level": 1, "mode": "wait"}).raise_for_status()
        proxy.post("/wake_up").raise_for_status()
        proxy.load("agent@1", adapter, load_inplace=True).raise_for_status()
        proxy.load("agent@2", adapter, load_inplace=True).raise_for_status()  # a skipped step
        assert [m.id for m in api.models.list()] == ["acme/tiny", "agent@0", "agent@1", "agent@2"]
        for name, folder in {"agent@2": adapter, "agent@0": None, "acme/tiny": None}.items():
            assert rollout_error(name, folder) < 1e-3
        unload = {"url": "/v1/unload_lora_adapter", "json": {"lora_name": "agent@1"}}
        assert [proxy.post(**unload).status_code for _ in range(2)] == [200, 404]
        assert proxy.complete("agent@1").status_code == 404
    versions = owner.client.model("art").get().versions
    assert sorted(version.labels["step"] for version in versions) == ["0", "1", "2"]


@pytest.mark.parametrize("route", ["/load_lora_adapter", "/skyrl/v1/load_lora_adapter"])
def test_a_name_reloaded_in_place_gives_the_new_weights(proxy, base, adapter, other, route):
    options = {"temperature": 0.6, "logprobs": 1, "top_k": -1, "stop": None, "max_tokens": 5}
    body = {"model": "live", "token_ids": [5, 6], "sampling_params": options, "cache_salt": "a"}
    for folder in (adapter, other, adapter):
        proxy.load("live", folder, route).raise_for_status()
        reply = proxy.post("/inference/v1/generate", json=body).raise_for_status().json()
        (choice,) = reply["choices"]
        answer, content = choice["token_ids"], choice["logprobs"]["content"]
        assert (reply["model"], [token["token_id"] for token in content]) == ("live", answer)
        logprobs = [token["logprob"] for token in content]
        assert logprob_error(models.load_peft(base, folder), [5, 6], answer, logprobs, 0.6) < 1e-3


def test_only_the_request_shapes_the_distribution(proxy, base, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "step_41")
    own = {"do_sample": True, "temperature": 0.5, "top_k": 2, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(own))
    proxy.load("narrow", folder).raise_for_status()
    for options in ({"top_k": None}, {"temperature": 0.3, "logprobs_mode": "raw_logprobs"}):
        reply = proxy.complete("narrow", logprobs=0, return_token_ids=True, **options)
        (choice,) = reply.json()["choices"]
        sample = [5, 6, 7], choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert logprob_error(models.load_peft(base, adapter), *sample) < 1e-3


def test_a_chat_shows_its_tools_though_the_trainer_reads_the_calls(proxy, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "step_42")
    (folder / "chat_template.jinja").write_text("{{ tools[0].function.name if tools }}.")
    proxy.load("caller", folder).raise_for_status()
    body = {"model": "caller", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    tools = {"tools": [{"type": "function", "function": {"name": "add"}}], "tool_choice": "none"}
    reply = proxy.post("/v1/chat/completions", json=body | tools | {"return_token_ids": True})
    prompt = reply.raise_for_status().json()["prompt_token_ids"]
    assert models.make_tokenizer().decode(prompt) == "add."


def test_a_mask_has_the_candidates_that_transformers_leaves(fleet, base):
    def generate(**options):
        body = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 8, "seed": 0} | options}
        return proxy.post("/inference/v1/generate", json=body)

    with running_proxy(fleet, "masked", "--return-sampling-mask") as proxy:
        options = {"temperature": 2.0, "top_k": 20, "top_p": 0.9}
        bare, rated = (generate(**options, logprobs=n).json()["choices"][0] for n in (None, 0))
        for wrong in {"top_p": 0.9}, {"top_k": 21}, options | {"temperature": 0}:
            assert "needs a top_k from 1 to 20" in message(generate(**wrong))
        assert generate(**options, logprobs=21).status_code == 400
    inputs = torch.tensor([[5, 6, *bare["token_ids"][:-1]]])
    scores = models.load_peft(base, None)(inputs).logits[0, 1:] / 2
    scores = TopPLogitsWarper(0.9)(None, TopKLogitsWarper(20)(None, scores))
    expected = [row.isfinite().nonzero().flatten().tolist() for row in scores]
    assert list(map(sorted, bare["sampling_mask"])) == expected
    assert (bare["logprobs"], rated["sampling_mask"]) == (None, bare["sampling_mask"])
    tops = [token["top_logprobs"] for token in rated["logprobs"]["content"]]
    assert [only["token_id"] for (only,) in tops] == bare["token_ids"]


def test_a_request_is_pinned_wherever_the_adapters_name_moves(proxy, owner, other):
    before = proxy.digest_of("policy")
    assert owner.client.model("run").push(other).digest != before
    assert proxy.digest_of("policy") == before


def test_a_pause_holds_requests_until_their_weights_are_loaded(proxy, adapter, other):
    proxy.load("held", adapter).raise_for_status()
    proxy.load("trl-policy-v1", other).raise_for_status()
    proxy.post("/pause", params={"mode": "keep"}).raise_for_status()
    with ThreadPoolExecutor() as threads:
        try:
            held = threads.submit(proxy.digest_of, "held")
            expected = proxy.digest_of("trl-policy-v1")  # its weights cannot change
            proxy.load("held", other).raise_for_status()
            assert proxy.get("/is_paused").json() == {"is_paused": True}
            assert not held.done()
        finally:
            proxy.post("/resume")
        assert held.result() == expected


def test_a_run_stays_bounded_and_outlives_its_proxy(fleet, owner, adapter, other, tmp_path):
    flags, run = ["--keep", 2, "--port", *free_ports(1)], owner.client.model("long")
    reference, scratch = shutil.copytree(adapter, tmp_path / "a"), tmp_path / "step_7"
    shutil.copytree(other, scratch)
    with running_proxy(fleet, "long", *flags, key=owner.key) as proxy:
        proxy.load("reference", reference).raise_for_status()
        first = proxy.digest_of("reference")
        for step in range(3):
            proxy.load(f"agent@{step}", scratch).raise_for_status()
        proxy.load("live", scratch).raise_for_status()
        assert sorted(version.labels["step"] for version in run.get().versions) == ["2", "7"]
        last = proxy.digest_of("live")
        # The rule has taken it, though it is still loaded.
        assert first not in {version.digest for version in run.get().versions}
        assert proxy.digest_of("reference") == first
        proxy.process.kill()

    shutil.rmtree(scratch)
    with running_proxy(fleet, "long", *flags, key=owner.key) as proxy:
        assert (proxy.digest_of("live"), proxy.digest_of("reference")) == (last, first)
        run.delete()
        shutil.copytree(other, reference, dirs_exist_ok=True)
        for name in ("live", "reference"):  # whose files are gone, or are others now
            assert "no longer in the fleet" in message(proxy.complete(name))
        assert "long" not in {each.name for each in owner.client.adapters()}  # under a false label


def test_it_never_prunes_what_the_adapters_own_rule_keeps(fleet, owner, adapter):
    run, steps = owner.client.model("kept"), itertools.count(1)

    def numbers_after(loads):
        for _ in range(loads):
            proxy.load(f"agent@{next(steps)}", adapter).raise_for_status()
        return [version.number for version in run.get().versions]

    with running_proxy(fleet, "kept", "--keep", 3, key=owner.key) as proxy:
        run.push(adapter)  # by somebody else, after the proxy's start
        assert "was not made by a proxy" in message(proxy.load("agent@0", adapter))
        run.delete()
        assert numbers_after(1) == [2]
        run.retain(Retention(keep_last=1, keep_every=2))
        assert numbers_after(4) == [2, 4, 5, 6]
        run.retain(None)
        assert numbers_after(2) == [2, 4, 5, 6, 7, 8]


def test_two_runs_of_one_tenant_never_meet(fleet, proxy, owner, adapter, other):
    key = owner.tenant.create_key(adapter="second").secret  # the least that will do
    with running_proxy(fleet, "second", "--logprobs-mode", "raw_logprobs", key=key) as second:
        proxy.load("trl-policy-v5", adapter).raise_for_status()
        second.load("trl-policy-v5", other).raise_for_status()
        assert proxy.digest_of("trl-policy-v5") == proxy.digest_of("policy")
        assert second.digest_of("trl-policy-v5") != proxy.digest_of("policy")
        assert second.complete("policy").status_code == 404
        assert '"logprobs_mode": "raw_logprobs"' in second.get("/server_info").text


@pytest.mark.parametrize("stream", [True, False])
def test_leaving_aborts_the_answer(fleet, proxy, stream):
    body = json.dumps({"model": "policy", "prompt": "Hi", "stream": stream} | ENDLESS)
    tokens_before = fleet.total("output_tokens")
    connection = HTTPConnection(proxy.base_url.host, proxy.base_url.port)
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    wait_until(lambda: fleet.total("running_requests"))
    connection.close()
    fleet.wait_until_idle()
    assert fleet.total("output_tokens") - tokens_before < ENDLESS["max_tokens"]


class DyingGateway(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", "1000")
        self.end_headers()
        self.wfile.write(b'data: {"model": "tiny"}\n\ndata: {"mod')


def test_a_lost_gateway_is_never_taken_for_a_whole_answer(fleet):
    with HTTPServer(("127.0.0.1", 0), DyingGateway) as gateway, ThreadPoolExecutor() as threads:
        gateway.timeout = 60
        served = threads.submit(lambda: [gateway.handle_request() for _ in ("health", "stream")])
        url = f"http://127.0.0.1:{gateway.server_port}"
        with running_proxy(fleet, "lost", "--url", url) as proxy:
            last = proxy.complete("tiny", stream=True).text.strip().splitlines()[-1]
            assert json.loads(last.removeprefix("data: "))["error"]["code"] == "unavailable"
            served.result()
            gateway.server_close()
            reply = proxy.complete("tiny")
            assert reply.status_code == 503
            assert f"Cannot reach the fleet at {url}" in message(reply)


def test_the_fleets_errors_and_tokens_come_through(proxy):
    reply = proxy.complete("policy", temperature=-1)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "temperature")
    tokens = proxy.post("/tokenize", json={"prompt": "Hello"}).json()["tokens"]
    text = proxy.post("/detokenize", json={"model": "policy", "tokens": tokens}).json()["prompt"]
    assert text == "Hello"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.test:8000"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Content-Type": "text/plain"}, 400),
    ],
)
def test_a_web_page_cannot_drive_it(proxy, adapter, headers, status):
    body = {"lora_name": "planted", "lora_path": str(adapter)}
    assert proxy.post("/v1/load_lora_adapter", json=body, headers=headers).status_code == status
    assert "planted" not in proxy.get("/v1/models").text


def test_it_answers_on_loopback_to_the_names_that_trainers_use(proxy):
    sockets = psutil.Process(proxy.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if not each.raddr] == ["127.0.0.1"]
    for host in ("localhost:8000", "0.0.0.0:8000", "[::1]:8000"):
        assert proxy.get("/health", headers={"Host": host}).status_code == 200


def test_it_reaches_nothing_but_its_run(proxy, http):
    assert http.get("/v1/adapters").status_code == 200
    assert "has no route" in message(proxy.get("/v1/adapters"))
    for name in ("run", "run@1"):  # which the fleet would answer
        assert "No adapter is loaded" in message(proxy.complete(name))
    mix = {"adapters": [{"name": "run", "scale": 1}]}
    tokens = {"token_ids": [5], "sampling_params": mix | {"max_tokens": 1}}
    for reply in proxy.complete("tiny", **mix), proxy.post("/inference/v1/generate", json=tokens):
        assert reply.status_code == 400
        assert "takes no mix" in message(reply)


def test_it_sends_only_adapter_files(proxy, owner, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "checkpoint")
    for name in ("optimizer.pt", "notes.txt", "notes.zip"):
        (folder / name).write_text("private")
    proxy.load("checkpoint", folder).raise_for_status()
    pulled = owner.client.model("run").pull(tmp_path / "pulled", "original")
    assert {file.name for file in pulled} == {"adapter_config.json", "adapter_model.safetensors"}

    (folder / "adapter_model.safetensors").unlink()
    for path in (folder, folder / "notes.txt", tmp_path / "absent", "hf://acme/support", "a\0"):
        assert "is not a folder with adapter_config.json" in message(proxy.load("bad", path))


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path must be a string"),
        ("/v1/load_lora_adapter", {"lora_name": "tiny", "lora_path": "a"}, "is the base model"),
        ("/v1/completions", [], "must be a JSON object"),
        ("/v1/completions", {"model": 3}, "model must be a string"),
        ("/inference/v1/generate", {"token_ids": "Hi"}, "token_ids must be a list"),
        ("/inference/v1/generate", {"token_ids": [5]}, "sampling_params must be an object"),
        ("/inference/v1/generate", {"stream": True}, "'stream' is not supported"),
        ("/init_weight_transfer_engine", {}, "takes only LoRA adapters"),
        ("/update_weights", {}, "takes only LoRA adapters"),
    ],
)
def test_a_wrong_request_is_explained_to_both(proxy, route, body, complaint):
    reply = proxy.post(route, json=body)
    assert reply.status_code == 400
    assert complaint in message(reply)
    assert message(reply) in proxy.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["support"], "support was not made by a proxy"),
        (["run@1"], "cannot be an adapter's name"),
        (["run", "--base", "other"], "Choose one base with --base: tiny"),
        (["run", "--host", "0.0.0.0"], "only on loopback"),
        (["run", "--rollout-weights-mode", "merged"], "set rollout_weights_mode to 'lora'"),
        (["run", "--port", "{taken}"], "needs a --port of its own"),
        (["run", "--url", "{url}/elsewhere"], "answers 404"),
    ],
)
def test_it_refuses_to_start_wrongly(fleet, arguments, complaint):
    words = [word.format(taken=fleet.http_port, url=fleet.url) for word in arguments]
    done = fleet.cli("proxy", "--url", fleet.url, "--port", 0, *words)
    assert done.returncode == 1
    assert complaint in done.stderr


def test_other_commands_do_not_import_aiohttp():
    code = "import sys, lorafleet.cli; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_loops_reward_rises(fleet, owner, base):
    example = Path(__file__).parents[3] / "examples" / "reinforce.py"
    command = [sys.executable, example, "--base", base, "--steps", "12", "--learning-rate", "0.02"]
    env = fleet.env | {"LORAFLEET_API_KEY": owner.key, "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, env=env, text=True)
    print(printed)
    steps = re.findall(r"^step .. +reward (\S+) +gap (\S+)", printed, re.MULTILINE)
    rewards, gaps = zip(*(map(float, step) for step in steps), strict=True)
    assert min(rewards[-3:]) > 4 * max(rewards[:2])
    assert max(gaps) < 1e-3
    assert len(owner.client.model("hiss").get().versions) == 4
