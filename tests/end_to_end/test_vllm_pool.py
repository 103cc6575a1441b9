"""The real vLLM over two ranks, behind the gateway and Ray Serve."""

import asyncio

import openai
import pytest

import lorafleet
from lorafleet_cluster.commands.verify import verify
from tests import models
from tests.end_to_end.api.test_openai import MESSAGES
from tests.end_to_end.api.test_openai_tools import Trip
from tests.end_to_end.mixes import OPTIONS, PROMPT, listed, matches, pefts_mix
from tests.end_to_end.test_many_adapters import NUM_TOKENS, Case, ask
from tests.fleet import Fleet, wait_until
from tests.import_traps import plant_traps, sprung_traps
from tests.processes import those

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SLOTS = 3
RANKS = [1, 2, 4, 7, 8, 12, 16, 16]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def vllm_fleet(base, tmp_path_factory):
    pool = {"engine": "vllm", "tensor_parallel": 2, "slots": SLOTS, "max_rank": 16}
    pool |= {"lora_on": ["embedding"], "disk_cache": "800kB", "env": {"LORAFLEET_VLLM_CPU": "1"}}
    config = {"bases": [{"model": str(base), "pools": [pool]}]}
    plant_traps(folder := tmp_path_factory.mktemp("vllm"))  # vLLM starts processes of its own
    with Fleet(folder, config).serving() as fleet:
        yield fleet
        assert fleet.press_ctrl_c() == 0
        assert fleet.processes() == []
    assert sprung_traps(folder) == []


@pytest.fixture(scope="module")
def cases(vllm_fleet, base, tmp_path_factory):
    cases = []
    with vllm_fleet.client() as client:
        for seed, rank in enumerate([*RANKS, None, None]):
            name, folder = "tiny", None
            if rank:
                name, folder = f"a{seed}", tmp_path_factory.mktemp("adapter")
                client.model(name).push(models.make_adapter(base, folder, seed, rank))
            prompt = models.random_prompt(seed, length=3 + 11 * seed)
            expected = models.greedy(models.load_peft(base, folder), prompt, NUM_TOKENS)
            cases.append(Case(name, prompt, expected))
    return cases


def assert_all_at_once_match_peft(fleet, cases):
    async def ask_all():
        async with fleet.client(lorafleet.AsyncClient) as client:
            return await asyncio.gather(*(ask(client, case) for case in cases))

    answers = asyncio.run(ask_all())
    assert [c.model for c, a in zip(cases, answers, strict=True) if not c.is_met_by(a)] == []


def titled(fleet, title):
    return those(fleet.processes(), lambda process: title in " ".join(process.cmdline()))


def test_more_adapters_than_slots_give_pefts_answers(vllm_fleet, cases):
    for _ in range(2):
        assert_all_at_once_match_peft(vllm_fleet, cases)
    vllm_fleet.wait_until_idle()
    (replica,) = vllm_fleet.replicas()
    assert len(titled(vllm_fleet, "Worker_TP")) == 2
    assert replica.counters["slot_loads"] > len(RANKS) > SLOTS
    assert replica.counters["disk_evictions"] > 0
    assert {held.tier for held in replica.adapters} <= {"slot", "disk"}


def test_a_mix_is_pefts_sum_and_dora_has_no_pool(vllm_fleet, base, tmp_path):
    x = models.make_adapter(base, tmp_path / "x", 50, rank=4)
    y = models.make_adapter(base, tmp_path / "y", 51, rank=3, target_modules=["k_proj", "up_proj"])
    expected = models.greedy(pefts_mix(base, [(x, 1), (y, -0.5)]), PROMPT, OPTIONS["max_tokens"])
    with vllm_fleet.client() as client:
        client.model("x").push(x)
        client.model("y").push(y)
        answer = client.model("x").complete(PROMPT, adapters=listed(y=-0.5), **OPTIONS)
        assert matches(answer, expected)
        with pytest.raises(lorafleet.AdapterRefusedError, match="does not apply output gains"):
            client.model("dora").push(models.make_adapter(base, tmp_path / "d", 52, use_dora=True))


