"""Requests that several of these files make."""

from dataclasses import replace

from tests.deployments.engines.harness import GREEDY, collect, make_request
from tests.deployments.engines.logits_oracle import END
from tests.models import CONTEXT_LENGTH, random_prompt

PROMPT = random_prompt(seed=0, length=20)
LONGEST_ANSWER = CONTEXT_LENGTH - len(PROMPT)
FAVOURED = (*((token_id, 6.0) for token_id in [*PROMPT[:4], 40, 41, 42]), (END, -100.0))
ALL_AT_ONCE = {
    "presence_penalty": 2,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.3,
    "logit_bias": FAVOURED,
}


async def assert_serves(engine, oracles, digest="rank-8"):
    await engine.check_health()
    request = make_request(digest, PROMPT, 8)
    oracles[digest].assert_greedy(await collect(engine.generate(request)), request)


def request_with(digest, max_tokens=48, prompt=PROMPT, stops=(), **sampling):
    sampling = replace(GREEDY, **sampling)
    return make_request(digest, prompt, max_tokens, sampling, stop_token_ids=frozenset(stops))
