"""`lorafleet chat`."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from lorafleet.cli.output import AsJson, echo, echo_json, echo_table
from lorafleet.cli.parsing import parse_scaled_adapters
from lorafleet.client import Client
from lorafleet.types import Generation, GenerationOptions, Message, Route, Timings


def chat(
    name: Annotated[str, typer.Argument(help="An adapter, a version, an alias or a base's id.")],
    prompt: Annotated[
        str | None, typer.Argument(help="One question. Leave it out to hold a conversation.")
    ] = None,
    mix: Annotated[
        list[str] | None, typer.Option(help="NAME=SCALE: an adapter to add. May be repeated.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the model's, or 1.")
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="For a thinking model. `none` switches thinking off.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer allowed.")] = None,
    user: Annotated[
        str | None, typer.Option(help="Who is asking. Each stays on one side of a split.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show each request's route and timings.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Talk to an adapter."""
    messages = [] if system is None else [Message(role="system", content=system)]
    options = GenerationOptions(
        adapters=parse_scaled_adapters(mix or ()),
        temperature=temperature,
        reasoning_effort=reasoning_effort,
        max_tokens=max_tokens,
        user=user,
        explain=explain,
    )
    with Client(timeout=None) as client:
        model = client.model(name)
        for question in _questions() if prompt is None else [prompt]:
            messages.append(Message(role="user", content=question))
            if as_json:
                answer = model.chat(messages, **options)
                echo_json(answer)
                text = answer.text
            else:
                text = _show_stream(model.stream_chat(messages, **options), explain)
            messages.append(Message(role="assistant", content=text))


COMMANDS = {"Adapters": [chat]}


def _questions() -> Iterator[str]:
    """Yields the lines of standard input, with a prompt if it is a terminal."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        echo("Type a message. Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            echo("> " if at_terminal else "", end="", file=sys.stderr)  # stdout is for answers
            question = input()
        except EOFError:
            if at_terminal:
                echo(file=sys.stderr)
            return
        if question.strip():
            yield question


def _show_stream(parts: Iterable[Generation], explain: bool) -> str:
    """Prints an answer as it comes, and returns its text. Reasoning goes to standard error."""
    answer, timings, is_thinking = "", None, False
    try:
        for part in parts:
            if part.served and part.served.route:
                _show_route(part.served.route)
            if part.served and part.served.timings:
                timings = part.served.timings
            if part.reasoning_content:  # stdout is for answers
                echo(part.reasoning_content, end="", file=sys.stderr)
                is_thinking = True
            if is_thinking and (part.text or part.finish_reason):
                echo(file=sys.stderr)
                is_thinking = False
            echo(part.text, end="")
            answer += part.text
    finally:
        if answer:  # so that an error midway starts on a line of its own
            echo()
    if explain and timings:
        _show_timings(timings)
    return answer


def _show_timings(timings: Timings) -> None:
    stages = (
        f"{name.removesuffix('_seconds').replace('_', ' ')} {seconds:.3f}"
        for name, seconds in asdict(timings).items()
    )
    echo(f"Seconds: {', '.join(stages)}.", file=sys.stderr)


def _show_route(route: Route) -> None:
    why = f", for its lower {route.deciding_term} cost" if route.deciding_term else ""
    echo(
        f"After {route.queued_seconds:.2f} s, gateway {route.gateway} chose {route.replica}{why}.",
        file=sys.stderr,
    )
    if not route.offers:
        return
    terms = sorted({name for offer in route.offers for name, cost in offer.terms.items() if cost})
    rows = [
        (
            offer.replica + " (full)" * offer.is_full,
            offer.pool,
            *(f"{cost:.3f}" for cost in (offer.cost, *(offer.terms[name] for name in terms))),
        )
        for offer in route.offers
    ]
    echo_table(["REPLICA", "POOL", "COST (S)", *map(str.upper, terms)], rows, file=sys.stderr)
