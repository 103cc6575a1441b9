"""The gateway's CPU time for each token in each HTTP dialect, beside a chat's.

The gateway runs in this process, before the tests' scripted replicas, which send one token in each
message. Its application is called with no socket, so less of the work is the same for all dialects
than in a fleet.

Run it from the repository's root: .venv/bin/python -m benchmarks.dialects
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.speed.report import table
from lorafleet_store import database
from tests.cluster.gateway.scripted import KEY, running_gateway
from tests.templates import HERMES, WEATHER
from tests.temporary_redis import temporary_redis

NEW_TOKENS = 256
SIZES = {"1 message": (1, 0), "201 messages, 32 tools": (201, 32)}


def bodies(num_messages: int, num_tools: int, stream: bool) -> dict[str, bytes]:
    """Returns the same request for each route. A chat's is the first."""
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": "Some words. " * 25} for n in range(num_messages)]
    tools = [WEATHER | {"name": f"tool{n}"} for n in range(num_tools)]
    by_route: dict[str, dict[str, Any]] = {
        "/v1/chat/completions": {
            "messages": messages,
            "tools": [{"type": "function", "function": tool} for tool in tools],
        },
        "/v1/responses": {"input": messages, "tools": [{"type": "function"} | t for t in tools]},
        "/v1/messages": {
            "messages": messages,
            "tools": [
                {
                    "name": t["name"],
                    "description": t["description"],
                    "input_schema": t["parameters"],
                }
                for t in tools
            ],
        },
    }
    shared = {"model": "b", "max_tokens": NEW_TOKENS, "stream": stream}
    return {route: json.dumps(body | shared).encode() for route, body in by_route.items()}


async def cpu_per_token(http: httpx.AsyncClient, sent: dict[str, bytes], runs: int) -> list[float]:
    """Returns each route's median, in microseconds. They take turns, as speeds drift."""
    spent: dict[str, list[float]] = {route: [] for route in sent}
    for _ in range(runs):
        for route, body in sent.items():
            before = time.process_time()
            (await http.post(route, content=body)).raise_for_status()
            spent[route].append(time.process_time() - before)
    return [1e6 * median(times) / NEW_TOKENS for times in spent.values()]


async def measure(redis_url: str, folder: Path, runs: int) -> str:
    rows = []
    async with (
        await database.connect(redis_url) as store,
        running_gateway(store, folder, template=HERMES) as gateway,
        httpx.AsyncClient(
            transport=httpx.ASGITransport(gateway.parts.app),
            base_url="http://127.0.0.1",
            headers={"authorization": f"Bearer {KEY}"},
        ) as http,
    ):
        for name, size in SIZES.items():
            for stream in (True, False):
                chat, *others = await cpu_per_token(http, bodies(*size, stream), runs)
                shares = [f"{each:.0f} ({each / chat - 1:+.0%})" for each in others]
                rows.append([name, "Streamed" if stream else "Whole", f"{chat:.0f}", *shares])
    return table(["Request", "Reply", "Chat, µs", "Responses", "Messages"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    flags = parser.parse_args()
    with temporary_redis() as url, tempfile.TemporaryDirectory() as scratch:
        print(asyncio.run(measure(url, Path(scratch), flags.runs)))


if __name__ == "__main__":
    main()
