"""Takes an answer on from its last token: after each pause, and once after a replica's failure."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import count

from lorafleet_cluster.gateway.access.rate_limits import DebtThrottle, ThrottledError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.routing.dispatcher import Dispatch, Dispatcher, Terms
from lorafleet_cluster.gateway.routing.replica_client import ReplicaError
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.requests import ReplicaOutput
from lorafleet_deployments.runtime.tracing import Stage


@dataclass(frozen=True)
class Delivery:
    dispatch: Dispatch
    reply: ReplicaOutput
    earlier: dict[Stage, float]  # seconds in earlier attempts, and in pauses

    @property
    def seconds(self) -> dict[Stage, float]:
        """So far, in the gateway's queue and on replicas."""
        return _sum(self.earlier, {"queued": self.dispatch.queued_s}, self.reply.seconds)


async def deliveries(
    dispatcher: Dispatcher,
    model: ResolvedModel,
    request: EngineRequest,
    terms: Terms,
    throttle: DebtThrottle,
    on_failure: Callable[[str], None],  # given the pool, if the answer goes on
) -> AsyncGenerator[Delivery, None]:
    generated: list[int] = []
    last: Delivery | None = None
    earlier: dict[Stage, float] = {}
    last_time, has_failed = time.monotonic(), False
    with throttle.gate() as gate:
        for number in count():
            await gate.opened.wait()
            since, last_time = last_time, time.monotonic()
            earlier = _sum(earlier, {"queued": last_time - since})
            # With an id of its own, as the last attempt may be aborted on the same replica.
            rest = replace(request.after(generated), id=f"{request.id}-{number}")
            attempt = _attempt(dispatcher, model, rest, terms, earlier)
            try:
                async with aclosing(attempt):
                    while delivery := await gate.while_open(anext(attempt, None)):
                        last, last_time = delivery, time.monotonic()
                        generated += (token.id for token in last.reply.output.tokens)
                        yield last
                return
            except ThrottledError:
                if last and last.reply.output.finish_reason:
                    return
            except ReplicaError as error:
                if has_failed:
                    raise
                has_failed = True
                on_failure(error.pool)
                if last:
                    last_time = time.monotonic()  # a replica's silence is no queue
            if last and last.earlier is earlier:
                earlier = last.seconds
            terms = replace(terms, room_for=0)


async def _attempt(
    dispatcher: Dispatcher,
    model: ResolvedModel,
    request: EngineRequest,
    terms: Terms,
    earlier: dict[Stage, float],
) -> AsyncGenerator[Delivery, None]:
    pools = tuple(
        pool for pool in model.pools if pool.context_for(model.base) > request.num_input_tokens
    )
    async with dispatcher.dispatch(replace(model, pools=pools), request, terms) as dispatch:
        async for reply in dispatch.replies:
            yield Delivery(dispatch, reply, earlier)


def _sum(*each: dict[Stage, float]) -> dict[Stage, float]:
    total: Counter[Stage] = Counter()
    for seconds in each:
        total.update(seconds)
    return dict(total)