def test_lora_on_decides_which_pushes_are_served(vllm_fleet, base, tmp_path):
    embedding = models.make_adapter(base, tmp_path / "e", 53, target_modules=["embed_tokens"])
    head = models.make_adapter(base, tmp_path / "h", 54, target_modules=["lm_head"])
    expected = models.greedy(models.load_peft(base, embedding), PROMPT, OPTIONS["max_tokens"])
    with vllm_fleet.client() as client:
        client.model("embedding").push(embedding)
        assert matches(client.model("embedding").complete(PROMPT, **OPTIONS), expected)
        with pytest.raises(lorafleet.AdapterRefusedError, match=r"`lora_on: \[embedding, head\]`"):
            client.model("head").push(head)


def test_an_unused_pad_token_needs_no_other_pool(vllm_fleet, base, tmp_path):
    tokenizer = models.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    models.make_resized_adapter(base, tmp_path, models.VOCAB_SIZE + 64, tokenizer)
    with vllm_fleet.client() as client:
        client.model("padded").push(tmp_path)
        result = verify(client, "padded", str(base), ["Hello"])
        assert result.is_exact, result
        assert "leaves the adapter's added tokens out" in str(result)
        with pytest.raises(lorafleet.InvalidRequestError, match="Only the built-in engine reads"):
            client.model("padded").complete("Hello<pad>")


def test_the_openai_apis_options_reach_it(vllm_fleet, cases):
    case = cases[0]
    with openai.OpenAI(base_url=f"{vllm_fleet.url}/v1", api_key=vllm_fleet.key) as api:
        prompt = [*case.prompt, *case.expected.token_ids]
        (rated,) = api.completions.create(
            model=case.model, prompt=prompt, echo=True, logprobs=1, max_tokens=0
        ).choices
        logprobs = rated.logprobs.token_logprobs[len(case.prompt) :]
        assert logprobs == pytest.approx(case.expected.logprobs, abs=1e-3)

        (x,) = models.make_tokenizer().encode("x")
        request = {"model": case.model, "messages": MESSAGES, "n": 2, "frequency_penalty": 1}
        reply = api.chat.completions.create(logit_bias={x: 100}, max_tokens=3, **request)
        assert [choice.message.content for choice in reply.choices] == ["xxx"] * 2
        tools = [openai.pydantic_function_tool(Trip)]
        forced = {"type": "function", "function": {"name": "Trip"}}
        reply = api.chat.completions.parse(tools=tools, tool_choice=forced, **request)
        for choice in reply.choices:
            assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Trip)


def test_it_listens_on_loopback_only(vllm_fleet):
    assert vllm_fleet.exposed_sockets() == []


def test_killing_one_rank_replaces_the_whole_replica(vllm_fleet, base, cases):
    """Streams wait for the new one, and go on there with their penalties and their seeds."""
    (lost,), (actor,) = vllm_fleet.replicas(), titled(vllm_fleet, "ServeReplica:lorafleet:pool")
    family = [actor, *actor.children(recursive=True)]
    ranks = titled(vllm_fleet, "Worker_TP")
    assert set(ranks) < set(family)

    expected = models.greedy(models.load_peft(base, None), [5], 100)
    with vllm_fleet.client(timeout=400) as client:
        options = {"ignore_eos": True, "presence_penalty": 2, "seed": 1, "max_tokens": 200}
        penalised = client.model("a0").stream_complete([5], **options)
        begun = next(penalised)
        plain = client.model("tiny").stream_complete(
            [5], ignore_eos=True, temperature=0, max_tokens=100
        )
        first = next(plain)
        ranks[1].kill()
        parts, resumed = [first, *plain], [begun, *penalised]
        whole = client.model("a0").complete([5], **options)
    assert [token for part in resumed for token in part.token_ids] == list(whole.token_ids)
    assert begun.served.replica == lost.id != resumed[-1].served.replica
    assert [token for part in parts for token in part.token_ids] == list(expected.token_ids)
    assert first.served.replica == lost.id != parts[-1].served.replica

    wait_until(lambda: [r for r in vllm_fleet.replicas() if r.id != lost.id], 400)
    assert set(family) & set(vllm_fleet.processes()) == set()
    assert_all_at_once_match_peft(vllm_fleet, cases)
