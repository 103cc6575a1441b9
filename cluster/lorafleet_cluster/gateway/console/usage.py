"""Adds up the ledger's rows for the usage page: by time, and by adapter."""

import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import tenants_pb2 as pb
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.paging import MAX_SIZE
from lorafleet_store.usage import COUNTERS

HOUR_S, DAY_S = 3600, 24 * 3600
# How many steps, of what length.
PERIODS = {"hours": (3, HOUR_S), "day": (24, HOUR_S), "week": (7, DAY_S), "month": (30, DAY_S)}
SHOWN = 100


async def add_up(
    read: Callable[[pb.ListUsageRequest], Awaitable[pb.ListUsageResponse]], tenant: str, period: str
) -> Json:
    if period not in PERIODS:
        raise InvalidRequestError(f"The periods are {', '.join(PERIODS)}.", param="period")
    num_steps, step_s = PERIODS[period]
    start = (int(time.time()) // step_s - num_steps + 1) * step_s
    steps: list[Counter[str]] = [Counter(dict.fromkeys(COUNTERS, 0)) for _ in range(num_steps)]
    accounts: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)

    request = pb.ListUsageRequest(tenant=tenant, page_size=MAX_SIZE)
    request.start_time.seconds, request.end_time.seconds = start, start + num_steps * step_s
    while True:
        page = await read(request)
        for row in page.rows:
            counts = {name: getattr(row, name) for name in COUNTERS}
            steps[(row.hour.seconds - start) // step_s].update(counts)
            accounts[row.tenant, row.base, row.adapter].update(counts)
        request.page_token = page.next_page_token
        if not request.page_token:
            break

    rows: list[Json] = [
        {"tenant": owner, "base": base, "adapter": adapter, **used}
        for (owner, base, adapter), used in accounts.items()
    ]
    rows.sort(key=lambda row: -row["prompt_tokens"] - row["output_tokens"])
    points = [{"time": start + index * step_s, **used} for index, used in enumerate(steps)]
    return {"points": points, "rows": rows[:SHOWN], "num_rows": len(rows)}
