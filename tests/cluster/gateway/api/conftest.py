import pytest

from tests.cluster.gateway.scripted import running_gateway
from tests.templates import HERMES

THINKING = (
    "{% for m in messages if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endfor %}{{ 'effort ' + reasoning_effort if reasoning_effort is defined }}"
    + HERMES.replace("{{ message.role }}", "{{ message.role }}{{ message.tool_call_id }}")
    + "{{ '<think></think>' if enable_thinking is false }}"
)


@pytest.fixture
async def chatting(store, tmp_path):
    """A scripted gateway whose base thinks and calls tools, and a raw client of it."""
    async with (
        running_gateway(store, tmp_path, template=THINKING) as gateway,
        gateway.http() as http,
    ):
        gateway.raw, gateway.url = http, str(http.base_url)
        yield gateway
