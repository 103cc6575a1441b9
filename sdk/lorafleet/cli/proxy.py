"""`lorafleet proxy`."""

import asyncio
import logging
import sys
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from lorafleet._endpoint import is_loopback_host
from lorafleet.cli.output import echo
from lorafleet.cli.parsing import parse_json_object
from lorafleet.cli.push import Accept, BaseId
from lorafleet.errors import InvalidRequestError
from lorafleet.types import LogprobsMode

# ART starts its sampler itself, with these flags.
FromArt = Annotated[str, Option(hidden=True)]


def proxy(
    name: Annotated[str, Argument(help="The adapter that gets this run's versions.")],
    base: BaseId = None,
    model: Annotated[
        str | None, Option(help="What the trainer calls the base.", show_default="its id")
    ] = None,
    keep: Annotated[int, Option(min=2, help="Keep at least this many of the newest.")] = 16,
    accept: Accept = None,
    logprobs_mode: Annotated[
        LogprobsMode, Option(help="After sampling options, or before them.")
    ] = "processed_logprobs",
    return_sampling_mask: Annotated[
        bool,
        Option("--return-sampling-mask", help="Say what top_k left to choose from, as TRL needs."),
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="On loopback. 0 takes a free one.")] = 8000,
    url: Annotated[
        str | None,
        Option(help="The fleet's HTTP API.", show_default="port 8080, if gRPC is on 50051"),
    ] = None,
    host: FromArt = "127.0.0.1",
    lora_path: FromArt = "",
    served_model_name: FromArt = "",
    rollout_weights_mode: FromArt = "lora",
    server_args_json: FromArt = "{}",
    engine_args_json: FromArt = "",
    cuda_visible_devices: FromArt = "",
) -> None:
    """Stand in for a trainer's vLLM server, and turn each adapter that it loads into a push."""
    from lorafleet.proxy import control, server  # other commands need not wait for aiohttp

    if not is_loopback_host(host):
        raise InvalidRequestError("The proxy holds your key, so it listens only on loopback.")
    if rollout_weights_mode != "lora":
        raise InvalidRequestError(control.ONLY_ADAPTERS)
    settings = server.ProxySettings(
        adapter=name,
        base=base,
        model=model,
        keep=keep,
        accept=accept,
        port=port,
        url=url,
        logprobs_mode=logprobs_mode,
        returns_masks=return_sampling_mask,
        spell_token_ids=bool(parse_json_object(server_args_json).get("return_tokens_as_token_ids")),
        first_load=(served_model_name, lora_path) if served_model_name else None,
    )
    logger = logging.getLogger("lorafleet.proxy")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Echo())
    with suppress(KeyboardInterrupt):
        asyncio.run(server.serve(settings))


COMMANDS = {"Training": [proxy]}


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a run outlives its terminal
            echo(record.getMessage(), file=sys.stderr)
