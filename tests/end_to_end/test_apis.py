"""Runs some of each API's tests from `api/` again, on Ray. `test_adapters.py` has the CLI's."""

import pytest

from tests.end_to_end.api.test_clients import (  # noqa: F401
    forecaster,
    test_anthropics_client_calls_a_tool_and_answers,
    test_each_clients_helpers_parse_json_output,
    test_the_agents_sdk_calls_a_tool_and_answers,
)
from tests.end_to_end.api.test_console_playground import (  # noqa: F401
    diner,
    test_the_playground_gives_each_models_own_answer,
)
from tests.end_to_end.api.test_errors import (  # noqa: F401
    refused,
    test_damaged_blob_fails_until_pushed_again,
    test_truncated_adapter,
)
from tests.end_to_end.api.test_grpc import (  # noqa: F401
    test_a_seed_gives_the_same_answer_whole_and_streamed,
    test_grpcurl,
)
from tests.end_to_end.api.test_openai import (  # noqa: F401
    test_chat,
    test_completion,
    test_leaving_aborts_every_answer,
)
from tests.end_to_end.mixes import listed

pytestmark = pytest.mark.slow


def test_a_merge_and_a_pull_reach_intake(client, tmp_path):
    merged = client.model("doubled")
    assert merged.merge(listed(support=2)).version.rank == 8
    assert merged.pull(tmp_path / "out")
    assert (tmp_path / "out/adapter_model.safetensors").exists()
