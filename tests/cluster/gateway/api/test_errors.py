import json

import openai
import pytest

from lorafleet.errors import ConfigurationError, CorruptDataError, QuotaExceededError
from lorafleet_cluster.gateway.api.errors import error_response
from lorafleet_store.blobs.disk import StorageError
from tests.cluster.gateway.scripted import KEY, running_gateway


async def test_a_quota_says_which_and_when():
    error = QuotaExceededError("Wait.", quota="requests_per_minute", retry_after=1.25)
    response = await error_response(None, error)
    assert response.status_code == 429
    assert (response.headers["retry-after"], response.headers["retry-after-ms"]) == ("2", "1250")
    assert json.loads(response.body)["error"] == {
        "message": "Wait.",
        "type": "rate_limit_error",
        "param": None,
        "code": "quota_exceeded",
        "quota": "requests_per_minute",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "num_attempts"),
    [
        ([QuotaExceededError("Waiting will not help.")], 1),
        ([ConfigurationError("No pool can serve it.")], 1),
        ([CorruptDataError("The blob is damaged.")], 1),
        ([QuotaExceededError("Wait.", retry_after=0.01)] * 2, 2),
        ([StorageError("The blob store is down.")] * 2, 2),
    ],
)
async def test_openais_client_retries_only_what_may_pass(store, tmp_path, faults, num_attempts):
    async with running_gateway(store, tmp_path) as gateway:
        gateway.replicas.faults = list(faults)
        url = f"http://127.0.0.1:{gateway.http_port}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=1) as api:
            with pytest.raises(openai.APIStatusError, match=str(faults[0])):
                await api.completions.create(model="b", prompt="Hi")
    assert len(gateway.replicas.attempts) == num_attempts
