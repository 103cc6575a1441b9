"""Batch jobs on real gateways and replicas. These come late, since they kill one of each."""

from collections import Counter

import pytest

from tests import models
from tests.end_to_end.two_gateways.calling import replicas
from tests.fleet import wait_until
from tests.processes import those

pytestmark = pytest.mark.slow

NUM_ADAPTERS, NUM_PROMPTS, NUM_ROWS, LENGTH = 6, 5, 1500, 12


def body_of(number):
    return {
        "model": f"job-{number % NUM_ADAPTERS}",
        "prompt": [5, 6, 7 + number % NUM_PROMPTS],
        "max_tokens": LENGTH,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def rows(bodies):
    return (
        {"custom_id": str(n), "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)
    )


def test_a_job_wakes_a_sleeping_pool(fleet, client):
    wait_until(lambda: not replicas(fleet, "elastic"), 200)
    job = client.batch(rows([body_of(0) | {"model": "elastic"}]))
    assert job.wait(timeout=200).completed_rows == 1


def test_each_row_is_answered_and_billed_once_through_kills(fleet, client, http, base, tmp_path):
    def steady_replicas():
        return those(fleet.processes(), lambda process: "steady" in process.cmdline()[0])

    for number in range(NUM_ADAPTERS):
        folder = models.make_adapter(base, tmp_path / str(number), 500 + number)
        client.model(f"job-{number}").push(folder, base="steady")
    expected = [
        http.post("/v1/completions", json=body_of(number)).json()["choices"][0]["token_ids"]
        for number in range(NUM_ADAPTERS * NUM_PROMPTS)
    ]
    assert len(set(map(tuple, expected))) > NUM_ADAPTERS
    victims = [fleet.gateways()[0], steady_replicas()[0]]

    job = client.batch(rows(map(body_of, range(NUM_ROWS))))
    assert not wait_until(lambda: (state := job.get()).completed_rows and state).end_time
    for victim in victims:
        victim.kill()
    assert (job.wait(timeout=300).status, list(job.errors())) == ("completed", [])

    answers = [(int(each["custom_id"]), each["response"]["body"]) for each in job.results()]
    assert sorted(number for number, _ in answers) == list(range(NUM_ROWS))
    for number, body in answers:
        assert body["choices"][0]["token_ids"] == expected[number % len(expected)]
    billed = Counter()
    for usage in client.usage():
        if usage.is_batch and usage.adapter:
            billed.update(rows=usage.requests, prompts=usage.prompt_tokens, new=usage.output_tokens)
    assert billed == {"rows": NUM_ROWS, "prompts": 3 * NUM_ROWS, "new": LENGTH * NUM_ROWS}
    wait_until(lambda: len(fleet.gateways()) == len(steady_replicas()) == 2, 200)
