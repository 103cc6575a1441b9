"""Resumes an answer from its last token: after each throttling, and once if its replica fails."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import count

from lorafleet_cluster.gateway.access.rate_limits import ThrottledError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.routing.dispatcher import (
    Dispatcher,
    RoutedOutput,
    RoutingOptions,
    add_seconds,
)
from lorafleet_cluster.gateway.routing.replica_client import ReplicaError
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.runtime.tracing import Stage

MAX_FAILOVERS = 1  # a request that kills its replica must not go round the whole pool


async def dispatch_with_failover(
    dispatcher: Dispatcher, model: ResolvedModel, request: EngineRequest, options: RoutingOptions
) -> AsyncGenerator[RoutedOutput, None]:
    """Yields an answer's outputs over as many attempts as it takes, each token exactly once."""
    generated: list[int] = []
    earlier: dict[Stage, float] = {}  # seconds in earlier attempts, and between them
    last_time, num_failovers = time.monotonic(), 0
    with options.throttle.gate() as gate:
        for number in count():
            await gate.opened.wait()
            since, last_time = last_time, time.monotonic()
            earlier = add_seconds(earlier, {"queued": last_time - since})
            # With an id of its own, as the last attempt may be aborted on the same replica.
            rest = replace(request.after(generated), id=f"{request.id}-{number}")
            model = replace(model, pools=model.pools_with_token(max(generated, default=0)))
            attempt, last = dispatcher.dispatch(model, rest, options, earlier), None
            try:
                async with aclosing(attempt):
                    while routed := await gate.while_open(anext(attempt, None)):
                        last, last_time = routed, time.monotonic()
                        generated += (token.id for token in routed.reply.output.tokens)
                        yield routed
                return
            except ThrottledError:
                if last and last.reply.output.finish_reason:
                    return
            except ReplicaError as error:
                if num_failovers == MAX_FAILOVERS:
                    raise
                num_failovers += 1
                options.on_failover(error.pool)
                if generated:
                    last_time = time.monotonic()  # a replica's silence is no queue
            if last:
                earlier = last.seconds
            options = replace(options, queue_places=0)
