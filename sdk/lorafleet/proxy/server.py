"""Starts the proxy on loopback, once it has found the fleet."""

import asyncio
import logging
import socket
from contextlib import aclosing
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web

from lorafleet._http_endpoint import find_http_endpoint
from lorafleet.client import AsyncClient
from lorafleet.errors import InvalidRequestError
from lorafleet.local import default_data_dir
from lorafleet.proxy.control import ControlRoutes
from lorafleet.proxy.gateway import Gateway
from lorafleet.proxy.guard import refuse_web_pages, render_errors
from lorafleet.proxy.policies import Policies, Run
from lorafleet.proxy.sampling import SamplingRoutes
from lorafleet.types import Acceptable, LogprobsMode

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
BACKLOG = 4096  # a trainer opens a connection for each rollout, all at once
MAX_BODY_BYTES = 1 << 30  # the fleet has its own limit, and explains it


@dataclass(frozen=True)
class ProxySettings:
    adapter: str
    base: str | None
    model: str | None
    keep: int
    accept: Acceptable | None
    port: int
    url: str | None
    logprobs_mode: LogprobsMode
    returns_masks: bool  # of the candidates for each token
    spell_token_ids: bool  # as `token_id:N`, unless a request says otherwise
    first_load: tuple[str, str] | None  # a name and a path, from a trainer that starts it


async def serve(settings: ProxySettings) -> None:
    """Runs until it is cancelled."""
    endpoint = find_http_endpoint(settings.url)
    with _listen(settings.port) as listener:
        port = listener.getsockname()[1]
        async with AsyncClient() as client, aclosing(Gateway(endpoint)) as gateway:
            policies = await _open_run(client, settings, port)
            await gateway.require_health()
            if settings.first_load:
                await policies.load(*settings.first_load)
            runner = web.AppRunner(
                _application(policies, gateway, settings),
                handler_cancellation=True,  # so that a trainer's leaving aborts its request
                shutdown_timeout=0.1,
                access_log=None,
            )
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=BACKLOG).start()
                logger.info(
                    "Listening at http://%s:%d. Each adapter that the trainer loads becomes a "
                    "version of %s, on %s.",
                    *(HOST, port, policies.run.adapter, policies.run.base),
                )
                await asyncio.Event().wait()
            finally:
                await runner.cleanup()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot listen on port {port}: {error.strerror}. Each run needs a --port of its own."
        ) from None


async def _open_run(client: AsyncClient, settings: ProxySettings, port: int) -> Policies:
    bases = [base.id for base in await client.bases()]
    base = settings.base or (bases[0] if len(bases) == 1 else settings.model)
    if base is None or base not in bases:
        raise InvalidRequestError(f"Choose one base with --base: {', '.join(bases)}.")
    run = Run(settings.adapter, base, settings.model or base, settings.keep, settings.accept)
    # A trainer that starts the proxy says what is loaded. Any other comes back to the same port.
    state_file = default_data_dir() / "proxy" / f"{port}-{quote(run.adapter, safe='')}.json"
    policies = Policies(client, run, None if settings.first_load else state_file)
    await policies.require_own_adapter()
    return policies


def _application(policies: Policies, gateway: Gateway, settings: ProxySettings) -> web.Application:
    resumed = asyncio.Event()
    resumed.set()
    defaults = {
        "logprobs_mode": settings.logprobs_mode,
        "return_tokens_as_token_ids": settings.spell_token_ids,
        "exclude_tools_when_tool_choice_none": False,  # TRL reads the calls itself
    }
    app = web.Application(
        middlewares=[render_errors, refuse_web_pages], client_max_size=MAX_BODY_BYTES
    )
    masks = settings.returns_masks
    app.add_routes(ControlRoutes(policies, resumed, settings.logprobs_mode, masks).routes())
    app.add_routes(SamplingRoutes(policies, gateway, resumed, defaults, masks).routes())
    return app
