"""Pydantic's findings, as sentences for whoever sent the input."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from lorafleet.errors import InvalidRequestError

MOST_SHOWN = 5
PLAINER = {
    "extra_forbidden": "Not supported. Check its spelling, or leave it out",
    "tuple_type": "Input should be a list",
    "model_type": "Input should be a mapping of keys to values",  # without our class's name
}


def describe_errors(error: ValidationError) -> str:
    sentences = []
    for problem in error.errors()[:MOST_SHOWN]:
        place = ".".join(str(part)[:60] for part in problem["loc"])
        message = PLAINER.get(problem["type"], problem["msg"].removeprefix("Value error, "))
        if problem["type"] == "too_short" and problem["input"]:
            continue  # an echo: the list is short only because its items were refused
        sentences.append(f"{place}: {message}." if place else f"{message}.")
    return " ".join(sentences)


@contextmanager
def validating_request() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InvalidRequestError(describe_errors(error), param=_param(error)) from None


def _param(error: ValidationError) -> str | None:
    """The first wrong field, as in `messages[0].role`."""
    steps = (f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in error.errors()[0]["loc"])
    return "".join(steps).removeprefix(".") or None
